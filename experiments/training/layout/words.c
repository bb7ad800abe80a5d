#include "experiments/training/layout/words.h"

json_object *moe_add_layout_json(json_object *object, const moe_model_options *model)
{
    const moe_layout *layout = &model->layout;
    json_object *stage_layers = moe_json_array(), *rank_order = moe_json_array();
    for (int stage = 0; stage < layout->mesh.stages; stage++)
        moe_json_append(stage_layers, moe_json_integer(moe_stage_layers(moe_layout_stage(layout, stage))));
    for (int index = 0; index < layout->mesh.ranks; index++)
        moe_json_append(rank_order, moe_json_integer(layout->mesh.order[index]));
    return MOE_JSON_ADD(object, {"stages", moe_json_integer(layout->mesh.stages)},
                        {"expert_ranks", moe_json_integer(layout->mesh.expert_ranks)},
                        {"batch", moe_json_integer(model->batch)},
                        {"micro_batch", moe_json_integer(model->sequences)},
                        {"in_flight", moe_json_integer(layout->in_flight)},
                        {"slack", moe_json_integer(layout->slack)}, {"stage_layers", stage_layers},
                        {"rank_order", rank_order}, {"recompute", moe_json_boolean(model->recompute)});
}

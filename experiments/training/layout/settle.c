#include "experiments/training/layout/settle.h"

#include "experiments/model/planning.h"

moe_status moe_settle_layout(moe_session *session, const moe_options *options, moe_model_options *model)
{
    MOE_TRY(moe_session_open_rank(session, &model->layout.mesh));
    if (!options->stage_layers)
        moe_model_split_layers(model,
                               (moe_split_terms){.device = session->rank.device->kind, .bytes = SIZE_MAX});
    return MOE_OK;
}

#include "experiments/checkpoint/whole_table.h"

#include <string.h>

void moe_whole_table_create(moe_parameters *table, const moe_model *model)
{
    moe_model_options alone = *moe_model_options_of(model);
    alone.layout = moe_layout_of(moe_mesh_in_order(1, 1, 1), alone.config.layers);
    moe_parameters_create_on(table, &alone, 0);
}

const moe_tensor *moe_own_part(const moe_model *model, const moe_tensor *whole)
{
    static const moe_tensor empty = {0};
    const moe_parameters *own = moe_model_parameters(model);
    for (int index = 0; index < own->tensor_count; index++)
        if (strcmp(own->tensors[index].name, whole->name) == 0)
            return &own->tensors[index];
    return &empty;
}

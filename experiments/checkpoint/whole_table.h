/* A rank's table has only its stage's tensors. Ranks that work on tensors together go through the whole
 * model's instead, which is the same on all of them and on any layout. */
#pragma once

#include "experiments/model/model.h"

/* moe_parameters_destroy follows. */
void moe_whole_table_create(moe_parameters *table, const moe_model *model);

/* What this rank holds of one of that table's tensors: an empty one, if it is another stage's. */
const moe_tensor *moe_own_part(const moe_model *model, const moe_tensor *whole);

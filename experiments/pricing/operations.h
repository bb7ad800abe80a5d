/* What each operation of a schedule computes and sends. Private to pricing/. */
#pragma once

#include "experiments/model/model.h"
#include "experiments/pricing/writer.h"

/* Writes the rank's step from the sum of one step's totals to that of the next, where all ranks meet. So the
 * optimiser comes first. `sketch` is the rank's model, and `routing` is by layer of the whole model. The
 * schedule is for `batch`, which may be less than the model's. */
void moe_write_step(moe_writer *writer, moe_model *sketch, const moe_layer_routing *routing,
                    const moe_schedule *schedule, int batch);

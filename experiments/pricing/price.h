/* The price of a training step: the schedule's own lists, simulated on all ranks. */
#pragma once

#include "experiments/pricing/terms.h"

/* `model` is for training, and has the workload's config. It takes milliseconds, whatever the batch. */
moe_status moe_price_step(const moe_pricing *by, const moe_model_options *model, moe_price *price);

/* The learning rate of each step. */
#pragma once

#include "experiments/formats/options.h"

/* For a step from 1 to `steps`, from the planned options lr, min_lr, warmup, schedule and steps. */
double moe_learning_rate(const moe_options *options, int64_t step);

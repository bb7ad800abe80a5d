/* The learning rate of each step, and which steps an evaluation or a checkpoint follows. */
#pragma once

#include "experiments/checkpoint/file.h"
#include "experiments/options/options.h"

/* For a step from 1 to `steps`, from the planned options lr, min_lr, warmup, schedule and steps. */
double moe_learning_rate(const moe_options *options, moe_rate_ramp ramp, int64_t step);

/* The ramp by which a run that has done `step` steps under `before` and `ramp` goes on under `after`. A
 * higher schedule is reached over moe_ramp_steps, and a lower one at once. */
moe_rate_ramp moe_ramp_after(const moe_options *before, moe_rate_ramp ramp, const moe_options *after,
                             int64_t step);
int64_t moe_ramp_steps(const moe_options *options);

/* By the step's number alone. A step that is kept has a checkpoint under its own name too. */
bool moe_evaluates_after(const moe_options *options, int64_t step);
bool moe_saves_after(const moe_options *options, int64_t step);
bool moe_keeps_after(const moe_options *options, int64_t step);

/* For --checkpoint-minutes. All in seconds. */
typedef struct {
    double limit;                    /* 0 for none */
    double begun;                    /* when the latest checkpoint was, or else the training */
    double step, evaluation, saving; /* how long the latest of each took */
} moe_checkpoint_timer;

/* Whether a checkpoint must be begun, for the one on the disk never to be older than the limit. */
bool moe_checkpoint_is_due(const moe_checkpoint_timer *timer, double now);

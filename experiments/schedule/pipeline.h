/* The order in which each stage takes bundles of micro-batches, and when their results cross to its
 * neighbours. Private to schedule/. */
#pragma once

#include "experiments/schedule/layout.h"

typedef enum {
    MOE_FORWARD,
    MOE_BACKWARD,
    MOE_WEIGHTS,
    MOE_RECEIVE_FORWARD,
    MOE_RECEIVE_BACKWARD
} moe_turn_kind;

typedef struct {
    moe_turn_kind kind;
    int bundle;
} moe_turn;

/* The forwards that a stage runs before its first backward. */
int moe_pipeline_lead(const moe_schedule_shape *shape, int stage);

/* The further bundles that it runs backward before one's weight gradients. */
int moe_pipeline_lag(const moe_schedule_shape *shape, int stage);

/* The caller frees them. */
moe_turn *moe_pipeline_turns(const moe_schedule_shape *shape, int stage, int *count);

/* What several cards are held against: one by itself, at its own best micro-batch. */
#pragma once

#include "experiments/rig/predict/table.h"

typedef struct {
    /* By the question's batches. If the model does not fit on one card, that card has memory enough. */
    moe_prediction alone[MOE_MOST_LISTED];
    int fewest_ranks; /* on which it fits, with any layout and --recompute; 0 if there are none */
} moe_baseline;

moe_status moe_find_baseline(const moe_question *question, moe_baseline *baseline);

const moe_prediction *moe_alone_at(const moe_baseline *baseline, int batch);

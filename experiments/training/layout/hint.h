/* A run that mostly waits says, once and early, which layout would be faster. */
#pragma once

#include "experiments/training/job.h"
#include "experiments/training/layout/choice.h"

typedef struct {
    int steps_left; /* while there are any, each step is to be traced, and read before the next is queued */
    double seconds; /* of those so far */
    char text[MOE_MESSAGE_BYTES]; /* on rank 0, what to say after the latest; else empty */
} moe_layout_hint;

moe_layout_hint moe_layout_hint_begin(const moe_job *job);

/* Before the first step, for one that would take too long to wait for; and after each. Collective. */
moe_status moe_layout_hint_foresee(moe_layout_hint *hint, const moe_job *job);
moe_status moe_layout_hint_add(moe_layout_hint *hint, const moe_job *job, const moe_page *page);

/* Writes the hint for a run of `model`, if another layout is clearly faster. */
moe_status moe_word_layout_hint(moe_layout_hint *hint, const moe_options *options,
                                const moe_model_options *model, moe_rig_figures rig, double waiting_share);

/* What would make a run with stages faster, from its own times. Each gives no sentence if it has no cause. */
#pragma once

#include "experiments/schedule/layout.h"
#include "experiments/trace/stage_times.h"
#include "experiments/training/remedy.h"

typedef struct {
    const moe_options *options; /* the run's */
    const moe_layout *layout;
    int micro_batch;
    const moe_stage_time *stages; /* of any number of steps */
} moe_staged_run;

/* These two for any number of stages. */
moe_remedy moe_advise_on_split(const moe_staged_run *run);
moe_remedy moe_advise_on_bubble(const moe_staged_run *run);

/* moe_find_remedy, for a run that may also send between stages. */
moe_remedy moe_advise_on_communication(const moe_staged_run *run, moe_communication communication);

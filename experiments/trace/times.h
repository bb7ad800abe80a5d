/* The mean times and bytes of a step, with a run's latest settings. */
#pragma once

#include "experiments/schedule/layout.h"
#include "experiments/trace/stage_times.h"

/* Means over traced steps that are spread over the time with the latest settings, after a warm-up. */
typedef struct {
    int rows, ranks; /* no rows, if no step has been traced with those settings */
    int64_t first_step, last_step;
    int64_t other_settings_until; /* as steady.h has it */
    double part_seconds[MOE_PARTS][MOE_MAX_RANKS];
    double exposed_seconds[MOE_MAX_RANKS], wait_seconds[MOE_MAX_RANKS], bubble_seconds[MOE_MAX_RANKS];
    double allreduce_bytes; /* of all ranks */
    double *bytes;          /* [ranks, ranks]: of tokens, from source to destination */
    double *stage_bytes;    /* likewise, between stages */

    moe_layout layout;                    /* all zero if there are no rows */
    int micro_batch;                      /* 0 if the trace does not say */
    moe_stage_time stages[MOE_MAX_RANKS]; /* if there are several */
} moe_trace_times;

/* Of a trace with at least one traced row. The caller frees `bytes` and `stage_bytes`, even after a failure.
 */
moe_status moe_trace_read_times(moe_trace_history *file, const char *path, int layers,
                                moe_trace_times *times);

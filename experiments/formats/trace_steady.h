/* Which of a trace's traced steps stand for the run as it now is. A resume may have changed its ranks. */
#pragma once

#include "experts/trace_history.h"

/* The traced rows from `first` up to `end`, which are all on these ranks, in groups of this size. */
typedef struct {
    int64_t first, end;
    int32_t ranks, expert_ranks;
} moe_steady_rows;

/* The longest such stretch that ends the trace, which has at least one traced row. The caller checks the two
 * counts, which are as the file has them. */
moe_status moe_find_latest_ranks(moe_trace_history *trace, moe_steady_rows *rows);

/* Leaves out the first tenth: at least two rows, but at most half. */
void moe_skip_warm_up(moe_steady_rows *rows);

/* One of `count` rows that are spread evenly from the first to the last. */
int64_t moe_spread_row(moe_steady_rows rows, int index, int count);

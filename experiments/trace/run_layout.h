/* A run's layout, on its way into a trace and out again. */
#pragma once

#include "experiments/schedule/layout.h"
#include "experiments/trace/steady.h"
#include "experts/trace/stages.h"

moe_trace_stages moe_trace_stages_of(const moe_layout *layout, int micro_batch);

/* That of the steady rows, of which there are some; checked. A trace that records none has one stage, and a
 * `micro_batch` of 0. */
moe_status moe_read_layout(moe_trace_history *trace, const char *path, const moe_steady_rows *steady,
                           int layers, moe_layout *layout, int *micro_batch);

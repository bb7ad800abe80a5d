/* Where each stage's step goes: from the ranks' costs while a run lives, or from its trace. */
#pragma once

#include "experts/trace/history.h"

typedef struct {
    double bytes;   /* of all the stage's ranks */
    double seconds; /* of one, from when both ends were ready */
} moe_stage_traffic;

/* The seconds are means over the stage's ranks, and as in moe_page. */
typedef struct {
    double part_seconds[MOE_PARTS], exposed_seconds, stage_exposed_seconds, bubble_seconds;
    moe_stage_traffic to_next, from_next; /* activations, and their gradients */
} moe_stage_time;

double moe_stage_compute_seconds(const moe_stage_time *stage);

/* Adds `weight` times a rank's cost, whose phases are not read. */
void moe_stage_times_add(moe_stage_time *stages, const moe_mesh *mesh, int rank, const moe_rank_cost *cost,
                         double weight);

/* The same for all ranks of a traced row. */
moe_status moe_stage_times_add_row(moe_stage_time *stages, const moe_mesh *mesh, moe_trace_history *trace,
                                   int64_t row, double weight);

/* Ranks' spans as a file in Chrome's JSON trace format, which Perfetto opens. See docs/formats.md. */
#pragma once

#include "experts/rank.h"

#include <stdio.h>

typedef struct {
    int64_t step;
    moe_timed_span span;
} moe_step_span;

typedef struct {
    FILE *stream;
    double origin_seconds; /* the file's time 0, on the spans' clock */
    const moe_mesh *mesh;
    bool has_events;
} moe_timeline_file;

void moe_timeline_file_begin(moe_timeline_file *file, const moe_rank *rank);
void moe_timeline_file_end(moe_timeline_file *file);

/* Adds all of a rank's spans, which are in order within each kind. */
void moe_timeline_file_add_rank(moe_timeline_file *file, int rank, const moe_step_span *spans, int count);

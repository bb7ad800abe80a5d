/* What a training command did, as text and as JSON. */
#pragma once

#include "experiments/training/job.h"

typedef struct {
    const moe_tally *tally; /* rank 0's */
    const moe_run_folder *folder;
    const moe_options *options;
    const moe_model_options *model;
    moe_run_inputs inputs;
    const char *device, *device_name, *transport;
    moe_routes_name path;
    bool shares_gpu;
    moe_model_size size;
} moe_summary;

moe_summary moe_summary_of(const moe_job *job);
void moe_summary_print(FILE *stream, const moe_summary *summary);
json_object *moe_summary_as_json(const moe_summary *summary);

/* On standard error: where the timeline is, and what a signal has left. */
void moe_say_how_it_ended(const moe_job *job);

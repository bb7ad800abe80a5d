/* What a trace says of a run's steady steps: where the time went, and where the tokens went. */
#pragma once

#include "experiments/options/options.h"
#include "experiments/schedule/layout.h"
#include "experiments/trace/stage_times.h"
#include "experts/trace/trace.h"

enum { MOE_DIGEST_STEPS = 24 };

typedef struct {
    moe_options options; /* the run's */
    bool is_on_gpus, shared_gpu;
    char device_name[MOE_HDF5_NAME_BYTES]; /* rank 0's */
    bool has_mixed_devices;
    moe_trace_shape shape; /* its latest ranks, of all stages */
    moe_layout layout;
    int micro_batch; /* as run; 0 if the trace does not say */

    /* Up to MOE_DIGEST_STEPS traced steps, spread over the time on those ranks, after a warm-up. */
    int steps;
    int64_t first_step, last_step;

    /* Medians over those steps. */
    double step_seconds;
    double part_seconds[MOE_PARTS]; /* summed over ranks */
    double busy_seconds; /* a rank's compute, and its waits for slower ranks of its group; no bubble */

    moe_stage_time stages[MOE_MAX_RANKS]; /* means over them */

    int64_t *loads;   /* [steps, layers, experts]: assignments */
    int32_t *samples; /* [steps, layers, sample_tokens, top_k]: those of the evaluation nearest each step */
} moe_trace_digest;

/* `path` is a run's folder or its trace, which may be live. moe_trace_digest_free follows it, even after a
 * failure. */
moe_status moe_trace_digest_read(const char *path, moe_trace_digest *digest);
void moe_trace_digest_free(moe_trace_digest *digest);

/* Writes a run's trace, which can be read while the run lives and after it is killed: see docs/formats.md.
 * Rows wait in memory, and reach the file twice a second. */
#pragma once

#include "experts/trace/identity.h"
#include "experts/trace/layout.h"
#include "experts/trace/stages.h"
#include "kernels/wire_args.h"
#include "runtime/hardware/nvml.h"

typedef struct {
    moe_trace_shape shape;
    moe_trace_stages stages;
    const char *config; /* the text of config.ini */
    moe_run_inputs inputs;
    const char *device, *transport;
    moe_routes_name path;
    const char *device_names; /* [ranks, MOE_HDF5_NAME_BYTES] */
    bool shares_gpu;
    moe_wire_format wire;
    int overlap;
    bool has_bf16_gradients, has_bf16_state, has_int8_products, recomputes;
    const moe_rank_links *links; /* or NULL */
    int64_t trace_every;
    bool is_of_server; /* a row is then a span of passes */

    /* If not 0, the rows up to this step are taken from the trace already at the path. */
    int64_t resumed_step;
    bool repeats_evaluation; /* but for an evaluation at that very step */
} moe_trace_options;

typedef struct {
    int64_t step;
    double loss, balance_loss, z_loss, gradient_norm, learning_rate, seconds;
    double gap_seconds;            /* of training, since the step before; NaN if this process ran none */
    const moe_rank_cost *costs;    /* of all ranks; NULL for a step that is not traced in detail */
    const int64_t *load, *dropped; /* [layers, experts] */
    const double *entropies, *layer_z_losses; /* [layers] */
} moe_trace_step;

typedef struct moe_trace moe_trace;

/* Whatever is at `path` is replaced only once the new trace is whole. */
moe_status moe_trace_create(const char *path, const moe_trace_options *options, moe_trace **trace);

/* The same on rank 0, with what the options say of devices and links filled in. Collective; all fail alike.
 */
moe_status moe_trace_create_for_ranks(const moe_rank *rank, const char *path, moe_trace_options options,
                                      moe_trace **trace);

/* Whether a process has created the trace at `path`, and has neither closed it nor ended. */
bool moe_trace_has_writer(const char *path);

moe_status moe_trace_add_step(moe_trace *trace, const moe_trace_step *step);

/* `sample` is [layers, sample_tokens, top_k] experts, or -1 for none. */
moe_status moe_trace_add_evaluation(moe_trace *trace, int64_t step, double loss, const int32_t *sample);

/* A reading of each rank's GPU. */
moe_status moe_trace_add_health(moe_trace *trace, int64_t step, const moe_gpu_reading *readings);

/* Makes all rows so far survive a kill; or, for the second, a power cut. */
moe_status moe_trace_flush(moe_trace *trace);
moe_status moe_trace_sync(moe_trace *trace);

/* Flushes, and leaves a file that opens without SWMR. Closing NULL does nothing.
 * Gives `status`, that of the work before, unless that is MOE_OK and closing fails. */
moe_status moe_trace_close(moe_trace *trace, moe_status status);

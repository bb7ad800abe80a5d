#include "experts/trace/trace.h"

#include "experts/trace/history.h"
#include "runtime/exchange/backends.h"
#include "runtime/version.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static const double flush_every_seconds = 0.5;
enum { PENDING_BYTES = 1 << 18 }; /* for each series, or one row if that is more */

/* Rows that have not reached the file. */
typedef struct {
    char *rows;
    size_t row_bytes;
    int count, capacity;
} pending_rows;

struct moe_trace {
    moe_hdf5_file *file;
    int lock;              /* a descriptor of that file, or -1 */
    moe_trace_shape shape; /* with the most ranks that the run has ever had */
    int ranks;
    moe_mesh mesh; /* all zero if the options had none */
    moe_hdf5_dataset series[MOE_SERIES_COUNT];
    pending_rows pending[MOE_SERIES_COUNT];
    bool is_full; /* some series has no room for another pending row */
    double flushed_seconds;
};

static moe_status write_attributes(moe_hdf5_file *file, const moe_trace_options *options, int32_t shared_gpu)
{
    const moe_versions versions = moe_library_versions();
    const char *const texts[][2] = {
        {"config", options->config},
        {"moerig_version", MOE_VERSION},
        {"hdf5_version", moe_hdf5_version()},
        {"mpi_version", versions.mpi},
        {"nccl_version", versions.nccl},
        {"cuda_version", versions.cuda.toolkit},
        {"cuda_driver_version", versions.cuda.driver},
        {"device", options->device},
        {"transport", options->transport},
        {"path", options->path.text},
        {"wire", moe_wire_name(options->wire)},
    };
    for (size_t index = 0; index < sizeof texts / sizeof *texts; index++)
        if (texts[index][1][0])
            MOE_TRY(moe_hdf5_set_text(file, "/", texts[index][0], texts[index][1]));
    const moe_trace_shape *shape = &options->shape;
    MOE_TRY(moe_hdf5_set_list(file, "/", "device_names", MOE_HDF5_NAME, options->device_names, shape->ranks));
    MOE_TRY(moe_hdf5_set_number(file, "/", "ranks", MOE_HDF5_INT32, &shape->ranks));
    MOE_TRY(moe_hdf5_set_number(file, "/", "expert_ranks", MOE_HDF5_INT32, &shape->expert_ranks));
    MOE_TRY(moe_hdf5_set_number(file, "/", "overlap", MOE_HDF5_INT32, &options->overlap));
    MOE_TRY(moe_hdf5_set_number(file, "/", "bf16_gradients", MOE_HDF5_INT32,
                                &(int32_t){options->has_bf16_gradients}));
    MOE_TRY(
        moe_hdf5_set_number(file, "/", "bf16_state", MOE_HDF5_INT32, &(int32_t){options->has_bf16_state}));
    MOE_TRY(moe_hdf5_set_number(file, "/", "int8_products", MOE_HDF5_INT32,
                                &(int32_t){options->has_int8_products}));
    MOE_TRY(moe_hdf5_set_number(file, "/", "recompute", MOE_HDF5_INT32, &(int32_t){options->recomputes}));
    MOE_TRY(moe_hdf5_set_number(file, "/", "trace_every", MOE_HDF5_INT64, &options->trace_every));
    if (options->is_of_server)
        MOE_TRY(moe_hdf5_set_number(file, "/", "server", MOE_HDF5_INT32, &(int32_t){1}));
    return moe_hdf5_set_number(file, "/", "shared_gpu", MOE_HDF5_INT32, &shared_gpu);
}

/* A resumed run may change what it sends and computes; earlier rows' bytes and times are then another's. */
static moe_status write_wire_first_step(moe_hdf5_file *file, const moe_trace_options *options,
                                        const moe_trace_history *history)
{
    int64_t step = options->resumed_step + 1;
    if (history->file && history->wire == options->wire && history->overlap == options->overlap &&
        history->has_bf16_gradients == options->has_bf16_gradients &&
        history->has_bf16_state == options->has_bf16_state &&
        history->has_int8_products == options->has_int8_products &&
        history->recomputes == options->recomputes && history->wire_first_step < step)
        step = history->wire_first_step;
    return moe_hdf5_set_number(file, "/", "wire_first_step", MOE_HDF5_INT64, &step);
}

static moe_status allocate_pending(moe_trace *trace)
{
    for (moe_series series = 0; series < MOE_SERIES_COUNT; series++) {
        pending_rows *pending = &trace->pending[series];
        pending->row_bytes = moe_series_row_bytes(series, trace->shape);
        pending->capacity = (int)(PENDING_BYTES / pending->row_bytes) + 1;
        pending->rows = malloc((size_t)pending->capacity * pending->row_bytes);
        if (!pending->rows)
            return MOE_FAIL("out of host memory for the trace");
    }
    return MOE_OK;
}

static moe_status create_file(moe_trace *trace, const char *path, const moe_trace_options *options,
                              moe_trace_history *history)
{
    if (options->resumed_step > 0)
        MOE_TRY(moe_trace_history_open(history, path, options->shape, options->resumed_step,
                                       options->resumed_step - options->repeats_evaluation));
    if (history->ranks > trace->shape.ranks)
        trace->shape.ranks = history->ranks;
    MOE_TRY(allocate_pending(trace));
    MOE_TRY(moe_hdf5_create(path, &moe_trace_format, &trace->file));
    MOE_TRY(write_attributes(trace->file, options, options->shares_gpu || history->shared_gpu));
    MOE_TRY(moe_trace_stages_write(trace->file, &options->stages));
    MOE_TRY(write_wire_first_step(trace->file, options, history));
    MOE_TRY(moe_trace_identity_write(trace->file, &options->inputs, &history->identity,
                                     options->resumed_step + 1));
    MOE_TRY(moe_trace_lay_out(trace->file, trace->shape, options->links, trace->series));
    MOE_TRY(moe_trace_history_copy(history, trace->series));
    MOE_TRY(moe_hdf5_publish(trace->file));
    /* A record lock, since HDF5's readers take flock's. It only informs, so a file system may lack it. */
    trace->lock = open(path, O_RDONLY | O_CLOEXEC);
    fcntl(trace->lock, F_OFD_SETLK, &(struct flock){.l_type = F_RDLCK});
    return MOE_OK;
}

bool moe_trace_has_writer(const char *path)
{
    struct flock found = {.l_type = F_WRLCK};
    const int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0)
        return false;
    const bool is_locked = fcntl(file, F_OFD_GETLK, &found) == 0 && found.l_type != F_UNLCK;
    close(file);
    return is_locked;
}

moe_status moe_trace_create(const char *path, const moe_trace_options *options, moe_trace **trace)
{
    *trace = calloc(1, sizeof **trace);
    if (!*trace)
        return MOE_FAIL("out of host memory for the trace");
    (*trace)->lock = -1;
    (*trace)->shape = options->shape;
    (*trace)->ranks = options->shape.ranks;
    (*trace)->mesh = options->stages.mesh;

    moe_trace_history history = {0};
    moe_status status = create_file(*trace, path, options, &history);
    moe_trace_history_close(&history);
    if (status == MOE_BAD_INPUT && options->resumed_step > 0)
        moe_set_error("%s; move that trace away to resume without its rows", moe_error_message());
    if (status != MOE_OK) {
        moe_trace_close(*trace, status);
        *trace = NULL;
    }
    return status;
}

moe_status moe_trace_create_for_ranks(const moe_rank *rank, const char *path, moe_trace_options options,
                                      moe_trace **trace)
{
    char name[MOE_HDF5_NAME_BYTES] = {0}, names[MOE_MAX_RANKS][MOE_HDF5_NAME_BYTES];
    snprintf(name, sizeof name, "%s", rank->device->name);
    MOE_TRY(moe_world_gather(rank->world, MOE_TEAM_ALL, name, sizeof name, names));
    moe_rank_links links;
    MOE_TRY(moe_rank_links_gather(rank->world, rank->device, &links));
    options.device = moe_device_kind_name(rank->device->kind);
    options.transport = moe_exchange_transport_name(rank->exchange);
    options.path = moe_name_routes(moe_exchange_routes(rank->exchange));
    options.device_names = names[0];
    options.shares_gpu = moe_exchange_shares_gpu(rank->exchange);
    options.links = &links;
    return moe_world_agree(rank->world,
                           rank->world->rank == 0 ? moe_trace_create(path, &options, trace) : MOE_OK);
}

static moe_status write_pending(moe_trace *trace, bool holding_steps)
{
    bool has_written = false;
    for (moe_series series = 0; series < MOE_SERIES_COUNT; series++) {
        pending_rows *pending = &trace->pending[series];
        moe_hdf5_dataset *dataset = &trace->series[series];
        if (pending->count == 0 || moe_series_holds_steps(series) != holding_steps)
            continue;
        MOE_TRY(moe_hdf5_write(dataset, moe_hdf5_rows(dataset, dataset->shape[0], pending->count),
                               pending->rows));
        pending->count = 0;
        has_written = true;
    }
    return has_written ? moe_hdf5_flush(trace->file) : MOE_OK;
}

/* The step numbers go last, so that a row with a number is whole even if the disk has filled. */
moe_status moe_trace_flush(moe_trace *trace)
{
    MOE_TRY(write_pending(trace, false));
    MOE_TRY(write_pending(trace, true));
    trace->is_full = false;
    trace->flushed_seconds = moe_seconds();
    return MOE_OK;
}

moe_status moe_trace_sync(moe_trace *trace)
{
    MOE_TRY(moe_trace_flush(trace));
    return moe_hdf5_sync(trace->file);
}

static moe_status flush_if_due(moe_trace *trace)
{
    bool is_due = trace->is_full || moe_seconds() - trace->flushed_seconds >= flush_every_seconds;
    return is_due ? moe_trace_flush(trace) : MOE_OK;
}

/* A new row of zeros. */
static void *add_row(moe_trace *trace, moe_series series)
{
    pending_rows *pending = &trace->pending[series];
    char *row = pending->rows + (size_t)pending->count++ * pending->row_bytes;
    trace->is_full |= pending->count == pending->capacity;
    return memset(row, 0, pending->row_bytes);
}

static void copy_row(moe_trace *trace, moe_series series, const void *values)
{
    memcpy(add_row(trace, series), values, trace->pending[series].row_bytes);
}

static void add_exchanges(moe_trace *trace, const moe_rank_cost *costs)
{
    int64_t *bytes = add_row(trace, MOE_SERIES_BYTES);
    double *seconds = add_row(trace, MOE_SERIES_COMM_SECONDS);
    double *wait_seconds = add_row(trace, MOE_SERIES_WAIT_SECONDS);
    const size_t stride = (size_t)trace->shape.ranks;
    for (int rank = 0; rank < trace->ranks; rank++)
        for (int layer = 0; layer < trace->shape.layers; layer++)
            for (int phase = 0; phase < MOE_PHASES; phase++) {
                const moe_phase_cost *cost = moe_phase_cost_of(moe_rank_cost_of(costs, rank), layer, phase);
                size_t index = ((size_t)layer * MOE_PHASES + (size_t)phase) * stride + (size_t)rank;
                seconds[index] = cost->seconds;
                wait_seconds[index] = cost->wait_seconds;
                memcpy(&bytes[index * stride], cost->bytes_to, (size_t)trace->ranks * sizeof *bytes);
            }
}

static void add_rank_totals(moe_trace *trace, const moe_rank_cost *costs)
{
    double *exposed_seconds = add_row(trace, MOE_SERIES_EXPOSED_SECONDS);
    int64_t *allreduce_bytes = add_row(trace, MOE_SERIES_ALLREDUCE_BYTES);
    double *allreduce_seconds = add_row(trace, MOE_SERIES_ALLREDUCE_SECONDS);
    double *part_seconds = add_row(trace, MOE_SERIES_PART_SECONDS);
    for (int rank = 0; rank < trace->ranks; rank++) {
        const moe_rank_cost *cost = moe_rank_cost_of(costs, rank);
        exposed_seconds[rank] = cost->exposed_seconds;
        allreduce_bytes[rank] = cost->allreduce_bytes;
        allreduce_seconds[rank] = cost->allreduce_seconds;
        for (int part = 0; part < MOE_PARTS; part++)
            part_seconds[part * trace->shape.ranks + rank] = cost->part_seconds[part];
    }
}

static void add_stages(moe_trace *trace, const moe_rank_cost *costs)
{
    double *bubble_seconds = add_row(trace, MOE_SERIES_BUBBLE_SECONDS);
    double *exposed_seconds = add_row(trace, MOE_SERIES_STAGE_EXPOSED_SECONDS);
    int64_t *bytes = add_row(trace, MOE_SERIES_STAGE_BYTES);
    double *seconds = add_row(trace, MOE_SERIES_STAGE_SECONDS);
    for (int rank = 0; rank < trace->mesh.ranks; rank++) {
        const moe_rank_cost *cost = moe_rank_cost_of(costs, rank);
        bubble_seconds[rank] = cost->bubble_seconds;
        exposed_seconds[rank] = cost->stage_exposed_seconds;
        for (moe_channel channel = MOE_FROM_PREVIOUS; channel < MOE_CHANNELS; channel++) {
            const int other = moe_mesh_neighbour(&trace->mesh, rank, channel);
            if (other >= 0 && moe_channel_sends(channel))
                bytes[rank * trace->shape.ranks + other] = cost->sent_bytes[channel];
            else if (other >= 0)
                seconds[other * trace->shape.ranks + rank] = cost->channel_seconds[channel];
        }
    }
}

static void add_routers(moe_trace *trace, const moe_trace_step *step)
{
    copy_row(trace, MOE_SERIES_ROUTER_STEP, &step->step);
    copy_row(trace, MOE_SERIES_ENTROPY, step->entropies);
    copy_row(trace, MOE_SERIES_LAYER_Z_LOSS, step->layer_z_losses);
    int32_t *dead = add_row(trace, MOE_SERIES_DEAD_EXPERTS);
    const moe_trace_shape shape = trace->shape;
    for (int index = 0; index < shape.layers * shape.experts; index++)
        dead[index / shape.experts] +=
            step->load[index] == 0 && !moe_is_dense_layer(shape.dense, index / shape.experts);
}

moe_status moe_trace_add_step(moe_trace *trace, const moe_trace_step *step)
{
    if (trace->is_full) /* after a failed flush */
        MOE_TRY(moe_trace_flush(trace));
    copy_row(trace, MOE_SERIES_TRAIN_STEP, &step->step);
    copy_row(trace, MOE_SERIES_LOSS, &step->loss);
    copy_row(trace, MOE_SERIES_BALANCE_LOSS, &step->balance_loss);
    copy_row(trace, MOE_SERIES_Z_LOSS, &step->z_loss);
    copy_row(trace, MOE_SERIES_GRADIENT_NORM, &step->gradient_norm);
    copy_row(trace, MOE_SERIES_LEARNING_RATE, &step->learning_rate);
    copy_row(trace, MOE_SERIES_STEP_SECONDS, &step->seconds);
    copy_row(trace, MOE_SERIES_GAP_SECONDS, &step->gap_seconds);
    if (step->costs) {
        copy_row(trace, MOE_SERIES_LOAD_STEP, &step->step);
        copy_row(trace, MOE_SERIES_COMM_STEP, &step->step);
        copy_row(trace, MOE_SERIES_COMPUTE_STEP, &step->step);
        copy_row(trace, MOE_SERIES_TOKENS, step->load);
        copy_row(trace, MOE_SERIES_DROPPED, step->dropped);
        add_routers(trace, step);
        copy_row(trace, MOE_SERIES_RANKS, &trace->ranks);
        copy_row(trace, MOE_SERIES_EXPERT_RANKS, &trace->shape.expert_ranks);
        add_exchanges(trace, step->costs);
        add_rank_totals(trace, step->costs);
        add_stages(trace, step->costs);
    }
    return flush_if_due(trace);
}

moe_status moe_trace_add_evaluation(moe_trace *trace, int64_t step, double loss, const int32_t *sample)
{
    if (trace->is_full)
        MOE_TRY(moe_trace_flush(trace));
    int64_t index =
        trace->series[MOE_SERIES_EVALUATION].shape[0] + trace->pending[MOE_SERIES_EVALUATION].count;
    copy_row(trace, MOE_SERIES_EVALUATION, &index);
    copy_row(trace, MOE_SERIES_EVAL_STEP, &step);
    copy_row(trace, MOE_SERIES_EVAL_LOSS, &loss);
    copy_row(trace, MOE_SERIES_SAMPLE, sample);
    return flush_if_due(trace);
}

moe_status moe_trace_add_health(moe_trace *trace, int64_t step, const moe_gpu_reading *readings)
{
    if (trace->is_full)
        MOE_TRY(moe_trace_flush(trace));
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    copy_row(trace, MOE_SERIES_HEALTH_STEP, &step);
    copy_row(trace, MOE_SERIES_HEALTH_TIME, &(double){(double)now.tv_sec + 1e-9 * (double)now.tv_nsec});
    double *celsius = add_row(trace, MOE_SERIES_TEMPERATURE), *watts = add_row(trace, MOE_SERIES_POWER);
    double *sm_megahertz = add_row(trace, MOE_SERIES_SM_CLOCK);
    double *memory_megahertz = add_row(trace, MOE_SERIES_MEMORY_CLOCK);
    double *replays = add_row(trace, MOE_SERIES_REPLAYS), *throttle = add_row(trace, MOE_SERIES_THROTTLE);
    double *generation = add_row(trace, MOE_SERIES_PCIE_GENERATION);
    double *width = add_row(trace, MOE_SERIES_PCIE_WIDTH);
    for (int rank = 0; rank < trace->ranks; rank++) {
        celsius[rank] = readings[rank].celsius;
        watts[rank] = readings[rank].watts;
        sm_megahertz[rank] = readings[rank].sm_megahertz;
        memory_megahertz[rank] = readings[rank].memory_megahertz;
        replays[rank] = readings[rank].replays;
        throttle[rank] = readings[rank].throttle;
        generation[rank] = readings[rank].generation;
        width[rank] = readings[rank].width;
    }
    return flush_if_due(trace);
}

moe_status moe_trace_close(moe_trace *trace, moe_status status)
{
    if (!trace)
        return status;
    char message[MOE_MESSAGE_BYTES];
    snprintf(message, sizeof message, "%s", moe_error_message());
    moe_status closed = moe_trace_flush(trace);
    for (moe_series series = 0; series < MOE_SERIES_COUNT; series++) {
        closed = moe_hdf5_close_dataset(&trace->series[series], closed);
        free(trace->pending[series].rows);
    }
    closed = moe_hdf5_close(trace->file, closed);
    if (trace->lock >= 0) {
        fcntl(trace->lock, F_OFD_SETLK, &(struct flock){.l_type = F_UNLCK}); /* for forked children too */
        close(trace->lock);
    }
    free(trace);
    if (status != MOE_OK)
        moe_set_error("%s", message);
    return status != MOE_OK ? status : closed;
}

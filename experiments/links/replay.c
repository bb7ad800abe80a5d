#include "experiments/links/replay.h"

#include "experiments/formats/folders.h"
#include "experiments/formats/foreign_file.h"
#include "experts/trace_layout.h"

#include <limits.h>
#include <stdlib.h>
#include <sys/param.h>

enum { MOST_STEPS = 16 };
static const int64_t MOST_BYTES = 1LL << 50;

typedef struct {
    moe_hdf5_file *file;
    moe_hdf5_dataset steps, ranks, bytes;
} trace_reader;

static size_t step_entries(const moe_replay *replay)
{
    return (size_t)replay->layers * MOE_PHASES * replay->stride * replay->stride;
}

static bool sends_tokens(const moe_replay *replay)
{
    const size_t pairs = (size_t)replay->stride * replay->stride;
    for (size_t index = 0; index < replay->steps * step_entries(replay); index++)
        if (index / pairs % MOE_PHASES == MOE_PHASE_DISPATCH && replay->bytes[index] > 0)
            return true;
    return false;
}

/* Spread evenly over the run. A resumed run may have had other ranks or another wire; the latest counts. */
static moe_status read_steps(trace_reader *trace, int64_t rows, moe_replay *replay)
{
    const int wanted = (int)MIN(rows, MOST_STEPS);
    int64_t wire_first_step = 1;
    if (moe_hdf5_get_number(trace->file, "/", "wire_first_step", MOE_HDF5_INT64, &wire_first_step) != MOE_OK)
        wire_first_step = 1; /* a trace need not have it */
    replay->bytes = calloc(wanted * step_entries(replay), sizeof *replay->bytes);
    if (!replay->bytes)
        return MOE_FAIL("out of host memory");
    for (int index = 0; index < wanted; index++) {
        const int64_t row = rows - 1 - index * rows / wanted;
        int32_t ranks = 0;
        int64_t step = 0;
        MOE_TRY(moe_hdf5_read(&trace->steps, moe_hdf5_rows(&trace->steps, row, 1), &step));
        MOE_TRY(moe_hdf5_read(&trace->ranks, moe_hdf5_rows(&trace->ranks, row, 1), &ranks));
        replay->ranks = index == 0 ? ranks : replay->ranks;
        if (ranks == replay->ranks && (index == 0 || step >= wire_first_step))
            MOE_TRY(moe_hdf5_read(&trace->bytes, moe_hdf5_rows(&trace->bytes, row, 1),
                                  replay->bytes + replay->steps++ * step_entries(replay)));
    }
    return MOE_OK;
}

static moe_status read_trace(trace_reader *trace, const char *path, moe_replay *replay)
{
    MOE_TRY(moe_result_file_open(path, &moe_trace_format, &trace->file));
    MOE_TRY(moe_hdf5_get_text(trace->file, "/", "config", &replay->config));
    MOE_TRY(moe_hdf5_open_dataset(trace->file, "/comm/step", MOE_HDF5_INT64, &trace->steps));
    MOE_TRY(moe_hdf5_open_dataset(trace->file, "/comm/ranks", MOE_HDF5_INT32, &trace->ranks));
    MOE_TRY(moe_hdf5_open_dataset(trace->file, "/comm/bytes", MOE_HDF5_INT64, &trace->bytes));
    const int64_t *shape = trace->bytes.shape;
    const int64_t rows = MIN(shape[0], MIN(trace->steps.shape[0], trace->ranks.shape[0]));
    if (trace->bytes.dimensions != 5 || trace->steps.dimensions != 1 || trace->ranks.dimensions != 1 ||
        shape[1] < 1 || shape[1] > SHRT_MAX || shape[2] != MOE_PHASES || shape[3] < 1 ||
        shape[3] > MOE_MAX_RANKS || shape[4] != shape[3])
        return MOE_REFUSE("%s is damaged: /comm has the wrong shape", path);
    if (rows == 0)
        return MOE_REFUSE("%s holds no traced step to replay; train for longer, or lower --trace-every",
                          path);
    replay->layers = (int)shape[1];
    replay->stride = (int)shape[3];
    MOE_TRY(read_steps(trace, rows, replay));
    for (size_t index = 0; index < replay->steps * step_entries(replay); index++)
        if (replay->bytes[index] > MOST_BYTES)
            return MOE_REFUSE("%s is damaged: /comm/bytes holds an impossible size", path);
    if (replay->ranks < 2 || replay->ranks > replay->stride || !sends_tokens(replay))
        return MOE_REFUSE(
            "the run in %s sent no token between ranks, so there is nothing to replay; give a run "
            "whose experts were spread over several ranks",
            path);
    return MOE_OK;
}

moe_status moe_replay_read(const char *run, moe_replay *replay)
{
    *replay = (moe_replay){.passes = 1};
    char path[PATH_MAX];
    moe_file_or_inside(run, "trace.h5", path);
    trace_reader trace = {0};
    moe_status status = read_trace(&trace, path, replay);
    status = moe_hdf5_close_dataset(&trace.steps, status);
    status = moe_hdf5_close_dataset(&trace.ranks, status);
    status = moe_hdf5_close_dataset(&trace.bytes, status);
    return moe_hdf5_close(trace.file, status);
}

void moe_replay_free(moe_replay *replay)
{
    free(replay->config);
    free(replay->bytes);
    *replay = (moe_replay){0};
}

void moe_replay_pair_bytes(const moe_replay *replay, int step, int layer, int phase, moe_pair_bytes *pairs)
{
    const size_t stride = replay->stride;
    const int64_t *bytes =
        replay->bytes + step * step_entries(replay) + ((size_t)layer * MOE_PHASES + phase) * stride * stride;
    for (int source = 0; source < replay->ranks; source++)
        for (int destination = 0; destination < replay->ranks; destination++)
            pairs->bytes[source][destination] =
                (MAX(bytes[source * stride + destination], 0) / replay->passes + 3) / 4 * 4;
}

#include "experiments/trace/times.h"

#include "experiments/support/memory.h"
#include "experiments/trace/run_layout.h"

#include <stdlib.h>
#include <sys/param.h>

enum { MOST_TIMED_ROWS = 256, TIMED_VALUES = 1 << 23 };

/* `room` holds a row of /comm/bytes. The file's rank dimensions may be larger than the latest ranks. */
static moe_status add_times(moe_trace_history *file, int64_t row, int exchanges, void *room,
                            moe_trace_times *times)
{
    const int stride = file->ranks, ranks = times->ranks;
    const double *seconds = room;
    const int64_t *bytes = room;
    MOE_TRY(moe_read_row(file, MOE_SERIES_PART_SECONDS, row, room));
    for (int part = 0; part < MOE_PARTS; part++)
        for (int rank = 0; rank < ranks; rank++)
            times->part_seconds[part][rank] += seconds[part * stride + rank] / times->rows;
    MOE_TRY(moe_read_row(file, MOE_SERIES_EXPOSED_SECONDS, row, room));
    for (int rank = 0; rank < ranks; rank++)
        times->exposed_seconds[rank] += seconds[rank] / times->rows;
    MOE_TRY(moe_read_row(file, MOE_SERIES_WAIT_SECONDS, row, room));
    for (int exchange = 0; exchange < exchanges; exchange++)
        for (int rank = 0; rank < ranks; rank++)
            times->wait_seconds[rank] += seconds[exchange * stride + rank] / times->rows;
    MOE_TRY(moe_read_row(file, MOE_SERIES_ALLREDUCE_BYTES, row, room));
    for (int rank = 0; rank < ranks; rank++)
        times->allreduce_bytes += (double)bytes[rank] / times->rows;
    MOE_TRY(moe_read_row(file, MOE_SERIES_BYTES, row, room));
    for (int exchange = 0; exchange < exchanges; exchange++)
        for (int source = 0; source < ranks; source++)
            for (int destination = 0; destination < ranks; destination++)
                times->bytes[source * ranks + destination] +=
                    (double)bytes[(exchange * stride + source) * stride + destination] / times->rows;
    return moe_read_row(file, MOE_SERIES_COMM_STEP, row, &times->last_step);
}

static moe_status add_stages(moe_trace_history *file, int64_t row, void *room, moe_trace_times *times)
{
    const double *seconds = room;
    const int64_t *bytes = room;
    MOE_TRY(moe_read_row(file, MOE_SERIES_BUBBLE_SECONDS, row, room));
    for (int rank = 0; rank < times->ranks; rank++)
        times->bubble_seconds[rank] += seconds[rank] / times->rows;
    MOE_TRY(moe_read_row(file, MOE_SERIES_STAGE_BYTES, row, room));
    for (int source = 0; source < times->ranks; source++)
        for (int destination = 0; destination < times->ranks; destination++)
            times->stage_bytes[source * times->ranks + destination] +=
                (double)bytes[source * file->ranks + destination] / times->rows;
    return moe_stage_times_add_row(times->stages, &times->layout.mesh, file, row, 1.0 / times->rows);
}

moe_status moe_trace_read_times(moe_trace_history *file, const char *path, int layers, moe_trace_times *times)
{
    moe_steady_rows steady;
    MOE_TRY(moe_find_steady_rows(file, path, &steady));
    times->ranks = steady.ranks;
    if (times->ranks < 1 || times->ranks > file->ranks)
        return MOE_REFUSE("%s is damaged: a step had %d of its %d ranks", path, times->ranks, file->ranks);
    times->other_settings_until = steady.other_settings_until;
    if (steady.first < steady.end)
        MOE_TRY(moe_read_layout(file, path, &steady, layers, &times->layout, &times->micro_batch));
    moe_skip_warm_up(&steady);

    const int exchanges = layers * MOE_PHASES;
    const int64_t values = (int64_t)exchanges * file->ranks * file->ranks + (int64_t)MOE_PARTS * file->ranks;
    times->rows = (int)MIN(steady.end - steady.first, MIN(MOST_TIMED_ROWS, 1 + TIMED_VALUES / values));
    times->bytes = moe_allocate((size_t)times->ranks * times->ranks, sizeof *times->bytes);
    times->stage_bytes = moe_allocate((size_t)times->ranks * times->ranks, sizeof *times->stage_bytes);
    void *room = moe_allocate((size_t)values, sizeof(double));
    moe_status status = MOE_OK;
    for (int index = 0; index < times->rows && status == MOE_OK; index++) {
        const int64_t row = moe_spread_row(steady, index, times->rows);
        status = add_times(file, row, exchanges, room, times);
        if (status == MOE_OK && times->layout.mesh.stages > 1)
            status = add_stages(file, row, room, times);
        times->first_step = index == 0 ? times->last_step : times->first_step;
    }
    free(room);
    return status;
}

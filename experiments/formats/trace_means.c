/* The means that a moe_trace_curves has of a trace's large datasets: of the experts' load, and of the times.
 */
#include "experiments/formats/trace_reading.h"

#include <math.h>
#include <stdlib.h>
#include <sys/param.h>

enum { MOST_COLUMNS = 100, RECENT_ROWS = 100, MOST_TIMED_ROWS = 256 };
enum { BLOCK_ROWS = 256, BLOCK_VALUES = 1 << 17, CHUNK_VALUES = 512, TIMED_VALUES = 1 << 23 };

typedef struct {
    moe_trace_history *file;
    moe_trace_load *load;
    int layers, experts;
    int64_t rows, block_rows;
    int64_t steps[BLOCK_ROWS], *computed, *dropped; /* of a block */
    moe_curve_maker imbalance, drops;
    int64_t stretches_each; /* in a column */
} load_reader;

static void add_to_history(load_reader *reader, int64_t row, int64_t step, const int64_t *computed,
                           const int64_t *dropped)
{
    moe_trace_load *load = reader->load;
    const int64_t column = row / reader->drops.curve->rows_each / reader->stretches_each;
    double imbalance = 0, all = 0, all_dropped = 0;
    for (int layer = 0; layer < reader->layers; layer++) {
        double total = 0, most = 0;
        for (int index = layer * reader->experts; index < (layer + 1) * reader->experts; index++) {
            const double routed = (double)computed[index] + (double)dropped[index];
            total += routed;
            most = MAX(most, routed);
            all_dropped += (double)dropped[index];
            load->shares[(int64_t)index * load->columns + column] += (float)routed;
        }
        imbalance += most * reader->experts / total - 1;
        all += total;
    }
    load->last_steps[column] = step;
    load->has_drops |= all_dropped > 0;
    moe_curve_add(&reader->imbalance, row, step, imbalance / reader->layers);
    moe_curve_add(&reader->drops, row, step, 100 * all_dropped / all);
}

static void add_to_recent(load_reader *reader, const int64_t *computed, const int64_t *dropped)
{
    for (int index = 0; index < reader->layers * reader->experts; index++) {
        reader->load->recent[index] += (double)computed[index] + (double)dropped[index];
        reader->load->dropped[index / reader->experts] += (double)dropped[index];
    }
}

static moe_status read_span(load_reader *reader, int64_t first, int64_t end, bool is_recent)
{
    moe_hdf5_dataset *series = reader->file->series;
    const int64_t values = (int64_t)reader->layers * reader->experts;
    for (; first < end; first += reader->block_rows) {
        const int64_t count = MIN(reader->block_rows, end - first);
        MOE_TRY(moe_read_rows(&series[MOE_SERIES_LOAD_STEP], first, count, reader->steps));
        MOE_TRY(moe_read_rows(&series[MOE_SERIES_TOKENS], first, count, reader->computed));
        MOE_TRY(moe_read_rows(&series[MOE_SERIES_DROPPED], first, count, reader->dropped));
        for (int64_t row = 0; row < count; row++) {
            const int64_t *computed = reader->computed + row * values;
            const int64_t *dropped = reader->dropped + row * values;
            if (is_recent)
                add_to_recent(reader, computed, dropped);
            else
                add_to_history(reader, first + row, reader->steps[row], computed, dropped);
        }
    }
    return MOE_OK;
}

static void turn_sums_to_means(moe_trace_load *load, int layers, int experts)
{
    for (int layer = 0; layer < layers; layer++) {
        load->dropped[layer] /= load->recent_rows;
        for (int expert = 0; expert < experts; expert++)
            load->recent[layer * experts + expert] /= load->recent_rows;
        for (int column = 0; column < load->columns; column++) {
            float *shares = load->shares + (int64_t)layer * experts * load->columns + column, total = 0;
            for (int64_t expert = 0; expert < experts; expert++)
                total += shares[expert * load->columns];
            for (int64_t expert = 0; expert < experts; expert++)
                shares[expert * load->columns] /= total;
        }
    }
}

static moe_status read_load(load_reader *reader, moe_trace_budget budget)
{
    const int64_t values = (int64_t)reader->layers * reader->experts, rows = reader->rows;
    const int64_t each = reader->drops.curve->rows_each;
    const int64_t affordable = (int64_t)budget.load_reads * CHUNK_VALUES / MAX(values, CHUNK_VALUES / 2);
    const int64_t taken = MIN(each, MAX(1, affordable / budget.stretches));
    reader->load->is_sampled = taken < each;
    if (!reader->load->is_sampled)
        MOE_TRY(read_span(reader, 0, rows, false));
    for (int64_t first = 0; reader->load->is_sampled && first < rows; first += each) {
        const int64_t end = MIN(first + each, rows);
        MOE_TRY(read_span(reader, MAX(first, end - taken), end, false));
    }
    MOE_TRY(moe_read_rows(&reader->file->series[MOE_SERIES_TRAIN_STEP], 0,
                          MIN(1, reader->file->rows[MOE_EACH_STEP]), &reader->load->first_step));
    reader->load->first_step = MAX(0, reader->load->first_step - 1);
    reader->load->recent_rows = (int)MIN(RECENT_ROWS, rows);
    MOE_TRY(read_span(reader, rows - reader->load->recent_rows, rows, true));
    turn_sums_to_means(reader->load, reader->layers, reader->experts);
    return MOE_OK;
}

moe_status moe_trace_read_load(moe_trace_history *file, moe_trace_budget budget, moe_trace_curves *trace)
{
    moe_trace_load *load = &trace->load;
    const int64_t values = (int64_t)trace->options.layers * trace->options.experts;
    load_reader reader = {.file = file,
                          .load = load,
                          .layers = trace->options.layers,
                          .experts = trace->options.experts,
                          .rows = file->rows[MOE_EACH_TRACED_STEP],
                          .block_rows = MIN(BLOCK_ROWS, MAX(1, BLOCK_VALUES / values))};
    moe_trace_curve *curves = trace->curves;
    MOE_TRY(moe_curve_begin(&reader.imbalance, &curves[MOE_CURVE_IMBALANCE], reader.rows, budget.stretches));
    MOE_TRY(
        moe_curve_begin(&reader.drops, &curves[MOE_CURVE_DROPPED_PERCENT], reader.rows, budget.stretches));
    const int64_t each = reader.drops.curve->rows_each, stretches = (reader.rows + each - 1) / each;
    const int64_t columns = MIN(MOST_COLUMNS, MAX(1, budget.load_cells / values));
    reader.stretches_each = (stretches + columns - 1) / columns;
    load->columns = (int)((stretches + reader.stretches_each - 1) / reader.stretches_each);

    load->last_steps = calloc((size_t)load->columns, sizeof *load->last_steps);
    load->shares = calloc((size_t)(values * load->columns), sizeof *load->shares);
    load->recent = calloc((size_t)values, sizeof *load->recent);
    load->dropped = calloc((size_t)reader.layers, sizeof *load->dropped);
    reader.computed = calloc((size_t)(values * reader.block_rows), sizeof *reader.computed);
    reader.dropped = calloc((size_t)(values * reader.block_rows), sizeof *reader.dropped);
    const moe_status status =
        load->last_steps && load->shares && load->recent && load->dropped && reader.computed && reader.dropped
            ? read_load(&reader, budget)
            : MOE_FAIL("out of memory for the trace");
    free(reader.computed);
    free(reader.dropped);
    return status;
}

/* Finds the first of the traced rows that, like the last, are on the latest number of ranks. */
static moe_status find_latest_ranks(moe_trace_history *file, moe_trace_times *times, int64_t *first)
{
    int32_t ranks[BLOCK_ROWS];
    *first = file->rows[MOE_EACH_TRACED_STEP];
    MOE_TRY(moe_read_rows(&file->series[MOE_SERIES_RANKS], *first - 1, 1, &times->ranks));
    while (*first > 0) {
        const int64_t start = MAX(0, *first - BLOCK_ROWS);
        MOE_TRY(moe_read_rows(&file->series[MOE_SERIES_RANKS], start, *first - start, ranks));
        for (; *first > start; --*first)
            if (ranks[*first - 1 - start] != times->ranks)
                return moe_read_rows(&file->series[MOE_SERIES_COMM_STEP], *first - 1, 1,
                                     &times->other_ranks_until);
    }
    return MOE_OK;
}

/* `room` holds a row of /comm/bytes. The file's rank dimensions may be larger than the latest ranks. */
static moe_status add_times(moe_trace_history *file, int64_t row, int exchanges, void *room,
                            moe_trace_times *times)
{
    const int stride = file->ranks, ranks = times->ranks;
    const double *seconds = room;
    const int64_t *bytes = room;
    MOE_TRY(moe_read_rows(&file->series[MOE_SERIES_PART_SECONDS], row, 1, room));
    for (int part = 0; part < MOE_PARTS; part++)
        for (int rank = 0; rank < ranks; rank++)
            times->part_seconds[part][rank] += seconds[part * stride + rank] / times->rows;
    MOE_TRY(moe_read_rows(&file->series[MOE_SERIES_EXPOSED_SECONDS], row, 1, room));
    for (int rank = 0; rank < ranks; rank++)
        times->exposed_seconds[rank] += seconds[rank] / times->rows;
    MOE_TRY(moe_read_rows(&file->series[MOE_SERIES_WAIT_SECONDS], row, 1, room));
    for (int exchange = 0; exchange < exchanges; exchange++)
        for (int rank = 0; rank < ranks; rank++)
            times->wait_seconds[rank] += seconds[exchange * stride + rank] / times->rows;
    MOE_TRY(moe_read_rows(&file->series[MOE_SERIES_ALLREDUCE_BYTES], row, 1, room));
    for (int rank = 0; rank < ranks; rank++)
        times->allreduce_bytes += (double)bytes[rank] / times->rows;
    MOE_TRY(moe_read_rows(&file->series[MOE_SERIES_BYTES], row, 1, room));
    for (int exchange = 0; exchange < exchanges; exchange++)
        for (int source = 0; source < ranks; source++)
            for (int destination = 0; destination < ranks; destination++)
                times->bytes[source * ranks + destination] +=
                    (double)bytes[(exchange * stride + source) * stride + destination] / times->rows;
    return moe_read_rows(&file->series[MOE_SERIES_COMM_STEP], row, 1, &times->last_step);
}

moe_status moe_trace_read_times(moe_trace_history *file, const char *path, moe_trace_curves *trace)
{
    moe_trace_times *times = &trace->times;
    const int64_t end = file->rows[MOE_EACH_TRACED_STEP];
    int64_t first = 0;
    MOE_TRY(find_latest_ranks(file, times, &first));
    if (times->ranks < 1 || times->ranks > file->ranks)
        return MOE_REFUSE("%s is damaged: a step had %d of its %d ranks", path, times->ranks, file->ranks);
    first += MIN(MAX(2, (end - first) / 10), (end - first) / 2);

    const int exchanges = trace->options.layers * MOE_PHASES;
    const int64_t values = (int64_t)exchanges * file->ranks * file->ranks + (int64_t)MOE_PARTS * file->ranks;
    times->rows = (int)MIN(end - first, MIN(MOST_TIMED_ROWS, 1 + TIMED_VALUES / values));
    times->bytes = calloc((size_t)times->ranks * times->ranks, sizeof *times->bytes);
    void *room = calloc((size_t)values, sizeof(double));
    moe_status status = times->bytes && room ? MOE_OK : MOE_FAIL("out of memory for the trace");
    for (int index = 0; index < times->rows && status == MOE_OK; index++) {
        const int64_t row = first + (end - 1 - first) * index / MAX(1, times->rows - 1);
        status = add_times(file, row, exchanges, room, times);
        times->first_step = index == 0 ? times->last_step : times->first_step;
    }
    free(room);
    return status;
}

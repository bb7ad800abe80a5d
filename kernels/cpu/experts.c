/* The experts' six products, through BLAS. Where the result has a row for each row, the threads take equal
 * runs of rows, however uneven the experts are. Where it is a weight gradient, they take strips of the width,
 * so that each sum has one order. Tokens are gathered a tile at a time, into scratch that stays in cache. */
#include "kernels/cpu/backend.h"
#include "kernels/cpu/vectors.h"

#include <omp.h>

enum { TILE_ROWS = 512, ROW_GRAIN = 8, LEAST_STRIP = 32 };

/* Some rows of one expert, and some columns of the width. */
typedef struct {
    int expert;
    size_t first;
    int rows;
    int first_column, columns;
    float *scratch; /* [rows, width] */
} tile;

typedef void tile_work(const moe_experts_args *args, tile at);

static moe_status take_tile_scratch(moe_backend *backend, const moe_experts_args *args,
                                    moe_cpu_scratch *scratch)
{
    return moe_cpu_take_scratch(backend, sizeof(float) * TILE_ROWS * args->width, scratch);
}

/* Cuts rows into equal tiles. No rows make one empty tile. */
static void run_tiles(const moe_experts_args *args, tile_work *work, tile at, int first, int end)
{
    const int tiles = end > first ? (end - first - 1) / TILE_ROWS + 1 : 1;
    for (int index = 0; index < tiles; index++) {
        const moe_span span = moe_share(end - first, ROW_GRAIN, tiles, index);
        at.first = (size_t)first + span.first;
        at.rows = span.end - span.first;
        work(args, at);
    }
}

static moe_status by_rows(moe_backend *backend, const moe_experts_args *args, tile_work *work)
{
    const int threads = moe_cpu_threads(backend);
    moe_cpu_scratch scratch;
    MOE_TRY(take_tile_scratch(backend, args, &scratch));
#pragma omp parallel for num_threads(threads)
    for (int part = 0; part < threads; part++) {
        const moe_span mine = moe_share(args->rows, 1, threads, part);
        for (int expert = 0; expert < args->experts; expert++) {
            const int first = args->starts[expert] > mine.first ? args->starts[expert] : mine.first;
            const int end = moe_least(args->starts[expert + 1], mine.end);
            const tile at = {
                .expert = expert, .columns = args->width, .scratch = moe_cpu_piece(scratch, part)};
            if (first < end)
                run_tiles(args, work, at, first, end);
        }
    }
    return MOE_OK;
}

static moe_status by_strips(moe_backend *backend, const moe_experts_args *args, tile_work *work)
{
    const int threads = moe_cpu_threads(backend);
    const int strips = moe_least(threads, (args->width + LEAST_STRIP - 1) / LEAST_STRIP);
    moe_cpu_scratch scratch;
    MOE_TRY(take_tile_scratch(backend, args, &scratch));
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (int expert = 0; expert < args->experts; expert++)
        for (int strip = 0; strip < strips; strip++) {
            const moe_span columns = moe_share(args->width, LEAST_STRIP, strips, strip);
            const tile at = {.expert = expert,
                             .first_column = columns.first,
                             .columns = columns.end - columns.first,
                             .scratch = moe_cpu_piece(scratch, omp_get_thread_num())};
            run_tiles(args, work, at, args->starts[expert], args->starts[expert + 1]);
        }
    return MOE_OK;
}

/* The tile's tokens, as [rows, columns]. */
static const float *gather(const moe_experts_args *args, moe_tokens tokens, tile at)
{
    for (int row = 0; row < at.rows; row++) {
        const float *token =
            moe_token_at(tokens, args->row_token[at.first + row], sizeof(float) * args->width);
        memcpy(at.scratch + (size_t)row * at.columns, token + at.first_column, sizeof(float) * at.columns);
    }
    return at.scratch;
}

/* Where an expert's matrix starts in `down`. In `up` it is twice as far. */
static size_t matrix_start(const moe_experts_args *args, tile at)
{
    return (size_t)at.expert * args->width * args->expert_width;
}

static float *gate_up_row(const moe_experts_args *args, size_t row)
{
    return (float *)args->gate_up + row * 2 * args->expert_width;
}

static float *hidden_row(const moe_experts_args *args, size_t row)
{
    return (float *)args->hidden + row * args->expert_width;
}

static bool adds_to_gradient(const moe_experts_args *args, tile at)
{
    return args->accumulate || at.first > (size_t)args->starts[at.expert];
}

static float sigmoid(float x)
{
    return 1.0F / (1.0F + moe_exp(-x));
}

static void up(const moe_experts_args *args, tile at)
{
    const int expert_width = args->expert_width;
    moe_cpu_multiply((moe_matmul_args){.a = gather(args, args->x, at),
                                       .b = (const float *)args->up + 2 * matrix_start(args, at),
                                       .c = gate_up_row(args, at.first),
                                       .rows = at.rows,
                                       .columns = 2 * expert_width,
                                       .depth = args->width,
                                       .b_transposed = true});
    for (size_t row = at.first; row < at.first + at.rows; row++) {
        const float weight = args->row_weight[row];
        const float *g = gate_up_row(args, row);
        const float *u = g + expert_width;
        float *hidden = hidden_row(args, row);
#pragma omp simd
        for (int i = 0; i < expert_width; i++)
            hidden[i] = weight * (g[i] * sigmoid(g[i]) * u[i]);
    }
}

static void down(const moe_experts_args *args, tile at)
{
    moe_cpu_multiply((moe_matmul_args){.a = hidden_row(args, at.first),
                                       .b = (const float *)args->down + matrix_start(args, at),
                                       .c = (float *)args->out + at.first * args->width,
                                       .rows = at.rows,
                                       .columns = args->width,
                                       .depth = args->expert_width,
                                       .b_transposed = true});
}

/* On entry the row of `hidden` holds its own gradient. */
static void swiglu_backward(const moe_experts_args *args, size_t row)
{
    const int part_count = moe_part_count(args->expert_width);
    const float weight = args->row_weight[row];
    float *g = gate_up_row(args, row);
    float *u = g + args->expert_width;
    float *hidden = hidden_row(args, row);
    for (int part = 0; part < part_count; part++) {
        const int end = moe_least((part + 1) * MOE_PART_COLUMNS, args->expert_width);
        float dot = 0;
#pragma omp simd reduction(+ : dot)
        for (int i = part * MOE_PART_COLUMNS; i < end; i++) {
            const float gradient = hidden[i];
            const float open = sigmoid(g[i]);
            const float silu = g[i] * open;
            const float activation = silu * u[i];
            dot += gradient * activation;
            hidden[i] = weight * activation;
            g[i] = weight * gradient * u[i] * (open + silu * (1.0F - open));
            u[i] = weight * gradient * silu;
        }
        args->parts[row * part_count + part] = dot;
    }
}

static void down_backward(const moe_experts_args *args, tile at)
{
    moe_cpu_multiply((moe_matmul_args){.a = gather(args, args->y_gradient, at),
                                       .b = (const float *)args->down + matrix_start(args, at),
                                       .c = hidden_row(args, at.first),
                                       .rows = at.rows,
                                       .columns = args->expert_width,
                                       .depth = args->width});
    for (size_t row = at.first; row < at.first + at.rows; row++)
        swiglu_backward(args, row);
}

static void down_gradient(const moe_experts_args *args, tile at)
{
    const size_t start = matrix_start(args, at) + (size_t)at.first_column * args->expert_width;
    moe_cpu_multiply((moe_matmul_args){.a = gather(args, args->y_gradient, at),
                                       .b = hidden_row(args, at.first),
                                       .c = args->down_gradient + start,
                                       .rows = at.columns,
                                       .columns = args->expert_width,
                                       .depth = at.rows,
                                       .a_transposed = true,
                                       .accumulate = adds_to_gradient(args, at)});
}

static void up_backward(const moe_experts_args *args, tile at)
{
    moe_cpu_multiply((moe_matmul_args){.a = gate_up_row(args, at.first),
                                       .b = (const float *)args->up + 2 * matrix_start(args, at),
                                       .c = (float *)args->out + at.first * args->width,
                                       .rows = at.rows,
                                       .columns = args->width,
                                       .depth = 2 * args->expert_width});
}

static void up_gradient(const moe_experts_args *args, tile at)
{
    moe_cpu_multiply((moe_matmul_args){.a = gate_up_row(args, at.first),
                                       .b = gather(args, args->x, at),
                                       .c = args->up_gradient + 2 * matrix_start(args, at) + at.first_column,
                                       .rows = 2 * args->expert_width,
                                       .columns = at.columns,
                                       .depth = at.rows,
                                       .c_stride = args->width,
                                       .a_transposed = true,
                                       .accumulate = adds_to_gradient(args, at)});
}

moe_status moe_cpu_experts_up(moe_backend *backend, const moe_experts_args *args)
{
    return by_rows(backend, args, up);
}

moe_status moe_cpu_experts_down(moe_backend *backend, const moe_experts_args *args)
{
    return by_rows(backend, args, down);
}

moe_status moe_cpu_experts_down_backward(moe_backend *backend, const moe_experts_args *args)
{
    return by_rows(backend, args, down_backward);
}

moe_status moe_cpu_experts_down_gradient(moe_backend *backend, const moe_experts_args *args)
{
    return by_strips(backend, args, down_gradient);
}

moe_status moe_cpu_experts_up_backward(moe_backend *backend, const moe_experts_args *args)
{
    return by_rows(backend, args, up_backward);
}

moe_status moe_cpu_experts_up_gradient(moe_backend *backend, const moe_experts_args *args)
{
    return by_strips(backend, args, up_gradient);
}

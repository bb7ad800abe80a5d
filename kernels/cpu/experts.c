/* The experts' six products, through BLAS. Where the result has a row for each row, the threads take equal
 * runs of rows, however uneven the experts are. Where it is a weight gradient, they take strips of the width,
 * so that each sum has one order. Tokens are gathered a tile at a time, into scratch that stays in cache. */
#include "kernels/cpu/backend.h"
#include "kernels/cpu/vectors.h"

#include <float.h>
#include <omp.h>

enum { TILE_ROWS = 512, ROW_GRAIN = 8, LEAST_STRIP = MOE_SQUARED_WIDTH };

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

static float *gradient_row(const moe_experts_args *args, size_t row)
{
    return (float *)args->gate_up_gradient + row * 2 * args->expert_width;
}

static float *silu_input_row(const moe_experts_args *args, size_t row)
{
    return (float *)args->silu_input + row * args->expert_width;
}

static float *hidden_row(const moe_experts_args *args, size_t row)
{
    return (float *)args->hidden + row * args->expert_width;
}

static bool adds_to_gradient(const moe_experts_args *args, tile at)
{
    return args->accumulate || at.first > (size_t)args->starts[at.expert];
}

static float nudged(float g)
{
    return moe_pick(fabsf(g) < MOE_SILU_NUDGE, MOE_SILU_NUDGE, g);
}

static void up(const moe_experts_args *args, tile at)
{
    const float *x = gather(args, args->x, at);
    const size_t half_count = (size_t)args->width * args->expert_width;
    for (int half = 0; half < 2; half++)
        moe_cpu_multiply(
            (moe_matmul_args){.a = x,
                              .b = (const float *)args->up + 2 * matrix_start(args, at) + half * half_count,
                              .c = (half == 0 ? silu_input_row : hidden_row)(args, at.first),
                              .rows = at.rows,
                              .columns = args->expert_width,
                              .depth = args->width,
                              .b_transposed = true});
    for (size_t row = at.first; row < at.first + at.rows; row++) {
        const float weight = args->row_weight[row];
        const float *inputs = silu_input_row(args, row);
        float *hidden = hidden_row(args, row);
#pragma omp simd
        for (int i = 0; i < args->expert_width; i++) {
            const float g = nudged(inputs[i]);
            hidden[i] = weight * (g * moe_sigmoid(g) * hidden[i]);
        }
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

/* On entry the first half of the row's gradient holds that of `hidden`. */
static void swiglu_backward(const moe_experts_args *args, size_t row)
{
    const int part_count = moe_part_count(args->expert_width);
    const float weight = args->row_weight[row];
    const float *inputs = silu_input_row(args, row), *hidden = hidden_row(args, row);
    float *g_gradient = gradient_row(args, row), *u_gradient = g_gradient + args->expert_width;
    for (int part = 0; part < part_count; part++) {
        const int end = moe_least((part + 1) * MOE_PART_COLUMNS, args->expert_width);
        float dot = 0;
#pragma omp simd reduction(+ : dot)
        for (int i = part * MOE_PART_COLUMNS; i < end; i++) {
            const float g = nudged(inputs[i]), open = moe_sigmoid(g);
            const float pull = g_gradient[i], term = pull * hidden[i];
            dot += term;
            g_gradient[i] = term * (1.0F / g + (1.0F - open));
            u_gradient[i] = weight * pull * g * open;
        }
        args->parts[row * part_count + part] = fabsf(weight) < FLT_MIN ? 0 : dot / weight;
    }
}

static void down_backward(const moe_experts_args *args, tile at)
{
    moe_cpu_multiply((moe_matmul_args){.a = gather(args, args->y_gradient, at),
                                       .b = (const float *)args->down + matrix_start(args, at),
                                       .c = gradient_row(args, at.first),
                                       .rows = at.rows,
                                       .columns = args->expert_width,
                                       .depth = args->width,
                                       .c_stride = 2 * args->expert_width});
    for (size_t row = at.first; row < at.first + at.rows; row++)
        swiglu_backward(args, row);
}

/* One expert's gradient, by hidden column and by place along the width; one of the strides is 1. */
typedef struct {
    const float *values;
    int hidden_columns;
    size_t hidden_stride, width_stride;
} gradient_view;

static float block_squares(gradient_view gradient, moe_span hidden, moe_span width)
{
    const float *first =
        gradient.values + hidden.first * gradient.hidden_stride + width.first * gradient.width_stride;
    const bool is_by_hidden = gradient.width_stride == 1;
    const moe_span lines = is_by_hidden ? hidden : width, along = is_by_hidden ? width : hidden;
    float sum = 0;
    for (int line = 0; line < lines.end - lines.first; line++) {
        const float *values = first + line * (is_by_hidden ? gradient.hidden_stride : gradient.width_stride);
        sum += moe_dot(values, values, along.end - along.first);
    }
    return sum;
}

/* Acts after the last tile of a strip. */
static void sum_squares(const moe_experts_args *args, tile at, gradient_view gradient, float *squares)
{
    if (!squares || at.first + at.rows < (size_t)args->starts[at.expert + 1])
        return;
    const int end = at.first_column + at.columns;
    squares += at.expert * moe_block_count(gradient.hidden_columns, args->width);
    for (int hidden = 0; hidden < gradient.hidden_columns; hidden += MOE_PART_COLUMNS)
        for (int column = at.first_column; column < end; column += MOE_SQUARED_WIDTH)
            squares[moe_block_count(hidden, args->width) + column / MOE_SQUARED_WIDTH] = block_squares(
                gradient, (moe_span){hidden, moe_least(hidden + MOE_PART_COLUMNS, gradient.hidden_columns)},
                (moe_span){column, moe_least(column + MOE_SQUARED_WIDTH, end)});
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
    const gradient_view gradient = {args->down_gradient + matrix_start(args, at), args->expert_width, 1,
                                    args->expert_width};
    sum_squares(args, at, gradient, args->down_squares);
}

static void up_backward(const moe_experts_args *args, tile at)
{
    moe_cpu_multiply((moe_matmul_args){.a = gradient_row(args, at.first),
                                       .b = (const float *)args->up + 2 * matrix_start(args, at),
                                       .c = (float *)args->out + at.first * args->width,
                                       .rows = at.rows,
                                       .columns = args->width,
                                       .depth = 2 * args->expert_width});
}

static void up_gradient(const moe_experts_args *args, tile at)
{
    moe_cpu_multiply((moe_matmul_args){.a = gradient_row(args, at.first),
                                       .b = gather(args, args->x, at),
                                       .c = args->up_gradient + 2 * matrix_start(args, at) + at.first_column,
                                       .rows = 2 * args->expert_width,
                                       .columns = at.columns,
                                       .depth = at.rows,
                                       .c_stride = args->width,
                                       .a_transposed = true,
                                       .accumulate = adds_to_gradient(args, at)});
    const gradient_view gradient = {args->up_gradient + 2 * matrix_start(args, at), 2 * args->expert_width,
                                    args->width, 1};
    sum_squares(args, at, gradient, args->up_squares);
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

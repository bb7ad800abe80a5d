/* Each of the six products gets random inputs of its own, so that a fault in one does not show in the rest.
 */
#include "tests/kernels/suite.h"

#include <cblas.h>
#include <string.h>

enum { PATTERN = 6 };

typedef struct {
    size_t width, expert_width, experts;
    size_t rows[PATTERN]; /* of each expert; the pattern repeats */
    int own_percent;      /* of the tokens */
    bool is_for_gpu;      /* so large only to give each of a GPU's blocks several tiles */
} experts_shape;

static const experts_shape shapes[] = {
    {64, 64, 1, {128}, 100, false},
    {256, 256, 1, {256}, 100, false},
    {8, 8, 3, {0, 0, 0}, 100, false},
    {8, 8, 1, {1}, 0, false},
    {5, 3, 3, {2, 0, 7}, 50, false},
    {8, 72, 4, {129, 0, 1, 30}, 50, false},
    {72, 8, 4, {0, 1, 129, 0}, 100, false},
    {72, 200, 5, {0, 1, 129, 701, 64}, 30, false},
    {200, 72, 3, {1100, 0, 63}, 0, false},
    {384, 1032, 2, {130, 17}, 100, false},
    {1032, 384, 2, {3, 257}, 60, false},
    {16, 24, 130, {5, 0, 1, 33, 0, 9}, 50, false},
    {8, 8, 1024, {1, 0, 2, 0, 0, 3}, 50, false},
    {136, 136, 200, {129, 1, 0, 130, 65, 17}, 70, true},
    {72, 40, 2, {40000, 20011}, 100, true},
};

typedef struct {
    experts_shape shape;
    size_t rows;
    buffer *starts, *row_token, *row_weight, *own, *guests;
    buffer *up, *down, *gate_up, *hidden, *out, *parts, *gradient;
} experts_case;

static experts_case begin(experts_shape s, bool accumulate)
{
    experts_case c = {.shape = s};
    for (size_t expert = 0; expert < s.experts; expert++)
        c.rows += s.rows[expert % PATTERN];
    case_begin(
        "width %zu, expert width %zu, %zu experts with %zu %zu %zu %zu %zu %zu rows, %d%% own, accumulate %d",
        s.width, s.expert_width, s.experts, s.rows[0], s.rows[1], s.rows[2], s.rows[3], s.rows[4], s.rows[5],
        s.own_percent, accumulate);
    c.starts = case_input("starts", INTEGERS, 1, s.experts + 1, 0);
    for (size_t expert = 0; expert < s.experts; expert++)
        c.starts->values[expert + 1] = c.starts->values[expert] + (double)s.rows[expert % PATTERN];

    const size_t tokens = c.rows / 2 + 2;
    const size_t own = tokens * s.own_percent / 100;
    c.own = case_input("own tokens", REALS, own, s.width, 1);
    c.guests = case_input("guest tokens", REALS, tokens - own, s.width, 1);
    c.row_token = case_input("row_token", INTEGERS, c.rows, 1, 0);
    c.row_weight = case_input("row_weight", FLOATS, c.rows, 1, 1);
    for (size_t row = 0; row < c.rows; row++)
        c.row_token->values[row] = 1 + case_random((int)tokens - 1);
    for (size_t i = 0; i < s.width; i++) /* token 0 is in no row, and must not leak in as padding */
        (own ? c.own : c.guests)->values[i] = NAN;
    return c;
}

static buffer *up_weights(experts_shape s)
{
    return case_input("up", REALS, s.experts * 2 * s.expert_width, s.width, 1.5 / sqrt((double)s.width));
}

static buffer *down_weights(experts_shape s)
{
    return case_input("down", REALS, s.experts * s.width, s.expert_width, 1 / sqrt((double)s.width));
}

static moe_tokens tokens_of(const experts_case *c)
{
    return (moe_tokens){c->own->device, c->guests->count ? c->guests->device : NULL, (int)c->own->rows};
}

#define EXPERTS_ARGS(c)                                                                                   \
    .experts = (c).shape.experts, .width = (c).shape.width, .expert_width = (c).shape.expert_width,       \
    .rows = (c).rows, .starts = (c).starts->device, .row_token = (c).row_token->device,                   \
    .row_weight = (c).row_weight->device, .up = device_or_null((c).up), .down = device_or_null((c).down), \
    .gate_up = device_or_null((c).gate_up), .hidden = device_or_null((c).hidden),                         \
    .out = device_or_null((c).out), .parts = device_or_null((c).parts)

/* Each row's token. */
static double *gather(const experts_case *c)
{
    const size_t width = c->shape.width;
    double *rows = case_doubles(c->rows * width);
    for (size_t row = 0; row < c->rows; row++) {
        const size_t start = (size_t)c->row_token->values[row] * width;
        const double *token =
            start < c->own->count ? c->own->values + start : c->guests->values + (start - c->own->count);
        memcpy(rows + row * width, token, width * sizeof(double));
    }
    return rows;
}

/* out[r] = matrices[e] in[r], or with the matrix transposed. */
static void apply(const experts_case *c, const buffer *matrices, bool transposed, const double *in,
                  double *out)
{
    const size_t matrix_rows = matrices->rows / c->shape.experts;
    const int inputs = (int)(transposed ? matrix_rows : matrices->columns);
    const int outputs = (int)(transposed ? matrices->columns : matrix_rows);
    for (size_t expert = 0; expert < c->shape.experts; expert++) {
        const size_t first = (size_t)c->starts->values[expert];
        cblas_dgemm(CblasRowMajor, CblasNoTrans, transposed ? CblasNoTrans : CblasTrans,
                    (int)c->shape.rows[expert % PATTERN], outputs, inputs, 1, in + first * inputs, inputs,
                    matrices->values + expert * inputs * outputs, (int)matrices->columns, 0,
                    out + first * outputs, outputs);
    }
}

/* sums[e] += the sum over its rows of left[r] right[r]^T. */
static void add_outer(const experts_case *c, const double *left, size_t left_width, const double *right,
                      size_t right_width, double *sums)
{
    for (size_t expert = 0; expert < c->shape.experts; expert++) {
        const size_t first = (size_t)c->starts->values[expert];
        cblas_dgemm(CblasRowMajor, CblasTrans, CblasNoTrans, (int)left_width, (int)right_width,
                    (int)c->shape.rows[expert % PATTERN], 1, left + first * left_width, (int)left_width,
                    right + first * right_width, (int)right_width, 1,
                    sums + expert * left_width * right_width, (int)right_width);
    }
}

static void swiglu(const experts_case *c, const double *gate_up, double *hidden)
{
    const size_t columns = c->shape.expert_width;
    for (size_t row = 0; row < c->rows; row++)
        for (size_t i = 0; i < columns; i++) {
            const double *g = gate_up + row * 2 * columns + i;
            hidden[row * columns + i] = c->row_weight->values[row] * *g / (1 + exp(-*g)) * g[columns];
        }
}

/* `gate_up` becomes its gradient, and `parts` is added to. */
static void swiglu_backward(const experts_case *c, const double *above, double *gate_up, double *parts)
{
    const size_t columns = c->shape.expert_width;
    const size_t part_count = (columns + 63) / 64;
    for (size_t row = 0; row < c->rows; row++)
        for (size_t i = 0; i < columns; i++) {
            double *pair = gate_up + row * 2 * columns + i;
            const double g = pair[0];
            const double u = pair[columns];
            const double decay = exp(-g);
            const double weighted = above[row * columns + i] * c->row_weight->values[row];
            parts[row * part_count + i / 64] += above[row * columns + i] * g / (1 + decay) * u;
            pair[0] = weighted * u * (1 + decay + g * decay) / ((1 + decay) * (1 + decay));
            pair[columns] = weighted * g / (1 + decay);
        }
}

static void run_shapes(void (*run_case)(experts_shape, bool), bool can_accumulate)
{
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        if (!takes_width(shapes[i].width) || (shapes[i].is_for_gpu && !on_gpu()))
            continue;
        run_case(shapes[i], false);
        if (can_accumulate && !shapes[i].is_for_gpu)
            run_case(shapes[i], true);
    }
}

static void up_case(experts_shape s, bool accumulate)
{
    experts_case c = begin(s, accumulate);
    c.up = up_weights(s);
    c.gate_up = case_output("gate_up", REALS, c.rows, 2 * s.expert_width, false);
    c.hidden = case_output("hidden", REALS, c.rows, s.expert_width, false);
    CASE_RUN(experts_up, EXPERTS_ARGS(c), .x = tokens_of(&c));
    apply(&c, c.up, false, gather(&c), c.gate_up->expected);
    swiglu(&c, c.gate_up->expected, c.hidden->expected);
    case_end();
}

static void down_case(experts_shape s, bool accumulate)
{
    experts_case c = begin(s, accumulate);
    c.down = down_weights(s);
    c.hidden = case_input("hidden", REALS, c.rows, s.expert_width, 1);
    c.out = case_output("out", REALS, c.rows, s.width, false);
    CASE_RUN(experts_down, EXPERTS_ARGS(c));
    apply(&c, c.down, false, c.hidden->values, c.out->expected);
    case_end();
}

static void down_backward_case(experts_shape s, bool accumulate)
{
    experts_case c = begin(s, accumulate);
    c.down = down_weights(s);
    c.gate_up = case_input("gate_up", REALS, c.rows, 2 * s.expert_width, 1.5);
    c.hidden = case_output("hidden", REALS, c.rows, s.expert_width, false);
    c.parts = case_output("parts", FLOATS, c.rows, moe_part_count((int)s.expert_width), false);
    if (c.rows > 1) { /* a gate far shut, whose exponential overflows in fp32 */
        c.gate_up->values[1] = -200;
        c.row_weight->values[1] = 0;
    }
    CASE_RUN(experts_down_backward, EXPERTS_ARGS(c), .y_gradient = tokens_of(&c));
    double *above = case_doubles(c.hidden->count);
    apply(&c, c.down, true, gather(&c), above);
    swiglu(&c, c.gate_up->values, c.hidden->expected);
    swiglu_backward(&c, above, case_expect(c.gate_up), c.parts->expected);
    c.parts->tolerance = c.hidden->tolerance; /* its terms may have been reals */
    c.parts->scale = 1;
    case_end();
}

static void down_gradient_case(experts_shape s, bool accumulate)
{
    experts_case c = begin(s, accumulate);
    c.hidden = case_input("hidden", REALS, c.rows, s.expert_width, 1);
    c.gradient = case_output("down_gradient", FLOATS, s.experts * s.width, s.expert_width, accumulate);
    CASE_RUN(experts_down_gradient, EXPERTS_ARGS(c), .y_gradient = tokens_of(&c),
             .down_gradient = c.gradient->device, .accumulate = accumulate);
    add_outer(&c, gather(&c), s.width, c.hidden->values, s.expert_width, c.gradient->expected);
    case_end();
}

static void up_backward_case(experts_shape s, bool accumulate)
{
    experts_case c = begin(s, accumulate);
    c.up = up_weights(s);
    c.gate_up = case_input("gate_up", REALS, c.rows, 2 * s.expert_width, 1);
    c.out = case_output("out", REALS, c.rows, s.width, false);
    CASE_RUN(experts_up_backward, EXPERTS_ARGS(c));
    apply(&c, c.up, true, c.gate_up->values, c.out->expected);
    case_end();
}

static void up_gradient_case(experts_shape s, bool accumulate)
{
    experts_case c = begin(s, accumulate);
    c.gate_up = case_input("gate_up", REALS, c.rows, 2 * s.expert_width, 1);
    c.gradient = case_output("up_gradient", FLOATS, s.experts * 2 * s.expert_width, s.width, accumulate);
    CASE_RUN(experts_up_gradient, EXPERTS_ARGS(c), .x = tokens_of(&c), .up_gradient = c.gradient->device,
             .accumulate = accumulate);
    add_outer(&c, c.gate_up->values, 2 * s.expert_width, gather(&c), s.width, c.gradient->expected);
    case_end();
}

/* The three products that may overlap, and then a kernel that must find the first one's result whole. */
static moe_status run_side_by_side(moe_experts_args args, moe_sum_args sum)
{
    moe_backend *backend = case_backend();
    MOE_TRY(backend->kernels->experts_down_gradient(backend, &args));
    args.is_independent = true;
    MOE_TRY(backend->kernels->experts_up_gradient(backend, &args));
    MOE_TRY(backend->kernels->experts_up_backward(backend, &args));
    return backend->kernels->sum(backend, &sum);
}

static void side_by_side_case(experts_shape s, bool accumulate)
{
    experts_case c = begin(s, accumulate);
    c.up = up_weights(s);
    c.hidden = case_input("hidden", REALS, c.rows, s.expert_width, 1);
    c.gate_up = case_input("gate_up", REALS, c.rows, 2 * s.expert_width, 1);
    c.out = case_output("out", REALS, c.rows, s.width, false);
    buffer *down = case_output("down_gradient", FLOATS, s.experts * s.width, s.expert_width, accumulate);
    buffer *up = case_output("up_gradient", FLOATS, s.experts * 2 * s.expert_width, s.width, accumulate);
    buffer *squares = case_output("squares", FLOATS, 1, 1, true);
    for (int run = 0; case_prepare_run("three products", run); run++)
        case_finish_run(
            run_side_by_side((moe_experts_args){EXPERTS_ARGS(c), .x = tokens_of(&c),
                                                .y_gradient = tokens_of(&c), .down_gradient = down->device,
                                                .up_gradient = up->device},
                             (moe_sum_args){down->device, down->count, squares->device, true}),
            run);
    const double *tokens = gather(&c);
    add_outer(&c, tokens, s.width, c.hidden->values, s.expert_width, down->expected);
    add_outer(&c, c.gate_up->values, 2 * s.expert_width, tokens, s.width, up->expected);
    apply(&c, c.up, true, c.gate_up->values, c.out->expected);
    squares->expected[0] += dot(down->expected, down->expected, down->count);
    case_end();
}

void experts_independent_products_match_reference(void)
{
    run_shapes(side_by_side_case, false);
}

void experts_up_matches_reference(void)
{
    run_shapes(up_case, false);
}

void experts_down_matches_reference(void)
{
    run_shapes(down_case, false);
}

void experts_down_backward_matches_reference(void)
{
    run_shapes(down_backward_case, false);
}

void experts_down_gradient_matches_reference(void)
{
    run_shapes(down_gradient_case, true);
}

void experts_up_backward_matches_reference(void)
{
    run_shapes(up_backward_case, false);
}

void experts_up_gradient_matches_reference(void)
{
    run_shapes(up_gradient_case, true);
}

typedef struct {
    experts_case c;
    double *x, *y_gradient, *gate_up, *hidden, *out; /* a row for each row */
} experts_chain;

static double experts_loss(const void *context)
{
    const experts_chain *chain = context;
    apply(&chain->c, chain->c.up, false, chain->x, chain->gate_up);
    swiglu(&chain->c, chain->gate_up, chain->hidden);
    apply(&chain->c, chain->c.down, false, chain->hidden, chain->out);
    return dot(chain->out, chain->y_gradient, chain->c.rows * chain->c.shape.width);
}

void experts_reference_has_the_right_slope(void)
{
    const experts_shape s = {5, 3, 3, {2, 0, 7}, 50, false};
    experts_chain chain = {.c = begin(s, false)};
    experts_case *c = &chain.c;
    c->up = up_weights(s);
    c->down = down_weights(s);
    chain.x = gather(c);
    chain.y_gradient = case_input("y_gradient", FLOATS, c->rows, s.width, 1)->values;
    chain.gate_up = case_doubles(c->rows * 2 * s.expert_width);
    chain.hidden = case_doubles(c->rows * s.expert_width);
    chain.out = case_doubles(c->rows * s.width);
    double *above = case_doubles(c->rows * s.expert_width);
    double *weight_gradients = case_doubles(c->rows);
    double *x_gradient = case_doubles(c->rows * s.width);
    double *up_gradient = case_doubles(c->up->count);
    double *down_gradient = case_doubles(c->down->count);

    experts_loss(&chain);
    apply(c, c->down, true, chain.y_gradient, above);
    swiglu_backward(c, above, chain.gate_up, weight_gradients);
    add_outer(c, chain.y_gradient, s.width, chain.hidden, s.expert_width, down_gradient);
    apply(c, c->up, true, chain.gate_up, x_gradient);
    add_outer(c, chain.gate_up, 2 * s.expert_width, chain.x, s.width, up_gradient);

    case_check_slope("x", chain.x, x_gradient, c->rows * s.width, experts_loss, &chain);
    case_check_slope("row_weight", c->row_weight->values, weight_gradients, c->rows, experts_loss, &chain);
    case_check_slope("up", c->up->values, up_gradient, c->up->count, experts_loss, &chain);
    case_check_slope("down", c->down->values, down_gradient, c->down->count, experts_loss, &chain);
    case_end();
}

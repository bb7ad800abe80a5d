#include "tests/kernels/suite.h"

typedef struct {
    size_t tokens, stride, runs, size;
} qk_shape;

/* By head and over a whole projection; with more runs than a GPU keeps partial sums for; and with none. */
static const qk_shape shapes[] = {{0, 96, 2, 32},     {1, 96, 2, 32},    {7, 50, 3, 10},
                                  {33, 512, 3, 64},   {701, 192, 4, 32}, {5, 5120, 32, 128},
                                  {9, 6144, 1, 2048}, {3, 200, 1, 162}};
static const float epsilon = 0.01F;

typedef struct {
    qk_shape shape;
    double *values, *gain, *out_gradient, *normalised, *inverse_rms;
} qk_values;

static size_t place_of(qk_shape s, size_t token, size_t run, size_t column)
{
    return token * s.stride + run * s.size + column;
}

static void exact_qk_norm(const qk_values *v, double *out)
{
    const qk_shape s = v->shape;
    for (size_t token = 0, index = 0; token < s.tokens; token++)
        for (size_t run = 0; run < s.runs; run++, index++) {
            const double *values = v->values + place_of(s, token, run, 0);
            v->inverse_rms[index] = 1 / sqrt(dot(values, values, s.size) / (double)s.size + epsilon);
            for (size_t i = 0; i < s.size; i++) {
                v->normalised[index * s.size + i] = values[i] * v->inverse_rms[index];
                out[place_of(s, token, run, i)] = values[i] * v->inverse_rms[index] * v->gain[i];
            }
        }
}

/* Sets the runs of `gradient`, and adds to the gain's. */
static void exact_qk_norm_backward(const qk_values *v, double *gradient, double *gain_gradient)
{
    const qk_shape s = v->shape;
    double *scaled = case_doubles(s.size);
    for (size_t token = 0, index = 0; token < s.tokens; token++)
        for (size_t run = 0; run < s.runs; run++, index++) {
            const double *normalised = v->normalised + index * s.size;
            const double *out_gradient = v->out_gradient + place_of(s, token, run, 0);
            for (size_t i = 0; i < s.size; i++) {
                scaled[i] = out_gradient[i] * v->gain[i];
                gain_gradient[i] += out_gradient[i] * normalised[i];
            }
            add_scaled(scaled, -dot(scaled, normalised, s.size) / (double)s.size, normalised, s.size);
            for (size_t i = 0; i < s.size; i++)
                gradient[place_of(s, token, run, i)] = scaled[i] * v->inverse_rms[index];
        }
}

static void qk_norm_case(qk_shape s, bool saves)
{
    case_begin("%zu tokens of %zu, %zu runs of %zu, saves %d", s.tokens, s.stride, s.runs, s.size, saves);
    const size_t runs = s.tokens * s.runs;
    buffer *values = case_input("values", REALS, s.tokens, s.stride, saves ? 0.1 : 2); /* 0.1 shows epsilon */
    buffer *gain = case_input("gain", FLOATS, 1, s.size, 1);
    buffer *normalised = saves ? case_output("normalised", REALS, runs, s.size, false) : NULL;
    buffer *inverse_rms = saves ? case_output("inverse_rms", FLOATS, runs, 1, false) : NULL;
    CASE_RUN(qk_norm, .values = values->device, .gain = gain->device,
             .normalised = device_or_null(normalised), .inverse_rms = device_or_null(inverse_rms),
             .tokens = s.tokens, .stride = s.stride, .runs = s.runs, .size = s.size, .epsilon = epsilon);

    const qk_values v = {.shape = s,
                         .values = values->values,
                         .gain = gain->values,
                         .normalised = saves ? normalised->expected : case_doubles(runs * s.size),
                         .inverse_rms = saves ? inverse_rms->expected : case_doubles(runs)};
    exact_qk_norm(&v, case_expect(values));
    case_end();
}

void qk_norm_matches_reference(void)
{
    for (size_t i = 0; i < 2 * COUNT_OF(shapes); i++)
        qk_norm_case(shapes[i / 2], i % 2);
}

static void qk_norm_backward_case(qk_shape s, bool accumulate)
{
    case_begin("%zu tokens of %zu, %zu runs of %zu, accumulate %d", s.tokens, s.stride, s.runs, s.size,
               accumulate);
    const size_t runs = s.tokens * s.runs;
    buffer *gradient = case_input("values", REALS, s.tokens, s.stride, 1);
    buffer *gain = case_input("gain", FLOATS, 1, s.size, 1);
    buffer *normalised = case_input("normalised", REALS, runs, s.size, 1);
    buffer *inverse_rms = case_input("inverse_rms", FLOATS, runs, 1, 1);
    buffer *gain_gradient = case_output("gain_gradient", FLOATS, 1, s.size, accumulate);
    for (size_t i = 0; i < normalised->count; i++) /* so that the part along the run is large at any size */
        gradient->values[place_of(s, i / s.size / s.runs, i / s.size % s.runs, i % s.size)] +=
            normalised->values[i] * gain->values[i % s.size];
    CASE_RUN(qk_norm_backward, .values = gradient->device, .gain = gain->device,
             .normalised = normalised->device, .inverse_rms = inverse_rms->device, .tokens = s.tokens,
             .stride = s.stride, .runs = s.runs, .size = s.size, .gain_gradient = gain_gradient->device,
             .accumulate = accumulate);

    const qk_values v = {s, NULL, gain->values, gradient->values, normalised->values, inverse_rms->values};
    exact_qk_norm_backward(&v, case_expect(gradient), gain_gradient->expected);
    case_end();
}

void qk_norm_backward_matches_reference(void)
{
    for (size_t i = 0; i < 2 * COUNT_OF(shapes); i++)
        qk_norm_backward_case(shapes[i / 2], i % 2);
}

static double qk_norm_loss(const void *context)
{
    const qk_values *v = context;
    const size_t count = v->shape.tokens * v->shape.stride;
    double *out = case_doubles(count);
    exact_qk_norm(v, out);
    return dot(out, v->out_gradient, count);
}

void qk_norm_reference_has_the_right_slope(void)
{
    const qk_shape s = {5, 23, 3, 6};
    const size_t count = s.tokens * s.stride;
    case_begin("finite differences");
    qk_values v = {.shape = s, .normalised = case_doubles(count), .inverse_rms = case_doubles(count)};
    v.values = case_input("values", FLOATS, s.tokens, s.stride, 0.3)->values;
    v.gain = case_input("gain", FLOATS, 1, s.size, 1)->values;
    v.out_gradient = case_input("out_gradient", FLOATS, s.tokens, s.stride, 1)->values;
    double *gradient = case_doubles(count);
    double *gain_gradient = case_doubles(s.size);
    qk_norm_loss(&v);
    exact_qk_norm_backward(&v, gradient, gain_gradient);
    case_check_slope("values", v.values, gradient, count, qk_norm_loss, &v);
    case_check_slope("gain", v.gain, gain_gradient, s.size, qk_norm_loss, &v);
    case_end();
}

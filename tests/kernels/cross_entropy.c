#include "tests/kernels/suite.h"

typedef struct {
    size_t tokens, vocab, stride;
    double deviation, mean; /* of the logits */
} loss_shape;

static const float gradient_scale = 0.37F;

/* Gives one token's loss, and writes its gradient. */
static double exact_loss(const double *logits, size_t vocab, int target, double *gradient)
{
    const double log_sum = log_sum_exp(logits, vocab);
    for (size_t i = 0; i < vocab; i++)
        gradient[i] = target < 0 ? 0 : gradient_scale * (exp(logits[i] - log_sum) - ((int)i == target));
    return target < 0 ? 0 : log_sum - logits[target];
}

static void loss_case(loss_shape s, bool wants_gradient)
{
    case_begin("%zu tokens, vocab %zu, stride %zu, logits %g +- %g, gradient %d", s.tokens, s.vocab, s.stride,
               s.mean, s.deviation, wants_gradient);
    buffer *logits = case_input("logits", REALS, s.tokens, s.stride, s.deviation);
    buffer *targets = case_input("targets", INTEGERS, s.tokens, 1, 0);
    buffer *losses = case_output("losses", FLOATS, s.tokens, 1, false);
    for (size_t i = 0; i < logits->count; i++)
        logits->values[i] = i % s.stride < s.vocab ? logits->values[i] + s.mean : NAN;
    for (size_t token = 0; token < s.tokens; token++) {
        const int edges[] = {(int)s.vocab - 1, 0, -1};
        targets->values[token] = token % 8 < COUNT_OF(edges) ? edges[token % 8] : case_random((int)s.vocab);
    }
    CASE_RUN(cross_entropy, .logits = logits->device, .targets = targets->device, .losses = losses->device,
             .tokens = s.tokens, .vocab = s.vocab, .stride = s.stride, .gradient_scale = gradient_scale,
             .wants_gradient = wants_gradient);

    double *after = case_expect(logits);
    double *unused = case_doubles(s.vocab);
    for (size_t token = 0; token < s.tokens; token++) {
        double *row = after + token * s.stride;
        losses->expected[token] = exact_loss(logits->values + token * s.stride, s.vocab,
                                             (int)targets->values[token], wants_gradient ? row : unused);
        for (size_t i = s.vocab; i < s.stride; i++)
            row[i] = ANYTHING;
    }
    losses->scale = 1;
    /* The target's column would hide all the others. */
    logits->is_uneven = true;
    logits->scale = 1e-2 / (double)s.vocab;
    logits->tolerance *= 2;
    case_end();
}

void cross_entropy_matches_reference(void)
{
    const loss_shape shapes[] = {
        {0, 256, 256, 1, 0},     {3, 1, 8, 1, 0},          {9, 5, 8, 1, 0},
        {1031, 256, 256, 2, 0},  {70, 1001, 1008, 2, 0},   {9, 1001, 1024, 2, -200},
        {9, 4096, 4096, 2, 200}, {11, 50257, 50264, 2, 0}, {4, 151936, 151936, 1, 0}};
    for (size_t i = 0; i < 2 * COUNT_OF(shapes); i++)
        loss_case(shapes[i / 2], i % 2);
    loss_case((loss_shape){20, 256, 256, 50, 0}, false);
}

static double scaled_loss(const void *context)
{
    const buffer *logits = context;
    return gradient_scale * exact_loss(logits->values, logits->count, 3, logits->got);
}

void cross_entropy_reference_has_the_right_slope(void)
{
    case_begin("finite differences");
    buffer *logits = case_input("logits", FLOATS, 1, 11, 2);
    double *gradient = case_doubles(logits->count);
    exact_loss(logits->values, logits->count, 3, gradient);
    case_check_slope("logits", logits->values, gradient, logits->count, scaled_loss, logits);
    case_end();
}

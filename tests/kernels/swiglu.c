#include "tests/kernels/suite.h"

static const size_t shapes[][2] = {{0, 8}, {1, 8}, {7, 5}, {33, 72}, {130, 1032}};

static double exact_swiglu(double gate, double up)
{
    return gate / (1 + exp(-gate)) * up;
}

static void swiglu_case(size_t tokens, size_t columns, double deviation, bool is_backward)
{
    const double step = 1e-5;
    case_begin("%zu tokens, %zu columns, deviation %g", tokens, columns, deviation);
    buffer *gate_up = case_input("gate_up", REALS, tokens, 2 * columns, deviation);
    buffer *hidden = is_backward ? case_input("hidden", REALS, tokens, columns, 1)
                                 : case_output("hidden", REALS, tokens, columns, false);
    double *expected = is_backward ? case_expect(gate_up) : hidden->expected;
    for (size_t i = 0; i < hidden->count; i++) {
        const size_t at = i + i / columns * columns;
        const double gate = gate_up->values[at], up = gate_up->values[at + columns];
        if (is_backward) {
            const double scale = hidden->values[i] / (2 * step);
            expected[at] = scale * (exact_swiglu(gate + step, up) - exact_swiglu(gate - step, up));
            expected[at + columns] = scale * (exact_swiglu(gate, up + step) - exact_swiglu(gate, up - step));
        } else {
            expected[i] = exact_swiglu(gate, up);
        }
    }
    if (is_backward)
        CASE_RUN(swiglu_backward, .gate_up = gate_up->device, .hidden = hidden->device, .tokens = tokens,
                 .columns = columns);
    else
        CASE_RUN(swiglu, .gate_up = gate_up->device, .hidden = hidden->device, .tokens = tokens,
                 .columns = columns);
    case_end();
}

static void all_cases(bool is_backward)
{
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        if (takes_width(shapes[i][1]))
            swiglu_case(shapes[i][0], shapes[i][1], 1.5, is_backward);
    swiglu_case(9, 16, 100, is_backward); /* where exp overflows */
}

void swiglu_matches_reference(void)
{
    all_cases(false);
}

void swiglu_backward_matches_finite_differences(void)
{
    all_cases(true);
}

#include "tests/kernels/suite.h"

static void drop_case(size_t tokens, size_t top_k, size_t experts, int capacity)
{
    case_begin("%zu tokens, top %zu of %zu, capacity %d", tokens, top_k, experts, capacity);
    const size_t count = tokens * top_k;
    const buffer *choices = random_choices("choices", tokens, top_k, (int)experts, 0);
    const buffer *slots = case_input("slots", INTEGERS, tokens, top_k, 0);
    const buffer *starts = case_input("starts", INTEGERS, 1, experts + 1, 0);
    buffer *kept = case_output("kept", CHOICES, tokens, 2 * top_k, false);
    buffer *dropped = case_output("dropped", FLOATS, 1, experts, false);
    for (size_t e = 0, slot = 0; e < experts; e++) {
        for (size_t i = 0, arrived = 0; i < count; i++) {
            if (choices->values[2 * i] != (double)e)
                continue;
            const bool has_room = arrived++ < (size_t)capacity;
            slots->values[i] = (double)slot++;
            kept->expected[2 * i] = has_room ? (double)e : -1;
            kept->expected[2 * i + 1] = has_room ? choices->values[2 * i + 1] : 0;
            dropped->expected[e] += !has_room;
        }
        starts->values[e + 1] = (double)slot;
    }
    CASE_RUN(drop_excess, .choices = choices->device, .slots = slots->device, .starts = starts->device,
             .kept = kept->device, .dropped = dropped->device, .count = count, .experts = experts,
             .capacity = capacity);
    case_end();
}

void drop_excess_keeps_each_experts_first_choices(void)
{
    drop_case(0, 2, 4, 0);
    drop_case(10, 2, 4, 5);
    drop_case(100, 3, 1024, 1);
    drop_case(1001, 3, 7, 420);
    drop_case(50, 1, 2, 50);
}

static const size_t sizes[][2] = {{1, 1}, {3, 4}, {40, 19}, {2, 1024}};

void count_load_adds_up_passes(void)
{
    for (size_t i = 0; i < 2 * COUNT_OF(sizes); i++) {
        const size_t layers = sizes[i / 2][0], experts = sizes[i / 2][1];
        const bool accumulate = i % 2;
        case_begin("%zu layers, %zu experts, accumulate %d", layers, experts, accumulate);
        const buffer *statistics = case_input("statistics", FLOATS, layers, 2 * experts + 1, 1);
        buffer *load = case_output("load", INTEGERS, layers, experts, false);
        for (size_t at = 0; at < load->count; at++) {
            load->expected[at] = statistics->values[at / experts * statistics->columns + at % experts] =
                case_random(1000);
            if (accumulate) /* past what a float can count */
                load->expected[at] += load->values[at] = (1 << 30) + case_random(1000);
        }
        CASE_RUN(count_load, .statistics = statistics->device, .load = load->device, .layers = layers,
                 .experts = experts, .accumulate = accumulate);
        case_end();
    }
}

void update_bias_steps_against_the_load_unless_halted(void)
{
    for (size_t i = 0; i < 2 * COUNT_OF(sizes); i++) {
        const size_t layers = sizes[i / 2][0], experts = sizes[i / 2][1];
        const bool is_halted = i % 2;
        case_begin("%zu layers, %zu experts, halted %d", layers, experts, is_halted);
        const buffer *load = case_input("load", INTEGERS, layers, experts, 0);
        const buffer *halted = case_input("halted", INTEGERS, 1, 1, 0);
        buffer *bias = case_output("bias", FLOATS, layers, experts, true);
        double *sums = case_doubles(layers);
        halted->values[0] = is_halted;
        for (size_t at = 0; at < load->count; at++) /* the second layer is even */
            sums[at / experts] += load->values[at] = (1 << 30) + (at / experts == 1 ? 0 : case_random(3));
        for (size_t at = 0; at < load->count && !is_halted; at++) {
            const double mean = sums[at / experts] / (double)experts;
            bias->expected[at] += 0.25 * ((mean > load->values[at]) - (mean < load->values[at]));
        }
        CASE_RUN(update_bias, .load = load->device, .bias = bias->device, .halted = halted->device,
                 .layers = layers, .experts = experts, .rate = 0.25F);
        case_end();
    }
}

void update_shares_scales_the_load_unless_halted(void)
{
    for (size_t i = 0; i < 2 * COUNT_OF(sizes); i++) {
        const size_t count = sizes[i / 2][0] * sizes[i / 2][1];
        const bool is_halted = i % 2;
        case_begin("%zu shares, halted %d", count, is_halted);
        const buffer *load = case_input("load", INTEGERS, 1, count, 0);
        const buffer *halted = case_input("halted", INTEGERS, 1, 1, 0);
        buffer *shares = case_output("shares", FLOATS, 1, count, is_halted);
        halted->values[0] = is_halted;
        for (size_t at = 0; at < count; at++) {
            load->values[at] = case_random(1 << 30);
            if (!is_halted)
                shares->expected[at] = load->values[at] * 3e-9;
        }
        CASE_RUN(update_shares, .load = load->device, .shares = shares->device, .halted = halted->device,
                 .count = count, .scale = 3e-9F);
        case_end();
    }
}

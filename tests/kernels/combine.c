#include "tests/kernels/suite.h"

buffer *random_slots(const char *name, size_t tokens, size_t top_k, size_t *used)
{
    buffer *slots = case_input(name, INTEGERS, tokens, top_k, 0);
    *used = (2 * slots->count + 2) / 3;
    for (size_t i = 0; i < slots->count; i++) {
        const int other = case_random((int)i + 1);
        slots->values[i] = slots->values[other];
        slots->values[other] = i < *used ? (double)i : -1;
    }
    return slots;
}

static void pack_case(size_t tokens, size_t top_k, size_t words)
{
    size_t used = 0;
    case_begin("%zu tokens, top %zu, %zu bytes", tokens, top_k, 4 * words);
    buffer *items = case_input("items", INTEGERS, tokens, words, 1e8);
    buffer *slots = random_slots("slots", tokens, top_k, &used);
    buffer *packed = case_output("packed", INTEGERS, used, words, false);
    CASE_RUN(pack, .items = items->device, .slots = slots->device, .packed = packed->device, .tokens = tokens,
             .top_k = top_k, .item_bytes = 4 * words);
    for (size_t i = 0; i < slots->count; i++)
        if (slots->values[i] >= 0)
            add_scaled(packed->expected + (size_t)slots->values[i] * words, 1,
                       items->values + i / top_k * words, words);
    case_end();
}

void pack_matches_reference(void)
{
    const size_t shapes[][3] = {{0, 2, 4},     {1, 1, 1},    {33, 1, 2},    {129, 3, 3},  {300, 3, 6},
                                {40001, 2, 4}, {70, 32, 36}, {129, 2, 516}, {9, 8, 4096}, {17, 2, 133}};
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        pack_case(shapes[i][0], shapes[i][1], shapes[i][2]);
}

typedef struct {
    size_t tokens, top_k, width, part_count;
} combine_shape;

/* sums[t] += the rows in token t's slots. */
static void add_rows(double *sums, const buffer *slots, const buffer *rows)
{
    for (size_t i = 0; i < slots->count; i++)
        if (slots->values[i] >= 0)
            add_scaled(sums + i / slots->columns * rows->columns, 1,
                       rows->values + (size_t)slots->values[i] * rows->columns, rows->columns);
}

static void combine_case(combine_shape s, bool with_returned, bool with_gradients, bool with_out)
{
    size_t used = 0;
    size_t returned_count = 0;
    case_begin("%zu tokens, top %zu, width %zu, %zu parts, returned %d, gradients %d, out %d", s.tokens,
               s.top_k, s.width, s.part_count, with_returned, with_gradients, with_out);
    buffer *slots = random_slots("slots", s.tokens, s.top_k, &used);
    buffer *rows = case_input("rows", REALS, used, s.width, 1);
    buffer *out = with_out ? case_output("out", REALS, s.tokens, s.width, false) : NULL;
    buffer *returned_slots = NULL;
    buffer *returned = NULL;
    buffer *parts = NULL;
    buffer *returned_gradients = NULL;
    buffer *gradients = NULL;
    if (with_out)
        add_rows(out->expected, slots, rows);
    if (with_returned) {
        returned_slots = random_slots("returned_slots", s.tokens, s.top_k, &returned_count);
        returned = case_input("returned", REALS, returned_count, s.width, 1);
        if (with_out)
            add_rows(out->expected, returned_slots, returned);
    }
    if (with_gradients) {
        parts = case_input("parts", FLOATS, used, s.part_count, 1);
        gradients = case_output("weight_gradients", FLOATS, s.tokens, s.top_k, false);
        for (size_t i = 0; i < slots->count; i++)
            for (size_t part = 0; part < s.part_count && slots->values[i] >= 0; part++)
                gradients->expected[i] += parts->values[(size_t)slots->values[i] * s.part_count + part];
    }
    if (with_gradients && with_returned) {
        returned_gradients = case_input("returned_gradients", FLOATS, returned_count, s.top_k, 1);
        add_rows(gradients->expected, returned_slots, returned_gradients);
    }
    CASE_RUN(combine, .rows = rows->device, .slots = slots->device, .returned = device_or_null(returned),
             .returned_slots = device_or_null(returned_slots), .out = device_or_null(out), .tokens = s.tokens,
             .top_k = s.top_k, .width = s.width, .parts = device_or_null(parts),
             .returned_gradients = device_or_null(returned_gradients),
             .weight_gradients = device_or_null(gradients), .part_count = with_gradients ? s.part_count : 0);
    case_end();
}

void combine_matches_reference(void)
{
    const combine_shape shapes[] = {{0, 2, 8, 1},     {1, 1, 8, 1},       {9, 2, 5, 2},
                                    {129, 3, 72, 4},  {70, 32, 8, 17},    {33, 8, 200, 3},
                                    {20001, 2, 8, 1}, {40, 2, 1032, 224}, {3, 2, 8192, 2}};
    for (size_t i = 0; i < 4 * COUNT_OF(shapes); i++)
        if (takes_width(shapes[i / 4].width))
            combine_case(shapes[i / 4], i % 2, i / 2 % 2, true);
    combine_case((combine_shape){129, 3, 72, 4}, false, true, false);
}

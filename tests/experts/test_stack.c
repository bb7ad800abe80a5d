/* A stack's memory, planned without a device. Its arithmetic is tested through the model. */
#include "experts/layer.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

static const moe_stack_shape usual = {.layers = 2,
                                      .tokens = 1 << 12,
                                      .width = 1024,
                                      .expert_width = 1024,
                                      .experts = 64,
                                      .top_k = 8,
                                      .training = true,
                                      .expert_ranks = 8,
                                      .real_bytes = 2};

static double planned_bytes(moe_stack_shape shape)
{
    moe_stack *stack = NULL;
    moe_arena tables = {0};
    moe_arena scratch = {0};
    assert_int_equal(moe_stack_create(&shape, &stack), MOE_OK);
    moe_stack_lay_out(stack, &tables, &scratch, NULL);
    moe_stack_destroy(stack);
    return (double)(tables.used_bytes + scratch.used_bytes);
}

static void rows_times_width_above_2_to_the_31_is_planned_in_full(void **state)
{
    (void)state;
    moe_stack_shape huge = usual;
    huge.tokens *= 512; /* 2^24 rows of 2^10 */
    assert_float_equal(planned_bytes(huge) / planned_bytes(usual), 512, 1);
}

static void rows_past_32_bits_are_refused(void **state)
{
    (void)state;
    moe_stack *stack = NULL;
    moe_stack_shape huge = usual;
    huge.tokens = 1 << 25;
    assert_int_equal(moe_stack_create(&huge, &stack), MOE_BAD_INPUT);
    assert_non_null(strstr(moe_error_message(), "--micro-batch"));
}

static void a_layer_saves_room_for_an_even_load_and_not_the_worst(void **state)
{
    (void)state;
    moe_stack_shape deeper = usual;
    deeper.layers++;
    const double even_rows = (double)usual.tokens * usual.top_k;
    const double even_bytes = even_rows * (usual.width + 2 * usual.expert_width) * (double)usual.real_bytes;
    assert_float_equal((planned_bytes(deeper) - planned_bytes(usual)) / even_bytes, 1.25, 0.25);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rows_times_width_above_2_to_the_31_is_planned_in_full),
        cmocka_unit_test(rows_past_32_bits_are_refused),
        cmocka_unit_test(a_layer_saves_room_for_an_even_load_and_not_the_worst),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

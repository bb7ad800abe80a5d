#include "experiments/training/schedule.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

static void expect_rate(int schedule, int64_t warmup, int64_t steps, int64_t step, double expected)
{
    const moe_options options = {
        .lr = 10, .min_lr = 2, .warmup = warmup, .steps = steps, .schedule = schedule};
    assert_float_equal(moe_learning_rate(&options, step), expected, 1e-5);
}

static void every_schedule_warms_up_in_a_line(void **state)
{
    (void)state;
    for (int schedule = MOE_SCHEDULE_COSINE; schedule <= MOE_SCHEDULE_CONSTANT; schedule++) {
        expect_rate(schedule, 100, 1000, 1, 0.1);
        expect_rate(schedule, 100, 1000, 100, 10);
        expect_rate(schedule, 100, 20, 20, 2); /* a run shorter than its warm-up */
    }
}

static void cosine_falls_to_the_least_rate_at_the_last_step(void **state)
{
    (void)state;
    expect_rate(MOE_SCHEDULE_COSINE, 100, 1000, 400, 8);
    expect_rate(MOE_SCHEDULE_COSINE, 100, 1000, 550, 6);
    expect_rate(MOE_SCHEDULE_COSINE, 100, 1000, 1000, 2);
    expect_rate(MOE_SCHEDULE_COSINE, 0, 1, 1, 2);
}

static void wsd_holds_and_then_falls_over_the_last_fifth(void **state)
{
    (void)state;
    expect_rate(MOE_SCHEDULE_WSD, 100, 1000, 800, 10);
    expect_rate(MOE_SCHEDULE_WSD, 100, 1000, 850, 8);
    expect_rate(MOE_SCHEDULE_WSD, 100, 1000, 1000, 2);
    expect_rate(MOE_SCHEDULE_WSD, 900, 1000, 950, 6); /* the warm-up ends inside that fifth */
}

static void constant_never_falls(void **state)
{
    (void)state;
    expect_rate(MOE_SCHEDULE_CONSTANT, 100, 1000, 1000, 10);
    expect_rate(MOE_SCHEDULE_CONSTANT, 0, 1000, 1, 10);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_schedule_warms_up_in_a_line),
        cmocka_unit_test(cosine_falls_to_the_least_rate_at_the_last_step),
        cmocka_unit_test(wsd_holds_and_then_falls_over_the_last_fifth),
        cmocka_unit_test(constant_never_falls),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

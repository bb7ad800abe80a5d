#include "experiments/training/learning_rate.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

static void expect_rate(int schedule, int64_t warmup, int64_t steps, int64_t step, double expected)
{
    const moe_options options = {
        .lr = 10, .min_lr = 2, .warmup = warmup, .steps = steps, .schedule = schedule};
    assert_float_equal(moe_learning_rate(&options, (moe_rate_ramp){0}, step), expected, 1e-5);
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

static const moe_options first = {
    .lr = 10, .min_lr = 2, .warmup = 40, .steps = 100, .schedule = MOE_SCHEDULE_COSINE};
static const moe_options longer = {.lr = 10, .warmup = 40, .steps = 200, .schedule = MOE_SCHEDULE_CONSTANT};

static void a_higher_schedule_is_reached_in_a_line_over_the_warm_up(void **state)
{
    (void)state;
    const moe_rate_ramp ramp = moe_ramp_after(&first, (moe_rate_ramp){0}, &longer, 100);
    assert_float_equal(moe_learning_rate(&longer, ramp, 101), 2.2, 1e-5);
    assert_float_equal(moe_learning_rate(&longer, ramp, 120), 6, 1e-5);
    assert_float_equal(moe_learning_rate(&longer, ramp, 140), 10, 0);
    assert_float_equal(moe_learning_rate(&longer, ramp, 200), 10, 0);
}

static void a_ramp_takes_20_steps_however_short_the_warm_up(void **state)
{
    (void)state;
    for (int warmup = 0; warmup <= 2; warmup++) {
        moe_options before = first, after = longer;
        before.warmup = after.warmup = warmup;
        const moe_rate_ramp ramp = moe_ramp_after(&before, (moe_rate_ramp){0}, &after, 100);
        assert_float_equal(moe_learning_rate(&after, ramp, 101), 2.4, 1e-5);
        assert_float_equal(moe_learning_rate(&after, ramp, 120), 10, 0);
    }
}

static void a_change_during_a_ramp_starts_from_the_rate_that_it_has_reached(void **state)
{
    (void)state;
    const moe_rate_ramp ramp = moe_ramp_after(&first, (moe_rate_ramp){0}, &longer, 100);
    moe_options third = longer;
    third.steps = 300;
    assert_float_equal(moe_learning_rate(&third, moe_ramp_after(&longer, ramp, &third, 120), 121), 6.2, 1e-5);
    third.lr = 26;
    assert_float_equal(moe_learning_rate(&third, moe_ramp_after(&longer, ramp, &third, 120), 121), 6.5, 1e-5);
    third.lr = 1;
    assert_float_equal(moe_learning_rate(&third, moe_ramp_after(&longer, ramp, &third, 120), 121), 1, 0);
}

static void more_steps_within_the_first_warm_up_do_not_slow_it(void **state)
{
    (void)state;
    const moe_rate_ramp ramp = moe_ramp_after(&first, (moe_rate_ramp){0}, &longer, 4);
    assert_float_equal(moe_learning_rate(&longer, ramp, 28), 7, 1e-5);
}

/* Steps of 2 s, an evaluation of 20 s and saves of 30 s, under a limit of 600 s. */
static void a_checkpoint_is_begun_early_enough_to_be_whole_within_the_limit(void **state)
{
    (void)state;
    moe_checkpoint_timer timer = {.limit = 600, .begun = 1000, .step = 2, .evaluation = 20, .saving = 30};
    assert_false(moe_checkpoint_is_due(&timer, 1545));
    assert_true(moe_checkpoint_is_due(&timer, 1546));
    timer.saving = 900; /* a save that outlasts the limit still leaves half of it to train in */
    assert_false(moe_checkpoint_is_due(&timer, 1900 + 299));
    assert_true(moe_checkpoint_is_due(&timer, 1900 + 300));
    timer.limit = 0;
    assert_false(moe_checkpoint_is_due(&timer, 1e9));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_schedule_warms_up_in_a_line),
        cmocka_unit_test(cosine_falls_to_the_least_rate_at_the_last_step),
        cmocka_unit_test(wsd_holds_and_then_falls_over_the_last_fifth),
        cmocka_unit_test(constant_never_falls),
        cmocka_unit_test(a_higher_schedule_is_reached_in_a_line_over_the_warm_up),
        cmocka_unit_test(a_ramp_takes_20_steps_however_short_the_warm_up),
        cmocka_unit_test(a_change_during_a_ramp_starts_from_the_rate_that_it_has_reached),
        cmocka_unit_test(more_steps_within_the_first_warm_up_do_not_slow_it),
        cmocka_unit_test(a_checkpoint_is_begun_early_enough_to_be_whole_within_the_limit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

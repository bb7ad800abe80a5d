#include "experiments/support/units.h"
#include "experiments/training/summary.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

static void quantities_keep_three_digits_across_their_units(void **state)
{
    (void)state;
    const struct {
        moe_words words;
        const char *expected;
    } cases[] = {
        {moe_count_words(768), "768"},
        {moe_count_words(999.6), "1.00k"},
        {moe_count_words(12345678), "12.3M"},
        {moe_count_words(NAN), "-"},
        {moe_bytes_words(18.0 * (1 << 30)), "18.0 GiB"},
        {moe_seconds_words(0.0061), "6.10 ms"},
        {moe_seconds_words(59.99), "1m 00s"},
        {moe_seconds_words(7800), "2h 10m"},
        {moe_seconds_words(273600), "3d 04h"},
        {moe_percent_words(0.075), "7.5%"},
    };
    for (size_t index = 0; index < sizeof cases / sizeof *cases; index++)
        assert_string_equal(cases[index].words.text, cases[index].expected);
}

static void the_load_forgets_all_but_the_recent_steps(void **state)
{
    (void)state;
    moe_tally tally = {.layers = 2, .experts = 2};
    moe_tally_allocate(&tally);
    for (int step = 1; step <= 30 + MOE_RECENT_STEPS; step++) {
        tally.state.step = step;
        moe_tally_add_load(&tally, step <= 30 ? (int64_t[]){8, 0, 8, 0} : (int64_t[]){4, 4, 2, 5},
                           (int64_t[]){0, 0, 0, 1});
    }
    assert_float_equal(moe_tally_layer_imbalance(&tally, 0), 0, 1e-9);
    assert_float_equal(moe_tally_imbalance(&tally), 0.25, 1e-9);
    assert_int_equal(moe_tally_busiest_expert(&tally, 1), 1);
    assert_float_equal(moe_tally_dropped_share(&tally), 1.0 / 16, 1e-9);
    moe_tally_destroy(&tally);
}

static void speed_counts_training_alone_and_time_left_counts_everything(void **state)
{
    (void)state;
    const moe_tally tally = {.first_step = 10,
                             .last_step = 50,
                             .step_tokens = 100,
                             .state.step = 20,
                             .training_seconds = 2,
                             .evaluation_seconds = 1,
                             .checkpoint_seconds = 1};
    assert_float_equal(moe_tally_tokens_per_second(&tally), 500, 1e-9);
    assert_float_equal(moe_tally_seconds_left(&tally), 12, 1e-9);
}

static void the_summary_flags_a_shared_gpu_and_gives_it_no_remedy(void **state)
{
    (void)state;
    const moe_tally tally = {
        .traced = {.steps = 1, .seconds = 1, .exposed_seconds = 0.9, .exchange_bytes = 1000}};
    const moe_options options = {.overlap = 1};
    const moe_run_folder folder = {0};
    const moe_model_options model = {
        .layout = moe_layout_of(moe_mesh_in_order(2, 1, 2), 1), .batch = 2, .sequences = 1};
    for (int shares_gpu = 0; shares_gpu <= 1; shares_gpu++) {
        const moe_summary summary = {.tally = &tally,
                                     .folder = &folder,
                                     .options = &options,
                                     .device = "cuda",
                                     .device_name = "card",
                                     .transport = "nccl",
                                     .model = &model,
                                     .shares_gpu = shares_gpu};
        char *text = NULL;
        size_t length = 0;
        FILE *stream = open_memstream(&text, &length);
        moe_summary_print(stream, &summary);
        fclose(stream);
        assert_int_equal(strstr(text, "shared a GPU") != NULL, shares_gpu);
        assert_int_equal(strstr(text, "--wire fp8") == NULL, shares_gpu);
        free(text);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(quantities_keep_three_digits_across_their_units),
        cmocka_unit_test(the_load_forgets_all_but_the_recent_steps),
        cmocka_unit_test(speed_counts_training_alone_and_time_left_counts_everything),
        cmocka_unit_test(the_summary_flags_a_shared_gpu_and_gives_it_no_remedy),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

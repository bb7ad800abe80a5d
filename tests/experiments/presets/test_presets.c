#include "experiments/commands/command.h"
#include "experiments/presets/presets.h"
#include "tests/expect.h"

/* Room is left for CUDA's context, cuBLAS and a desktop. */
static void every_preset_trains_on_one_24_gb_card_in_one_pass(void **state)
{
    (void)state;
    const struct {
        const char *name;
        int step_tokens;
    } presets[] = {{"cpu", 768}, {"tiny", 16384}, {"base", 16384}};
    for (size_t i = 0; i < sizeof presets / sizeof *presets; i++) {
        moe_options options;
        moe_options_init(&options);
        EXPECT_OK(moe_preset_apply(&options, presets[i].name));
        assert_int_equal(options.batch * options.context, presets[i].step_tokens);
        options.top_k = 2;
        options.vocab = options.vocab ? options.vocab : MOE_BYTE_VOCAB;
        moe_model_options model = {.use = MOE_USE_TRAINING,
                                   .sequences = moe_choose_micro_batch(0, options.batch, 1, options.context),
                                   .spare_bytes = MOE_SPARE_BYTES};
        assert_int_equal(model.sequences, options.batch);
        moe_model_memory memory = {0};
        EXPECT_OK(moe_model_config_from_options(&options, &model.config));
        EXPECT_OK(moe_model_plan(&model, MOE_DEVICE_CUDA, 1, 1, &memory));
        assert_in_range(memory.parameter_bytes + memory.activation_bytes, 1, (size_t)22 << 30);
        moe_options_destroy(&options);
    }
}

static void a_large_batch_is_split_into_even_passes(void **state)
{
    (void)state;
    assert_int_equal(moe_choose_micro_batch(0, 12, 5, 64), 3);
    assert_int_equal(moe_choose_micro_batch(0, 34, 2, 1024), 9);
    assert_int_equal(moe_choose_micro_batch(0, 8, 1, 100000), 1);
    assert_int_equal(moe_choose_micro_batch(64, 12, 2, 64), 6);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_preset_trains_on_one_24_gb_card_in_one_pass),
        cmocka_unit_test(a_large_batch_is_split_into_even_passes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

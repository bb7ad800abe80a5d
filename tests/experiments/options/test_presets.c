#include "experiments/launch/session.h"
#include "experiments/options/presets.h"
#include "experiments/pricing/sources.h"
#include "experiments/training/plan.h"
#include "tests/expect.h"

#include <glob.h>

static const struct {
    const char *name;
    int cards, step_tokens, micro_batches;
} presets[] = {{"cpu", 1, 768, 1}, {"tiny", 1, 16384, 1}, {"base", 1, 16384, 1}, {"1b", 8, 524288, 4}};
/* Those with stages are in tests/experiments/rig/predict/test_recipes.py. */
enum { PRESETS = sizeof presets / sizeof *presets, PRESETS_WITH_STAGES = 2 };

/* It runs from the project's root. */
static void no_preset_is_left_out_of_these_tests(void **state)
{
    (void)state;
    glob_t files;
    assert_int_equal(glob("experiments/options/presets/*.ini", 0, NULL, &files), 0);
    const size_t count = files.gl_pathc;
    globfree(&files);
    assert_int_equal(count, PRESETS + PRESETS_WITH_STAGES);
}

/* Room is left for CUDA's context, cuBLAS and a desktop. */
static void every_preset_trains_on_its_cards_of_24_gb(void **state)
{
    (void)state;
    for (int i = 0; i < PRESETS; i++) {
        const int cards = presets[i].cards;
        moe_options options;
        moe_options_init(&options);
        EXPECT_OK(moe_preset_apply(&options, presets[i].name));
        assert_int_equal(options.batch * options.model.context, presets[i].step_tokens);
        options.model.top_k = 2;
        options.model.vocab = options.model.vocab ? options.model.vocab : MOE_BYTE_VOCAB;
        moe_model_options model = {.use = MOE_USE_TRAINING,
                                   .sequences = moe_usual_micro_batch(options.micro_batch, options.batch,
                                                                      cards, options.model.context),
                                   .spare_bytes = MOE_SPARE_BYTES};
        assert_int_equal(model.sequences * cards * presets[i].micro_batches, options.batch);
        moe_model_memory memory = {0};
        EXPECT_OK(moe_model_config_from_options(&options, &model.config));
        model.layout = moe_layout_of(moe_mesh_in_order(cards, 1, cards), model.config.layers);
        model.batch = options.batch;
        EXPECT_OK(moe_model_plan(&model, MOE_DEVICE_CUDA, &memory));
        assert_in_range(memory.parameter_bytes + memory.activation_bytes, 1, (size_t)22 << 30);
        moe_options_destroy(&options);
    }
}

static void a_large_batch_is_split_into_even_micro_batches(void **state)
{
    (void)state;
    assert_int_equal(moe_usual_micro_batch(0, 12, 5, 64), 3);
    assert_int_equal(moe_usual_micro_batch(0, 34, 2, 1024), 9);
    assert_int_equal(moe_usual_micro_batch(0, 8, 1, 100000), 1);
    assert_int_equal(moe_usual_micro_batch(64, 12, 2, 64), 6);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_preset_is_left_out_of_these_tests),
        cmocka_unit_test(every_preset_trains_on_its_cards_of_24_gb),
        cmocka_unit_test(a_large_batch_is_split_into_even_micro_batches),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* The ranks and stages that generate takes by itself, on cards that need not be there. */
#include "experiments/checkpoint/spread.h"
#include "experiments/options/options.h"
#include "tests/expect.h"

/* Its layers take 2 bytes for each of 4 width^2 + 3 experts x width x expert_width weights: 128 MiB with one
 * expert, and 416 MiB with four. All else is small beside them. */
static moe_model_options model_of(int experts)
{
    moe_options options;
    moe_options_init(&options);
    options.model.layers = 12;
    options.model.width = 2048;
    options.model.heads = options.model.kv_heads = 16;
    options.model.expert_width = 8192;
    options.model.experts = experts;
    options.model.top_k = 1;
    options.model.vocab = 256;
    options.model.context = 16;
    moe_model_options model = {.use = MOE_USE_GENERATION, .sequences = 1};
    EXPECT_OK(moe_model_config_from_options(&options, &model.config));
    moe_options_destroy(&options);
    return model;
}

static void generate_takes_the_fewest_ranks_and_then_the_fewest_stages_that_hold_the_model(void **state)
{
    (void)state;
    const struct {
        char *option;
        int experts, card_mib, cards, ranks, stages;
        bool fits;
    } cases[] = {
        {"--seed=1", 1, 1600, 8, 1, 1, true},
        {"--seed=1", 1, 600, 8, 3, 3, true},         /* four layers on each */
        {"--seed=1", 1, 600, 2, 2, 2, false},        /* the refusal is then of the best try */
        {"--stages=2", 1, 1600, 8, 2, 2, true},      /* though one card would do */
        {"--stages=1", 1, 600, 8, 8, 1, false},      /* what was given holds */
        {"--seed=1", 4, 2800, 8, 2, 1, true},        /* 12 x (32 + 2 x 96) MiB */
        {"--seed=1", 4, 1750, 8, 3, 3, true},        /* 4 x 416 MiB, where a group of 3 is no better than 2 */
        {"--expert-ranks=2", 4, 1400, 8, 4, 2, true} /* 6 x (32 + 2 x 96) MiB */
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        const moe_split_terms room = {.device = MOE_DEVICE_CUDA, .bytes = (size_t)cases[i].card_mib << 20};
        moe_model_options model = model_of(cases[i].experts);
        moe_options options;
        moe_options_init(&options);
        EXPECT_OK(moe_options_parse(&options, MOE_FOR_GENERATE, 1, &cases[i].option));
        options.ranks = moe_spread_fewest_ranks(&options, room, model, cases[i].cards);
        assert_int_equal(options.ranks, cases[i].ranks);
        assert_int_equal(moe_spread(&options, room, &model), cases[i].fits);
        assert_int_equal(model.layout.mesh.stages, cases[i].stages);
        moe_options_destroy(&options);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(generate_takes_the_fewest_ranks_and_then_the_fewest_stages_that_hold_the_model)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}

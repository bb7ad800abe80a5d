/* The search for a layout, on rigs whose best is plain. */
#include "experiments/model/planning.h"
#include "experiments/pricing/search.h"
#include "tests/experiments/pricing/small.h"

#include <stdlib.h>

/* A layer takes 3 s a sequence, all but a little of it in attention, and 0.3 s a micro-batch. */
static moe_workload plain_work(const moe_model_options *model)
{
    moe_workload work = idle_work(model);
    *cost_of(&work, MOE_COST_ATTENTION) = (moe_cost){.call = 0.3, .row = 1.0 / CONTEXT};
    cost_of(&work, MOE_COST_ATTENTION_INPUTS)->row = cost_of(&work, MOE_COST_ATTENTION_WEIGHTS)->row =
        1.0 / CONTEXT;
    return work;
}

/* Its `bytes` are 0 if nothing fits. `link` may be NULL. */
static moe_priced_layout best_of(moe_search search, const moe_link *link)
{
    moe_wiring wiring;
    if (link)
        moe_wiring_make(&wiring, link, NULL, search.model.layout.mesh.ranks);
    search.wiring = link ? &wiring : NULL;
    moe_priced_layouts found;
    EXPECT_OK(moe_search_layouts(&search, &found));
    for (int index = 0; index < found.count; index++) {
        assert_true(search.bytes == 0 || found.items[index].bytes <= search.bytes);
        assert_true(found.items->price.seconds <= 1.02 * found.items[index].price.seconds);
        assert_int_equal(found.items[index].model.wire, search.model.wire);
        assert_int_equal(found.items[index].model.gradient_wire, search.model.gradient_wire);
    }
    const moe_priced_layout best = found.count > 0 ? *found.items : (moe_priced_layout){0};
    free(found.items);
    return best;
}

static void a_slow_link_gets_stages_and_a_fast_one_the_simplest_layout(void **state)
{
    (void)state;
    const moe_model_options model = small_model(6, moe_mesh_in_order(3, 1, 1), 16);
    const moe_workload work = plain_work(&model);
    const moe_search search = {.model = model, .free = MOE_FREE_ALL, .work = &work};
    const moe_link slow = even_link(3, SEQUENCE_BYTES, SEQUENCE_BYTES);
    const moe_priced_layout staged = best_of(search, &slow), plain = best_of(search, NULL);
    assert_int_equal(staged.model.layout.mesh.stages, 3);
    assert_true(staged.model.layout.slack > 0);
    assert_int_equal(plain.model.layout.mesh.stages, 1);
    assert_int_equal(plain.model.layout.mesh.expert_ranks, 3);
    assert_int_equal(plain.model.layout.in_flight, 1);
    assert_int_equal(plain.model.sequences, 16);
}

/* On two stages with no slack, 64 sequences in m micro-batches take (m + 1) x (f + 64 / m) x 3 s. With a
 * fixed cost f of one sequence, that is least at m = 8. */
static void a_free_micro_batch_weighs_its_fixed_cost_against_the_bubble(void **state)
{
    (void)state;
    const moe_model_options model = small_model(2, moe_mesh_in_order(2, 2, 1), 64);
    moe_workload work = idle_work(&model);
    *cost_of(&work, MOE_COST_ATTENTION) = (moe_cost){.call = 3, .row = 3.0 / CONTEXT};
    const moe_priced_layout best = best_of((moe_search){model, MOE_FREE_MICRO_BATCH, .work = &work}, NULL);
    EXPECT_NEAR(best.price.seconds, 9 * 9 * 3, 0.02);
    assert_int_equal(best.model.layout.mesh.stages, 2);
    assert_int_equal(best.model.layout.slack, 0);
}

static void the_classifier_counts_in_a_free_split_and_a_given_split_stays(void **state)
{
    (void)state;
    const moe_model_options model = small_model(12, moe_mesh_in_order(3, 3, 1), 32);
    moe_workload work = plain_work(&model);
    cost_of(&work, MOE_COST_HEAD)->row = 10.0 / CONTEXT;
    const moe_layout chosen = best_of((moe_search){model, MOE_FREE_SPLIT, .work = &work}, NULL).model.layout;
    assert_memory_equal(chosen.first_layers, ((int[]){0, 5, 10, 12}), 4 * sizeof(int));
    const moe_layout given = best_of((moe_search){model, MOE_FREE_SLACK, .work = &work}, NULL).model.layout;
    assert_memory_equal(given.first_layers, ((int[]){0, 4, 8, 12}), 4 * sizeof(int));
}

static size_t bytes_of(moe_model_options model, int sequences, bool recompute)
{
    moe_model_memory memory;
    model.sequences = sequences;
    model.recompute = recompute;
    EXPECT_OK(moe_model_plan(&model, MOE_DEVICE_CPU, &memory));
    return memory.parameter_bytes + memory.activation_bytes;
}

static void as_memory_shrinks_the_micro_batch_falls_then_it_recomputes_then_nothing_fits(void **state)
{
    (void)state;
    const moe_model_options model = small_model(8, moe_mesh_in_order(1, 1, 1), 12);
    const moe_workload work = plain_work(&model);
    moe_search search = {.model = model, .free = MOE_FREE_ALL, .work = &work};
    for (int sequences = 1; sequences <= 4; sequences++) {
        search.bytes = bytes_of(model, sequences, false);
        const moe_model_options best = best_of(search, NULL).model;
        assert_true(best.sequences == sequences && !best.recompute);
    }
    search.bytes = bytes_of(model, 1, false) - 1;
    assert_true(best_of(search, NULL).model.recompute);
    search.bytes = bytes_of(model, 1, true) - 1;
    moe_priced_layouts found;
    EXPECT_OK(moe_search_layouts(&search, &found));
    assert_int_equal(found.count, 0);
    assert_int_equal(found.least_bytes, search.bytes + 1);
}

static void groups_go_on_fast_pairs_that_are_not_neighbours(void **state)
{
    (void)state;
    static const int partners[] = {5, 7, 4, 6, 2, 0, 3, 1};
    moe_link_timings timings = even_timings(8, SEQUENCE_BYTES / 2.0, 0);
    timings.is_network = timings.is_mpi = false;
    for (int pair = 0; pair < 64; pair++)
        timings.pair_gb_per_s[pair / 8][pair % 8] *=
            partners[pair / 8] == pair % 8 ? 1000 : 1 + 0.01 * (pair % 7);
    moe_link link;
    moe_link_of_timings(&link, &timings);
    const moe_model_options model = small_model(8, moe_mesh_in_order(8, 1, 1), 8);
    const moe_workload work = plain_work(&model);
    const moe_mesh mesh = best_of((moe_search){model, MOE_FREE_ALL, .work = &work}, &link).model.layout.mesh;
    assert_true(mesh.stages == 4 && mesh.expert_ranks == 2);
    assert_memory_equal(mesh.order, ((uint8_t[]){0, 5, 1, 7, 2, 4, 3, 6}), 8);
}

/* In the middle it would carry two boundaries. */
static void a_card_with_a_slow_link_is_the_last_stage(void **state)
{
    (void)state;
    moe_link_timings timings = even_timings(5, 1e9, 0);
    for (int rank = 0; rank < 5; rank++)
        timings.pair_gb_per_s[rank][1] = timings.pair_gb_per_s[1][rank] = 0.1;
    moe_link link;
    moe_wiring wiring;
    moe_link_of_timings(&link, &timings);
    moe_wiring_make(&wiring, &link, NULL, 5);
    moe_mesh mesh = moe_mesh_in_order(5, 5, 1);
    moe_order_ranks(&mesh, &wiring);
    assert_memory_equal(mesh.order, ((uint8_t[]){0, 2, 3, 4, 1}), 5);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_slow_link_gets_stages_and_a_fast_one_the_simplest_layout),
        cmocka_unit_test(a_free_micro_batch_weighs_its_fixed_cost_against_the_bubble),
        cmocka_unit_test(the_classifier_counts_in_a_free_split_and_a_given_split_stays),
        cmocka_unit_test(as_memory_shrinks_the_micro_batch_falls_then_it_recomputes_then_nothing_fits),
        cmocka_unit_test(groups_go_on_fast_pairs_that_are_not_neighbours),
        cmocka_unit_test(a_card_with_a_slow_link_is_the_last_stage),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

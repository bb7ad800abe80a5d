/* The simulator, against steps that were worked out by hand. */
#include "tests/experiments/pricing/small.h"

enum {
    BLOCK_PARAMETERS = 4 * WIDTH * WIDTH + EXPERTS * WIDTH,
    LAYER_EXPERT_PARAMETERS = EXPERTS * 3 * WIDTH * EXPERT_WIDTH,
    GAIN_PARAMETERS = 128, /* padded */
    /* Four vectors; and each choice's expert and weight, and that weight's gradient. */
    JOURNEY_BYTES = 4 * WIDTH * 4 + TOP_K * 12,
    COUNT_BYTES = 2 * 2 * 8 /* of a rank of a pair: tokens and rows, by piece and rank */
};

static const moe_layer_routing to_both = {.rows = {1, 1}, .visits = {1, 1}};

static moe_model_options pipeline(int stages, int micro_batches, int slack)
{
    moe_model_options model = small_model(stages, moe_mesh_in_order(stages, stages, 1), micro_batches);
    model.layout.slack = slack;
    return model;
}

static moe_model_options pair(int layers, int micro_batches)
{
    return small_model(layers, moe_mesh_in_order(2, 1, 2), micro_batches);
}

/* The seconds of a layer's forward, its inputs' gradients and its weights'. */
static moe_workload layer_work(const moe_model_options *model, double forward, double inputs, double weights)
{
    moe_workload work = idle_work(model);
    cost_of(&work, MOE_COST_ATTENTION)->call = forward;
    cost_of(&work, MOE_COST_ATTENTION_INPUTS)->call = inputs;
    cost_of(&work, MOE_COST_EXPERT_WEIGHTS)->call = weights;
    return work;
}

/* What each further micro-batch of a long step takes. */
static double pace_of(const moe_workload *work, moe_model_options model, const moe_link *link)
{
    const int more = 600 * model.layout.in_flight;
    model.batch = more * moe_mesh_stage_ranks(&model.layout.mesh);
    const double shorter = price_of(work, &model, link).seconds;
    model.batch *= 2;
    return (price_of(work, &model, link).seconds - shorter) / more;
}

static void one_forward_one_backward_idles_for_a_micro_batch_at_each_other_stage(void **state)
{
    (void)state;
    static const int counts[] = {1, 3, 8, 31, 1000, 65536};
    for (int stages = 1; stages <= 4; stages++)
        for (size_t index = 0; index < sizeof counts / sizeof *counts; index++) {
            const moe_model_options model = pipeline(stages, counts[index], 0);
            const moe_workload work = layer_work(&model, 1, 2, 0);
            const moe_price price = price_of(&work, &model, NULL);
            EXPECT_SAME(price.seconds, 3.0 * (counts[index] + stages - 1));
            EXPECT_SAME(price.compute_seconds, 3.0 * counts[index]);
            EXPECT_SAME(price.bubble_seconds, 3.0 * (stages - 1));
            EXPECT_SAME(price.exposed_seconds, 0);
            EXPECT_SAME(price.bytes[MOE_BYTES_STAGES], 2.0 * (stages - 1) * counts[index] * SEQUENCE_BYTES);
        }
}

static void weight_gradients_that_are_put_off_fill_two_thirds_of_the_bubble(void **state)
{
    (void)state;
    for (int stages = 2; stages <= 4; stages++) {
        const moe_model_options model = pipeline(stages, 12, 1);
        const moe_workload work = layer_work(&model, 1, 1, 1);
        EXPECT_SAME(price_of(&work, &model, NULL).seconds, 3 * 12 + stages - 1);
    }
}

static void the_slowest_stage_sets_the_pace(void **state)
{
    (void)state;
    const moe_model_options model = pipeline(3, 0, 0);
    moe_workload work = layer_work(&model, 1, 2, 0);
    cost_of(&work, MOE_COST_HEAD)->call = 2;
    EXPECT_SAME(pace_of(&work, model, NULL), 5);
}

/* A message takes a second. Without slack, stage 0 has two micro-batches for a round trip of 3 + 3 + 2. */
static void slack_hides_the_delay_of_a_link(void **state)
{
    (void)state;
    const moe_link link = even_link(2, SEQUENCE_BYTES, SEQUENCE_BYTES);
    const moe_model_options tight = pipeline(2, 1, 0), loose = pipeline(2, 1, 2);
    const moe_workload work = layer_work(&tight, 1, 2, 0);
    EXPECT_NEAR(pace_of(&work, tight, &link), 4, 1e-3);
    EXPECT_NEAR(pace_of(&work, loose, &link), 3, 1e-3);
    /* With one micro-batch, each stage waits a second for a message that is on its way. */
    EXPECT_NEAR(price_of(&work, &tight, &link).exposed_seconds, 1, 0.02);
}

static void a_middle_stage_sends_both_ways_through_one_port(void **state)
{
    (void)state;
    for (int stages = 2; stages <= 4; stages++) {
        const moe_link link = even_link(stages, SEQUENCE_BYTES, SEQUENCE_BYTES);
        const moe_model_options model = pipeline(stages, 1, 4);
        const moe_workload work = idle_work(&model);
        EXPECT_NEAR(pace_of(&work, model, &link), stages == 2 ? 1 : 2, 0.03);
    }
}

static void a_shared_medium_carries_every_boundary_in_turn(void **state)
{
    (void)state;
    for (int stages = 2; stages <= 4; stages++) {
        const moe_link link = even_link(stages, SEQUENCE_BYTES, (double)SEQUENCE_BYTES / stages);
        const moe_model_options model = pipeline(stages, 1, 4);
        const moe_workload work = idle_work(&model);
        EXPECT_NEAR(pace_of(&work, model, &link), 2 * (stages - 1), 0.01);
    }
}

/* All of one rank's tokens travel, and half of the other's. */
static void uneven_traffic_takes_its_busier_way_on_ports_and_its_sum_on_a_medium(void **state)
{
    (void)state;
    const moe_model_options model = pair(1, 1);
    moe_workload work = idle_work(&model);
    work.forced = &(moe_layer_routing){.rows = {1.5, 0.5}, .visits = {1, 0.5}};
    const moe_link ports = even_link(2, 1, 1), medium = even_link(2, 1, 0.5);
    EXPECT_NEAR(pace_of(&work, model, &ports), CONTEXT * JOURNEY_BYTES, 0.01);
    EXPECT_NEAR(pace_of(&work, model, &medium), 1.5 * CONTEXT * JOURNEY_BYTES, 0.01);
}

/* An exchange takes a second, of which the link makes up a quarter if it has rested. */
static void a_shaped_link_gains_its_burst_only_after_a_rest(void **state)
{
    (void)state;
    const moe_model_options model = pair(1, 1);
    moe_link link = even_link(2, CONTEXT * JOURNEY_BYTES / 4.0, CONTEXT * JOURNEY_BYTES / 4.0);
    link.head_start_seconds = 0.25;
    moe_workload work = idle_work(&model);
    work.forced = &to_both;
    EXPECT_NEAR(pace_of(&work, model, &link), 4, 0.01);
    cost_of(&work, MOE_COST_UP)->call = 1;
    cost_of(&work, MOE_COST_EXPERT_INPUTS)->call = 0.1;
    EXPECT_NEAR(pace_of(&work, model, &link), 4 + 1.1 - 0.25 - 0.1, 0.01);
}

/* Each of a layer's four exchanges takes a second, and each piece of compute between them two. */
static void a_second_micro_batch_in_flight_hides_the_exchanges(void **state)
{
    (void)state;
    moe_model_options model = pair(4, 1);
    const moe_link link = even_link(2, CONTEXT * JOURNEY_BYTES / 4.0, CONTEXT * JOURNEY_BYTES / 4.0);
    moe_workload work = layer_work(&model, 2, 2, 0);
    cost_of(&work, MOE_COST_UP)->call = cost_of(&work, MOE_COST_EXPERT_INPUTS)->call = 2;
    cost_of(&work, MOE_COST_HEAD)->call = 2;
    work.forced = &to_both;
    EXPECT_NEAR(pace_of(&work, model, &link), 4 * (8 + 4) + 2, 0.01);
    model.layout.in_flight = 2;
    EXPECT_NEAR(pace_of(&work, model, &link), 4 * 8 + 2, 0.02);
}

/* The own rows hide the first chunk's way out, and each chunk the next one's. */
static void chunks_hide_behind_the_experts_and_each_reads_their_weights(void **state)
{
    (void)state;
    moe_model_options model = pair(1, 1);
    const moe_link link = even_link(2, CONTEXT * JOURNEY_BYTES / 4.0, CONTEXT * JOURNEY_BYTES / 4.0);
    moe_workload work = idle_work(&model);
    for (moe_cost_kind kind = MOE_COST_UP; kind <= MOE_COST_EXPERT_WEIGHTS; kind++)
        cost_of(&work, kind)->row = 2.0 / CONTEXT;
    cost_of(&work, MOE_COST_UP)->weights = 0.25;
    work.forced = &to_both;
    EXPECT_NEAR(pace_of(&work, model, &link), 16 + 1 + 3, 0.01); /* the weights' gradients hide the last */
    model.overlap = 4;
    EXPECT_NEAR(pace_of(&work, model, &link), 16 + 5, 0.01);
}

static void all_wait_for_the_busiest_rank(void **state)
{
    (void)state;
    const moe_model_options model = pair(1, 1);
    moe_workload work = idle_work(&model);
    cost_of(&work, MOE_COST_UP)->row = 1.0 / CONTEXT;
    work.forced = &(moe_layer_routing){.rows = {1.5, 0.5}, .visits = {1, 0.5}};
    const moe_price price = price_of(&work, &model, NULL);
    EXPECT_SAME(price.seconds, 3);
    EXPECT_SAME(price.compute_seconds, 2);
    EXPECT_SAME(price.exposed_seconds, 1);
}

/* Three ranks take 8 sequences as 2, 2 and 2, and then 1, 1 and none. */
static void a_short_last_micro_batch_pays_its_fixed_cost_whole(void **state)
{
    (void)state;
    moe_model_options model = small_model(1, moe_mesh_in_order(3, 1, 1), 1);
    model.batch = 8;
    model.sequences = 2;
    moe_workload work = idle_work(&model);
    *cost_of(&work, MOE_COST_HEAD) = (moe_cost){.call = 10, .row = 1.0 / CONTEXT};
    const moe_price price = price_of(&work, &model, NULL);
    EXPECT_SAME(price.seconds, 23);
    EXPECT_SAME(price.compute_seconds, 20 + 8.0 / 3);
}

static void tokens_travel_four_times_and_once_more_if_their_rows_are_made_again(void **state)
{
    (void)state;
    moe_model_options model = pair(3, 5);
    moe_workload work = idle_work(&model);
    work.forced = &to_both;
    const double saved = price_of(&work, &model, NULL).bytes[MOE_BYTES_TOKENS];
    EXPECT_SAME(saved, 3 * 5 * 2 * (CONTEXT * JOURNEY_BYTES + COUNT_BYTES));
    model.recompute = true;
    EXPECT_SAME(price_of(&work, &model, NULL).bytes[MOE_BYTES_TOKENS] - saved,
                3 * 5 * 2 * CONTEXT * (4 * WIDTH + 8 * TOP_K));
}

/* With no spare memory, a round holds 1.5 even loads, and the pool 1.25. Twice an even load takes two rounds,
 * and the second is made again: ten exchanges less one. */
static void very_uneven_routing_takes_more_rounds(void **state)
{
    (void)state;
    moe_model_options model = pair(1, 1);
    model.sequences = 64;
    model.batch = 128;
    model.spare_bytes = 0;
    moe_link link = even_link(2, 1e15, 1e15);
    link.extra_latency_seconds[MOE_LIKELY] = 1;
    moe_workload work = idle_work(&model);
    work.forced = &(moe_layer_routing){.rows = {1, 1}, .visits = {0.7, 0.7}};
    const double even = price_of(&work, &model, &link).seconds;
    work.forced = &(moe_layer_routing){.rows = {2, 0}, .visits = {1, 0}};
    EXPECT_SAME(price_of(&work, &model, &link).seconds - even, 9 - 4);
}

static double all_parameters(int layers)
{
    return layers * (BLOCK_PARAMETERS + LAYER_EXPERT_PARAMETERS + 2 * GAIN_PARAMETERS) + 2 * VOCAB * WIDTH +
           GAIN_PARAMETERS;
}

static void replicas_send_gradients_and_weights_once_a_step(void **state)
{
    (void)state;
    moe_model_options model = small_model(2, moe_mesh_in_order(2, 1, 1), 7);
    const moe_workload work = idle_work(&model);
    const moe_link link = even_link(2, 1, 1);
    const moe_price native = price_of(&work, &model, &link);
    EXPECT_SAME(native.bytes[MOE_BYTES_GRADIENTS], 4 * all_parameters(2));
    EXPECT_SAME(native.bytes[MOE_BYTES_WEIGHTS], 4 * all_parameters(2));
    EXPECT_NEAR(native.seconds, 4 * all_parameters(2), 0.02); /* shards of whole matrices are uneven */
    model.gradient_wire = MOE_GRADIENT_WIRE_BF16;
    EXPECT_NEAR(price_of(&work, &model, &link).seconds, 3 * all_parameters(2), 0.02);
}

/* The second layer's weights come during the first's forward, and its gradients leave during the first's
 * backward. The classifier's go with it. */
static void a_later_layers_buckets_hide_behind_compute_but_for_their_overlap_cost(void **state)
{
    (void)state;
    const moe_model_options model = small_model(2, moe_mesh_in_order(2, 1, 1), 1);
    moe_workload work = layer_work(&model, 1e6, 1e6, 0);
    moe_link link = even_link(2, 1, 1);
    const double hidden = 4.0 * (BLOCK_PARAMETERS + LAYER_EXPERT_PARAMETERS + VOCAB * WIDTH);
    const moe_price price = price_of(&work, &model, &link);
    EXPECT_NEAR(price.exposed_seconds, 4 * all_parameters(2) - hidden, 0.02);
    link.overlap_cost_share = 0.25;
    EXPECT_NEAR(price_of(&work, &model, &link).seconds - price.seconds, hidden / 4, 0.02);
    work.device = MOE_DEVICE_CUDA;
    EXPECT_SAME(price_of(&work, &model, &link).compute_seconds, 4e6);
}

/* The optimiser moves 32 bytes a parameter, or 28 where one product gave a lone expert's whole gradient. */
static void ranks_share_the_updates_and_a_group_pays_for_packing(void **state)
{
    (void)state;
    const moe_model_options replicas = small_model(2, moe_mesh_in_order(2, 1, 1), 1), group = pair(2, 1);
    moe_workload work = idle_work(&group);
    cost_of(&work, MOE_COST_OPTIMISER)->row = cost_of(&work, MOE_COST_PACKING)->row = 1;
    EXPECT_SAME(price_of(&work, &replicas, NULL).compute_seconds, 32 * all_parameters(2) / 2);
    work.forced = &to_both;
    EXPECT_SAME(price_of(&work, &group, NULL).compute_seconds,
                16 * all_parameters(2) - 4 * LAYER_EXPERT_PARAMETERS + 2 * 8 * SEQUENCE_BYTES);
}

/* Ranks 0 and 2, and 1 and 3, are each a host. Both pipelines cross between the hosts, unless they follow
 * that. */
static void ranks_of_a_host_share_its_way_out_and_the_mesh_says_who_uses_it(void **state)
{
    (void)state;
    moe_link_timings timings = even_timings(4, SEQUENCE_BYTES, 0.75 * SEQUENCE_BYTES);
    for (int rank = 0; rank < 4; rank++)
        timings.pair_gb_per_s[rank][rank ^ 2] *= 10;
    moe_link link;
    moe_link_of_timings(&link, &timings);
    moe_model_options model = small_model(2, moe_mesh_in_order(4, 2, 1), 1);
    model.layout.slack = 4;
    const moe_workload work = idle_work(&model);
    EXPECT_NEAR(pace_of(&work, model, &link), 0.1, 0.5);
    model.layout.mesh.order[1] = 2;
    model.layout.mesh.order[2] = 1;
    EXPECT_NEAR(pace_of(&work, model, &link), 2, 0.02);
}

/* Its first input takes a second to come, and its last gradient one to leave. */
static void a_rank_alone_waits_for_its_link_but_never_for_a_peer(void **state)
{
    (void)state;
    const moe_model_options model = pipeline(2, 10, 2);
    const moe_workload work = layer_work(&model, 2, 4, 0);
    const moe_link link = even_link(2, SEQUENCE_BYTES, SEQUENCE_BYTES);
    moe_wiring wiring;
    moe_wiring_make(&wiring, &link, NULL, 2);
    moe_pricing by = moe_likely_pricing(&work, &wiring);
    by.only_rank = 1;
    moe_price price;
    EXPECT_OK(moe_price_step(&by, &model, &price));
    EXPECT_SAME(price.compute_seconds, 60);
    EXPECT_SAME(price.bubble_seconds, 0);
    EXPECT_NEAR(price.exposed_seconds, 2, 0.01);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_forward_one_backward_idles_for_a_micro_batch_at_each_other_stage),
        cmocka_unit_test(weight_gradients_that_are_put_off_fill_two_thirds_of_the_bubble),
        cmocka_unit_test(the_slowest_stage_sets_the_pace),
        cmocka_unit_test(slack_hides_the_delay_of_a_link),
        cmocka_unit_test(a_middle_stage_sends_both_ways_through_one_port),
        cmocka_unit_test(a_shared_medium_carries_every_boundary_in_turn),
        cmocka_unit_test(uneven_traffic_takes_its_busier_way_on_ports_and_its_sum_on_a_medium),
        cmocka_unit_test(a_shaped_link_gains_its_burst_only_after_a_rest),
        cmocka_unit_test(a_second_micro_batch_in_flight_hides_the_exchanges),
        cmocka_unit_test(chunks_hide_behind_the_experts_and_each_reads_their_weights),
        cmocka_unit_test(all_wait_for_the_busiest_rank),
        cmocka_unit_test(a_short_last_micro_batch_pays_its_fixed_cost_whole),
        cmocka_unit_test(tokens_travel_four_times_and_once_more_if_their_rows_are_made_again),
        cmocka_unit_test(very_uneven_routing_takes_more_rounds),
        cmocka_unit_test(replicas_send_gradients_and_weights_once_a_step),
        cmocka_unit_test(a_later_layers_buckets_hide_behind_compute_but_for_their_overlap_cost),
        cmocka_unit_test(ranks_share_the_updates_and_a_group_pays_for_packing),
        cmocka_unit_test(ranks_of_a_host_share_its_way_out_and_the_mesh_says_who_uses_it),
        cmocka_unit_test(a_rank_alone_waits_for_its_link_but_never_for_a_peer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

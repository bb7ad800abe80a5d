#include "experiments/links/step_model.h"

#include "experiments/model/model.h"
#include "experts/stack.h"

#include <math.h>
#include <stdlib.h>
#include <sys/param.h>

static const double forward_share = MOE_FORWARD_SHARE, backward_share = 1 - MOE_FORWARD_SHARE;
static const double up_share = MOE_UP_SHARE;

/* Between processes of one host. */
static const double count_swap_seconds[MOE_OUTLOOKS] = {2e-6, 10e-6, 50e-6};

typedef struct {
    int rounds;
    double unsaved_share; /* of its rows, which backward sends for and computes again */
} layer_plan;

/* Two clocks for each rank: when its compute stream, and its exchange stream, will have done all so far. */
typedef struct {
    const moe_step_input *input;
    int ranks, places;
    moe_stack *stack; /* with no memory: it says what fits a round, and the pool */
    layer_plan *plans;

    const moe_layer_routing *routing; /* [layers], of this step */
    double tokens[MOE_MAX_RANKS];     /* of this pass */
    double computed[MOE_MAX_RANKS], exchanged[MOE_MAX_RANKS];
    double
        credit[MOE_MAX_RANKS]; /* the part of the link's head start that was left after the last transfer */
    moe_step_estimate totals;
} player;

static void compute(player *play, int rank, double seconds)
{
    play->computed[rank] += seconds;
    play->totals.compute_seconds += seconds / play->ranks;
}

static void compute_tokens(player *play, double seconds_each)
{
    for (int rank = 0; rank < play->ranks; rank++)
        compute(play, rank, play->tokens[rank] * seconds_each);
}

/* What a token costs in a layer at its own rank. */
static double home_seconds(const player *play)
{
    const moe_costs *costs = &play->input->costs;
    return costs->attention + costs->router + play->input->work->config.shared_experts * costs->row;
}

static double group_tokens(const player *play, int rank)
{
    double tokens = 0;
    for (int place = 0; place < play->places; place++)
        tokens += play->tokens[rank - rank % play->places + place];
    return tokens;
}

/* A share of each rank's rows, and of the packing and adding up of its guests. */
static void compute_experts(player *play, int layer, double row_share, double journey_share)
{
    const moe_layer_routing *routing = &play->routing[layer];
    const moe_costs *costs = &play->input->costs;
    for (int rank = 0; rank < play->ranks; rank++) {
        const int place = rank % play->places;
        const double tokens = group_tokens(play, rank);
        const double guests = (tokens - play->tokens[rank]) * routing->visits[place];
        const double sending = play->places > 1 ? guests * costs->journey + costs->layer : 0;
        compute(play, rank, row_share * tokens * routing->rows[place] * costs->row + journey_share * sending);
    }
}

static void finish_transfers(player *play)
{
    for (int rank = 0; rank < play->ranks; rank++)
        play->computed[rank] = fmax(play->computed[rank], play->exchanged[rank]);
}

/* A team is `members` ranks that lie `stride` apart. Its transfer begins once the last of them is ready. */
static void start_transfer(player *play, int members, int stride, double seconds)
{
    if (members == 1)
        return;
    const moe_wiring *wiring = play->input->wiring;
    const double head_start = wiring ? wiring->link->head_start_seconds : 0;
    const double least_seconds = wiring ? moe_latency_seconds(wiring->link, play->input->outlook) : 0;
    for (int team = 0; team < play->ranks / members; team++) {
        const int first = stride == 1 ? team * members : team, end = first + members * stride;
        double begins = 0;
        for (int rank = first; rank < end; rank += stride)
            begins = fmax(begins, fmax(play->computed[rank], play->exchanged[rank]));
        for (int rank = first; rank < end; rank += stride) {
            const double credit = fmin(head_start, play->credit[rank] + begins - play->exchanged[rank]);
            const double gained = fmax(0, fmin(credit, seconds - least_seconds));
            play->credit[rank] = credit - gained;
            play->exchanged[rank] = begins + seconds - gained;
        }
    }
    if (play->input->blocks)
        finish_transfers(play);
}

/* Sends `share` of a layer's journeys in `rounds` all-to-alls, to the experts or home. */
static void start_exchange(player *play, int layer, moe_transfer_kind phase, double share, int rounds)
{
    const moe_step_input *input = play->input;
    const moe_model_config *config = &input->work->config;
    const int places = play->places;
    if (places == 1)
        return;
    const double choice_bytes = phase == MOE_PHASE_DISPATCH            ? sizeof(moe_choice)
                                : phase == MOE_PHASE_DISPATCH_BACKWARD ? sizeof(float)
                                                                       : 0;
    const double journey_bytes =
        config->width * input->work->real_bytes + play->stack->choices_each * choice_bytes;
    const bool is_outward = phase == MOE_PHASE_DISPATCH || phase == MOE_PHASE_COMBINE_BACKWARD;
    moe_traffic_matrix bytes;
    for (int home = 0; home < play->ranks; home++)
        for (int host = 0; host < play->ranks; host++) {
            const bool travels = host != home && host / places == home / places;
            const double journeys =
                travels ? play->tokens[home] * play->routing[layer].visits[host % places] : 0;
            *(is_outward ? &bytes[home][host] : &bytes[host][home]) =
                share * journeys * journey_bytes / rounds;
            play->totals.exchange_bytes += share * journeys * journey_bytes;
        }
    start_transfer(play, places, 1,
                   input->wiring ? rounds * moe_exchange_seconds(input->wiring, input->outlook, bytes) : 0);
}

static void exchange(player *play, int layer, moe_transfer_kind phase, double share, int rounds)
{
    start_exchange(play, layer, phase, share, rounds);
    if (play->places > 1)
        finish_transfers(play);
}

static void start_sum(player *play, int stride, double values)
{
    const moe_step_input *input = play->input;
    const double bytes = values * sizeof(float);
    start_transfer(play, play->ranks / stride, stride,
                   input->wiring ? moe_sum_seconds(input->wiring, input->outlook, stride, bytes) : 0);
}

static void sum_statistics(player *play, double values)
{
    start_sum(play, 1, values);
    finish_transfers(play);
}

/* Each of the ranks that lie `stride` apart sends every other a share of `bytes`. */
static void start_shares(player *play, int stride, double bytes)
{
    const moe_step_input *input = play->input;
    const int members = play->ranks / stride;
    moe_traffic_matrix shares;
    for (int from = 0; from < play->ranks; from++)
        for (int to = 0; to < play->ranks; to++)
            shares[from][to] = from != to && from % stride == to % stride ? bytes / members : 0;
    start_transfer(play, members, stride,
                   input->wiring ? moe_exchange_seconds(input->wiring, input->outlook, shares) : 0);
}

/* A bucket's gradients go to the holders of its shares, or its weights come from them. In fp32 the former is
 * half of a sum. In bf16 it is sent straight, once the bucket before it has arrived. */
static void start_bucket(player *play, int stride, double values, bool is_gather, double weight_bytes)
{
    const bool is_narrow = play->input->work->trace->options.gradient_wire == MOE_GRADIENT_WIRE_BF16;
    if (is_gather || is_narrow)
        start_shares(play, stride, values * (is_gather ? weight_bytes : sizeof(uint16_t)));
    else
        start_sum(play, stride, values / 2);
}

/* As experiments/model/reduction.c: the head goes with the last layer, and the embedding and the gains, which
 * are always gathered in fp32, are layer -1. */
static void start_buckets(player *play, int layer, bool is_gather)
{
    const moe_workload *work = play->input->work;
    const moe_model_config *config = &work->config;
    const bool is_narrow = work->trace->options.gradient_wire == MOE_GRADIENT_WIRE_BF16;
    const double weight_bytes = layer < 0 ? sizeof(float) : work->real_bytes;
    const double value_bytes = is_gather ? weight_bytes : is_narrow ? sizeof(uint16_t) : sizeof(float);
    const double expert = layer < 0 ? 0 : work->expert_parameters;
    const int groups = play->ranks / play->places;
    const double dense =
        layer < 0 ? work->dense_parameters - work->head_parameters - config->layers * work->block_parameters
                  : work->block_parameters + (layer == config->layers - 1 ? work->head_parameters : 0);
    if (is_narrow && !is_gather)
        finish_transfers(play);
    start_bucket(play, 1, dense, is_gather, weight_bytes);
    if (layer >= 0)
        start_bucket(play, play->places, expert * moe_placement_count(play->stack->plan_shape.placement, 0),
                     is_gather, weight_bytes);
    play->totals.sum_bytes += value_bytes * (dense * (play->ranks - 1) + expert * config->experts * (groups - 1));
}

/* Swaps counts, and cuts the layer into rounds as router/plan.c would if all its pieces were alike. */
static layer_plan plan_layer(player *play, int layer)
{
    const moe_step_input *input = play->input;
    const moe_layer_routing *routing = &play->routing[layer];
    const int places = play->places;
    if (places == 1)
        return (layer_plan){.rounds = 1, .unsaved_share = play->stack->shape.recompute};
    double swap_seconds = input->wiring ? count_swap_seconds[input->outlook] : 0;
    if (input->wiring && input->wiring->link->is_network)
        swap_seconds = moe_latency_seconds(input->wiring->link, input->outlook);
    start_transfer(play, places, 1, swap_seconds);
    finish_transfers(play);
    play->totals.exchange_bytes += (double)sizeof(moe_traffic) * places * places * (places - 1) * play->ranks;

    const moe_load limit = play->stack->round_limit;
    const double tokens = group_tokens(play, 0);
    double fullest = 1;
    for (int place = 0; place < places; place++)
        fullest = fmax(fullest,
                       fmax(floor(tokens * routing->rows[place]) / limit.rows,
                            floor((tokens - play->tokens[place]) * routing->visits[place]) / limit.guests));
    const int round_pieces = MAX(1, (int)(places / fullest));
    layer_plan plan = {0};
    for (int piece = 0; piece < places; piece += round_pieces, plan.rounds++) {
        const double share = (double)MIN(round_pieces, places - piece) / places;
        moe_round round = {0};
        for (int place = 0; place < places; place++)
            round.loads[place] =
                (moe_load){.tokens = (int)(share * play->stack->shape.tokens),
                           .guests = (int)(share * (tokens - play->tokens[place]) * routing->visits[place]),
                           .rows = (int)(share * tokens * routing->rows[place])};
        plan.unsaved_share += moe_stack_take_rows(play->stack, &round).is_saved ? 0 : share;
    }
    return plan;
}

static void play_forward(player *play, int layer)
{
    compute_tokens(play, forward_share * home_seconds(play));
    const int rounds = (play->plans[layer] = plan_layer(play, layer)).rounds;
    exchange(play, layer, MOE_PHASE_DISPATCH, 1, rounds);
    compute_experts(play, layer, forward_share, 0.5);
    exchange(play, layer, MOE_PHASE_COMBINE, 1, rounds);
}

/* The later layer's sums queue behind this layer's first exchange, and its second queues behind them. */
static void play_backward(player *play, int layer, bool sums_later_layer)
{
    const layer_plan plan = play->plans[layer];
    const moe_costs *costs = &play->input->costs;
    if (play->stack->shape.recompute)
        compute_tokens(play, forward_share * costs->attention +
                                 up_share * play->input->work->config.shared_experts * costs->row);
    if (plan.unsaved_share > 0) {
        exchange(play, layer, MOE_PHASE_DISPATCH, plan.unsaved_share,
                 (int)ceil(plan.rounds * plan.unsaved_share));
        compute_experts(play, layer, up_share * plan.unsaved_share, 0.25 * plan.unsaved_share);
    }
    exchange(play, layer, MOE_PHASE_COMBINE_BACKWARD, 1, plan.rounds);
    if (sums_later_layer)
        start_buckets(play, layer + 1, false);
    compute_experts(play, layer, backward_share, 0.5);
    exchange(play, layer, MOE_PHASE_DISPATCH_BACKWARD, 1, plan.rounds);
    compute_tokens(play, backward_share * home_seconds(play));
}

static void play_pass(player *play, int sequences, bool is_last)
{
    const moe_model_config *config = &play->input->work->config;
    for (int rank = 0; rank < play->ranks; rank++) {
        const int own = sequences / play->ranks + (rank < sequences % play->ranks);
        play->tokens[rank] = (double)own * config->context;
    }
    moe_stack_begin_pass(play->stack, true);
    for (int layer = 0; layer < config->layers; layer++)
        play_forward(play, layer);
    sum_statistics(play, (double)play->stack->statistics_layout.count);
    compute_tokens(play, play->input->costs.head);
    for (int layer = config->layers - 1; layer >= 0; layer--)
        play_backward(play, layer, is_last && layer + 1 < config->layers);
    for (int layer = 0; is_last && layer >= -1; layer--)
        start_buckets(play, layer, false);
}

static double latest(const player *play)
{
    double seconds = 0;
    for (int rank = 0; rank < play->ranks; rank++)
        seconds = fmax(seconds, play->computed[rank]);
    return seconds;
}

/* All passes but the last are alike, so one stands for them. */
static moe_step_estimate play_step(player *play)
{
    const moe_step_input *input = play->input;
    const int pass_sequences = input->setting.micro_batch * play->ranks;
    const int earlier_passes = (input->setting.batch - 1) / pass_sequences;
    play->totals = (moe_step_estimate){0};
    for (int rank = 0; rank < play->ranks; rank++)
        play->computed[rank] = play->exchanged[rank] = play->credit[rank] = 0;
    if (earlier_passes > 0)
        play_pass(play, pass_sequences, false);
    const double earlier_seconds = (earlier_passes - 1) * latest(play);
    play->totals.compute_seconds *= earlier_passes;
    play->totals.exchange_bytes *= earlier_passes;

    play_pass(play, input->setting.batch - earlier_passes * pass_sequences, true);
    sum_statistics(play, sizeof(moe_step_totals) / (double)sizeof(float));
    for (int rank = 0; rank < play->ranks; rank++)
        compute(play, rank,
                input->costs.parameter *
                    moe_workload_parameters(input->work, play->ranks, play->places, rank % play->places));
    for (int layer = -1; layer < input->work->config.layers; layer++)
        start_buckets(play, layer, true);
    finish_transfers(play);
    play->totals.seconds = earlier_seconds + latest(play);
    return play->totals;
}

static void play_steps(player *play, moe_step_estimate *estimate)
{
    const moe_workload *work = play->input->work;
    const int steps = work->trace->steps;
    double seconds[MOE_DIGEST_STEPS];
    *estimate = (moe_step_estimate){0};
    for (int step = 0; step < steps; step++) {
        play->routing = play->input->routing + (size_t)step * work->config.layers;
        const moe_step_estimate one = play_step(play);
        seconds[step] = one.seconds;
        estimate->compute_seconds += one.compute_seconds / steps;
        estimate->exchange_bytes += one.exchange_bytes / steps;
        estimate->sum_bytes += one.sum_bytes / steps;
    }
    estimate->seconds = moe_median(seconds, steps);
}

moe_status moe_model_step(const moe_step_input *input, moe_step_estimate *estimate)
{
    const moe_model_config *config = &input->work->config;
    const moe_stack_shape shape = {.layers = config->layers,
                                   .tokens = input->setting.micro_batch * config->context,
                                   .width = config->width,
                                   .expert_width = config->expert_width,
                                   .experts = config->experts,
                                   .top_k = config->top_k,
                                   .length = config->context,
                                   .routing = config->routing,
                                   .training = true,
                                   .recompute = input->work->trace->options.recompute,
                                   .places = input->setting.expert_ranks,
                                   .real_bytes = (size_t)input->work->real_bytes,
                                   .spare_bytes = MOE_SPARE_BYTES};
    player play = {.input = input, .ranks = input->setting.ranks, .places = input->setting.expert_ranks};
    MOE_TRY(moe_stack_create(&shape, &play.stack));
    play.plans = calloc(config->layers, sizeof *play.plans);
    const moe_status status = play.plans ? MOE_OK : MOE_FAIL("out of memory for the prediction");
    if (play.plans)
        play_steps(&play, estimate);
    free(play.plans);
    moe_stack_destroy(play.stack);
    return status;
}

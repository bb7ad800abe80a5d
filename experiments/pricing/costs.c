#include "experiments/pricing/costs.h"

/* The kernel that mixes a sequence reaches this share of what plain products do. */
static const double mixing_reach = 0.65;

/* For each number of a token's width: the bytes that a block's norms and rotation move forward, and backward;
 * and that an end of a pass does. */
static const double norm_bytes = 28, norm_backward_bytes = 36, pass_end_bytes = 8;

/* On a GPU, products hide some of the time in which their weights move. An expert's last tile is half empty
 * on average, where whole sequences fill theirs. */
static const double unhidden_share = 0.75, idle_rows = 64;

/* What a piece of compute does. */
typedef struct {
    moe_part part;
    double launches;
    double weights, weight_bytes; /* of its products; what it moves for each of them, whatever its rows */
    double flops, bytes;          /* a row, beyond the two operations for each weight */
} piece;

static piece piece_of(moe_cost_kind kind, const moe_model_config *config, moe_device_kind device)
{
    const double width = config->width, real = (double)moe_real_bytes(device), vector = width * real;
    /* On the CPU, BLAS first copies weights into an order of its own. A gradient is read and written. */
    const double read = device == MOE_DEVICE_CPU ? 3 * real : real, added = 2 * sizeof(float);
    const double queries = (double)config->heads * config->head_size;
    const double projections = 2 * (queries + (double)config->kv_heads * config->head_size) * width;
    const double mixing = 2 * queries * config->context / mixing_reach;
    const double matrix = width * config->expert_width, summed = vector * (1 + 1.0 / config->top_k);
    const double routes = config->experts > 1, gate = routes * width * config->experts;
    const piece pieces[MOE_COSTS] = {
        [MOE_COST_ATTENTION] = {MOE_PART_ATTENTION, 6, projections, read, mixing, norm_bytes * width},
        [MOE_COST_ATTENTION_INPUTS] = {MOE_PART_ATTENTION, 8, projections, read, 2 * mixing,
                                       norm_backward_bytes * width},
        [MOE_COST_ATTENTION_WEIGHTS] = {MOE_PART_ATTENTION, 2, projections, .weight_bytes = added},
        [MOE_COST_PASS_END] = {MOE_PART_ATTENTION, 2, .bytes = pass_end_bytes * width},
        [MOE_COST_ROUTER] = {MOE_PART_ROUTER, 3 * routes, gate, read, .bytes = routes * vector},
        [MOE_COST_ROUTER_BACKWARD] = {MOE_PART_ROUTER, 4 * routes, 2 * gate, (read + added) / 2,
                                      .bytes = 3 * routes * vector},
        [MOE_COST_HOST_WAIT] = {MOE_PART_EXPERTS, .launches = 15},
        [MOE_COST_UP] = {MOE_PART_EXPERTS, 3, 2 * matrix, .weight_bytes = read},
        [MOE_COST_DOWN] = {MOE_PART_EXPERTS, 2, matrix, read, .bytes = summed},
        [MOE_COST_EXPERT_INPUTS] = {MOE_PART_EXPERTS, 3, 3 * matrix, read, .bytes = summed},
        [MOE_COST_EXPERT_WEIGHTS] = {MOE_PART_EXPERTS, 2, 3 * matrix, .weight_bytes = added},
        [MOE_COST_PACKING] = {MOE_PART_EXPERTS, .bytes = 1},
        [MOE_COST_HEAD] = {MOE_PART_HEAD, 5, 3 * width * config->vocab, (2 * read + added) / 3,
                           .bytes = 2 * real * config->vocab},
        [MOE_COST_OPTIMISER] = {MOE_PART_OPTIMISER, .bytes = 1},
    };
    return pieces[kind];
}

moe_costs moe_costs_at(const moe_model_config *config, moe_device_kind device,
                       const moe_pace paces[MOE_PARTS])
{
    const bool is_cpu = device == MOE_DEVICE_CPU;
    moe_costs costs;
    for (moe_cost_kind kind = 0; kind < MOE_COSTS; kind++) {
        const piece work = piece_of(kind, config, device);
        const moe_pace pace = paces[moe_cost_is_of_sending(kind) ? MOE_PART_OPTIMISER : work.part];
        const double product = 2 * work.weights * pace.flop_seconds;
        const bool has_idle_rows = !is_cpu && kind >= MOE_COST_UP && kind <= MOE_COST_EXPERT_INPUTS;
        const double moving =
            work.weights * work.weight_bytes * pace.byte_seconds * (is_cpu ? 1 : unhidden_share);
        costs.of[kind] =
            (moe_cost){.part = work.part,
                       .call = pace.fixed_scale * work.launches * pace.launch_seconds,
                       .weights = pace.fixed_scale * (moving + has_idle_rows * idle_rows * product),
                       .row = product + work.flops * pace.flop_seconds + work.bytes * pace.byte_seconds};
    }
    return costs;
}

double moe_layer_token_seconds(const moe_costs *costs, const moe_model_config *config, double tokens)
{
    double seconds = 0;
    for (moe_cost_kind kind = MOE_COST_ATTENTION; kind <= MOE_COST_EXPERT_WEIGHTS; kind++)
        if (kind >= MOE_COST_UP)
            seconds += moe_cost_seconds(costs->of[kind], config->experts + config->shared_experts,
                                        tokens * (config->top_k + config->shared_experts));
        else if (kind != MOE_COST_PASS_END && kind != MOE_COST_HOST_WAIT)
            seconds += moe_cost_seconds(costs->of[kind], 1, tokens);
    return seconds / tokens;
}

double moe_head_token_seconds(const moe_costs *costs, double tokens)
{
    return moe_cost_seconds(costs->of[MOE_COST_HEAD], 1, tokens) / tokens;
}

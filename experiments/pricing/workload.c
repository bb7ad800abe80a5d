#include "experiments/pricing/workload.h"

#include "experiments/support/median.h"
#include "router/placement.h"

#include <math.h>
#include <sys/param.h>

static moe_placement placement_of(const moe_workload *work, int expert_ranks)
{
    return (moe_placement){.experts = work->config.experts, .expert_ranks = expert_ranks};
}

/* `step` counts the trace's digested steps. */
static void add_traced_rows(const moe_workload *work, int step, int layer, int expert_ranks, double *rows)
{
    const moe_trace_shape shape = work->trace->shape;
    const int64_t *load = work->trace->loads + ((size_t)step * shape.layers + layer) * shape.experts;
    const double tokens = (double)work->trace->options.batch * work->config.context;
    for (int expert = 0; expert < shape.experts; expert++)
        rows[moe_placement_owner(placement_of(work, expert_ranks), expert)] += (double)load[expert] / tokens;
}

static int median_step(const moe_workload *work, int expert_ranks)
{
    const int steps = work->trace->steps;
    double busiest[MOE_DIGEST_STEPS] = {0}, sorted[MOE_DIGEST_STEPS];
    for (int step = 0; step < steps; step++) {
        for (int layer = 0; layer < work->config.layers; layer++) {
            double rows[MOE_MAX_RANKS] = {0}, most = 0;
            add_traced_rows(work, step, layer, expert_ranks, rows);
            for (int expert_rank = 0; expert_rank < expert_ranks; expert_rank++)
                most = fmax(most, rows[expert_rank]);
            busiest[step] += most;
        }
        sorted[step] = busiest[step];
    }
    const double median = moe_median(sorted, steps);
    int nearest = 0;
    for (int step = 1; step < steps; step++)
        nearest = fabs(busiest[step] - median) < fabs(busiest[nearest] - median) ? step : nearest;
    return nearest;
}

/* The step's own load says how many rows an expert rank had. Tokens from all steps' samples in turn say how
 * often rows share a journey. */
static void route_as_traced(const moe_workload *work, int step, int layer, int expert_ranks,
                            moe_layer_routing *routing)
{
    enum { ENOUGH_TOKENS = 1024 };
    const moe_trace_digest *trace = work->trace;
    const moe_trace_shape shape = trace->shape;
    const int passes =
        expert_ranks > 1 ? MIN(trace->steps, howmany(ENOUGH_TOKENS, MAX(1, shape.sample_tokens))) : 0;
    int owners[MOE_MAX_EXPERTS], rows[MOE_MAX_RANKS] = {0}, visits[MOE_MAX_RANKS] = {0};
    for (int expert = 0; expert < shape.experts; expert++)
        owners[expert] = moe_placement_owner(placement_of(work, expert_ranks), expert);
    for (int index = 0; index < passes * shape.sample_tokens; index++) {
        const size_t token = index % shape.sample_tokens;
        const size_t sampled = (token + index / shape.sample_tokens) % trace->steps;
        const int32_t *choices =
            trace->samples + ((sampled * shape.layers + layer) * shape.sample_tokens + token) * shape.top_k;
        uint64_t visited = 0;
        for (int choice = 0; choice < shape.top_k; choice++) {
            const int expert = choices[choice];
            if (expert < 0)
                continue;
            const int expert_rank = owners[expert];
            rows[expert_rank]++;
            visits[expert_rank] += !(visited >> expert_rank & 1);
            visited |= UINT64_C(1) << expert_rank;
        }
    }
    add_traced_rows(work, step, layer, expert_ranks, routing->rows);
    for (int expert_rank = 0; expert_rank < expert_ranks; expert_rank++)
        routing->visits[expert_rank] =
            fmin(1, routing->rows[expert_rank] *
                        (rows[expert_rank] > 0 ? (double)visits[expert_rank] / rows[expert_rank] : 1));
}

/* Tokens choose at random, but for a favourite expert, which is another in each layer. A capacity drops rows
 * alike. Experts that choose all take the same. */
static void route_at_random(const moe_workload *work, int layer, int expert_ranks, moe_layer_routing *routing)
{
    const moe_model_config *config = &work->config;
    const moe_placement placement = placement_of(work, expert_ranks);
    const double experts = config->experts, top_k = config->top_k, capacity = config->routing.capacity_factor;
    const bool experts_choose =
        moe_routing_selection(config->routing, config->experts, true) == MOE_BY_EXPERTS;
    const double favoured = experts_choose ? 1 : fmin(fmax(1, work->imbalance), experts / top_k);
    const double others = experts > 1 ? (experts - favoured) / (experts - 1) : 1;
    const double most = capacity > 0 && !experts_choose ? capacity : INFINITY;
    for (int expert_rank = 0; expert_rank < expert_ranks; expert_rank++) {
        const int held = moe_placement_count(placement, expert_rank);
        const double first = fmin(expert_rank == layer % expert_ranks ? favoured : others, most);
        const double rest = (held - 1) * fmin(others, most); /* both in mean loads */
        double misses = 1 - first * top_k / experts;
        for (int choice = 0; choice < config->top_k && misses > 0; choice++)
            misses *= fmax(0, 1 - rest / fmax(1, experts - 1 - choice));
        routing->rows[expert_rank] = (first + rest) * top_k / experts;
        routing->visits[expert_rank] = 1 - (experts_choose ? pow(1 - top_k / experts, held) : misses);
    }
}

void moe_workload_route(const moe_workload *work, int expert_ranks, moe_layer_routing *routing)
{
    const int step = work->trace ? median_step(work, expert_ranks) : 0;
    for (int layer = 0; layer < work->config.layers; layer++) {
        routing[layer] = (moe_layer_routing){0};
        if (work->forced)
            routing[layer] = *work->forced;
        else if (work->trace)
            route_as_traced(work, step, layer, expert_ranks, &routing[layer]);
        else
            route_at_random(work, layer, expert_ranks, &routing[layer]);
    }
}

double moe_workload_head_layers(const moe_workload *work, int sequences)
{
    const double tokens = (double)sequences * work->config.context;
    const moe_costs *costs = &work->costs[MOE_LIKELY];
    return moe_head_token_seconds(costs, tokens) / moe_layer_token_seconds(costs, &work->config, tokens);
}

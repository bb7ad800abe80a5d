#include "experiments/training/footprint.h"

#include "experts/journey.h"
#include "router/plan.h"

#include <sys/param.h>

enum { CONTEXT_BYTES = 768 << 20, NCCL_BYTES = 256 << 20 };

static size_t fixed_bytes(const moe_run_shape *run)
{
    return run->device == MOE_DEVICE_CUDA ? MOE_CUDA_BACKEND_BYTES : 0;
}

static size_t assumed_bytes(const moe_run_shape *run)
{
    return run->device == MOE_DEVICE_CUDA ? CONTEXT_BYTES + (run->ranks > 1 ? NCCL_BYTES : 0) : 0;
}

static moe_model_options model_of(const moe_run_shape *run)
{
    moe_model_options model = run->model;
    model.layout = moe_layout_of(moe_mesh_in_order(run->ranks, 1, run->expert_ranks), model.config.layers);
    model.batch = run->batch;
    return model;
}

moe_status moe_footprint_of(const moe_run_shape *run, moe_footprint *footprint)
{
    *footprint = (moe_footprint){.fixed_bytes = fixed_bytes(run), .assumed_bytes = assumed_bytes(run)};
    const moe_model_options model = model_of(run);
    MOE_TRY(moe_model_plan(&model, run->device, &footprint->model));
    footprint->peak_bytes =
        footprint->model.parameter_bytes + footprint->model.activation_bytes + footprint->fixed_bytes;
    footprint->needed_bytes = footprint->peak_bytes + footprint->assumed_bytes;
    return MOE_OK;
}

int moe_footprint_largest_micro_batch(const moe_run_shape *run, int most, size_t card_bytes)
{
    const size_t room_bytes = card_bytes - MIN(card_bytes, fixed_bytes(run) + assumed_bytes(run));
    moe_model_options model = model_of(run);
    model.sequences = most;
    return moe_model_most_sequences(&model, run->device, room_bytes);
}

/* The chance that some of a token's experts are among the `held` of one place. A limit below an even load
 * keeps each choice with that chance. */
static double visit_chance(const moe_model_config *config, int held)
{
    const double factor = config->routing.capacity_factor, kept = factor > 0 ? fmin(1, factor) : 1;
    if (moe_routing_selection(config->routing, config->experts, true) == MOE_BY_EXPERTS)
        return 1 - pow(1 - (double)config->top_k / config->experts, held);
    double misses = 1;
    for (int choice = 0; choice < config->top_k; choice++)
        misses *= fmax(0, 1 - kept * held / (config->experts - choice));
    return 1 - misses;
}

static double token_bytes(const moe_run_shape *run)
{
    const moe_model_config *config = &run->model.config;
    const int expert_ranks = run->expert_ranks;
    double journeys = 0, journey_bytes = 0;
    for (int expert_rank = 0; expert_rank < expert_ranks; expert_rank++)
        journeys += visit_chance(
            config, moe_placement_count((moe_placement){config->experts, expert_ranks}, expert_rank));
    journeys *= (double)run->batch * config->context * (expert_ranks - 1) / expert_ranks;
    for (moe_transfer_kind phase = MOE_PHASE_DISPATCH; phase < MOE_PHASES; phase++)
        journey_bytes +=
            (phase == MOE_PHASE_DISPATCH && run->model.recompute ? 2 : 1) *
            (double)moe_journey_bytes(run->model.wire, moe_real_bytes(run->device), config->width,
                                      moe_model_choices_each(config, true), phase);
    const moe_plan_shape shape = {.placement = {config->experts, expert_ranks}, .chunks = run->model.overlap};
    const double micro_batches = ceil((double)run->batch / run->ranks / run->model.sequences);
    const double count_bytes =
        (double)sizeof(moe_traffic) * moe_plan_pieces(shape) * expert_ranks * (expert_ranks - 1) * run->ranks;
    return config->layers * (journeys * journey_bytes + micro_batches * count_bytes);
}

moe_status moe_step_traffic_of(const moe_run_shape *run, moe_step_traffic *traffic)
{
    traffic->token_bytes = token_bytes(run);
    const moe_model_options model = model_of(run);
    return moe_model_plan_traffic(&model, run->device, &traffic->model);
}

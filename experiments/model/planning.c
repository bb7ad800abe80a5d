#include "experiments/model/planning.h"

#include "experiments/model/memory.h"

static size_t all_bytes(moe_model_memory memory)
{
    return memory.parameter_bytes + memory.activation_bytes;
}

/* Shards are whole matrices, so any rank may be the fullest. */
moe_status moe_model_plan(const moe_model_options *options, moe_device_kind device, int ranks,
                          int expert_ranks, moe_model_memory *memory)
{
    *memory = (moe_model_memory){0};
    moe_status status = MOE_OK;
    for (int rank = 0; rank < ranks && status == MOE_OK; rank++) {
        moe_model model = {0};
        status = moe_model_describe(&model, options, device, ranks, expert_ranks, rank);
        if (all_bytes(model.size) > all_bytes(*memory))
            *memory = model.size;
        moe_model_release(&model);
    }
    return status;
}

moe_status moe_model_plan_traffic(const moe_model_options *options, moe_device_kind device, int ranks,
                                  int expert_ranks, moe_model_traffic *traffic)
{
    *traffic = (moe_model_traffic){0};
    moe_status status = MOE_OK;
    for (int rank = 0; rank < expert_ranks && status == MOE_OK; rank++) { /* those of one group */
        moe_model model = {0};
        status = moe_model_describe(&model, options, device, ranks, expert_ranks, rank);
        if (rank == 0)
            moe_reductions_count_bytes(&model, MOE_TEAM_ALL, traffic);
        moe_reductions_count_bytes(&model, MOE_TEAM_REPLICAS, traffic);
        moe_model_release(&model);
    }
    return status;
}

/* A micro-batch that is refused for its size does not fit either. */
int moe_model_most_sequences(const moe_model_options *options, moe_device_kind device, int ranks,
                             int expert_ranks, size_t bytes)
{
    int fitting = 0;
    for (int too_many = options->sequences + 1; too_many - fitting > 1;) {
        moe_model_options smaller = *options;
        moe_model_memory memory = {0};
        smaller.sequences = (fitting + too_many) / 2;
        const bool is_planned = moe_model_plan(&smaller, device, ranks, expert_ranks, &memory) == MOE_OK;
        *(is_planned && all_bytes(memory) <= bytes ? &fitting : &too_many) = smaller.sequences;
    }
    return fitting;
}

static double in_gib(size_t bytes)
{
    return (double)bytes / 0x1p30;
}

moe_status moe_model_check_fit(const moe_model_options *options, const moe_rank *rank, size_t free_bytes)
{
    const moe_device_kind device = rank->device->kind;
    moe_model_memory needed = {0};
    const int ranks = rank->world->ranks, expert_ranks = rank->world->mesh.expert_ranks;
    MOE_TRY(moe_model_plan(options, device, ranks, expert_ranks, &needed));
    if (all_bytes(needed) <= free_bytes)
        return MOE_OK;

    moe_model_options recomputing = *options;
    recomputing.recompute = true;
    const int fitting = moe_model_most_sequences(options, device, ranks, expert_ranks, free_bytes);
    const int fitting_recomputed =
        moe_model_most_sequences(&recomputing, device, ranks, expert_ranks, free_bytes);
    moe_set_error(
        "the model needs %.1f GiB of memory on a rank (%.1f for parameters and %.1f for activations), "
        "but %.1f GiB is free for it on %s",
        in_gib(all_bytes(needed)), in_gib(needed.parameter_bytes), in_gib(needed.activation_bytes),
        in_gib(free_bytes), device == MOE_DEVICE_CPU ? "the host" : rank->device->name);
    if (fitting > 0)
        return MOE_REFUSE("%s; --micro-batch %d fits", moe_error_message(), fitting);
    if (fitting_recomputed > 0)
        return MOE_REFUSE("%s; --recompute --micro-batch %d fits", moe_error_message(), fitting_recomputed);
    if (options->use != MOE_USE_TRAINING)
        return MOE_REFUSE("%s; spread the experts over more GPUs, or lower %s", moe_error_message(),
                          options->use == MOE_USE_GENERATION ? "--tokens" : "--context");
    return MOE_REFUSE("%s; no micro-batch fits, so spread the experts over more GPUs, or lower --layers, "
                      "--width, --experts, --expert-width or --context",
                      moe_error_message());
}

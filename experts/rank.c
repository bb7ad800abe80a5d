#include "experts/rank.h"

#include "router/plan.h"
#include "runtime/exchange/route_log.h"
#include "runtime/hardware/rank_links.h"

#include <string.h>

/* Settles AUTO alike on all ranks, and refuses a GPU that is not there. */
static moe_status choose_device(moe_world *world, moe_device_kind *kind, int *index)
{
    *index = 0;
    if (*kind == MOE_DEVICE_CPU)
        return MOE_OK;
    const char *why_none = "";
    const int gpus = moe_gpu_count(&why_none);
    double lacking = gpus == 0;
    MOE_TRY(moe_world_max(world, MOE_TEAM_ALL, &lacking, 1));
    if (*kind == MOE_DEVICE_AUTO)
        *kind = lacking > 0 ? MOE_DEVICE_CPU : MOE_DEVICE_CUDA;
    if (*kind == MOE_DEVICE_CPU)
        return MOE_OK;
    if (gpus == 0)
        return MOE_REFUSE("device is cuda, but rank %d has no GPU (%s); use --device cpu to run without one",
                          world->rank, why_none);
    *index = world->is_borrowed ? moe_gpu_current() : moe_choose_gpu(world, gpus);
    return MOE_OK;
}

static moe_status open_device(moe_rank *rank, moe_rank_options options)
{
    int index = 0;
    MOE_TRY(choose_device(rank->world, &options.device, &index));
    MOE_TRY(moe_device_open(options.device, index, &rank->device));
    return moe_backend_open(rank->device, options.kernel_class, &rank->backend);
}

moe_status moe_rank_open(moe_rank *rank, moe_world *world, moe_rank_options options)
{
    *rank = (moe_rank){.world = world};
    MOE_TRY(moe_world_arrange(world, &options.mesh));
    MOE_TRY(moe_world_agree(world, open_device(rank, options)));
    MOE_TRY(moe_world_agree(world, moe_timeline_create(world, rank->device, &rank->timeline)));
    if (moe_path_steer_nccl(options.path))
        moe_route_log_insist();
    const moe_transport_kind transport = options.path == MOE_PATH_MPI ? MOE_TRANSPORT_MPI : options.transport;
    return moe_world_agree(
        world, moe_exchange_open(world, rank->device, rank->timeline, transport, &rank->exchange));
}

void moe_rank_close(moe_rank *rank)
{
    moe_exchange_close(rank->exchange);
    moe_timeline_destroy(rank->timeline);
    moe_backend_close(rank->backend);
    moe_device_close(rank->device);
    *rank = (moe_rank){0};
}

moe_status moe_rank_free_bytes(const moe_rank *rank, size_t *bytes)
{
    int sharers = rank->world->host_ranks;
    if (rank->device->kind != MOE_DEVICE_CPU) {
        char ids[MOE_MAX_RANKS][sizeof rank->device->id];
        MOE_TRY(moe_world_all_gather(rank->world, MOE_TEAM_ALL, rank->device->id, sizeof *ids, ids));
        sharers = 1;
        for (int other = 0; other < rank->world->ranks; other++)
            sharers += other != rank->world->rank && strcmp(ids[other], rank->device->id) == 0;
    }
    MOE_TRY(moe_device_free_bytes(rank->device, bytes));
    *bytes /= sharers;
    return MOE_OK;
}

moe_label moe_transfer_label(moe_transfer_kind kind, int layer)
{
    static const char *const names[] = {
        [MOE_PHASE_PLAN] = "plan",
        [MOE_PHASE_DISPATCH] = "dispatch",
        [MOE_PHASE_COMBINE] = "combine",
        [MOE_PHASE_DISPATCH_BACKWARD] = "dispatch backward",
        [MOE_PHASE_COMBINE_BACKWARD] = "combine backward",
        [MOE_TRANSFER_GRADIENTS] = "gradient sum",
        [MOE_TRANSFER_STATISTICS] = "statistics sum",
        [MOE_TRANSFER_ACTIVATIONS] = "activations",
        [MOE_TRANSFER_ACTIVATION_GRADIENTS] = "activation gradients",
    };
    return (moe_label){.name = names[kind], .kind = (int)kind, .layer = layer};
}

/* A label's name is static. */
#define CHUNKS_OF(name)                                                                                    \
    {                                                                                                      \
        name " 1", name " 2", name " 3", name " 4", name " 5", name " 6", name " 7", name " 8", name " 9", \
            name " 10", name " 11", name " 12", name " 13", name " 14", name " 15", name " 16"             \
    }

moe_label moe_chunk_label(moe_transfer_kind phase, int layer, int chunk)
{
    _Static_assert(MOE_MAX_CHUNKS == 16, "name every chunk");
    static const char *const names[MOE_PHASES][MOE_MAX_CHUNKS] = {
        [MOE_PHASE_DISPATCH] = CHUNKS_OF("dispatch chunk"),
        [MOE_PHASE_COMBINE] = CHUNKS_OF("combine chunk"),
        [MOE_PHASE_DISPATCH_BACKWARD] = CHUNKS_OF("dispatch backward chunk"),
        [MOE_PHASE_COMBINE_BACKWARD] = CHUNKS_OF("combine backward chunk"),
    };
    return (moe_label){.name = names[phase][chunk], .kind = (int)phase, .layer = layer};
}

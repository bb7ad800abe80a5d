#include "experiments/checkpoint/tensor_stream.h"

#include "router/placement.h"

#include <sys/param.h>

typedef struct {
    moe_world *world;
    moe_device *device;
    moe_hdf5_file *file;
    bool is_saving;
    float *staging; /* host memory for a piece */

    /* The tensor under way. */
    const moe_tensor *tensor;
    moe_stored_kind kind;
    moe_hdf5_dataset dataset;
} stream;

/* What this rank has of a piece, as the file stores it. */
typedef struct {
    moe_extent within; /* counted from the piece's start */
    float *values;     /* device memory */
} portion;

/* A tensor that is not trained has no shards: it is in fp32, and whole on every rank. */
static portion find_portion(const stream *flow, moe_piece piece)
{
    const moe_tensor *tensor = flow->tensor;
    const moe_shard whole = {.extent = {0, moe_tensor_count(tensor)}, .weights = tensor->values};
    const moe_shard *shard = tensor->optimiser == MOE_UNTRAINED ? &whole : &tensor->shard;
    const moe_extent extent = moe_piece_extent(flow->tensor, piece),
                     own = moe_extent_overlap(extent, shard->extent);
    if (moe_extent_count(own) == 0)
        return (portion){0};
    float *const kinds[MOE_STORED_KINDS] = {[MOE_STORED_WEIGHTS] = shard->weights,
                                            [MOE_STORED_FIRST_MOMENTS] = shard->first_moments,
                                            [MOE_STORED_SECOND_MOMENTS] = shard->second_moments};
    return (portion){{own.begin - extent.begin, own.end - extent.begin},
                     kinds[flow->kind] + (own.begin - shard->extent.begin)};
}

static moe_status copy_now(moe_device *device, void *to, const void *from, size_t bytes)
{
    MOE_TRY(moe_device_copy(device, MOE_STREAM_COMPUTE, to, from, bytes));
    return moe_device_finish(device);
}

/* A replica tells rank 0 where its portion lies, and then sends it, unless it is empty. */
static moe_status send_portion(stream *flow, int replica_rank, moe_extent within)
{
    moe_world *world = flow->world;
    const bool is_sending = world->rank != 0;
    MOE_TRY(is_sending ? moe_world_send(world, 0, &within, sizeof within)
                       : moe_world_receive(world, replica_rank, &within, sizeof within));
    float *values = flow->staging + within.begin;
    const size_t bytes = moe_extent_count(within) * sizeof(float);
    if (bytes == 0)
        return MOE_OK;
    return is_sending ? moe_world_send(world, 0, values, bytes)
                      : moe_world_receive(world, replica_rank, values, bytes);
}

/* The replicas of an expert have the same expert rank in each group. */
static moe_status save_piece(stream *flow, moe_piece piece)
{
    moe_world *world = flow->world;
    const moe_placement placement = {.experts = flow->tensor->experts,
                                     .expert_ranks = world->mesh.expert_ranks};
    const int first = placement.experts > 0 ? moe_placement_owner(placement, piece.expert) : 0;
    const int stride = placement.experts > 0 ? world->mesh.expert_ranks : 1;
    const portion own = find_portion(flow, piece);
    moe_status status = copy_now(flow->device, flow->staging + own.within.begin, own.values,
                                 moe_extent_count(own.within) * sizeof(float));
    for (int rank = first; rank < world->ranks && flow->tensor->optimiser != MOE_UNTRAINED; rank += stride)
        if (rank != 0 && (world->rank == 0 || world->rank == rank))
            MOE_TRY(send_portion(flow, rank, own.within));
    if (status == MOE_OK && flow->file)
        status = moe_piece_write(&flow->dataset, piece, flow->staging);
    return moe_world_agree(world, status);
}

/* Every replica needs all of the weights, but only its shard of the moments. */
static moe_status keep_piece(stream *flow, moe_piece piece)
{
    const moe_extent extent = moe_piece_extent(flow->tensor, piece);
    if (moe_extent_count(extent) == 0)
        return MOE_OK;
    if (flow->kind == MOE_STORED_WEIGHTS)
        return moe_tensor_store(flow->tensor, flow->device, extent, flow->staging);
    const portion own = find_portion(flow, piece);
    return copy_now(flow->device, own.values, flow->staging + own.within.begin,
                    moe_extent_count(own.within) * sizeof(float));
}

static moe_status load_piece(stream *flow, moe_piece piece)
{
    moe_status status = flow->file ? moe_piece_read(&flow->dataset, piece, flow->staging) : MOE_OK;
    MOE_TRY(moe_world_broadcast(flow->world, MOE_TEAM_ALL, 0, flow->staging,
                                sizeof(float) * piece.rows * flow->tensor->columns));
    if (status == MOE_OK)
        status = keep_piece(flow, piece);
    return moe_world_agree(flow->world, status);
}

static moe_status move_tensor(stream *flow, const moe_tensor *tensor, moe_stored_kind kind)
{
    flow->tensor = tensor;
    flow->kind = kind;
    moe_status status = MOE_OK;
    if (flow->file)
        status = flow->is_saving ? moe_stored_tensor_create(flow->file, tensor, kind, &flow->dataset)
                                 : moe_stored_tensor_open(flow->file, tensor, kind, &flow->dataset);
    status = moe_world_agree(flow->world, status);
    for (moe_piece piece = {0}; status == MOE_OK && moe_next_piece(tensor, &piece);)
        status = flow->is_saving ? save_piece(flow, piece) : load_piece(flow, piece);
    const moe_status closed = moe_hdf5_close_dataset(&flow->dataset, status);
    return status == MOE_OK ? moe_world_agree(flow->world, closed) : status;
}

static moe_status allocate_staging(stream *flow, const moe_parameters *parameters)
{
    size_t count = 0;
    for (int index = 0; index < parameters->tensor_count; index++) {
        const moe_tensor *tensor = &parameters->tensors[index];
        count = MAX(count, (size_t)moe_piece_rows(tensor->rows, tensor->columns) * tensor->columns);
    }
    MOE_TRY(moe_device_finish(flow->device));
    return moe_device_allocate_host(flow->device, count * sizeof(float), (void **)&flow->staging);
}

static moe_status move_tensors(moe_model *model, moe_hdf5_file *file, bool is_saving, bool with_moments)
{
    const moe_parameters *parameters = moe_model_parameters(model);
    const moe_rank *rank = moe_model_rank(model);
    stream flow = {.world = rank->world, .device = rank->device, .file = file, .is_saving = is_saving};
    moe_status status = moe_world_agree(flow.world, allocate_staging(&flow, parameters));
    for (moe_stored_kind kind = 0; kind < (with_moments ? MOE_STORED_KINDS : MOE_STORED_FIRST_MOMENTS);
         kind++)
        for (int index = 0; index < parameters->tensor_count && status == MOE_OK; index++)
            if (kind == MOE_STORED_WEIGHTS || parameters->tensors[index].optimiser != MOE_UNTRAINED)
                status = move_tensor(&flow, &parameters->tensors[index], kind);
    moe_device_free_host(flow.device, flow.staging);
    return status;
}

moe_status moe_tensors_save(moe_model *model, moe_hdf5_file *file, bool with_moments)
{
    return move_tensors(model, file, true, with_moments);
}

moe_status moe_tensors_load(moe_model *model, moe_hdf5_file *file, bool with_moments)
{
    return move_tensors(model, file, false, with_moments);
}

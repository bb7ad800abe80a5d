#include "experiments/training/tensor_stream.h"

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
    float *values;
    moe_hdf5_dataset dataset;
} stream;

/* Where a piece is on this rank's device, or NULL if it is on another's. */
static float *find_piece(const stream *flow, moe_piece piece)
{
    const moe_tensor *tensor = flow->tensor;
    const int held = piece.expert - tensor->first_expert;
    if (held < 0 || held >= tensor->held)
        return NULL;
    return flow->values + ((size_t)held * tensor->rows + piece.first_row) * tensor->columns;
}

static size_t piece_bytes(const stream *flow, moe_piece piece)
{
    return sizeof(float) * piece.rows * flow->tensor->columns;
}

static moe_status copy_now(moe_device *device, void *to, const void *from, size_t bytes)
{
    MOE_TRY(moe_device_copy(device, MOE_STREAM_COMPUTE, to, from, bytes));
    return moe_device_finish(device);
}

/* Rank 0's group holds everything once. */
static moe_status save_piece(stream *flow, moe_piece piece)
{
    moe_world *world = flow->world;
    const moe_placement placement = {.experts = flow->tensor->experts, .places = world->group_ranks};
    const int owner = placement.experts > 0 ? moe_placement_owner(placement, piece.expert) : 0;
    const size_t bytes = piece_bytes(flow, piece);
    moe_status status = MOE_OK;
    if (world->group == 0 && world->place == owner) {
        status = copy_now(flow->device, flow->staging, find_piece(flow, piece), bytes);
        if (world->rank != 0)
            MOE_TRY(moe_world_send(world, 0, flow->staging, bytes));
    } else if (world->rank == 0) {
        MOE_TRY(moe_world_receive(world, moe_team_rank(world, MOE_TEAM_GROUP, owner), flow->staging, bytes));
    }
    if (status == MOE_OK && flow->file)
        status = moe_piece_write(&flow->dataset, piece, flow->staging);
    return moe_world_agree(world, status);
}

static moe_status load_piece(stream *flow, moe_piece piece)
{
    const size_t bytes = piece_bytes(flow, piece);
    float *home = find_piece(flow, piece);
    moe_status status = flow->file ? moe_piece_read(&flow->dataset, piece, flow->staging) : MOE_OK;
    MOE_TRY(moe_world_broadcast(flow->world, MOE_TEAM_ALL, 0, flow->staging, bytes));
    if (status == MOE_OK && home)
        status = copy_now(flow->device, home, flow->staging, bytes);
    return moe_world_agree(flow->world, status);
}

static moe_status move_pieces(stream *flow)
{
    const moe_tensor *tensor = flow->tensor;
    const int piece_rows = moe_piece_rows(tensor->rows, tensor->columns);
    for (int expert = 0; expert < MAX(tensor->experts, 1); expert++)
        for (int row = 0; row < tensor->rows; row += piece_rows) {
            const moe_piece piece = {
                .expert = expert, .first_row = row, .rows = MIN(piece_rows, tensor->rows - row)};
            MOE_TRY(flow->is_saving ? save_piece(flow, piece) : load_piece(flow, piece));
        }
    return MOE_OK;
}

static moe_status move_tensor(stream *flow, moe_stored_kind kind)
{
    const moe_tensor *tensor = flow->tensor;
    const moe_stored_tensor stored = {.name = tensor->name,
                                      .kind = kind,
                                      .experts = tensor->experts,
                                      .rows = tensor->rows,
                                      .columns = tensor->columns};
    moe_status status = MOE_OK;
    if (flow->file)
        status = flow->is_saving ? moe_stored_tensor_create(flow->file, &stored, &flow->dataset)
                                 : moe_stored_tensor_open(flow->file, &stored, &flow->dataset);
    status = moe_world_agree(flow->world, status);
    if (status == MOE_OK)
        status = move_pieces(flow);
    const moe_status closed = moe_hdf5_close_dataset(&flow->dataset, status);
    return status == MOE_OK ? moe_world_agree(flow->world, closed) : status;
}

static moe_status allocate_staging(stream *flow, const moe_parameters *parameters)
{
    size_t count = moe_tensor_count(&parameters->bias_tensor);
    for (int index = 0; index < parameters->tensor_count; index++) {
        const moe_tensor *tensor = &parameters->tensors[index];
        count = MAX(count, (size_t)moe_piece_rows(tensor->rows, tensor->columns) * tensor->columns);
    }
    MOE_TRY(moe_device_finish(flow->device));
    return moe_device_allocate_host(flow->device, count * sizeof(float), (void **)&flow->staging);
}

static moe_status move_tensors(moe_model *model, moe_hdf5_file *file, bool is_saving)
{
    const moe_parameters *parameters = moe_model_parameters(model);
    float *const buffers[MOE_STORED_KINDS] = {[MOE_STORED_WEIGHTS] = parameters->weights,
                                              [MOE_STORED_FIRST_MOMENTS] = parameters->first_moments,
                                              [MOE_STORED_SECOND_MOMENTS] = parameters->second_moments};
    const moe_rank *rank = moe_model_rank(model);
    stream flow = {.world = rank->world, .device = rank->device, .file = file, .is_saving = is_saving};
    moe_status status = moe_world_agree(flow.world, allocate_staging(&flow, parameters));
    for (moe_stored_kind kind = 0; kind < MOE_STORED_KINDS && buffers[kind]; kind++)
        for (int index = 0; index < parameters->tensor_count && status == MOE_OK; index++) {
            flow.tensor = &parameters->tensors[index];
            flow.values = buffers[kind] + flow.tensor->offset;
            status = move_tensor(&flow, kind);
        }
    flow.tensor = &parameters->bias_tensor;
    flow.values = parameters->router_bias;
    if (status == MOE_OK && flow.values)
        status = move_tensor(&flow, MOE_STORED_WEIGHTS);
    if (flow.staging)
        moe_device_free_host(flow.device, flow.staging);
    return status;
}

moe_status moe_tensors_save(moe_model *model, moe_hdf5_file *file)
{
    return move_tensors(model, file, true);
}

moe_status moe_tensors_load(moe_model *model, moe_hdf5_file *file)
{
    return move_tensors(model, file, false);
}

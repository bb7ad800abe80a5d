#include "experts/wire.h"

#include "experts/journey.h"

/* Items of one kind, one for each token that travels. `packed` is the source rank's, for the whole round, and
 * `remote` the expert rank's, for one chunk. Both are ordered by peer. Transfers run in turn, so a chunk that
 * returns may take the room of any that left. */
typedef struct {
    void *packed, *remote;
    size_t item_bytes;
} payload;

typedef struct {
    payload vectors, extras; /* as the kernels have them */
    payload records;         /* both together, on a narrow wire */
} payloads;

enum { MOST_PAYLOADS = 2 };

static bool is_outward(moe_transfer_kind phase)
{
    return phase == MOE_PHASE_DISPATCH || phase == MOE_PHASE_COMBINE_BACKWARD;
}

/* The own chunk has no remote tokens, and serves for what lies at the source rank. */
static payloads payloads_of(const moe_round_view *view, moe_transfer_kind phase, int chunk)
{
    const moe_stack *stack = view->stack;
    const moe_stack_scratch *scratch = &stack->scratch;
    const int first_remote = chunk == MOE_OWN_CHUNK ? 0 : view->chunks[chunk].first_remote;
    void *remote = phase == MOE_PHASE_DISPATCH ? view->rows->remote_x : view->gradients->remote;
    payloads all = {.vectors = {scratch->packed_vectors, NULL, stack->shape.width * stack->shape.real_bytes}};
    if (moe_phase_extras(phase) == MOE_WITH_CHOICES)
        all.extras = (payload){scratch->packed_choices, scratch->remote_choices,
                               stack->choices_each * sizeof(moe_choice)};
    if (moe_phase_extras(phase) == MOE_WITH_WEIGHT_GRADIENTS)
        all.extras = (payload){scratch->packed_weight_gradients, scratch->remote_weight_gradients,
                               stack->choices_each * sizeof(float)};
    all.vectors.remote = is_outward(phase) ? moe_skip(remote, first_remote, all.vectors.item_bytes)
                                           : moe_chunk_remote_sums(view, chunk);
    all.extras.remote = moe_skip(all.extras.remote, first_remote, all.extras.item_bytes);

    /* A chunk has the same room in every phase, since one may leave while a later one arrives. */
    all.records = (payload){scratch->packed_records,
                            moe_skip(scratch->remote_records, first_remote, stack->record_bytes),
                            moe_journey_bytes(stack->shape.wire, stack->shape.real_bytes, stack->shape.width,
                                              stack->choices_each, phase)};
    return all;
}

static bool is_narrow(const moe_round_view *view)
{
    return view->stack->record_bytes > 0;
}

static moe_wire_args coding(const moe_round_view *view, moe_transfer_kind phase, int tokens,
                            const void *vectors, const void *extras, void *records)
{
    return (moe_wire_args){.format = view->stack->shape.wire,
                           .with = moe_phase_extras(phase),
                           .vectors = (void *)vectors,
                           .extras = (void *)extras,
                           .records = records,
                           .tokens = tokens,
                           .top_k = view->stack->choices_each,
                           .width = view->stack->shape.width};
}

static moe_wire_args coding_of_remote(const moe_round_view *view, moe_transfer_kind phase, int chunk)
{
    const payloads all = payloads_of(view, phase, chunk);
    return coding(view, phase, view->chunks[chunk].remote, all.vectors.remote, all.extras.remote,
                  all.records.remote);
}

typedef struct {
    moe_message at_source[MOST_PAYLOADS * MOE_MAX_RANKS], at_experts[MOST_PAYLOADS * MOE_MAX_RANKS];
    int source_count, experts_count;
} message_lists;

static void list_messages(const moe_chunk *chunk, int expert_ranks, payload items, message_lists *lists)
{
    for (int expert_rank = 0, remote = 0; items.item_bytes > 0 && expert_rank < expert_ranks;
         remote += chunk->received[expert_rank++]) {
        if (chunk->sent[expert_rank] > 0)
            lists->at_source[lists->source_count++] = (moe_message){
                expert_rank, moe_skip(items.packed, chunk->first_sent[expert_rank], items.item_bytes),
                chunk->sent[expert_rank] * items.item_bytes};
        if (chunk->received[expert_rank] > 0)
            lists->at_experts[lists->experts_count++] =
                (moe_message){expert_rank, moe_skip(items.remote, remote, items.item_bytes),
                              chunk->received[expert_rank] * items.item_bytes};
    }
}

/* The wire of a rank that sends its tokens to itself. */
static moe_status loop_back(moe_device *device, const moe_all_to_all *transfer)
{
    for (int i = 0; i < transfer->send_count && i < transfer->receive_count; i++)
        MOE_TRY(moe_device_copy(device, MOE_STREAM_COMPUTE, transfer->receives[i].data,
                                transfer->sends[i].data, transfer->sends[i].bytes));
    return MOE_OK;
}

static moe_status start(const moe_round_view *view, moe_transfer_kind phase, int chunk)
{
    moe_stack *stack = view->stack;
    const moe_chunk *planned = &view->chunks[chunk];
    const payloads all = payloads_of(view, phase, chunk);
    message_lists lists;
    lists.source_count = lists.experts_count = 0;
    list_messages(planned, stack->shape.expert_ranks, is_narrow(view) ? all.records : all.vectors, &lists);
    if (!is_narrow(view))
        list_messages(planned, stack->shape.expert_ranks, all.extras, &lists);
    const int layer = stack->layers[view->layer].router.layer;
    const bool outward = is_outward(phase);
    const moe_all_to_all transfer = {
        .label = view->overlaps ? moe_chunk_label(phase, layer, chunk) : moe_transfer_label(phase, layer),
        .sends = outward ? lists.at_source : lists.at_experts,
        .send_count = outward ? lists.source_count : lists.experts_count,
        .receives = outward ? lists.at_experts : lists.at_source,
        .receive_count = outward ? lists.experts_count : lists.source_count,
    };
    if (stack->shape.loopback)
        return loop_back(stack->rank->device, &transfer);
    return moe_exchange_start(stack->rank->exchange, &transfer, &stack->in_flight[chunk]);
}

static moe_status finish(const moe_round_view *view, int chunk)
{
    if (view->stack->shape.expert_ranks == 1) /* its ticket stands for the sums before it, which may run on */
        return MOE_OK;
    return moe_exchange_finish(view->stack->rank->exchange, view->stack->in_flight[chunk]);
}

static moe_status pack_items(const moe_round_view *view, const void *items, payload into)
{
    return MOE_RUN(view->backend, pack, .items = items, .slots = view->send_slots, .packed = into.packed,
                   .tokens = view->tokens, .top_k = view->stack->choices_each, .item_bytes = into.item_bytes);
}

/* The permutation is stable, so each chunk's tokens for an expert rank lie together. */
static moe_status pack(const moe_round_view *view, moe_transfer_kind phase)
{
    const moe_stack *stack = view->stack;
    const bool is_dispatch = phase == MOE_PHASE_DISPATCH;
    const void *vectors = is_dispatch ? view->io.x : view->io.y_gradient;
    const payloads all = payloads_of(view, phase, MOE_OWN_CHUNK);
    if (is_dispatch)
        MOE_TRY(MOE_RUN(view->backend, permute, .choices = {.own = view->choices, .own_count = view->tokens},
                        .bucket_of = stack->remote_owner_of, .slots = view->send_slots,
                        .tokens = view->tokens, .top_k = stack->choices_each,
                        .buckets = stack->shape.expert_ranks, .once_per_token = true));
    if (is_narrow(view)) {
        moe_wire_args own = coding(view, phase, view->tokens, vectors, view->choices, all.records.packed);
        own.slots = view->send_slots;
        return view->backend->kernels->encode(view->backend, &own);
    }
    MOE_TRY(pack_items(view, vectors, all.vectors));
    return is_dispatch ? pack_items(view, view->choices, all.extras) : MOE_OK;
}

moe_status moe_wire_start_outward(const moe_round_view *view, moe_transfer_kind phase)
{
    if (view->send_slots)
        MOE_TRY(pack(view, phase));
    for (int chunk = 0; chunk < view->round->chunks; chunk++)
        MOE_TRY(start(view, phase, chunk));
    return MOE_OK;
}

moe_status moe_wire_finish_outward(const moe_round_view *view, moe_transfer_kind phase, int chunk)
{
    const moe_wire_args remote = coding_of_remote(view, phase, chunk);
    MOE_TRY(finish(view, chunk));
    return is_narrow(view) ? view->backend->kernels->decode(view->backend, &remote) : MOE_OK;
}

moe_status moe_wire_start_return(const moe_round_view *view, moe_transfer_kind phase, int chunk)
{
    const moe_wire_args remote = coding_of_remote(view, phase, chunk);
    if (is_narrow(view))
        MOE_TRY(view->backend->kernels->encode(view->backend, &remote));
    return start(view, phase, chunk);
}

moe_status moe_wire_finish_return(const moe_round_view *view, moe_transfer_kind phase)
{
    if (view->round->chunks > 0)
        MOE_TRY(finish(view, view->round->chunks - 1));
    if (!is_narrow(view))
        return MOE_OK;
    int sent = 0;
    for (int expert_rank = 0; expert_rank < view->stack->shape.expert_ranks; expert_rank++)
        sent += view->round->sent[expert_rank];
    const payloads all = payloads_of(view, phase, MOE_OWN_CHUNK);
    const moe_wire_args returned =
        coding(view, phase, sent, all.vectors.packed, all.extras.packed, all.records.packed);
    return view->backend->kernels->decode(view->backend, &returned);
}

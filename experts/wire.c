#include "experts/wire.h"

/* Per-token items, as they lie at a token's home and at its experts; in both, ordered by place. */
typedef struct {
    void *packed, *guests;
    size_t item_bytes;
} cargo;

enum { MOST_CARGOES = 2 };

static int list_messages(const moe_round_view *view, const int *tokens_by_place, void *items,
                         size_t item_bytes, moe_message *messages)
{
    int count = 0;
    char *next = items;
    for (int place = 0; place < view->stack->shape.places; place++) {
        const size_t bytes = tokens_by_place[place] * item_bytes;
        if (bytes > 0)
            messages[count++] = (moe_message){.place = place, .data = next, .bytes = bytes};
        next += bytes;
    }
    return count;
}

/* The wire of a rank that is its own guest. */
static moe_status loop_back(moe_device *device, const moe_all_to_all *transfer)
{
    for (int i = 0; i < transfer->send_count && i < transfer->receive_count; i++)
        MOE_TRY(moe_device_copy(device, MOE_STREAM_COMPUTE, transfer->receives[i].data,
                                transfer->sends[i].data, transfer->sends[i].bytes));
    return MOE_OK;
}

static moe_status start(const moe_round_view *view, moe_transfer_kind phase, const cargo *cargoes, int count)
{
    moe_message at_home[MOST_CARGOES * MOE_MAX_RANKS];
    moe_message at_experts[MOST_CARGOES * MOE_MAX_RANKS];
    int home_count = 0;
    int experts_count = 0;
    for (const cargo *next = cargoes; next < cargoes + count; next++) {
        home_count +=
            list_messages(view, view->round->sent, next->packed, next->item_bytes, at_home + home_count);
        experts_count += list_messages(view, view->round->received, next->guests, next->item_bytes,
                                       at_experts + experts_count);
    }
    const bool outward = phase == MOE_PHASE_DISPATCH || phase == MOE_PHASE_COMBINE_BACKWARD;
    const moe_all_to_all transfer = {
        .label = moe_transfer_label(phase, view->layer),
        .sends = outward ? at_home : at_experts,
        .send_count = outward ? home_count : experts_count,
        .receives = outward ? at_experts : at_home,
        .receive_count = outward ? experts_count : home_count,
    };
    if (view->stack->shape.loopback)
        return loop_back(view->stack->rank->device, &transfer);
    return moe_exchange_start(view->stack->rank->exchange, &transfer, &view->stack->in_flight);
}

static moe_status pack(const moe_round_view *view, const void *items, cargo into)
{
    if (!view->send_slots)
        return MOE_OK;
    return MOE_RUN(view->backend, pack, .items = items, .slots = view->send_slots, .packed = into.packed,
                   .tokens = view->tokens, .top_k = view->stack->choices_each, .item_bytes = into.item_bytes);
}

static cargo vectors(const moe_stack *stack, void *guests)
{
    return (cargo){stack->scratch.packed_vectors, guests, stack->shape.width * stack->shape.real_bytes};
}

moe_status moe_wire_start_dispatch(const moe_round_view *view)
{
    const moe_stack *stack = view->stack;
    const cargo cargoes[] = {
        vectors(stack, view->rows->guest_x),
        {stack->scratch.packed_choices, stack->scratch.guest_choices,
         stack->choices_each * sizeof(moe_choice)},
    };
    if (view->send_slots)
        MOE_TRY(
            MOE_RUN(view->backend, sort_choices, .choices = {.own = view->choices, .own_count = view->tokens},
                    .bucket_of = stack->remote_owner_of, .slots = view->send_slots, .tokens = view->tokens,
                    .top_k = stack->choices_each, .buckets = stack->shape.places, .once_per_token = true));
    MOE_TRY(pack(view, view->io.x, cargoes[0]));
    MOE_TRY(pack(view, view->choices, cargoes[1]));
    return start(view, MOE_PHASE_DISPATCH, cargoes, 2);
}

moe_status moe_wire_start_combine(const moe_round_view *view)
{
    const cargo sums = vectors(view->stack, view->stack->scratch.guest_vectors);
    return start(view, MOE_PHASE_COMBINE, &sums, 1);
}

moe_status moe_wire_start_combine_backward(const moe_round_view *view)
{
    const cargo gradients = vectors(view->stack, view->stack->scratch.guest_vectors);
    MOE_TRY(pack(view, view->io.y_gradient, gradients));
    return start(view, MOE_PHASE_COMBINE_BACKWARD, &gradients, 1);
}

moe_status moe_wire_start_dispatch_backward(const moe_round_view *view)
{
    const moe_stack *stack = view->stack;
    const cargo cargoes[] = {
        vectors(stack, stack->scratch.guest_vectors),
        {stack->scratch.packed_weight_gradients, stack->scratch.guest_weight_gradients,
         stack->choices_each * sizeof(float)},
    };
    return start(view, MOE_PHASE_DISPATCH_BACKWARD, cargoes, 2);
}

moe_status moe_wire_finish(const moe_round_view *view)
{
    if (view->stack->shape.places == 1) /* its ticket stands for the sums before it, which may run on */
        return MOE_OK;
    return moe_exchange_finish(view->stack->rank->exchange, view->stack->in_flight);
}

/* The layer, forward and backward. stack.h has its buffers, wire.h its exchanges, router/plan.h its rounds.
 */
#include "experts/shared.h"
#include "experts/wire.h"

static void *skip(const void *items, size_t count, size_t item_bytes)
{
    return items ? (char *)items + count * item_bytes : NULL;
}

static bool sends_tokens(const moe_stack *stack)
{
    return moe_plan_destinations(stack->plan_shape) > 0;
}

static moe_round_view view_round(moe_stack *stack, int layer_index, int round_index, const moe_layer_io *io)
{
    const moe_layer *layer = &stack->layers[layer_index];
    const moe_round *round = &layer->rounds[round_index];
    const size_t vector_bytes = stack->shape.width * stack->shape.real_bytes;
    const size_t first_choice = (size_t)round->first_token * stack->choices_each;
    moe_round_view view = {
        .stack = stack,
        .backend = stack->rank->backend,
        .layer = layer_index,
        .round = round,
        .rows = &layer->rows[round_index],
        .tokens = round->tokens,
        .guests = round->loads[stack->place].guests,
        .io = *io,
        .choices = moe_router_assignments(&layer->router, stack->is_saving) + first_choice,
        .send_slots = sends_tokens(stack) ? layer->send_slots + first_choice : NULL,
        .weight_gradients = skip(stack->scratch.weight_gradients, first_choice, sizeof(float)),
    };
    view.io.x = skip(io->x, round->first_token, vector_bytes);
    view.io.y = skip(io->y, round->first_token, vector_bytes);
    view.io.y_gradient = skip(io->y_gradient, round->first_token, vector_bytes);
    view.io.x_gradient = skip(io->x_gradient, round->first_token, vector_bytes);
    view.io.accumulate = io->accumulate || round_index > 0;
    return view;
}

static moe_router_io router_io(const moe_stack *stack, const moe_layer_io *io)
{
    return (moe_router_io){
        .tokens = io->tokens,
        .x = io->x,
        .gate = io->gate,
        .forced = io->forced,
        .is_training = stack->is_saving,
        .bias = io->bias,
        .ids = io->ids,
        .gate_scratch = stack->scratch.gate_scratch,
        .expert_ids = stack->expert_ids,
        .slots = stack->scratch.capacity_slots,
        .starts = stack->scratch.capacity_starts,
        .weight_gradients = stack->scratch.weight_gradients,
        .logit_gradients = stack->scratch.logit_gradients,
        .x_gradient = io->x_gradient,
        .gate_gradient = io->gate_gradient,
        .accumulate = io->accumulate,
        .balance_scale = io->balance_loss * io->token_scale,
        .z_scale = io->z_loss * io->token_scale,
        .counted_tokens = io->pass_tokens,
    };
}

static moe_experts_args experts_args(const moe_round_view *view)
{
    const moe_stack *stack = view->stack;
    return (moe_experts_args){
        .experts = stack->held_experts,
        .width = stack->shape.width,
        .expert_width = stack->shape.expert_width,
        .rows = view->round->loads[stack->place].rows,
        .starts = view->rows->starts,
        .row_token = view->rows->row_token,
        .row_weight = view->rows->row_weight,
        .up = view->io.up,
        .down = view->io.down,
        .x = {view->io.x, view->rows->guest_x, view->tokens},
        .y_gradient = {view->io.y_gradient, stack->scratch.guest_vectors, view->tokens},
        .gate_up = view->rows->gate_up,
        .hidden = stack->scratch.hidden,
        .out = stack->scratch.out,
        .parts = stack->scratch.parts,
        .up_gradient = view->io.up_gradient,
        .down_gradient = view->io.down_gradient,
        .accumulate = view->io.accumulate,
    };
}

/* Ranks swap counts and derive the rounds: the layer's only host wait, and none if no token travels. */
static moe_status plan(moe_stack *stack, int layer_index, int tokens)
{
    moe_layer *layer = &stack->layers[layer_index];
    const int places = stack->shape.places;
    if (!sends_tokens(stack)) {
        const int rows = moe_router_most_rows(&layer->router, tokens, stack->is_saving);
        stack->group_traffic[0] = (moe_traffic){.tokens = tokens, .rows = rows};
    } else {
        MOE_TRY(MOE_RUN(stack->rank->backend, count_traffic,
                        .choices = moe_router_assignments(&layer->router, stack->is_saving),
                        .bucket_of = stack->owner_of, .traffic = stack->scratch.traffic, .tokens = tokens,
                        .top_k = stack->choices_each, .buckets = places, .pieces = places,
                        .piece_tokens = moe_plan_piece_tokens(stack->plan_shape)));
        MOE_TRY(moe_exchange_swap_counts(
            stack->rank->exchange, moe_transfer_label(MOE_PHASE_PLAN, layer_index), stack->scratch.traffic,
            sizeof(moe_traffic) * places * places, stack->group_traffic));
    }
    const moe_plan_input input = {.shape = stack->plan_shape,
                                  .limit = stack->round_limit,
                                  .traffic = stack->group_traffic,
                                  .place = stack->place,
                                  .tokens = tokens};
    layer->round_count = moe_plan_rounds(&input, layer->rounds);
    for (int round = 0; round < layer->round_count; round++)
        layer->rows[round] = moe_stack_take_rows(stack, &layer->rounds[round]);
    return MOE_OK;
}

/* A rank that swaps no counts does not learn how many rows were dropped, so it gives the experts all that
 * there could be. Their tiles may read past the last real row, and must find numbers there. */
static moe_status clear_spare_rows(const moe_round_view *view, const moe_experts_args *experts)
{
    const moe_stack *stack = view->stack;
    if (sends_tokens(stack) || !moe_router_drops(&stack->layers[view->layer].router, stack->is_saving))
        return MOE_OK;
    const size_t hidden_bytes = stack->shape.real_bytes * experts->rows * experts->expert_width;
    MOE_TRY(moe_device_fill(stack->rank->device, experts->hidden, 0, hidden_bytes));
    return moe_device_fill(stack->rank->device, experts->gate_up, 0, 2 * hidden_bytes);
}

/* Brings the guests, sorts all choices by expert and runs the up projection: this makes a round's rows. */
static moe_status make_rows(const moe_round_view *view)
{
    const moe_stack *stack = view->stack;
    const moe_rows *rows = view->rows;
    const moe_experts_args experts = experts_args(view);
    const moe_choice *own_choices = stack->shape.loopback ? stack->no_choices : view->choices;
    MOE_TRY(clear_spare_rows(view, &experts));
    MOE_TRY(moe_wire_start_dispatch(view));
    MOE_TRY(moe_wire_finish(view));
    MOE_TRY(MOE_RUN(
        view->backend, sort_choices, .choices = {own_choices, stack->scratch.guest_choices, view->tokens},
        .bucket_of = stack->held_index_of, .slots = rows->slots, .starts = rows->starts,
        .row_token = rows->row_token, .row_weight = rows->row_weight, .tokens = view->tokens + view->guests,
        .top_k = stack->choices_each, .buckets = stack->held_experts));
    return view->backend->kernels->experts_up(view->backend, &experts);
}

/* Sums each guest's rows and sends the sum home, then adds up each own token's rows and returned sums.
 * Backward does the same to the tokens' gradients, and takes their weights' gradients along. */
static moe_status combine(const moe_round_view *view, bool is_backward)
{
    const moe_stack_shape *shape = &view->stack->shape;
    const moe_stack_scratch *scratch = &view->stack->scratch;
    const moe_kernels *kernels = view->backend->kernels;
    const moe_combine_args common = {.rows = scratch->out,
                                     .top_k = view->stack->choices_each,
                                     .width = shape->width,
                                     .parts = scratch->parts,
                                     .part_count = moe_part_count(shape->expert_width)};
    moe_combine_args guests = common;
    guests.tokens = view->guests;
    guests.slots = view->rows->slots + (size_t)view->tokens * view->stack->choices_each;
    guests.out = scratch->guest_vectors;
    guests.weight_gradients = is_backward ? scratch->guest_weight_gradients : NULL;

    moe_combine_args own = common;
    own.tokens = view->tokens;
    own.slots = view->rows->slots;
    own.returned = scratch->packed_vectors;
    own.returned_slots = view->send_slots;
    own.returned_gradients = scratch->packed_weight_gradients;
    own.out = is_backward ? view->io.x_gradient : view->io.y;
    own.weight_gradients = is_backward ? view->weight_gradients : NULL;

    MOE_TRY(kernels->combine(view->backend, &guests));
    MOE_TRY(is_backward ? moe_wire_start_dispatch_backward(view) : moe_wire_start_combine(view));
    MOE_TRY(moe_wire_finish(view));
    return kernels->combine(view->backend, &own);
}

moe_status moe_layer_forward(moe_stack *stack, int layer, const moe_layer_io *io)
{
    moe_backend *backend = stack->rank->backend;
    const moe_router_io routed = router_io(stack, io);
    MOE_TRY(moe_timeline_enter(stack->rank->timeline, MOE_PART_ROUTER));
    MOE_TRY(moe_router_forward(&stack->layers[layer].router, backend, &routed));
    MOE_TRY(plan(stack, layer, io->tokens));

    MOE_TRY(moe_timeline_enter(stack->rank->timeline, MOE_PART_EXPERTS));
    for (int round = 0; round < stack->layers[layer].round_count; round++) {
        const moe_round_view view = view_round(stack, layer, round, io);
        const moe_experts_args experts = experts_args(&view);
        MOE_TRY(make_rows(&view));
        MOE_TRY(backend->kernels->experts_down(backend, &experts));
        MOE_TRY(combine(&view, false));
    }
    return moe_shared_forward(stack, layer, io);
}

static moe_status start_round_backward(const moe_round_view *view)
{
    if (!view->rows->is_saved)
        MOE_TRY(make_rows(view));
    return moe_wire_start_combine_backward(view);
}

moe_status moe_layer_start_backward(moe_stack *stack, int layer, const moe_layer_io *io)
{
    const moe_round_view first = view_round(stack, layer, 0, io);
    MOE_TRY(moe_timeline_enter(stack->rank->timeline, MOE_PART_EXPERTS));
    return start_round_backward(&first);
}

moe_status moe_layer_finish_backward(moe_stack *stack, int layer, const moe_layer_io *io)
{
    moe_backend *backend = stack->rank->backend;
    for (int round = 0; round < stack->layers[layer].round_count; round++) {
        const moe_round_view view = view_round(stack, layer, round, io);
        const moe_experts_args experts = experts_args(&view);
        if (round > 0)
            MOE_TRY(start_round_backward(&view));
        MOE_TRY(moe_wire_finish(&view));
        MOE_TRY(backend->kernels->experts_down_backward(backend, &experts));
        MOE_TRY(backend->kernels->experts_down_gradient(backend, &experts));
        MOE_TRY(backend->kernels->experts_up_gradient(backend, &experts));
        MOE_TRY(backend->kernels->experts_up_backward(backend, &experts));
        MOE_TRY(combine(&view, true));
    }
    MOE_TRY(moe_shared_backward(stack, layer, io));
    const moe_router_io routed = router_io(stack, io);
    MOE_TRY(moe_timeline_enter(stack->rank->timeline, MOE_PART_ROUTER));
    return moe_router_backward(&stack->layers[layer].router, backend, &routed);
}

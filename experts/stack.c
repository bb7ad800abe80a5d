#include "experts/stack.h"

#include <stdlib.h>
#include <sys/param.h>

/* Over an even load. The pool's is the smaller, since a rank is seldom the fullest in every layer. */
static const double pool_margin = 1.25;
static const double round_margin = 1.5;

static moe_rows lay_out_rows(const moe_stack *stack, moe_arena *arena, moe_load load)
{
    const moe_stack_shape *shape = &stack->shape;
    const int most_held = moe_placement_count(stack->plan_shape.placement, 0);
    moe_rows rows = {0};
    rows.guest_x = moe_arena_take(arena, load.guests, shape->width * shape->real_bytes);
    rows.slots = moe_arena_take(arena, load.tokens + load.guests, shape->top_k * sizeof(int32_t));
    rows.starts = moe_arena_take(arena, most_held + 1, sizeof(int32_t));
    rows.row_token = moe_arena_take(arena, load.rows, sizeof(int32_t));
    rows.row_weight = moe_arena_take(arena, load.rows, sizeof(float));
    rows.gate_up = moe_arena_take(arena, load.rows, shape->expert_width * shape->real_bytes * 2);
    return rows;
}

static size_t rows_bytes(const moe_stack *stack, moe_load load)
{
    moe_arena counter = {0};
    lay_out_rows(stack, &counter, load);
    return counter.used_bytes;
}

static size_t pool_bytes(const moe_stack *stack, double margin)
{
    return stack->shape.layers * rows_bytes(stack, moe_plan_even_load(stack->plan_shape, margin));
}

static moe_status create_layers(moe_stack *stack)
{
    const moe_stack_shape *shape = &stack->shape;
    stack->layers = calloc(shape->layers, sizeof *stack->layers);
    for (int index = 0; stack->layers && index < shape->layers; index++) {
        moe_layer *layer = &stack->layers[index];
        layer->router = (moe_router){.width = shape->width,
                                     .experts = shape->experts,
                                     .top_k = shape->top_k,
                                     .renormalise = shape->renormalise};
        layer->rounds = calloc(shape->places, sizeof *layer->rounds);
        layer->rows = calloc(shape->places, sizeof *layer->rows);
        if (!layer->rounds || !layer->rows)
            return MOE_FAIL("out of host memory for the layers' plans");
    }
    return stack->layers ? MOE_OK : MOE_FAIL("out of host memory for %d layers", shape->layers);
}

moe_status moe_stack_create(const moe_stack_shape *shape, moe_stack **stack)
{
    const int64_t most_rows = (int64_t)shape->places * shape->tokens * shape->top_k;
    if (most_rows > INT32_MAX / 2)
        return MOE_REFUSE(
            "one pass could bring %lld rows to a rank, past the limit of %d; lower --micro-batch",
            (long long)most_rows, INT32_MAX / 2);
    if (shape->loopback && shape->places > 1)
        return MOE_REFUSE("loopback is for a group of one rank, but this one has %d", shape->places);
    moe_stack *made = calloc(1, sizeof *made);
    if (!made)
        return MOE_FAIL("out of host memory for the layers");
    made->shape = *shape;
    made->plan_shape = (moe_plan_shape){.placement = {.experts = shape->experts, .places = shape->places},
                                        .tokens = shape->tokens,
                                        .top_k = shape->top_k,
                                        .loopback = shape->loopback};
    const double margin = pool_margin + (double)shape->spare_bytes / (double)pool_bytes(made, 1);
    made->pool_bytes = shape->training ? pool_bytes(made, margin) : 0;
    made->round_limit = moe_plan_round_limit(made->plan_shape, MAX(margin, round_margin));
    const moe_status status = create_layers(made);
    if (status != MOE_OK) {
        moe_stack_destroy(made);
        return status;
    }
    *stack = made;
    return MOE_OK;
}

void moe_stack_destroy(moe_stack *stack)
{
    if (!stack)
        return;
    if (stack->group_traffic)
        moe_device_free_host(stack->rank->device, stack->group_traffic);
    for (int index = 0; stack->layers && index < stack->shape.layers; index++) {
        free(stack->layers[index].rounds);
        free(stack->layers[index].rows);
    }
    free(stack->layers);
    free(stack);
}

static void lay_out_scratch(moe_stack *stack, moe_arena *arena)
{
    const moe_stack_shape *shape = &stack->shape;
    const moe_load limit = stack->round_limit;
    const size_t packed = (size_t)shape->tokens * MIN(shape->top_k, moe_plan_destinations(stack->plan_shape));
    const size_t vector_bytes = shape->width * shape->real_bytes;
    moe_stack_scratch *scratch = &stack->scratch;

    /* A group of one never overflows, so its unsaved rows are an evaluation's, when the pool is idle. */
    moe_arena pool = {.base = stack->pool};
    scratch->unsaved = lay_out_rows(stack, shape->places == 1 && shape->training ? &pool : arena, limit);
    scratch->hidden = moe_arena_take(arena, limit.rows, shape->expert_width * shape->real_bytes);
    scratch->out = moe_arena_take(arena, limit.rows, vector_bytes);
    scratch->packed_vectors = moe_arena_take(arena, packed, vector_bytes);
    scratch->guest_vectors = moe_arena_take(arena, limit.guests, vector_bytes);
    scratch->packed_choices = moe_arena_take(arena, packed, shape->top_k * sizeof(moe_choice));
    scratch->guest_choices = moe_arena_take(arena, limit.guests, shape->top_k * sizeof(moe_choice));
    scratch->traffic = moe_arena_take(arena, shape->places, shape->places * sizeof(moe_traffic));
    if (!shape->training)
        return;
    scratch->parts = moe_arena_take(arena, limit.rows, moe_part_count(shape->expert_width) * sizeof(float));
    scratch->packed_weight_gradients = moe_arena_take(arena, packed, shape->top_k * sizeof(float));
    scratch->guest_weight_gradients = moe_arena_take(arena, limit.guests, shape->top_k * sizeof(float));
    scratch->weight_gradients = moe_arena_take(arena, shape->tokens, shape->top_k * sizeof(float));
    scratch->logit_gradients =
        moe_arena_take(arena, shape->tokens, moe_router_stride(shape->experts) * shape->real_bytes);
}

void moe_stack_lay_out(moe_stack *stack, moe_arena *tables, moe_arena *scratch)
{
    const moe_stack_shape *shape = &stack->shape;
    stack->owner_of = moe_arena_take(tables, shape->experts, sizeof(int32_t));
    stack->remote_owner_of = moe_arena_take(tables, shape->experts, sizeof(int32_t));
    stack->held_index_of = moe_arena_take(tables, shape->experts, sizeof(int32_t));
    if (shape->loopback)
        stack->no_choices = moe_arena_take(tables, shape->tokens, shape->top_k * sizeof(moe_choice));

    const size_t statistics_count = moe_router_statistics_count(shape->experts);
    stack->statistics = moe_arena_take(scratch, shape->layers, statistics_count * sizeof(float));
    for (int index = 0; index < shape->layers; index++) {
        moe_layer *layer = &stack->layers[index];
        layer->router.statistics = stack->statistics ? stack->statistics + index * statistics_count : NULL;
        layer->router.logits = moe_arena_take(scratch, shape->tokens, shape->experts * sizeof(float));
        layer->router.choices = moe_arena_take(scratch, shape->tokens, shape->top_k * sizeof(moe_choice));
        layer->send_slots = moe_arena_take(scratch, shape->tokens, shape->top_k * sizeof(int32_t));
    }
    stack->pool = moe_arena_take(scratch, stack->pool_bytes, 1);
    lay_out_scratch(stack, scratch);
}

moe_status moe_stack_attach(moe_stack *stack, moe_rank *rank)
{
    const moe_placement placement = stack->plan_shape.placement;
    stack->rank = rank;
    stack->place = rank->world->place;
    stack->held_experts = moe_placement_count(placement, stack->place);
    const size_t traffic_bytes = sizeof(moe_traffic) * placement.places * placement.places * placement.places;
    MOE_TRY(moe_device_allocate_host(rank->device, traffic_bytes, (void **)&stack->group_traffic));

    int32_t owner[MOE_MAX_EXPERTS];
    int32_t remote_owner[MOE_MAX_EXPERTS];
    int32_t held_index[MOE_MAX_EXPERTS];
    for (int expert = 0; expert < placement.experts; expert++) {
        owner[expert] = moe_placement_owner(placement, expert);
        const bool is_held = owner[expert] == stack->place;
        remote_owner[expert] = is_held && !stack->shape.loopback ? -1 : owner[expert];
        held_index[expert] = is_held ? expert - moe_placement_first(placement, stack->place) : -1;
    }
    const size_t bytes = placement.experts * sizeof(int32_t);
    MOE_TRY(moe_device_copy(rank->device, MOE_STREAM_COMPUTE, stack->owner_of, owner, bytes));
    MOE_TRY(moe_device_copy(rank->device, MOE_STREAM_COMPUTE, stack->remote_owner_of, remote_owner, bytes));
    MOE_TRY(moe_device_copy(rank->device, MOE_STREAM_COMPUTE, stack->held_index_of, held_index, bytes));
    if (stack->shape.loopback) /* every expert becomes -1 */
        MOE_TRY(moe_device_fill(rank->device, stack->no_choices, 0xff,
                                sizeof(moe_choice) * stack->shape.tokens * stack->shape.top_k));
    return moe_device_finish(rank->device);
}

void moe_stack_begin_pass(moe_stack *stack, bool for_backward)
{
    stack->is_saving = for_backward;
    for (int place = 0; place < stack->shape.places; place++)
        stack->pool_used_bytes[place] = 0;
}

moe_rows moe_stack_take_rows(moe_stack *stack, const moe_round *round)
{
    size_t *used_bytes = stack->pool_used_bytes;
    bool fits = stack->is_saving;
    for (int place = 0; place < stack->shape.places; place++)
        fits = fits && used_bytes[place] + rows_bytes(stack, round->loads[place]) <= stack->pool_bytes;
    if (!fits)
        return stack->scratch.unsaved;

    moe_arena pool = {.base = stack->pool, .used_bytes = used_bytes[stack->place]};
    moe_rows rows = lay_out_rows(stack, &pool, round->loads[stack->place]);
    rows.is_saved = true;
    for (int place = 0; place < stack->shape.places; place++)
        used_bytes[place] += rows_bytes(stack, round->loads[place]);
    return rows;
}

moe_status moe_stack_share_statistics(moe_stack *stack)
{
    const size_t count = (size_t)stack->shape.layers * moe_router_statistics_count(stack->shape.experts);
    moe_ticket ticket = 0;
    MOE_TRY(moe_exchange_start_sum(stack->rank->exchange, moe_transfer_label(MOE_TRANSFER_STATISTICS, -1),
                                   MOE_TEAM_ALL, stack->statistics, count, &ticket));
    return moe_exchange_finish(stack->rank->exchange, ticket);
}

const float *moe_stack_statistics(const moe_stack *stack)
{
    return stack->statistics;
}

const moe_choice *moe_stack_choices(const moe_stack *stack, int layer)
{
    return stack->layers[layer].router.choices;
}

void moe_stack_count_rounds(const moe_stack *stack, int layer, int *rounds, int *unsaved)
{
    *rounds = stack->layers[layer].round_count;
    *unsaved = 0;
    for (int round = 0; round < *rounds; round++)
        *unsaved += !stack->layers[layer].rows[round].is_saved;
}

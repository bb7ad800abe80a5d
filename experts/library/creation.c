/* Making a layer: its options, its memory and its tensors. */
#include "experts/library/state.h"
#include "kernels/gates/table.h"
#include "kernels/random.h"

#include <stdlib.h>
#include <sys/param.h>

enum {
    MOST_WIDTH = 1 << 16,
    MOST_LENGTH = 1 << 20,
    SPARE_BYTES = 32 << 20,
};

static const float INITIAL_DEVIATION = 0.02F;

static moe_status check_ranges(const moerig_layer_options *options, const moe_world *world)
{
    const struct {
        const char *name;
        int64_t value, least, most;
    } sizes[] = {
        {"width", options->width, 1, MOST_WIDTH},
        {"expert_width", options->expert_width, 1, MOST_WIDTH},
        {"experts", options->experts, 1, MOE_MAX_EXPERTS},
        {"max_tokens", options->max_tokens, !options->borrows, MOE_MOST_FORWARD_TOKENS / world->ranks},
        {"top_k", options->top_k, 0, MIN(options->experts, MOE_MAX_TOP_K)},
        {"shared_experts", options->shared_experts, 0,
         MIN(MOST_WIDTH / MAX(options->expert_width, 1), MOE_MAX_EXPERTS)},
        {"sequence_length", options->sequence_length, 0,
         options->borrows ? MOST_LENGTH : MIN(options->max_tokens, MOST_LENGTH)},
    };
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++)
        if (sizes[i].value < sizes[i].least || sizes[i].value > sizes[i].most)
            return MOE_REFUSE("%s is %lld, but must be from %lld to %lld", sizes[i].name,
                              (long long)sizes[i].value, (long long)sizes[i].least, (long long)sizes[i].most);
    if (options->bias_rate > 1 || options->capacity_factor > MOE_MAX_EXPERTS)
        return MOE_REFUSE("bias_rate (%g) must be at most 1, and capacity_factor (%g) at most %d",
                          options->bias_rate, options->capacity_factor, MOE_MAX_EXPERTS);
    int expert_ranks = 0;
    return moe_choose_expert_ranks(world->ranks, options->experts, world->mesh.expert_ranks, &expert_ranks);
}

static moe_status check_borrower(const moerig_layer_options *options, const moe_stack_shape *shape)
{
    if (options->max_tokens || options->shared_experts || options->bias_rate > 0)
        return MOE_REFUSE(
            "a layer that borrows takes no max_tokens, shared_experts or bias_rate; leave them 0");
    const moe_selection selection = moe_routing_selection(shape->routing, shape->experts, shape->training);
    if (moe_selects_within_sequences(selection) && !options->sequence_length)
        return MOE_REFUSE("the %s router works within sequences; set sequence_length", options->router);
    return MOE_OK;
}

static moe_status find_shape(const moe_rank *rank, const moerig_layer_options *options,
                             moe_stack_shape *shape)
{
    MOE_TRY(check_ranges(options, rank->world));
    const int top_k = options->top_k ? options->top_k : MIN(2, options->experts);
    const int tokens = options->borrows ? 1 : options->max_tokens; /* the first until a loan comes */
    *shape = (moe_stack_shape){
        .layers = 1,
        .tokens = tokens,
        .width = options->width,
        .expert_width = options->expert_width,
        .experts = options->experts,
        .top_k = top_k,
        .shared_width = options->shared_experts * options->expert_width,
        .length = options->sequence_length ? (int)options->sequence_length : MIN(tokens, MOST_LENGTH),
        .routing = {.gate = options->router ? moe_routing_find_gate(options->router) : MOE_GATE_SOFTMAX,
                    .bias_rate = options->bias_rate,
                    .capacity_factor = options->capacity_factor},
        .renormalise = top_k > 1 && !options->raw_weights,
        .training = !options->inference_only,
        .expert_ranks = rank->world->mesh.expert_ranks,
        .real_bytes = rank->backend->real_bytes,
        .spare_bytes = SPARE_BYTES,
    };
    MOE_TRY(moe_routing_check(shape->routing, shape->experts, shape->top_k));
    if (options->borrows)
        MOE_TRY(check_borrower(options, shape));
    if (shape->experts == 1) /* the dense baseline of any routing */
        shape->routing.capacity_factor = 0;
    return rank->backend->kernels->check_shape(
        (moe_kernel_shape){.width = shape->width, .expert_width = shape->expert_width});
}

static void describe_tensors(moerig_layer *layer)
{
    const moe_stack_shape *shape = &layer->shape;
    const moe_placement placement = {.experts = shape->experts, .expert_ranks = shape->expert_ranks};
    const int expert_rank = layer->context->world->expert_rank;
    const int held = moe_placement_count(placement, expert_rank),
              first = moe_placement_first(placement, expert_rank);
    const int width = shape->width, hidden = shape->expert_width, shared = shape->shared_width;
    const struct {
        const char *name;
        int matrices, first_expert, rows, columns;
    } rows[MOE_ROLES] = {
        [MOE_ROUTER] = {"router", moe_routing_is_learnt(shape->routing, shape->experts), -1, shape->experts,
                        width},
        [MOE_UP] = {"up", held, first, 2 * hidden, width},
        [MOE_DOWN] = {"down", held, first, width, hidden},
        [MOE_SHARED_UP] = {"shared_up", 1, -1, 2 * shared, width},
        [MOE_SHARED_DOWN] = {"shared_down", 1, -1, width, shared},
        [MOE_BIAS] = {"router_bias", shape->routing.bias_rate > 0, -1, 1, shape->experts},
    };
    for (moe_role role = 0; role < MOE_ROLES; role++)
        layer->tensors[role] =
            (moerig_tensor){.name = rows[role].name,
                            .count = (int64_t)rows[role].matrices * rows[role].rows * rows[role].columns,
                            .matrices = rows[role].matrices,
                            .first_expert = rows[role].first_expert,
                            .rows = rows[role].rows,
                            .columns = rows[role].columns};
}

/* Gives the bytes that it takes, which with no `memory` it only counts. */
static size_t lay_out(moerig_layer *layer)
{
    const moe_stack_shape *shape = &layer->shape;
    moe_arena arena = {.base = layer->memory};
    for (moe_role role = 0; role < MOE_ROLES; role++) {
        moerig_tensor *tensor = &layer->tensors[role];
        if (tensor->count == 0 || layer->borrows)
            continue;
        layer->operands[role] = tensor->weights = moe_arena_take(&arena, tensor->count, sizeof(float));
        if (role != MOE_BIAS && shape->real_bytes != sizeof(float))
            layer->operands[role] = moe_arena_take(&arena, tensor->count, shape->real_bytes);
        if (role != MOE_BIAS && shape->training)
            tensor->gradients = moe_arena_take(&arena, tensor->count, sizeof(float));
    }
    layer->load = moe_arena_take(&arena, shape->experts, sizeof(int32_t));
    layer->never_halted = moe_arena_take(&arena, 1, sizeof(int32_t));
    moe_stack_lay_out(layer->stack, &arena, &arena, NULL);
    return arena.used_bytes;
}

static moe_status draw_weights(const moerig_layer *layer, uint64_t seed)
{
    const uint64_t key = moe_random(moe_random(seed, MOE_KEY_WEIGHTS), layer->number);
    for (moe_role role = 0; role < MOE_BIAS; role++) {
        const moerig_tensor *tensor = &layer->tensors[role];
        if (tensor->weights)
            MOE_TRY(MOE_RUN(layer->context->rank.backend, draw, .values = tensor->weights,
                            .count = tensor->count, .key = moe_random(key, role),
                            .first_index =
                                (uint64_t)MAX(tensor->first_expert, 0) * tensor->rows * tensor->columns,
                            .deviation = INITIAL_DEVIATION));
    }
    return MOE_OK;
}

/* Collective. */
static moe_status plan(moerig_context *context, int number, const moe_stack_shape *shape, bool borrows)
{
    size_t free_bytes = 0;
    MOE_TRY(moe_rank_free_bytes(&context->rank, &free_bytes));
    moerig_layer *layer = context->layers[number] = calloc(1, sizeof *layer);
    if (!layer)
        return MOE_FAIL("out of host memory for a layer");
    layer->context = context;
    layer->number = number;
    layer->shape = *shape;
    layer->borrows = borrows;
    describe_tensors(layer);
    MOE_TRY(moe_stack_create(shape, &layer->stack));
    layer->stack->layers[0].router.layer = number;

    const size_t bytes = lay_out(layer);
    if (bytes > free_bytes)
        return MOE_REFUSE(
            "the layer needs %.0f MB on rank %d, which has %.0f MB free to itself; lower max_tokens or its "
            "sizes, or use more ranks",
            (double)bytes / 1e6, context->world->rank, (double)free_bytes / 1e6);
    return MOE_OK;
}

static moe_status build(moerig_layer *layer, uint64_t seed)
{
    moe_device *device = layer->context->rank.device;
    const size_t bytes = lay_out(layer);
    MOE_TRY(moe_device_allocate(device, bytes, (void **)&layer->memory));
    lay_out(layer);
    MOE_TRY(moe_device_fill(device, layer->memory, 0, bytes));
    const size_t statistics = layer->stack->statistics_layout.count;
    MOE_TRY(moe_device_allocate_host(device, statistics * sizeof(float), (void **)&layer->statistics));
    MOE_TRY(moe_event_create(device, &layer->reported));
    MOE_TRY(moe_stack_attach(layer->stack, &layer->context->rank));
    MOE_TRY(draw_weights(layer, seed));
    return moe_device_finish(device);
}

static moe_status find_number(const moerig_context *context, int *number)
{
    if (context->tracer)
        return MOE_REFUSE("a trace has no room for a new layer; create the layers before moerig_trace_start");
    for (*number = 0; *number < MOE_MOST_LAYERS; ++*number)
        if (!context->layers[*number])
            return MOE_OK;
    return MOE_REFUSE("a context has at most %d layers", MOE_MOST_LAYERS);
}

static moe_status create(moerig_context *context, const moerig_layer_options *given, moerig_layer **layer)
{
    moerig_layer_options options;
    moe_stack_shape shape = {0};
    int number = 0;
    moe_proposal proposal = {.status =
                                 moe_read_struct("moerig_layer_options", given, &options, sizeof options)};
    if (proposal.status == MOE_OK)
        proposal.status = layer ? find_shape(&context->rank, &options, &shape)
                                : MOE_REFUSE("the place for the layer is NULL");
    if (proposal.status == MOE_OK)
        proposal.status = find_number(context, &number);
    moe_propose(&proposal,
                "call=layer_create layer=%d width=%d expert_width=%d experts=%d max_tokens=%d top_k=%d "
                "shared_experts=%d router=%s capacity_factor=%.17g bias_rate=%.17g seed=%llu "
                "sequence_length=%d raw_weights=%d inference_only=%d borrows=%d",
                number, shape.width, shape.expert_width, shape.experts, shape.tokens, shape.top_k,
                options.shared_experts, moe_gate_name(shape.routing.gate), shape.routing.capacity_factor,
                shape.routing.bias_rate, (unsigned long long)options.seed, shape.length, !shape.renormalise,
                !shape.training, options.borrows != 0);
    MOE_TRY(moe_meet(context, &proposal));
    moe_status status = moe_world_agree(context->world, plan(context, number, &shape, options.borrows));
    if (status == MOE_OK)
        status = moe_world_agree(context->world, build(context->layers[number], options.seed));
    if (status == MOE_OK && layer)
        *layer = context->layers[number];
    else
        moerig_layer_destroy(context->layers[number]);
    return status;
}

moerig_status moerig_layer_create(moerig_context *context, const moerig_layer_options *options,
                                  moerig_layer **layer)
{
    if (layer)
        *layer = NULL;
    if (!context)
        return MOE_REFUSE("the context is NULL");
    const int entered = moe_enter(context);
    return moe_leave(entered, create(context, options, layer));
}

void moerig_layer_destroy(moerig_layer *layer)
{
    if (!layer)
        return;
    moerig_context *context = layer->context;
    moe_device *device = context->rank.device;
    const int entered = moe_enter(context);
    if (!context->failure[0] && moe_fail_for_good(context, moe_device_finish(device)) == MOE_OK)
        moe_fail_for_good(context, moe_tracer_collect(layer));
    if (!moe_must_keep_memory(context)) {
        moe_stack_destroy(layer->stack);
        moe_device_free(device, layer->memory);
    }
    moe_device_free_host(device, layer->statistics);
    moe_device_free_host(device, layer->staging);
    moe_event_destroy(device, layer->reported);
    context->layers[layer->number] = NULL;
    free(layer);
    moe_leave(entered, MOE_OK);
}

int moerig_layer_tensor_count(const moerig_layer *layer)
{
    int count = 0;
    for (moe_role role = 0; layer && role < MOE_ROLES; role++)
        count += layer->tensors[role].count > 0;
    return count;
}

moerig_status moerig_layer_tensor(const moerig_layer *layer, int index, moerig_tensor *tensor)
{
    if (!layer)
        return MOE_REFUSE("the layer is NULL");
    int count = 0;
    for (moe_role role = 0; role < MOE_ROLES; role++)
        if (layer->tensors[role].count > 0 && count++ == index)
            return moe_write_struct("moerig_tensor", tensor, &layer->tensors[role], sizeof *tensor);
    return MOE_REFUSE("there is no tensor %d: they are numbered 0 to %d", index, count - 1);
}

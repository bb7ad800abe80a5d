/* Runs the operations of a schedule (experiments/schedule/schedule.h). */
#include "experiments/model/model.h"
#include "experiments/model/state.h"

moe_pass moe_pass_begin(moe_model *model, int index, const moe_batch *batch, const moe_micro_batch *training)
{
    const int context = model->options.config.context;
    const bool puts_off = training && model->room.put_off > 0;
    moe_activations *saved = &model->saved[index % model->room.saved];
    return (moe_pass){
        .model = model,
        .backend = model->rank->backend,
        .index = index,
        .saved = saved,
        .work = &saved->work,
        .put_off = puts_off ? &model->put_off[index % model->room.put_off] : NULL,
        .batch = batch,
        .sequences = batch->sequences,
        .length = context,
        .tokens = batch->sequences * context,
        .training = training,
        .accumulates = index > 0 || puts_off,
    };
}

static moe_status start_statistics(const moe_pass *pass)
{
    if (pass->training->wants_entropy)
        MOE_TRY(moe_stack_measure_entropy(pass->saved->stack, pass->tokens));
    return moe_stack_start_statistics(pass->saved->stack, &pass->saved->statistics_ticket);
}

static moe_status finish_statistics(const moe_pass *pass)
{
    const moe_stack *stack = pass->saved->stack;
    const moe_micro_batch *training = pass->training;
    MOE_TRY(moe_exchange_finish(stack->rank->exchange, pass->saved->statistics_ticket));
    if (training->load)
        MOE_TRY(MOE_RUN(pass->backend, count_load, .statistics = stack->statistics, .load = training->load,
                        .layers = stack->shape.layers, .experts = stack->shape.experts,
                        .accumulate = pass->index > 0));
    return moe_device_copy(pass->backend->device, MOE_STREAM_COMPUTE, training->statistics, stack->statistics,
                           stack->statistics_layout.count * sizeof(float));
}

static moe_status clear_gradients(const moe_model *model)
{
    for (int index = 0; index < model->buckets.count; index++) {
        const moe_bucket *bucket = &model->buckets.items[index];
        if (bucket->gradient)
            MOE_TRY(moe_device_fill(model->rank->device, bucket->gradient, 0, bucket->count * sizeof(float)));
    }
    return MOE_OK;
}

/* In the timeline, the norms and the ends of a pass count as attention. */
static moe_part part_of(moe_operation_kind kind)
{
    switch (kind) {
    case MOE_OP_ROUTE:
        return MOE_PART_ROUTER;
    case MOE_OP_DISPATCH:
    case MOE_OP_EXPERTS:
    case MOE_OP_COMBINE:
    case MOE_OP_COMBINE_BACKWARD:
    case MOE_OP_EXPERTS_BACKWARD:
    case MOE_OP_DISPATCH_BACKWARD:
    case MOE_OP_EXPERT_WEIGHTS:
        return MOE_PART_EXPERTS;
    case MOE_OP_HEAD:
        return MOE_PART_HEAD;
    case MOE_OP_GATHER:
    case MOE_OP_AWAIT_WEIGHTS:
    case MOE_OP_REDUCE:
    case MOE_OP_AWAIT_GRADIENTS:
    case MOE_OP_CLEAR:
    case MOE_OP_UPDATE:
        return MOE_PART_OPTIMISER;
    default:
        return MOE_PART_ATTENTION;
    }
}

moe_status moe_pass_run(const moe_pass *pass, moe_operation operation)
{
    moe_model *model = pass->model;
    const int layer = operation.layer;
    MOE_TRY(moe_timeline_enter_layer(model->rank->timeline, part_of(operation.kind), layer));
    switch ((moe_operation_kind)operation.kind) {
    case MOE_OP_BEGIN_FORWARD:
        return moe_begin_forward(pass);
    case MOE_OP_ATTENTION:
        return moe_attention_forward(pass, layer);
    case MOE_OP_ROUTE:
        return moe_run_experts(pass, layer, moe_layer_route);
    case MOE_OP_DISPATCH:
        return moe_run_experts(pass, layer, moe_layer_dispatch);
    case MOE_OP_EXPERTS:
        return moe_run_experts(pass, layer, moe_layer_experts);
    case MOE_OP_COMBINE:
        return moe_run_experts(pass, layer, moe_layer_combine);
    case MOE_OP_END_FORWARD:
        return moe_end_forward(pass);
    case MOE_OP_STATISTICS:
        return start_statistics(pass);
    case MOE_OP_HEAD:
        return moe_head_classify(pass);
    case MOE_OP_BEGIN_BACKWARD:
        MOE_TRY(finish_statistics(pass));
        return moe_begin_backward(pass);
    case MOE_OP_RECOMPUTE:
        return moe_recompute_block(pass, layer);
    case MOE_OP_COMBINE_BACKWARD:
        return moe_run_experts(pass, layer, moe_layer_combine_backward);
    case MOE_OP_EXPERTS_BACKWARD:
        return moe_run_experts(pass, layer, moe_layer_experts_backward);
    case MOE_OP_DISPATCH_BACKWARD:
        return moe_run_experts(pass, layer, moe_layer_dispatch_backward);
    case MOE_OP_ATTENTION_BACKWARD:
        return moe_attention_backward(pass, layer);
    case MOE_OP_END_BACKWARD:
        return moe_end_backward(pass);
    case MOE_OP_EXPERT_WEIGHTS:
        return moe_run_experts(pass, layer, moe_layer_expert_gradients);
    case MOE_OP_ATTENTION_WEIGHTS:
        return moe_attention_weights(pass, layer);
    case MOE_OP_START:
        return moe_boundary_start(pass, operation.channel);
    case MOE_OP_FINISH:
        return moe_boundary_finish(pass, operation.channel);
    case MOE_OP_GATHER:
        return moe_gathers_start(model, layer);
    case MOE_OP_AWAIT_WEIGHTS:
        return moe_gathers_finish(model, layer);
    case MOE_OP_REDUCE:
        return moe_reductions_start(model, layer);
    case MOE_OP_AWAIT_GRADIENTS:
        return moe_reductions_finish(model);
    case MOE_OP_CLEAR:
        return clear_gradients(model);
    case MOE_OP_UPDATE:
        model->has_new_shards = true;
        return MOE_OK;
    default:
        return MOE_FAIL("there is no operation %d", operation.kind);
    }
}

moe_status moe_model_run(moe_model *model, moe_operation operation, const moe_micro_batch *training)
{
    const moe_pass pass = training ? moe_pass_begin(model, operation.micro_batch, &training->batch, training)
                                   : (moe_pass){.model = model};
    return moe_pass_run(&pass, operation);
}

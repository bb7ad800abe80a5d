/* The blocks of the model, forward and backward. A block is
 *     residual += attention(norm(residual));  residual += experts(norm(residual))
 * and each sum is done by the norm that follows it. */
#include "experiments/model/state.h"

/* Where dropout acts. Layer -1 has the embedding's. */
typedef enum { ATTENTION_WEIGHTS, ATTENTION_BRANCH, EXPERTS_BRANCH, EMBEDDING, SITES } dropout_site;

static moe_dropout dropout_at(const moe_pass *pass, int layer, dropout_site site)
{
    if (!pass->training)
        return (moe_dropout){0};
    moe_dropout dropout = pass->training->dropout;
    dropout.key = moe_random(dropout.key, (uint64_t)(layer + 1) * SITES + site);
    return dropout;
}

/* A norm, with the branch that it first adds to the residual. The first norm has none. */
typedef struct {
    const moe_tensor *gain;
    const moe_norm_state *state;
    float *residual;
    void *branch;
    moe_dropout dropout;
} norm_site;

/* The norm before a layer's attention; past the last layer, the final norm. */
static norm_site norm_before(const moe_pass *pass, int layer)
{
    const moe_model *model = pass->model;
    const bool is_final = layer == model->options.config.layers;
    return (norm_site){
        .gain = is_final ? model->parameters.final_norm : model->parameters.blocks[layer].attention_norm,
        .state = is_final ? &model->final_norm : &model->blocks[layer].attention_norm,
        .residual = model->residual,
        .branch = layer > 0 ? model->branch : NULL,
        .dropout = dropout_at(pass, layer - 1, EXPERTS_BRANCH),
    };
}

static norm_site norm_within(const moe_pass *pass, int layer)
{
    const moe_model *model = pass->model;
    return (norm_site){
        .gain = model->parameters.blocks[layer].experts_norm,
        .state = &model->blocks[layer].experts_norm,
        .residual = model->residual,
        .branch = model->branch,
        .dropout = dropout_at(pass, layer, ATTENTION_BRANCH),
    };
}

static moe_status norm(const moe_pass *pass, norm_site site)
{
    const moe_model *model = pass->model;
    return MOE_RUN(pass->backend, norm, .residual = site.residual, .branch = site.branch,
                   .gain = site.gain->values, .out = site.state->out, .normalised = site.state->normalised,
                   .inverse_rms = site.state->inverse_rms, .tokens = pass->tokens,
                   .width = site.gain->columns, .epsilon = model->options.config.norm_epsilon,
                   .dropout = site.dropout);
}

static moe_status norm_backward(const moe_pass *pass, norm_site site)
{
    const moe_model *model = pass->model;
    return MOE_RUN(pass->backend, norm_backward, .out_gradient = model->norm_gradient,
                   .normalised = site.state->normalised, .inverse_rms = site.state->inverse_rms,
                   .gain = site.gain->values, .residual_gradient = model->residual,
                   .branch_gradient = site.branch, .gain_gradient = site.gain->gradient,
                   .tokens = pass->tokens, .width = site.gain->columns, .dropout = site.dropout,
                   .is_last_norm = site.state == &model->final_norm, .accumulate = !pass->training->is_first);
}

/* y = x weight^T */
static moe_status linear(const moe_pass *pass, const moe_tensor *weight, const void *x, void *y)
{
    return MOE_RUN(pass->backend, matmul, .a = x, .b = weight->operand, .b_transposed = true, .c = y,
                   .rows = pass->tokens, .columns = weight->rows, .depth = weight->columns);
}

static moe_status linear_backward(const moe_pass *pass, const moe_tensor *weight, const void *x,
                                  const void *y_gradient, void *x_gradient)
{
    MOE_TRY(MOE_RUN(pass->backend, matmul, .a = y_gradient, .a_transposed = true, .b = x,
                    .c = weight->gradient, .c_is_float = true, .rows = weight->rows,
                    .columns = weight->columns, .depth = pass->tokens,
                    .accumulate = !pass->training->is_first));
    return MOE_RUN(pass->backend, matmul, .a = y_gradient, .b = weight->operand, .c = x_gradient,
                   .rows = pass->tokens, .columns = weight->columns, .depth = weight->rows);
}

static moe_attention_args attention_args(const moe_pass *pass, int layer)
{
    const moe_model *model = pass->model;
    const moe_block_state *block = &model->blocks[layer];
    const moe_layer_shape shape = moe_model_layer_shape(&model->options.config, layer);
    return (moe_attention_args){
        .qkv = block->qkv,
        .rotary_table = model->rotary_table,
        .out = block->mixed,
        .log_sums = block->log_sums,
        .sequences = pass->sequences,
        .length = pass->length,
        .heads = shape.heads,
        .kv_heads = shape.kv_heads,
        .head_size = shape.head_size,
        .cached = pass->cached,
        .dropout = dropout_at(pass, layer, ATTENTION_WEIGHTS),
        .out_gradient = model->mixed_gradient,
        .qkv_gradient = model->qkv_gradient,
        .row_dots = model->row_dots,
    };
}

static moe_status attend(const moe_pass *pass, int layer, void *branch)
{
    const moe_model *model = pass->model;
    const moe_block_tensors *tensors = &model->parameters.blocks[layer];
    const moe_block_state *block = &model->blocks[layer];
    const moe_attention_args attention = attention_args(pass, layer);
    void *uncached_qkv = moe_row(model, block->qkv, pass->cached, tensors->qkv->rows);
    MOE_TRY(linear(pass, tensors->qkv, block->attention_norm.out, uncached_qkv));
    MOE_TRY(moe_qk_norms_forward(pass, layer, uncached_qkv));
    MOE_TRY(pass->backend->kernels->rotate(pass->backend, &attention));
    MOE_TRY(pass->backend->kernels->attention(pass->backend, &attention));
    return linear(pass, tensors->attention_out, block->mixed, branch);
}

static moe_status attend_backward(const moe_pass *pass, int layer)
{
    const moe_model *model = pass->model;
    const moe_block_tensors *tensors = &model->parameters.blocks[layer];
    const moe_block_state *block = &model->blocks[layer];
    const moe_attention_args attention = attention_args(pass, layer);
    MOE_TRY(
        linear_backward(pass, tensors->attention_out, block->mixed, model->branch, model->mixed_gradient));
    MOE_TRY(pass->backend->kernels->attention_backward(pass->backend, &attention));
    MOE_TRY(moe_qk_norms_backward(pass, layer));
    return linear_backward(pass, tensors->qkv, block->attention_norm.out, model->qkv_gradient,
                           model->norm_gradient);
}

static moe_layer_io layer_io(const moe_pass *pass, int layer)
{
    const moe_model *model = pass->model;
    const moe_model_config *config = &model->options.config;
    const moe_block_tensors *tensors = &model->parameters.blocks[layer];
    const size_t choices = (size_t)pass->tokens * model->stack->choices_each;
    const float *bias = model->parameters.router_bias->values;
    moe_layer_io io = {
        .tokens = pass->tokens,
        .gate = tensors->router->operand,
        .up = tensors->up->operand,
        .down = tensors->down->operand,
        .x = model->blocks[layer].experts_norm.out,
        .y = model->branch,
        .forced = pass->is_forced ? model->forced + layer * choices : NULL,
        .ids = model->inputs.ids,
        .bias = bias ? bias + (size_t)layer * config->experts : NULL,
        .shared_up = tensors->shared_up->operand,
        .shared_down = tensors->shared_down->operand,
    };
    if (!pass->training)
        return io;
    io.y_gradient = model->branch;
    io.x_gradient = model->norm_gradient;
    io.gate_gradient = tensors->router->gradient;
    io.up_gradient = tensors->up->gradient;
    io.down_gradient = tensors->down->gradient;
    io.shared_up_gradient = tensors->shared_up->gradient;
    io.shared_down_gradient = tensors->shared_down->gradient;
    io.accumulate = !pass->training->is_first;
    if (pass->training->is_last &&
        model->rank->world->ranks == model->rank->world->mesh.expert_ranks) /* lone experts */
        io.gradient_squares = pass->training->gradient_squares;
    io.balance_loss = pass->training->balance_loss;
    io.z_loss = pass->training->z_loss;
    io.token_scale = 1.0F / ((float)pass->training->step_tokens * (float)config->layers);
    io.micro_batch_tokens = pass->training->micro_batch_tokens;
    return io;
}

static moe_status keep_input(const moe_pass *pass, int layer)
{
    const moe_model *model = pass->model;
    if (!pass->training || !model->options.recompute)
        return MOE_OK;
    return moe_device_copy(pass->backend->device, MOE_STREAM_COMPUTE, model->blocks[layer].input,
                           model->residual, sizeof(float) * pass->tokens * model->options.config.width);
}

/* Runs a block again from its input, as far as the MoE layer, which has kept its routing and makes its own
 * rows again. The residual and the branch hold gradients by now, so the input and the idle norm_gradient
 * stand in for them. */
static moe_status recompute(const moe_pass *pass, int layer)
{
    const moe_model *model = pass->model;
    norm_site before = norm_before(pass, layer), within = norm_within(pass, layer);
    before.residual = within.residual = model->blocks[layer].input;
    before.branch = NULL;
    within.branch = model->norm_gradient;
    MOE_TRY(moe_timeline_enter_layer(model->rank->timeline, MOE_PART_ATTENTION, layer));
    MOE_TRY(norm(pass, before));
    MOE_TRY(attend(pass, layer, within.branch));
    return norm(pass, within);
}

moe_status moe_transformer_forward(const moe_pass *pass)
{
    const moe_model *model = pass->model;
    const moe_model_config *config = &model->options.config;
    moe_timeline *timeline = model->rank->timeline;
    moe_stack_begin_micro_batch(model->stack, pass->training != NULL || pass->routes_as_in_training);
    MOE_TRY(moe_timeline_enter(timeline, MOE_PART_ATTENTION));
    MOE_TRY(MOE_RUN(pass->backend, embed, .ids = model->inputs.ids,
                    .table = model->parameters.embedding->values, .residual = model->residual,
                    .tokens = pass->tokens, .width = config->width,
                    .dropout = dropout_at(pass, -1, EMBEDDING)));
    for (int layer = 0; layer < config->layers; layer++) {
        const moe_layer_io io = layer_io(pass, layer);
        MOE_TRY(moe_timeline_enter_layer(timeline, MOE_PART_ATTENTION, layer));
        MOE_TRY(norm(pass, norm_before(pass, layer)));
        MOE_TRY(keep_input(pass, layer));
        MOE_TRY(attend(pass, layer, model->branch));
        MOE_TRY(norm(pass, norm_within(pass, layer)));
        MOE_TRY(moe_layer_forward(model->stack, layer, &io));
    }
    MOE_TRY(moe_timeline_enter_layer(timeline, MOE_PART_ATTENTION, -1));
    return norm(pass, norm_before(pass, config->layers));
}

/* In a step's last micro-batch, each layer's gradients are summed while the next layer's experts compute. */
moe_status moe_transformer_backward(const moe_pass *pass)
{
    const moe_model *model = pass->model;
    const moe_model_config *config = &model->options.config;
    moe_timeline *timeline = model->rank->timeline;
    MOE_TRY(moe_timeline_enter(timeline, MOE_PART_ATTENTION));
    MOE_TRY(norm_backward(pass, norm_before(pass, config->layers)));
    for (int layer = config->layers - 1; layer >= 0; layer--) {
        const moe_layer_io io = layer_io(pass, layer);
        if (model->options.recompute)
            MOE_TRY(recompute(pass, layer));
        MOE_TRY(moe_timeline_enter_layer(timeline, MOE_PART_EXPERTS, layer));
        MOE_TRY(moe_layer_start_backward(model->stack, layer, &io));
        if (pass->training->is_last)
            MOE_TRY(moe_reductions_start(pass->model, layer + 1));
        MOE_TRY(moe_layer_finish_backward(model->stack, layer, &io));
        MOE_TRY(moe_timeline_enter(timeline, MOE_PART_ATTENTION));
        MOE_TRY(norm_backward(pass, norm_within(pass, layer)));
        MOE_TRY(attend_backward(pass, layer));
        MOE_TRY(norm_backward(pass, norm_before(pass, layer)));
    }
    MOE_TRY(moe_timeline_enter_layer(timeline, MOE_PART_ATTENTION, -1));
    if (pass->training->is_last)
        MOE_TRY(moe_reductions_start(pass->model, 0));
    MOE_TRY(MOE_RUN(pass->backend, embed_backward, .order = model->inputs.order,
                    .starts = model->inputs.starts, .residual_gradient = model->residual,
                    .table_gradient = model->parameters.embedding->gradient, .vocab = config->vocab,
                    .width = config->width, .dropout = dropout_at(pass, -1, EMBEDDING),
                    .accumulate = !pass->training->is_first || config->tied_embeddings));
    if (!pass->training->is_last)
        return MOE_OK;
    MOE_TRY(moe_reductions_start(pass->model, -1));
    return moe_reductions_finish(pass->model);
}

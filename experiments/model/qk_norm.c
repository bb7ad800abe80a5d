/* The norms of queries and keys, which come between their projection and their rotation. The key-value cache
 * thus holds keys that are normalised already. */
#include "experiments/model/state.h"

enum { QUERIES, KEYS, SIDES };

static int side_columns(const moe_model *model, int layer, int side)
{
    return model->parameters.blocks[layer].qkv->stacked_rows[side];
}

static const moe_tensor *side_gain(const moe_model *model, int layer, int side)
{
    const moe_block_tensors *tensors = &model->parameters.blocks[layer];
    return side == QUERIES ? tensors->query_norm : tensors->key_norm;
}

void moe_qk_norms_lay_out(const moe_model *model, int layer, moe_block_state *block, moe_arena *arena)
{
    for (int side = 0; side < SIDES && side_gain(model, layer, side)->rows > 0; side++) {
        const size_t columns = side_columns(model, layer, side);
        const size_t runs = columns / side_gain(model, layer, side)->columns;
        block->qk_norms[side].normalised =
            moe_arena_take(arena, model->most_tokens, columns * model->real_bytes);
        block->qk_norms[side].inverse_rms = moe_arena_take(arena, model->most_tokens, runs * sizeof(float));
    }
}

static moe_qk_norm_args side_args(const moe_pass *pass, int layer, int side, void *qkv)
{
    const moe_model *model = pass->model;
    const moe_model_config *config = &model->options.config;
    const moe_tensor *gain = side_gain(model, layer, side);
    return (moe_qk_norm_args){
        .values =
            (char *)qkv + (side == QUERIES ? 0 : side_columns(model, layer, QUERIES) * model->real_bytes),
        .gain = gain->values,
        .normalised = moe_block_of(pass, layer)->qk_norms[side].normalised,
        .inverse_rms = moe_block_of(pass, layer)->qk_norms[side].inverse_rms,
        .tokens = pass->tokens,
        .stride = model->parameters.blocks[layer].qkv->rows,
        .runs = side_columns(model, layer, side) / gain->columns,
        .size = gain->columns,
        .epsilon = config->norm_epsilon,
        .gain_gradient = gain->gradient,
        .accumulate = pass->accumulates,
    };
}

moe_status moe_qk_norms_forward(const moe_pass *pass, int layer, void *qkv)
{
    for (int side = 0; side < SIDES && side_gain(pass->model, layer, side)->values; side++) {
        const moe_qk_norm_args args = side_args(pass, layer, side, qkv);
        MOE_TRY(pass->backend->kernels->qk_norm(pass->backend, &args));
    }
    return MOE_OK;
}

moe_status moe_qk_norms_backward(const moe_pass *pass, int layer, void *qkv_gradient)
{
    for (int side = 0; side < SIDES && side_gain(pass->model, layer, side)->values; side++) {
        const moe_qk_norm_args args = side_args(pass, layer, side, qkv_gradient);
        MOE_TRY(pass->backend->kernels->qk_norm_backward(pass->backend, &args));
    }
    return MOE_OK;
}

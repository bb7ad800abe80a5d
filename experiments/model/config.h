/* The shape of a Mixtral-style language model. */
#pragma once

#include "router/policy.h"
#include "runtime/status.h"

#include <stdbool.h>

typedef struct {
    int layers, width, context, vocab;
    int heads, kv_heads, head_size;
    int experts, expert_width, top_k;
    int shared_experts;
    moe_routing_policy routing;
    bool renormalise; /* a token's chosen weights are scaled to sum to 1 */
    bool tied_embeddings;
    float rotary_base, norm_epsilon;
} moe_model_config;

/* Fills what follows from the sizes that users give: kv_heads (heads), head_size (width / heads),
 * rotary_base (10,000) and norm_epsilon (1e-5) where they are 0, and renormalise (top_k > 1).
 * Then checks the whole. */
moe_status moe_model_config_complete(moe_model_config *config);

/* Refuses an impossible shape, naming the option to change. */
moe_status moe_model_config_check(const moe_model_config *config);

/* The entries in a token's row of choices, in a training pass or another. */
int moe_model_choices_each(const moe_model_config *config, bool is_training);

/* Floating-point operations a token, forward and backward: of one layer's experts, and of the whole model. */
double moe_expert_flops(int width, int expert_width, int top_k);
double moe_model_flops(const moe_model_config *config);

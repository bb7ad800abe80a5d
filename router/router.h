/* The softmax top-k router of one layer, with its balance loss and z-loss. */
#pragma once

#include "kernels/kernels.h"
#include "runtime/arena.h"

typedef struct {
    int width, experts, top_k;
    bool renormalise;

    /* What forward leaves for backward. */
    float *logits;       /* [tokens, experts] */
    moe_choice *choices; /* [tokens, top_k] */
    float *statistics;   /* as in moe_route_args */
} moe_router;

typedef struct {
    int tokens;
    const void *x, *gate;
    const int32_t *forced;

    const float *weight_gradients; /* [tokens, top_k] */
    void *logit_gradients;         /* scratch: [tokens, moe_router_stride(experts)] */
    void *x_gradient;              /* added to */
    float *gate_gradient;
    bool accumulate; /* for gate_gradient */
    /* The losses' coefficients, times the weight of one token in the step's loss. */
    float balance_scale, z_scale;
    int64_t counted_tokens; /* the tokens that `statistics` has been summed over */
} moe_router_io;

/* The floats in `statistics`. */
int moe_router_statistics_count(int experts);

/* The experts, rounded up so that rows of logit gradients are aligned for tensor cores. */
int moe_router_stride(int experts);

moe_status moe_router_forward(const moe_router *router, moe_backend *backend, const moe_router_io *io);
moe_status moe_router_backward(const moe_router *router, moe_backend *backend, const moe_router_io *io);

/* The two losses, without coefficients, from a host copy of statistics summed over `tokens` tokens. */
double moe_router_balance_loss(const float *statistics, int experts, int top_k, int64_t tokens);
double moe_router_z_loss(const float *statistics, int experts, int64_t tokens);

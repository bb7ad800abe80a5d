#include "router/router.h"

int moe_router_statistics_count(int experts)
{
    return 2 * experts + 1;
}

int moe_router_stride(int experts)
{
    return (experts + 7) / 8 * 8;
}

moe_status moe_router_forward(const moe_router *router, moe_backend *backend, const moe_router_io *io)
{
    return MOE_RUN(backend, route, .x = io->x, .gate = io->gate, .forced = io->forced,
                   .logits = router->logits, .choices = router->choices, .statistics = router->statistics,
                   .tokens = io->tokens, .width = router->width, .experts = router->experts,
                   .top_k = router->top_k, .renormalise = router->renormalise);
}

/* The balance loss is this factor times the sum over experts of count * mean probability. */
static double balance_factor(int experts, int top_k, int64_t tokens)
{
    return experts / ((double)top_k * (double)tokens);
}

moe_status moe_router_backward(const moe_router *router, moe_backend *backend, const moe_router_io *io)
{
    const int stride = moe_router_stride(router->experts);
    const double factor = balance_factor(router->experts, router->top_k, io->counted_tokens);
    MOE_TRY(MOE_RUN(backend, route_backward, .logits = router->logits, .choices = router->choices,
                    .weight_gradients = io->weight_gradients, .counts = router->statistics,
                    .logit_gradients = io->logit_gradients, .tokens = io->tokens, .experts = router->experts,
                    .top_k = router->top_k, .stride = stride,
                    .balance_scale = (float)(io->balance_scale * factor), .z_scale = io->z_scale,
                    .renormalise = router->renormalise));
    MOE_TRY(MOE_RUN(backend, matmul, .a = io->logit_gradients, .a_transposed = true, .a_stride = stride,
                    .b = io->x, .c = io->gate_gradient, .c_is_float = true, .rows = router->experts,
                    .columns = router->width, .depth = io->tokens, .accumulate = io->accumulate));
    return MOE_RUN(backend, matmul, .a = io->logit_gradients, .a_stride = stride, .b = io->gate,
                   .c = io->x_gradient, .rows = io->tokens, .columns = router->width,
                   .depth = router->experts, .accumulate = true);
}

double moe_router_balance_loss(const float *statistics, int experts, int top_k, int64_t tokens)
{
    double sum = 0;
    for (int expert = 0; expert < experts; expert++)
        sum += (double)statistics[expert] * statistics[experts + expert];
    return balance_factor(experts, top_k, tokens) * sum / (double)tokens;
}

double moe_router_z_loss(const float *statistics, int experts, int64_t tokens)
{
    return statistics[moe_router_statistics_count(experts) - 1] / (double)tokens;
}

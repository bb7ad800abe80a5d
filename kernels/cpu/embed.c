/* The embedding and its gradient. One thread sums an id's tokens, in their sorted order. */
#include "kernels/cpu/backend.h"
#include "kernels/cpu/vectors.h"

moe_status moe_cpu_embed(moe_backend *backend, const moe_embed_args *args)
{
    const int width = args->width;
#pragma omp parallel for num_threads(moe_cpu_threads(backend))
    for (int token = 0; token < args->tokens; token++) {
        float *row = args->residual + (size_t)token * width;
        moe_clear(row, width);
        moe_add_dropped(row, args->table + (size_t)args->ids[token] * width, width, args->dropout, token);
    }
    return MOE_OK;
}

moe_status moe_cpu_embed_backward(moe_backend *backend, const moe_embed_backward_args *args)
{
    const int width = args->width;
#pragma omp parallel for num_threads(moe_cpu_threads(backend)) schedule(static, 8)
    for (int id = 0; id < args->vocab; id++) {
        float *row = args->table_gradient + (size_t)id * width;
        if (!args->accumulate)
            moe_clear(row, width);
        for (int place = args->starts[id]; place < args->starts[id + 1]; place++) {
            const int token = args->order[place];
            moe_add_dropped(row, args->residual_gradient + (size_t)token * width, width, args->dropout,
                            token);
        }
    }
    return MOE_OK;
}

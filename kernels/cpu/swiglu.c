/* The shared experts' activation, and its gradient. */
#include "kernels/cpu/backend.h"
#include "kernels/cpu/vectors.h"

moe_status moe_cpu_swiglu(moe_backend *backend, const moe_swiglu_args *args)
{
    const size_t columns = args->columns;
#pragma omp parallel for num_threads(moe_cpu_threads(backend))
    for (int token = 0; token < args->tokens; token++) {
        const float *gate = (const float *)args->gate_up + 2 * columns * token, *up = gate + columns;
        float *hidden = (float *)args->hidden + columns * token;
#pragma omp simd
        for (size_t i = 0; i < columns; i++)
            hidden[i] = gate[i] * moe_sigmoid(gate[i]) * up[i];
    }
    return MOE_OK;
}

moe_status moe_cpu_swiglu_backward(moe_backend *backend, const moe_swiglu_args *args)
{
    const size_t columns = args->columns;
#pragma omp parallel for num_threads(moe_cpu_threads(backend))
    for (int token = 0; token < args->tokens; token++) {
        float *gate = (float *)args->gate_up + 2 * columns * token, *up = gate + columns;
        const float *above = (const float *)args->hidden + columns * token;
#pragma omp simd
        for (size_t i = 0; i < columns; i++) {
            const float sigmoid = moe_sigmoid(gate[i]);
            const float silu = gate[i] * sigmoid;
            gate[i] = above[i] * up[i] * (sigmoid + silu * (1 - sigmoid));
            up[i] = above[i] * silu;
        }
    }
    return MOE_OK;
}

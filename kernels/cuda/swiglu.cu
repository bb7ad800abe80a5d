/* The shared experts' activation, and its gradient. A thread takes 8 columns; both are bound by memory. */
#include "kernels/cuda/common.cuh"
#include "kernels/gates/sigmoid.h"

namespace moe
{

constexpr unsigned threads = 256;

template <bool IS_BACKWARD> static __global__ void swiglu_kernel(moe_swiglu_args args)
{
    follow_earlier_kernels();
    const int token = static_cast<int>(grid_thread() / (args.columns / 8));
    const int column = static_cast<int>(grid_thread() % (args.columns / 8)) * 8;
    if (token >= args.tokens)
        return;
    bf16 *gate_up = row_of(reals(args.gate_up), token, 2 * args.columns) + column;
    bf16 *hidden = row_of(reals(args.hidden), token, args.columns) + column;
    floats<8> gates = load<8>(gate_up);
    floats<8> ups = load<8>(gate_up + args.columns);
    if constexpr (IS_BACKWARD) {
        const floats<8> above = load<8>(hidden);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float sigmoid = moe_sigmoid_score(gates.at[i]);
            const float silu = gates.at[i] * sigmoid;
            gates.at[i] = above.at[i] * ups.at[i] * (sigmoid + silu * (1 - sigmoid));
            ups.at[i] = above.at[i] * silu;
        }
        store(gate_up, gates);
        store(gate_up + args.columns, ups);
    } else {
#pragma unroll
        for (int i = 0; i < 8; i++)
            ups.at[i] *= gates.at[i] * moe_sigmoid_score(gates.at[i]);
        store(hidden, ups);
    }
}

static launch_shape shape_of(const moe_swiglu_args &args)
{
    return {blocks_for(static_cast<size_t>(args.tokens) * (args.columns / 8), threads), threads};
}

moe_status swiglu(moe_backend *backend, const moe_swiglu_args *args)
{
    return launch(backend, "swiglu", swiglu_kernel<false>, shape_of(*args), *args);
}

moe_status swiglu_backward(moe_backend *backend, const moe_swiglu_args *args)
{
    return launch(backend, "swiglu_backward", swiglu_kernel<true>, shape_of(*args), *args);
}

} // namespace moe

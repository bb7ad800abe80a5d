/* Softmax cross-entropy, a block to a token, bound by memory. The first pass keeps a running maximum and sum;
 * the second finds the row in the L2 cache and overwrites it with its gradient. */
#include "kernels/cuda/common.cuh"

#include <algorithm>
#include <cfloat>

namespace moe
{

constexpr int most_threads = 1024;

/* 8 logits in units of ln 2, and -infinity past the vocabulary. */
static __device__ floats<8> load_exponents(const bf16 *logits, int column, int vocab)
{
    floats<8> values = load<8>(logits + column);
#pragma unroll
    for (float &value : values.at)
        value *= log2_e;
    if (column + 8 > vocab) {
#pragma unroll
        for (int i = 0; i < 8; i++)
            values.at[i] = column + i < vocab ? values.at[i] : -INFINITY;
    }
    return values;
}

static __global__ void __launch_bounds__(most_threads, 1) cross_entropy_kernel(moe_cross_entropy_args args)
{
    const int token = static_cast<int>(blockIdx.x);
    const int first = static_cast<int>(8 * threadIdx.x);
    const int step = static_cast<int>(8 * blockDim.x);
    const int target = args.targets[token];
    bf16 *logits = row_of(reals(args.logits), token, args.stride);
    const float target_logit = target >= 0 && first == 0 ? static_cast<float>(logits[target]) : 0;

    float highest = -FLT_MAX;
    float sum = 0;
#pragma unroll 4
    for (int column = first; column < args.vocab; column += step) {
        const floats<8> values = load_exponents(logits, column, args.vocab);
        const float before = highest;
        for (const float value : values.at)
            highest = fmaxf(highest, value);
        sum *= quick_exp2(before - highest);
        for (const float value : values.at)
            sum += quick_exp2(value - highest);
    }
    const float row_highest = block_row_reduce<true>(highest);
    const float log2_sum = row_highest + log2f(block_row_reduce(sum * quick_exp2(highest - row_highest)));
    if (first == 0)
        args.losses[token] = target >= 0 ? log2_sum / log2_e - target_logit : 0;
    if (!args.wants_gradient)
        return;
#pragma unroll 4
    for (int column = first; column < args.vocab; column += step) {
        floats<8> values = load_exponents(logits, column, args.vocab);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float error = quick_exp2(values.at[i] - log2_sum) - (target - column == i ? 1.0F : 0.0F);
            values.at[i] = target >= 0 ? args.gradient_scale * error : 0;
        }
        store(logits + column, values);
    }
}

moe_status cross_entropy(moe_backend *backend, const moe_cross_entropy_args *args)
{
    const unsigned threads = std::min(most_threads / 2, divide_up(args->vocab, 32 * warp_size) * warp_size);
    return launch(backend, "cross_entropy", cross_entropy_kernel,
                  {static_cast<unsigned>(args->tokens), threads}, *args);
}

} // namespace moe

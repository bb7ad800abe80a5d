/* AdamW, bound by memory: one pass of 30 bytes a weight. */
#include "kernels/cuda/common.cuh"

#include <algorithm>

namespace moe
{

constexpr unsigned threads = 256;

static __global__ void adamw_kernel(moe_adamw_args args)
{
    follow_earlier_kernels();
    const size_t first = 4 * grid_thread();
    const moe_step_totals totals = *args.totals;
    if (!moe_totals_are_finite(totals)) {
        if (first == 0)
            *args.halted = 1;
        return;
    }
    if (first >= args.count || *args.halted)
        return;
    const floats<4> gradients = load<4>(args.gradients + first);
    floats<4> weights = load<4>(args.weights + first);
    floats<4> means = load<4>(args.first_moments + first);
    floats<4> squares = load<4>(args.second_moments + first);

    const float scale = moe_clip_scale(totals, args.clip);
    const float kept = 1 - args.learning_rate * args.weight_decay;
    const float step = args.learning_rate / args.correction1;
    const float correction = rsqrtf(args.correction2);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const float gradient = scale * gradients.at[i];
        means.at[i] = args.beta1 * means.at[i] + (1 - args.beta1) * gradient;
        squares.at[i] = args.beta2 * squares.at[i] + (1 - args.beta2) * gradient * gradient;
        const float inverse = quick_inverse(sqrtf(squares.at[i]) * correction + args.epsilon);
        weights.at[i] = fmaf(-step * means.at[i], inverse, kept * weights.at[i]);
    }
    store(args.weights + first, weights);
    store(args.first_moments + first, means);
    store(args.second_moments + first, squares);
    if (args.operands)
        store(reals(args.operands) + first, weights);
}

moe_status adamw(moe_backend *backend, const moe_adamw_args *args)
{
    return launch(backend, "adamw", adamw_kernel,
                  {std::max(1U, blocks_for(args->count / 4, threads)), threads}, *args);
}

} // namespace moe

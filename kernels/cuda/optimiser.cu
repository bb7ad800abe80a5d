/* Sums and AdamW, both bound by memory. AdamW makes one pass of 30 bytes a weight. */
#include "kernels/cuda/common.cuh"

#include <algorithm>

namespace moe
{

constexpr unsigned threads = 256;

/* A block takes 32 columns, and splits the partials among its 32 warps. */
static __global__ void add_partials_kernel(const float *partials, int count, int columns, float *out,
                                           bool accumulate)
{
    follow_earlier_kernels();
    __shared__ float by_warp[warp_size][warp_size + 1];
    const int lane = lane_index();
    const int warp = static_cast<int>(threadIdx.y);
    const int first = static_cast<int>(blockIdx.x) * warp_size;
    float sum = 0;
    if (first + lane < columns) {
#pragma unroll 8
        for (int partial = warp; partial < count; partial += warp_size)
            sum += row_of(partials, partial, columns)[first + lane];
    }
    by_warp[warp][lane] = sum;
    __syncthreads();
    sum = lanes_sum(by_warp[lane][warp]);
    if (lane == 0 && first + warp < columns)
        out[first + warp] = accumulate ? out[first + warp] + sum : sum;
}

moe_status add_partials(moe_backend *backend, const float *partials, int count, int columns, float *out,
                        bool accumulate)
{
    return launch(backend, "add_partials", add_partials_kernel,
                  {blocks_for(columns, warp_size), {warp_size, warp_size}}, partials, count, columns, out,
                  accumulate);
}

static __global__ void sum_kernel(moe_sum_args args, float *partials)
{
    follow_earlier_kernels();
    const auto term = [&](float value) { return args.squares ? value * value : value; };
    const size_t stride = static_cast<size_t>(gridDim.x) * threads;
    const size_t quads =
        reinterpret_cast<uintptr_t>(args.values) % sizeof(floats<4>) == 0 ? args.count / 4 : 0;
    float sum = 0;
#pragma unroll 4
    for (size_t quad = grid_thread(); quad < quads; quad += stride) {
        const floats<4> values = load<4>(args.values + 4 * quad);
        sum += (term(values.at[0]) + term(values.at[1])) + (term(values.at[2]) + term(values.at[3]));
    }
    for (size_t i = 4 * quads + grid_thread(); i < args.count; i += stride)
        sum += term(args.values[i]);
    sum = block_row_reduce(sum);
    if (threadIdx.x == 0)
        partials[blockIdx.x] = sum;
}

moe_status sum(moe_backend *backend, const moe_sum_args *args)
{
    const cuda_state &state = state_of(backend);
    auto *partials = static_cast<float *>(state.scratch);
    const unsigned blocks =
        std::min<unsigned>(blocks_for(args->count, size_t{16} * threads), 4 * state.processors);
    MOE_TRY(launch(backend, "sum", sum_kernel, {blocks, threads}, *args, partials));
    return add_partials(backend, partials, static_cast<int>(blocks), 1, args->total, true);
}

static __global__ void adamw_kernel(moe_adamw_args args)
{
    follow_earlier_kernels();
    const size_t first = 4 * grid_thread();
    const moe_step_totals totals = *args.totals;
    if (!isfinite(totals.loss_sum) || !isfinite(totals.gradient_squares)) {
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

    const float scale = args.clip > 0 ? fminf(1, args.clip / (sqrtf(totals.gradient_squares) + 1e-6F)) : 1;
    const float kept = first >= args.first_decayed ? 1 - args.learning_rate * args.weight_decay : 1;
    const float step = args.learning_rate / args.correction1;
    const float correction = rsqrtf(args.correction2);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const float gradient = scale * gradients.at[i];
        means.at[i] = args.beta1 * means.at[i] + (1 - args.beta1) * gradient;
        squares.at[i] = args.beta2 * squares.at[i] + (1 - args.beta2) * gradient * gradient;
        weights.at[i] = kept * weights.at[i] -
                        step * means.at[i] * quick_inverse(sqrtf(squares.at[i]) * correction + args.epsilon);
    }
    store(args.weights + first, weights);
    store(args.first_moments + first, means);
    store(args.second_moments + first, squares);
    store(reals(args.operands) + first, weights);
}

moe_status adamw(moe_backend *backend, const moe_adamw_args *args)
{
    return launch(backend, "adamw", adamw_kernel,
                  {std::max(1U, blocks_for(args->count / 4, threads)), threads}, *args);
}

} // namespace moe

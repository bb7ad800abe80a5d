/* The fused router, bound by reading x once. A block takes 32 tokens. Its warps split the width and multiply
 * on tensor cores straight from global memory; then a warp takes a token at a time for softmax and top-k. */
#include "kernels/cuda/mma.cuh"

#include <algorithm>

namespace moe
{

constexpr int warps = 4;
constexpr int threads = warps * warp_size;
constexpr int block_tokens = 32;
constexpr unsigned most_blocks = 1024;

/* The logits of the block's tokens for 8 * TILES experts. A lane loads 8 consecutive columns of both
 * operands, which permutes the depth of both alike. */
template <int TILES>
static __device__ void find_logits(const moe_route_args &args, int first_token, int first_expert,
                                   float *by_warp)
{
    constexpr int experts = 8 * TILES;
    constexpr int stride = experts + 2;
    const int warp = static_cast<int>(threadIdx.x) / warp_size;
    const auto octet = [&](const void *matrix, int row, int rows, int column) {
        return row < rows && column < args.width
                   ? load_packed<8>(row_of(reals(matrix), row, args.width) + column)
                   : packed_reals<8>{};
    };
    float sums[2][TILES][4] = {};
#pragma unroll(TILES == 1 ? 3 : 1)
    for (int first = 32 * warp; first < args.width; first += 32 * warps) {
        const int column = first + 8 * quad_lane();
        packed_reals<8> x[4];
        packed_reals<8> gate[TILES];
#pragma unroll
        for (int i = 0; i < 4; i++)
            x[i] = octet(args.x, first_token + 8 * i + quad_index(), args.tokens, column);
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
            gate[tile] = octet(args.gate, first_expert + 8 * tile + quad_index(), args.experts, column);
#pragma unroll
        for (int i = 0; i < 4; i += 2)
#pragma unroll
            for (int pair = 0; pair < 4; pair += 2) {
                const uint32_t left[4] = {x[i].pairs[pair], x[i + 1].pairs[pair], x[i].pairs[pair + 1],
                                          x[i + 1].pairs[pair + 1]};
#pragma unroll
                for (int tile = 0; tile < TILES; tile++)
                    multiply_add(sums[i / 2][tile], left, gate[tile].pairs[pair], gate[tile].pairs[pair + 1]);
            }
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            float *to = row_of(by_warp, warp * block_tokens + 8 * i + quad_index(), stride) + 8 * tile +
                        2 * quad_lane();
            to[0] = sums[i / 2][tile][2 * (i % 2)];
            to[1] = sums[i / 2][tile][2 * (i % 2) + 1];
        }
    __syncthreads();
    for (int item = static_cast<int>(threadIdx.x); item < block_tokens * experts; item += threads) {
        const int token = item / experts;
        const int expert = item % experts;
        float sum = 0;
        for (int other = 0; other < warps; other++)
            sum += row_of(by_warp, other * block_tokens + token, stride)[expert];
        if (first_token + token < args.tokens && first_expert + expert < args.experts)
            row_of(args.logits, first_token + token, args.experts)[first_expert + expert] = sum;
    }
    __syncthreads();
}

/* Orders logits as unsigned numbers, with NaN lowest. 0 is left for experts that cannot be chosen. */
static __device__ uint32_t rank_key(float logit)
{
    const uint32_t bits = __float_as_uint(logit == 0 ? 0.0F : logit);
    const uint32_t key = bits >> 31 ? ~bits : bits | 0x80000000U;
    return isnan(logit) ? 1 : key;
}

/* A lane holds experts lane, lane + 32, and so on: EACH of them. */
template <int EACH> struct lane_statistics {
    float counts[EACH], probabilities[EACH];
    float z;
};

template <int EACH> static __device__ int best_expert(const uint32_t (&keys)[EACH])
{
    uint32_t best = 0;
    int expert = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++)
        if (keys[i] > best) {
            best = keys[i];
            expert = i * warp_size + lane_index();
        }
    return __reduce_min_sync(whole_warp, best == __reduce_max_sync(whole_warp, best) ? expert : INT32_MAX);
}

template <int EACH>
static __device__ void choose(const moe_route_args &args, int token, lane_statistics<EACH> &statistics)
{
    const int lane = lane_index();
    const float *logits = row_of(args.logits, token, args.experts);
    float values[EACH];
    uint32_t keys[EACH];
    float highest = -INFINITY;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        const bool exists = i * warp_size + lane < args.experts;
        values[i] = exists ? logits[i * warp_size + lane] : -INFINITY;
        keys[i] = exists ? rank_key(values[i]) : 0;
        highest = fmaxf(highest, values[i]);
    }
    highest = lanes_max(highest);
    float sum = 0;
#pragma unroll
    for (float &value : values) {
        value = expf(value - highest);
        sum += value;
    }
    sum = lanes_sum(sum);
    const float log_sum = highest + logf(sum);
    statistics.z += log_sum * log_sum;
#pragma unroll
    for (int i = 0; i < EACH; i++)
        statistics.probabilities[i] += values[i] * quick_inverse(sum);

    int mine = 0; /* lane j keeps choice j */
    for (int choice = 0; choice < args.top_k; choice++) {
        const int expert = args.forced ? row_of(args.forced, token, args.top_k)[choice] : best_expert(keys);
        mine = lane == choice ? expert : mine;
#pragma unroll
        for (int i = 0; i < EACH; i++)
            if (expert == i * warp_size + lane) {
                keys[i] = 0;
                statistics.counts[i] += 1;
            }
    }
    const float logit = lane < args.top_k ? logits[mine] : -INFINITY;
    const float score = expf(logit - (args.renormalise ? lanes_max(logit) : highest));
    const float weight = score / (args.renormalise ? lanes_sum(score) : sum);
    if (lane < args.top_k)
        row_of(args.choices, token, args.top_k)[lane] = {mine, weight};
}

template <int TILES, int EACH>
static __global__ void __launch_bounds__(threads) route_kernel(moe_route_args args, float *partials)
{
    __shared__ float by_warp[warps * block_tokens * (8 * TILES + 2)];
    static_assert(block_tokens * (8 * TILES + 2) > 2 * EACH * warp_size, "the statistics reuse this memory");
    const int warp = static_cast<int>(threadIdx.x) / warp_size;
    lane_statistics<EACH> statistics = {};
    for (unsigned block = blockIdx.x; block * block_tokens < args.tokens; block += gridDim.x) {
        const int first = static_cast<int>(block) * block_tokens;
        for (int expert = 0; expert < args.experts; expert += 8 * TILES)
            find_logits<TILES>(args, first, expert, by_warp);
        for (int token = first + warp; token < min(first + block_tokens, args.tokens); token += warps)
            choose(args, token, statistics);
    }

    const int count = 2 * args.experts + 1;
    float *mine = row_of(by_warp, warp, count);
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        const int expert = i * warp_size + lane_index();
        if (expert < args.experts) {
            mine[expert] = statistics.counts[i];
            mine[args.experts + expert] = statistics.probabilities[i];
        }
    }
    if (lane_index() == 0)
        mine[count - 1] = statistics.z;
    __syncthreads();
    for (int item = static_cast<int>(threadIdx.x); item < count; item += threads) {
        float sum = 0;
        for (int other = 0; other < warps; other++)
            sum += row_of(by_warp, other, count)[item];
        row_of(partials, static_cast<int>(blockIdx.x), count)[item] = sum;
    }
}

static auto kernel_for(int experts)
{
    if (experts <= 8)
        return route_kernel<1, 1>;
    if (experts <= 64)
        return route_kernel<8, 2>;
    return experts <= 128 ? route_kernel<8, 4> : route_kernel<8, MOE_MAX_EXPERTS / warp_size>;
}

moe_status route(moe_backend *backend, const moe_route_args *args)
{
    auto *partials = static_cast<float *>(state_of(backend).scratch);
    const unsigned blocks = std::min(blocks_for(args->tokens, block_tokens), most_blocks);
    MOE_TRY(launch(backend, "route", kernel_for(args->experts), {blocks, threads}, *args, partials));
    return add_partials(backend, partials, static_cast<int>(blocks), 2 * args->experts + 1, args->statistics,
                        false);
}

/* A run of 8 lanes takes a token. */
constexpr int token_lanes = 8;

static __global__ void route_backward_kernel(moe_route_backward_args args)
{
    const int lane = lane_index() % token_lanes;
    const bool exists = grid_thread() / token_lanes < args.tokens;
    const int token = exists ? static_cast<int>(grid_thread() / token_lanes) : 0;
    const float *logits = row_of(args.logits, token, args.experts);
    const moe_choice *choices = row_of(args.choices, token, args.top_k);
    const float *weight_gradients = row_of(args.weight_gradients, token, args.top_k);

    float highest = -INFINITY;
    for (int expert = lane; expert < args.experts; expert += token_lanes)
        highest = fmaxf(highest, logits[expert]);
    highest = lanes_max<token_lanes>(highest);
    float sum = 0;
    float mean_count = 0;
    for (int expert = lane; expert < args.experts; expert += token_lanes) {
        const float score = expf(logits[expert] - highest);
        sum += score;
        mean_count += score * args.counts[expert];
    }
    sum = lanes_sum<token_lanes>(sum);
    mean_count = lanes_sum<token_lanes>(mean_count) / sum;
    float mean_gradient = 0;
    for (int choice = 0; choice < args.top_k; choice++)
        mean_gradient += choices[choice].expert >= 0 ? choices[choice].weight * weight_gradients[choice] : 0;

    /* Renormalised weights are a softmax over the chosen logits alone. */
    const float for_chosen = args.renormalise ? mean_gradient : 0;
    const float for_all = 2 * args.z_scale * (highest + logf(sum)) - (mean_gradient - for_chosen);
    const auto smooth_part = [&](int expert) {
        const float probability = expf(logits[expert] - highest) / sum;
        return probability * (args.balance_scale * (args.counts[expert] - mean_count) + for_all);
    };
    bf16 *gradients = row_of(reals(args.logit_gradients), token, args.stride);
    for (int expert = lane; exists && expert < args.stride; expert += token_lanes)
        gradients[expert] = expert < args.experts ? smooth_part(expert) : 0.0F;
    __syncwarp();
    for (int choice = lane; exists && choice < args.top_k; choice += token_lanes) {
        const int expert = choices[choice].expert;
        float chosen_part = 0; /* a forced routing may name an expert twice */
        for (int other = 0; other < args.top_k; other++)
            if (choices[other].expert == expert)
                chosen_part += choices[other].weight * (weight_gradients[other] - for_chosen);
        if (expert >= 0)
            gradients[expert] = smooth_part(expert) + chosen_part;
    }
}

moe_status route_backward(moe_backend *backend, const moe_route_backward_args *args)
{
    return launch(backend, "route_backward", route_backward_kernel,
                  {blocks_for(args->tokens, threads / token_lanes), threads}, *args);
}

} // namespace moe

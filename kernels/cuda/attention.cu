/* Rotary positions, and causal attention forward with a running softmax, so that no score reaches memory.
 * A warp owns 16 * M queries. Bound by the tensor cores and the exponentials in about equal parts. */
#include "kernels/cuda/attention.cuh"

namespace moe
{

constexpr unsigned rotate_threads = 256;

/* A thread turns 8 pairs. Bound by memory. */
static __global__ void rotate_kernel(moe_attention_args args)
{
    follow_earlier_kernels();
    const int half = args.head_size / 2;
    const unsigned each_token = (args.heads + args.kv_heads) * half / 8;
    const int fresh = args.length - args.cached;
    const int token = static_cast<int>(grid_thread() / each_token);
    const int pair = 8 * static_cast<int>(grid_thread() - static_cast<size_t>(token) * each_token);
    if (token >= args.sequences * fresh)
        return;
    const int position = args.cached + token % fresh;
    bf16 *low = qkv_head(args, reals(args.qkv), token / fresh, pair / half).at(position) + pair % half;
    const floats<16> turns = load<16>(row_of(args.turns, position * half + pair % half, 2));
    floats<8> a = load<8>(low);
    floats<8> b = load<8>(low + half);
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const float cos = turns.at[2 * i];
        const float sin = turns.at[2 * i + 1];
        const float turned = a.at[i] * cos - b.at[i] * sin;
        b.at[i] = b.at[i] * cos + a.at[i] * sin;
        a.at[i] = turned;
    }
    store(low, a);
    store(low + half, b);
}

moe_status rotate(moe_backend *backend, const moe_attention_args *args)
{
    const size_t tokens = static_cast<size_t>(args->sequences) * (args->length - args->cached);
    const size_t octets = tokens * (args->heads + args->kv_heads) * args->head_size / 16;
    return launch(backend, "rotate", rotate_kernel, {blocks_for(octets, rotate_threads), rotate_threads},
                  *args);
}

/* For each of a lane's rows: the highest score so far, and this lane's part of the sum of 2^(scale (s -
 * highest)). */
template <int M> struct running_softmax {
    float highest[2 * M], sums[2 * M] = {};

    __device__ running_softmax()
    {
#pragma unroll
        for (float &value : highest)
            value = -INFINITY;
    }

    /* Turns scores into unnormalised probabilities, and rescales what `out` holds of earlier ones. */
    template <int HEAD>
    __device__ __forceinline__ void add(row_sums<M, stream_lines> &scores, row_sums<M, HEAD> &out,
                                        float scale)
    {
        float next[2 * M];
        float kept[2 * M];
#pragma unroll
        for (int own = 0; own < 2 * M; own++)
            next[own] = highest[own];
        scores.for_each([&](float score, int own, int, int) { next[own] = fmaxf(next[own], score); });
#pragma unroll
        for (int own = 0; own < 2 * M; own++) {
            next[own] = lanes_max<4>(next[own]);
            kept[own] = quick_exp2(scale * (highest[own] - next[own]));
            highest[own] = next[own];
            next[own] *= scale;
            sums[own] *= kept[own];
        }
        out.for_each([&](float &value, int own, int, int) { value *= kept[own]; });
        scores.for_each([&](float &score, int own, int, int) {
            score = quick_exp2(scale * score - next[own]);
            sums[own] += score;
        });
    }
};

template <int HEAD, bool DROPS, bool GROUPED, int M, int BLOCKS>
static __global__ void __launch_bounds__(attention_threads, BLOCKS) attention_kernel(moe_attention_args args)
{
    follow_earlier_kernels();
    constexpr int block_queries = attention_warps * 16 * M;
    const tile_stream<HEAD> stream = {attention_memory<HEAD, GROUPED>()};
    constexpr bool rereads = rereads_own_rows<GROUPED>;
    const shared_tile<HEAD> query_tile = rereads ? stream.memory.from(stream.lines) : stream.tile(1, 0);
    const attention_job job(args.sequences, args.heads);
    const int block_first = ((args.length - 1) / block_queries - job.order) * block_queries;
    const int warp_offset = static_cast<int>(threadIdx.x) / warp_size * 16 * M;
    const int first = block_first + warp_offset;
    const int key_slot = args.heads + job.head / (args.heads / args.kv_heads);
    const auto keys = qkv_head(args, reals(args.qkv), job.sequence, key_slot);
    const auto values = qkv_head(args, reals(args.qkv), job.sequence, key_slot + args.kv_heads);
    const int steps = divide_up(min(block_first + block_queries, args.length), stream_lines);

    start_tile<block_queries>(query_tile, qkv_head(args, reals(args.qkv), job.sequence, job.head),
                              block_first, args.length);
    stream.start(0, keys, values, 0, args.length);
    finish_tiles<GROUPED>();
    left_rows<M, HEAD> queries;
    if constexpr (!rereads)
        queries.load(query_tile.from(warp_offset));

    const float scale = score_scale(HEAD) * log2_e;
    running_softmax<M> softmax;
    row_sums<M, HEAD> out;
    for (int step = 0; step < steps; step++) {
        const int first_key = step * stream_lines;
        finish_tiles<GROUPED>();
        if (step + 1 < steps)
            stream.start(step + 1, keys, values, first_key + stream_lines, args.length);
        if (!GROUPED && first_key >= first + 16 * M)
            continue;
        if constexpr (rereads)
            queries.load(query_tile.from(warp_offset));
        row_sums<M, stream_lines> scores;
        scores.template start_dots<GROUPED>(queries, stream.tile(step, 0));
        scores.template finish<GROUPED>();
        if (first_key + stream_lines > first)
            scores.for_each([&](float &score, int own, int column, int) {
                score = first_key + column > first + scores.row(own) ? -INFINITY : score;
            });
        softmax.add(scores, out, scale);
        if constexpr (DROPS)
            scores.for_each([&](float &score, int own, int column, int) {
                score *= attention_dropout(args, job.sequence, job.head, first + scores.row(own),
                                           first_key + column);
            });
        out.template start_mixing<GROUPED>(scores.as_left(), stream.tile(step, 1));
        out.template finish<GROUPED>();
    }

#pragma unroll
    for (int own = 0; own < 2 * M; own++) {
        const float sum = lanes_sum<4>(softmax.sums[own]);
        const int position = first + out.row(own);
        if (args.log_sums && quad_lane() == 0 && position >= args.cached && position < args.length)
            row_of(args.log_sums, job.sequence * args.heads + job.head, args.length)[position] =
                softmax.highest[own] * score_scale(HEAD) + logf(sum);
        softmax.sums[own] = quick_inverse(sum);
    }
    out.for_each([&](float &value, int own, int, int) { value *= softmax.sums[own]; });
    out.store_to(out_head(args, reals(args.out), job.sequence, job.head), first, args.cached, args.length);
}

template <class Variant, int M, int BLOCKS>
static moe_status run(moe_backend *backend, const moe_attention_args &args)
{
    constexpr int head = Variant::head;
    constexpr int block_queries = attention_warps * 16 * M;
    const int jobs_each = divide_up(args.length, block_queries) - args.cached / block_queries;
    const unsigned blocks = args.sequences * args.heads * jobs_each;
    return launch(backend, "attention", attention_kernel<head, Variant::drops, Variant::grouped, M, BLOCKS>,
                  {blocks, attention_threads,
                   attention_bytes<Variant>(tile_stream<head>::lines +
                                            (rereads_own_rows<Variant::grouped> ? block_queries : 0))},
                  args);
}

moe_status attention(moe_backend *backend, const moe_attention_args *args)
{
    if (args->length <= args->cached)
        return MOE_OK;
    return with_attention_variant(backend, *args, [&](auto variant) {
        using Variant = decltype(variant);
        if constexpr (Variant::grouped)
            return run<Variant, 1, 4>(backend, *args);
        else
            return run < Variant, Variant::head <= 64 ? 2 : 1, 2 > (backend, *args);
    });
}

} // namespace moe

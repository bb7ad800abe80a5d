/* Causal attention backward, bound by the tensor cores. One kernel owns queries and another owns keys. Both
 * recompute the probabilities, which costs seven products instead of five, but needs no atomics and so gives
 * the same bits every time.
 *
 * With p a probability, m its dropout scale and d = out_gradient . value, the score's gradient is
 * p (m d - row_dot), where row_dot = out_gradient . out. */
#include "kernels/cuda/attention.cuh"

namespace moe
{

/* Scales the gradients of rotated queries or keys, and turns them back. */
template <int M, int HEAD>
static __device__ __forceinline__ void turn_back(const moe_attention_args &args, row_sums<M, HEAD> &gradients,
                                                 int first)
{
#pragma unroll
    for (int own = 0; own < 2 * M; own++) {
        const float *turns = row_of(args.turns, min(first + gradients.row(own), args.length - 1), HEAD);
#pragma unroll
        for (int i = 0; i < HEAD / 8; i += 2) {
            const floats<4> turn = load<4>(turns + 8 * i + 4 * quad_lane());
#pragma unroll
            for (int next = 0; next < 2; next++) {
                const float cos = score_scale(HEAD) * turn.at[2 * next];
                const float sin = score_scale(HEAD) * turn.at[2 * next + 1];
                float &a = gradients.get(own, i + next);
                float &b = gradients.get(own, i + next + HEAD / 8);
                const float turned = a * cos + b * sin;
                b = b * cos - a * sin;
                a = turned;
            }
        }
    }
}

/* dots[own] = the dot product of the two matrices' rows. */
template <int M, int HEAD>
static __device__ __forceinline__ void find_row_dots(const left_rows<M, HEAD> &a, const left_rows<M, HEAD> &b,
                                                     float (&dots)[2 * M])
{
#pragma unroll
    for (int own = 0; own < 2 * M; own++) {
        float dot = 0;
#pragma unroll
        for (int i = 0; i < HEAD / 8; i++) {
            const float2 x = unpack_pair(a.at[own / 2][i / 2][2 * (i % 2) + own % 2]);
            const float2 y = unpack_pair(b.at[own / 2][i / 2][2 * (i % 2) + own % 2]);
            dot += x.x * y.x + x.y * y.y;
        }
        dots[own] = lanes_sum<4>(dot);
    }
}

/* A warp owns 16 * M queries, and takes keys 32 at a time. It also leaves row_dots for the keys' kernel. */
template <int HEAD, int M, bool DROPS>
static __global__ void __launch_bounds__(attention_threads, 2) queries_kernel(moe_attention_args args)
{
    constexpr int block_queries = attention_warps * 16 * M;
    constexpr int run = 32;
    const shared_tile<HEAD> memory = {shared_address(attention_memory)};
    const tile_stream<HEAD> stream = {memory};
    const attention_job job(args.sequences, args.heads);
    const int block_first = ((args.length - 1) / block_queries - job.order) * block_queries;
    const int warp_offset = static_cast<int>(threadIdx.x) / warp_size * 16 * M;
    const int first = block_first + warp_offset;
    const int key_slot = args.heads + job.head / (args.heads / args.kv_heads);
    const auto keys = qkv_head(args, reals(args.qkv), job.sequence, key_slot);
    const auto values = qkv_head(args, reals(args.qkv), job.sequence, key_slot + args.kv_heads);
    const int steps = divide_up(min(block_first + block_queries, args.length), stream_lines);

    /* The block's own three tiles lie behind the stream's first buffer, until they are in registers. */
    const auto own_tile = [&](int index) { return memory.from(2 * stream_lines + index * block_queries); };
    start_tile<block_queries>(own_tile(0), qkv_head(args, reals(args.qkv), job.sequence, job.head),
                              block_first, args.length);
    start_tile<block_queries>(own_tile(1), out_head(args, reals(args.out_gradient), job.sequence, job.head),
                              block_first, args.length);
    start_tile<block_queries>(own_tile(2), out_head(args, reals(args.out), job.sequence, job.head),
                              block_first, args.length);
    stream.start(0, keys, values, 0, args.length);
    const size_t head_offset = static_cast<size_t>(job.sequence * args.heads + job.head) * args.length;
    row_sums<M, HEAD> gradients;
    float log2_sums[2 * M];
#pragma unroll
    for (int own = 0; own < 2 * M; own++)
        log2_sums[own] =
            log2_e * args.log_sums[head_offset + min(first + gradients.row(own), args.length - 1)];
    finish_tiles();

    left_rows<M, HEAD> queries;
    left_rows<M, HEAD> out_gradients;
    float dots[2 * M];
    out_gradients.load(own_tile(1).from(warp_offset));
    queries.load(own_tile(2).from(warp_offset)); /* the outputs, for now */
    find_row_dots(out_gradients, queries, dots);
    queries.load(own_tile(0).from(warp_offset));
#pragma unroll
    for (int own = 0; own < 2 * M; own++)
        if (quad_lane() == 0 && first + gradients.row(own) < args.length)
            args.row_dots[head_offset + first + gradients.row(own)] = dots[own];

    const float scale = score_scale(HEAD) * log2_e;
    for (int step = 0; step < steps; step++) {
        finish_tiles();
        if (step + 1 < steps)
            stream.start(step + 1, keys, values, (step + 1) * stream_lines, args.length);
#pragma unroll 1
        for (int line = 0; line < stream_lines && step * stream_lines + line < first + 16 * M; line += run) {
            const int first_key = step * stream_lines + line;
            row_sums<M, run> scores;
            row_sums<M, run> pulls;
            scores.template add_product<false>(queries, stream.tile(step, 0).from(line));
            pulls.template add_product<false>(out_gradients, stream.tile(step, 1).from(line));
            if (first_key + run > first)
                scores.for_each([&](float &score, int own, int column, int) {
                    score = first_key + column > first + scores.row(own) ? -INFINITY : score;
                });
            scores.for_each([&](float &score, int own, int column, int index) {
                float pull = pulls.get(own, index);
                if constexpr (DROPS)
                    pull *= attention_dropout(args, job.sequence, job.head, first + scores.row(own),
                                              first_key + column);
                score = quick_exp2(scale * score - log2_sums[own]) * (pull - dots[own]);
            });
            gradients.template add_product<true>(scores.as_left(), stream.tile(step, 0).from(line));
        }
    }
    turn_back(args, gradients, first);
    gradients.store_to(qkv_head(args, reals(args.qkv_gradient), job.sequence, job.head), first, 0,
                       args.length);
}

/* A warp owns 16 keys, and takes RUN queries at a time, of every head that uses them. Its scores are
 * transposed: a row is a key. Queries past the length are zeros, and so add nothing. */
template <int HEAD, int RUN, bool DROPS>
static __global__ void __launch_bounds__(attention_threads, HEAD <= 64 ? 3 : 2)
    keys_kernel(moe_attention_args args)
{
    __shared__ float2 by_query[2][stream_lines]; /* log2 of the softmax's sum, and the row dot */
    const tile_stream<HEAD> stream = {{shared_address(attention_memory)}};
    const attention_job job(args.sequences, args.kv_heads);
    const int thread = static_cast<int>(threadIdx.x);
    const int block_first = job.order * stream_lines;
    const int warp_offset = thread / warp_size * 16;
    const int first = block_first + warp_offset;
    const int key_slot = args.heads + job.head;
    const int first_head = job.head * (args.heads / args.kv_heads);
    const int end_head = first_head + args.heads / args.kv_heads;

    float2 fetched = {};
    const auto start_step = [&](int step, int head, int position) {
        const bf16 *qkv = reals(args.qkv);
        stream.start(step, qkv_head(args, qkv, job.sequence, head),
                     out_head(args, reals(args.out_gradient), job.sequence, head), position, args.length);
        const size_t at =
            static_cast<size_t>(job.sequence * args.heads + head) * args.length + position + thread;
        const bool exists = thread < stream_lines && position + thread < args.length;
        fetched = exists ? float2{args.log_sums[at], args.row_dots[at]} : float2{};
    };
    stream.start(1, qkv_head(args, reals(args.qkv), job.sequence, key_slot),
                 qkv_head(args, reals(args.qkv), job.sequence, key_slot + args.kv_heads), block_first,
                 args.length);
    start_step(0, first_head, block_first);
    finish_tiles();
    left_rows<1, HEAD> keys;
    left_rows<1, HEAD> values;
    keys.load(stream.tile(1, 0).from(warp_offset));
    values.load(stream.tile(1, 1).from(warp_offset));

    const float scale = score_scale(HEAD) * log2_e;
    row_sums<1, HEAD> key_gradients;
    row_sums<1, HEAD> value_gradients;
    for (int step = 0, head = first_head, position = block_first; head < end_head; step++) {
        const bool is_head_done = position + stream_lines >= args.length;
        const int next_head = is_head_done ? head + 1 : head;
        const int next_position = is_head_done ? block_first : position + stream_lines;
        if (thread < stream_lines)
            by_query[step % 2][thread] = {log2_e * fetched.x, fetched.y};
        finish_tiles();
        if (next_head < end_head)
            start_step(step + 1, next_head, next_position);
#pragma unroll 1
        for (int line = max(0, first - position) / RUN * RUN; line < stream_lines; line += RUN) {
            const int first_query = position + line;
            row_sums<1, RUN> scores;
            row_sums<1, RUN> pulls;
            scores.template add_product<false>(keys, stream.tile(step, 0).from(line));
            pulls.template add_product<false>(values, stream.tile(step, 1).from(line));
            if (first_query < first + 16)
                scores.for_each([&](float &score, int own, int column, int) {
                    score = first + scores.row(own) > first_query + column ? -INFINITY : score;
                });
            scores.for_each([&](float &score, int own, int column, int index) {
                const float2 query = by_query[step % 2][line + column];
                const float probability = quick_exp2(scale * score - query.x);
                float kept = 1;
                if constexpr (DROPS)
                    kept = attention_dropout(args, job.sequence, head, first_query + column,
                                             first + scores.row(own));
                float &pull = pulls.get(own, index);
                pull = probability * (kept * pull - query.y);
                score = probability * kept;
            });
            value_gradients.template add_product<true>(scores.as_left(), stream.tile(step, 1).from(line));
            key_gradients.template add_product<true>(pulls.as_left(), stream.tile(step, 0).from(line));
        }
        head = next_head;
        position = next_position;
    }
    bf16 *gradient = reals(args.qkv_gradient);
    value_gradients.store_to(qkv_head(args, gradient, job.sequence, key_slot + args.kv_heads), first, 0,
                             args.length);
    turn_back(args, key_gradients, first);
    key_gradients.store_to(qkv_head(args, gradient, job.sequence, key_slot), first, 0, args.length);
}

moe_status attention_backward(moe_backend *backend, const moe_attention_args *args)
{
    return with_attention_variant(*args, [&](auto size, auto drops) {
        constexpr int head = decltype(size)::value;
        constexpr int m = head <= 64 ? 2 : 1;
        constexpr int block_queries = attention_warps * 16 * m;
        constexpr size_t line_bytes = sizeof(bf16) * head;
        const unsigned query_blocks = args->sequences * args->heads * divide_up(args->length, block_queries);
        const unsigned key_blocks = args->sequences * args->kv_heads * divide_up(args->length, stream_lines);
        MOE_TRY(launch(backend, "attention_backward", queries_kernel<head, m, decltype(drops)::value>,
                       {query_blocks, attention_threads, line_bytes * (2 * stream_lines + 3 * block_queries)},
                       *args));
        return launch(backend, "attention_backward", keys_kernel < head, head <= 64 ? 32 : 16,
                      decltype(drops)::value >,
                      {key_blocks, attention_threads, line_bytes * tile_stream<head>::lines}, *args);
    });
}

} // namespace moe

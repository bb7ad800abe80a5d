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

/* Where a block's own three tiles start. If it rereads the last two, they lie behind the whole stream. */
__host__ __device__ constexpr int own_tiles_line(bool rereads, int m)
{
    if (rereads)
        return 3 * stream_lines;
    return m > 1 ? 0 : 2 * stream_lines;
}

/* A warp owns 16 * M queries, and takes RUN keys at a time. It also leaves row_dots for the keys' kernel. */
template <int HEAD, bool DROPS, bool GROUPED, int M, int RUN, int BLOCKS>
static __global__ void __launch_bounds__(attention_threads, BLOCKS) queries_kernel(moe_attention_args args)
{
    follow_earlier_kernels();
    constexpr int block_queries = attention_warps * 16 * M;
    const shared_tile<HEAD> memory = attention_memory<HEAD, GROUPED>();
    const tile_stream<HEAD> stream = {memory};
    const attention_job job(args.sequences, args.heads);
    const int block_first = ((args.length - 1) / block_queries - job.order) * block_queries;
    const int warp_offset = static_cast<int>(threadIdx.x) / warp_size * 16 * M;
    const int first = block_first + warp_offset;
    const int key_slot = args.heads + job.head / (args.heads / args.kv_heads);
    const auto keys = qkv_head(args, reals(args.qkv), job.sequence, key_slot);
    const auto values = qkv_head(args, reals(args.qkv), job.sequence, key_slot + args.kv_heads);
    const int steps = divide_up(min(block_first + block_queries, args.length), stream_lines);

    /* The block's own tiles are its outputs, their gradients and its queries. They lie over the stream's
     * second buffer and behind it or, so that two blocks fit an RTX 3090's processor, over both: the stream
     * then starts late. */
    constexpr bool starts_late = M > 1;
    constexpr bool rereads = rereads_own_rows<GROUPED>;
    const auto own_tile = [&](int index) {
        return memory.from(own_tiles_line(rereads, M) + (2 - index) * block_queries);
    };
    start_tile<block_queries>(own_tile(0), qkv_head(args, reals(args.qkv), job.sequence, job.head),
                              block_first, args.length);
    start_tile<block_queries>(own_tile(1), out_head(args, reals(args.out_gradient), job.sequence, job.head),
                              block_first, args.length);
    start_tile<block_queries>(own_tile(2), out_head(args, reals(args.out), job.sequence, job.head),
                              block_first, args.length);
    if constexpr (!starts_late)
        stream.start(0, keys, values, 0, args.length);
    const size_t head_offset = static_cast<size_t>(job.sequence * args.heads + job.head) * args.length;
    row_sums<M, HEAD> gradients;
    float log2_sums[2 * M];
#pragma unroll
    for (int own = 0; own < 2 * M; own++)
        log2_sums[own] =
            log2_e * args.log_sums[head_offset + min(first + gradients.row(own), args.length - 1)];
    finish_tiles<GROUPED>();

    left_rows<M, HEAD> queries;
    left_rows<M, HEAD> out_gradients;
    float dots[2 * M];
    out_gradients.load(own_tile(1).from(warp_offset));
    queries.load(own_tile(2).from(warp_offset)); /* the outputs, for now */
    find_row_dots(out_gradients, queries, dots);
    queries.load(own_tile(0).from(warp_offset));
    if constexpr (starts_late) {
        __syncthreads();
        stream.start(0, keys, values, 0, args.length);
    }
#pragma unroll
    for (int own = 0; own < 2 * M; own++)
        if (quad_lane() == 0 && first + gradients.row(own) < args.length)
            args.row_dots[head_offset + first + gradients.row(own)] = dots[own];

    const float scale = score_scale(HEAD) * log2_e;
    for (int step = 0; step < steps; step++) {
        finish_tiles<GROUPED>();
        if (step + 1 < steps)
            stream.start(step + 1, keys, values, (step + 1) * stream_lines, args.length);
#pragma unroll 1
        for (int line = 0; line < stream_lines && (GROUPED || step * stream_lines + line < first + 16 * M);
             line += RUN) {
            const int first_key = step * stream_lines + line;
            if constexpr (rereads) {
                queries.load(own_tile(0).from(warp_offset));
                out_gradients.load(own_tile(1).from(warp_offset));
            }
            row_sums<M, RUN> scores;
            row_sums<M, RUN> pulls;
            scores.template start_dots<GROUPED>(queries, stream.tile(step, 0).from(line));
            pulls.template start_dots<GROUPED>(out_gradients, stream.tile(step, 1).from(line));
            scores.template finish<GROUPED, 1>();
            if (first_key + RUN > first)
                scores.for_each([&](float &score, int own, int column, int) {
                    score = first_key + column > first + scores.row(own) ? -INFINITY : score;
                });
            scores.for_each(
                [&](float &score, int own, int, int) { score = quick_exp2(scale * score - log2_sums[own]); });
            pulls.template finish<GROUPED>();
            scores.for_each([&](float &score, int own, int column, int index) {
                float pull = pulls.get(own, index);
                if constexpr (DROPS)
                    pull *= attention_dropout(args, job.sequence, job.head, first + scores.row(own),
                                              first_key + column);
                score *= pull - dots[own];
            });
            gradients.template start_mixing<GROUPED>(scores.as_left(), stream.tile(step, 0).from(line));
            gradients.template finish<GROUPED>();
        }
    }
    turn_back(args, gradients, first);
    gradients.store_to(qkv_head(args, reals(args.qkv_gradient), job.sequence, job.head), first, 0,
                       args.length);
}

/* With large heads, too, the registers cannot keep a warp's keys and values beside their gradients. */
template <int HEAD, bool GROUPED> constexpr bool rereads_keys = HEAD > 64 || rereads_own_rows<GROUPED>;

/* A warp owns 16 keys, and takes RUN queries at a time, of every head that uses them. Its scores are
 * transposed: a row is a key. Queries past the length are zeros, and so add nothing. */
template <int HEAD, bool DROPS, bool GROUPED, int RUN, int BLOCKS>
static __global__ void __launch_bounds__(attention_threads, BLOCKS) keys_kernel(moe_attention_args args)
{
    follow_earlier_kernels();
    /* For each of the stream's buffers: its queries' log2 of the softmax's sum, then their row dots. */
    __shared__ alignas(float2) float by_query[2][2 * stream_lines];
    const tile_stream<HEAD> stream = {attention_memory<HEAD, GROUPED>()};
    const attention_job job(args.sequences, args.kv_heads);
    const int thread = static_cast<int>(threadIdx.x);
    const int block_first = job.order * stream_lines;
    const int warp_offset = thread / warp_size * 16;
    const int first = block_first + warp_offset;
    const int key_slot = args.heads + job.head;
    const int first_head = job.head * (args.heads / args.kv_heads);
    const int end_head = first_head + args.heads / args.kv_heads;

    float fetched = 0;
    const auto start_step = [&](int step, int head, int position) {
        const bf16 *qkv = reals(args.qkv);
        stream.start(step, qkv_head(args, qkv, job.sequence, head),
                     out_head(args, reals(args.out_gradient), job.sequence, head), position, args.length);
        const float *from = row_of(thread < stream_lines ? args.log_sums : args.row_dots,
                                   job.sequence * args.heads + head, args.length);
        const int query = position + thread % stream_lines;
        fetched = query < args.length ? from[query] : 0;
    };
    constexpr bool rereads = rereads_keys<HEAD, GROUPED>;
    const shared_tile<HEAD> key_tile = rereads ? stream.memory.from(stream.lines) : stream.tile(1, 0);
    const shared_tile<HEAD> value_tile = key_tile.from(stream_lines);
    start_tile<stream_lines>(key_tile, qkv_head(args, reals(args.qkv), job.sequence, key_slot), block_first,
                             args.length);
    start_tile<stream_lines>(value_tile,
                             qkv_head(args, reals(args.qkv), job.sequence, key_slot + args.kv_heads),
                             block_first, args.length);
    start_step(0, first_head, block_first);
    finish_tiles<GROUPED>();
    left_rows<1, HEAD> keys;
    left_rows<1, HEAD> values;
    if constexpr (!rereads) {
        keys.load(key_tile.from(warp_offset));
        values.load(value_tile.from(warp_offset));
    }

    const float scale = score_scale(HEAD) * log2_e;
    row_sums<1, HEAD> key_gradients;
    row_sums<1, HEAD> value_gradients;
    for (int step = 0, head = first_head, position = block_first; head < end_head; step++) {
        const bool is_head_done = position + stream_lines >= args.length;
        const int next_head = is_head_done ? head + 1 : head;
        const int next_position = is_head_done ? block_first : position + stream_lines;
        by_query[step % 2][thread] = thread < stream_lines ? log2_e * fetched : fetched;
        finish_tiles<GROUPED>();
        if (next_head < end_head)
            start_step(step + 1, next_head, next_position);
#pragma unroll 1
        for (int line = GROUPED ? 0 : max(0, first - position) / RUN * RUN; line < stream_lines;
             line += RUN) {
            const int first_query = position + line;
            row_sums<1, RUN> scores;
            row_sums<1, RUN> pulls;
            if constexpr (rereads)
                keys.load(key_tile.from(warp_offset));
            scores.template start_dots<GROUPED>(keys, stream.tile(step, 0).from(line));
            if constexpr (rereads)
                values.load(value_tile.from(warp_offset));
            pulls.template start_dots<GROUPED>(values, stream.tile(step, 1).from(line));
            scores.template finish<GROUPED, 1>();
            if (first_query < first + 16)
                scores.for_each([&](float &score, int own, int column, int) {
                    score = first + scores.row(own) > first_query + column ? -INFINITY : score;
                });
            scores.for_each([&](float &score, int, int column, int) {
                score = quick_exp2(scale * score - by_query[step % 2][line + column]);
            });
            pulls.template finish<GROUPED>();
            pulls.for_each([&](float &pull, int own, int column, int index) {
                float kept = 1;
                if constexpr (DROPS)
                    kept = attention_dropout(args, job.sequence, head, first_query + column,
                                             first + scores.row(own));
                pull =
                    scores.get(own, index) * (kept * pull - by_query[step % 2][stream_lines + line + column]);
                scores.get(own, index) *= kept;
            });
            value_gradients.template start_mixing<GROUPED>(scores.as_left(), stream.tile(step, 1).from(line));
            key_gradients.template start_mixing<GROUPED>(pulls.as_left(), stream.tile(step, 0).from(line));
            value_gradients.template finish<GROUPED>();
            key_gradients.template finish<GROUPED>();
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

template <class Variant, int M, int RUN, int BLOCKS>
static moe_status run_queries(moe_backend *backend, const moe_attention_args &args)
{
    constexpr int block_queries = attention_warps * 16 * M;
    const unsigned blocks = args.sequences * args.heads * divide_up(args.length, block_queries);
    return launch(
        backend, "attention_backward",
        queries_kernel<Variant::head, Variant::drops, Variant::grouped, M, RUN, BLOCKS>,
        {blocks, attention_threads,
         attention_bytes<Variant>(own_tiles_line(rereads_own_rows<Variant::grouped>, M) + 3 * block_queries)},
        args);
}

template <class Variant, int RUN, int BLOCKS>
static moe_status run_keys(moe_backend *backend, const moe_attention_args &args)
{
    constexpr int head = Variant::head;
    const unsigned blocks = args.sequences * args.kv_heads * divide_up(args.length, stream_lines);
    return launch(backend, "attention_backward",
                  keys_kernel<head, Variant::drops, Variant::grouped, RUN, BLOCKS>,
                  {blocks, attention_threads,
                   attention_bytes<Variant>(tile_stream<head>::lines +
                                            (rereads_keys<head, Variant::grouped> ? 2 * stream_lines : 0))},
                  args);
}

moe_status attention_backward(moe_backend *backend, const moe_attention_args *args)
{
    return with_attention_variant(backend, *args, [&](auto variant) {
        using Variant = decltype(variant);
        if constexpr (Variant::grouped) {
            MOE_TRY((run_queries<Variant, 1, stream_lines, 3>(backend, *args)));
            return run_keys<Variant, 32, 3>(backend, *args);
        } else {
            constexpr bool is_large = Variant::head > 64;
            MOE_TRY((run_queries < Variant, is_large ? 1 : 2, Variant::head == 64 ? 16 : 32,
                     2 > (backend, *args)));
            return run_keys < Variant, is_large ? 16 : 32, 2 > (backend, *args);
        }
    });
}

} // namespace moe

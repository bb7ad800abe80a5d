/* Attention's main loop for Hopper and a head size of 64, bound by wgmma and the exponentials. One block
 * stays on each processor and takes jobs as they come. One warp starts the copy engine. Each of the other
 * warpgroups owns a tile of 64 positions, and they share one stream: while one multiplies, the rest do
 * arithmetic.
 *
 * A tile's reach is the last step of the stream that it needs. Queries meet keys from the first on, and keys
 * meet queries from the last back, so that one loop serves all three kernels. */
#include "kernels/cuda/attention_kinds.cuh"
#include "kernels/cuda/hopper.cuh"

#include <algorithm>

namespace moe
{

static_assert(stream_lines == box_size);

enum class side { outputs, queries, keys };

struct attention_maps {
    CUtensorMap qkv, out, out_gradient;
};

/* A tile's own boxes are its queries; or those, its outputs' gradients and its outputs; or its keys and
 * values. Two jobs' own boxes begin the shared memory, and the stream's stages of two boxes follow. */
template <side SIDE, bool DROPS> struct sm90_attention {
    static constexpr side owns = SIDE;
    static constexpr bool drops = DROPS, owns_keys = SIDE == side::keys;
    static constexpr int groups = SIDE == side::outputs ? 4 : 3; /* as many as the registers allow */
    static constexpr int threads = (groups + 1) * warpgroup_threads;
    static constexpr int registers = groups == 3 ? 160 : 112, load_registers = 32;
    static constexpr int own_boxes = SIDE == side::outputs ? 1 : owns_keys ? 2 : 3;
    static constexpr int job_bytes = groups * own_boxes * box_bytes, stage_bytes = 2 * box_bytes;
    static constexpr int stages = std::min(7, 14 - groups * own_boxes);
    static constexpr size_t shared_bytes = 2 * job_bytes + stages * stage_bytes;

    static __host__ __device__ __forceinline__ int own_heads(const moe_attention_args &args)
    {
        return owns_keys ? args.kv_heads : args.heads;
    }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

using tile_sums = row_sums<1, box_size>;

/* The dot product of each line of one box with each of another. finish() must follow. */
static __device__ __forceinline__ void start_dots(tile_sums &sums, uint32_t left, uint32_t right)
{
    begin_products();
    start_square<false>(sums.at[0], describe_operand<false>(left, 0), describe_operand<false>(right, 0));
#pragma unroll
    for (int slice = 1; slice < box_size / 16; slice++)
        start_square<true>(sums.at[0], describe_operand<false>(left, slice),
                           describe_operand<false>(right, slice));
    commit_products();
}

/* Adds the lines of a box, each times its column of `weights`. */
static __device__ __forceinline__ void start_mixing(tile_sums &sums, const left_rows<1, box_size> &weights,
                                                    uint32_t right)
{
    begin_products();
#pragma unroll
    for (int slice = 0; slice < box_size / 16; slice++)
        start_square(sums.at[0], weights.at[0][slice], describe_operand<true>(right, slice));
    commit_products();
}

/* Makes the sums readable, given that LATER products were started after theirs. */
template <int LATER = 0> static __device__ __forceinline__ void finish(tile_sums &sums)
{
    wait_for_products<LATER>();
    pin(sums.at[0]);
}

/* One step of each kernel. `own` and `stage` are the first of their boxes. */
template <bool DROPS>
static __device__ __forceinline__ void take_step(const moe_attention_args &args,
                                                 output_rows<1, box_size, DROPS> &rows, score_corner at,
                                                 uint32_t own, uint32_t stage, const float *)
{
    tile_sums scores;
    start_dots(scores, own, stage);
    finish(scores);
    rows.weigh(args, scores, at);
    start_mixing(rows.out, scores.as_left(), stage + box_bytes);
    finish(rows.out);
}

template <bool DROPS>
static __device__ __forceinline__ void take_step(const moe_attention_args &args,
                                                 query_rows<1, box_size, DROPS> &rows, score_corner at,
                                                 uint32_t own, uint32_t stage, const float *)
{
    tile_sums scores, pulls;
    start_dots(scores, own, stage);
    start_dots(pulls, own + box_bytes, stage + box_bytes);
    finish<1>(scores);
    rows.weigh(scores, at);
    finish(pulls);
    rows.differentiate(args, scores, pulls, at);
    start_mixing(rows.gradients, pulls.as_left(), stage);
    finish(rows.gradients);
}

template <bool DROPS>
static __device__ __forceinline__ void take_step(const moe_attention_args &args,
                                                 key_rows<box_size, DROPS> &rows, score_corner at,
                                                 uint32_t own, uint32_t stage, const float *by_query)
{
    const column_values<box_size> log_sums(by_query); /* now, as a load would queue behind the products */
    tile_sums scores, pulls;
    start_dots(scores, own, stage);
    start_dots(pulls, own + box_bytes, stage + box_bytes);
    finish<1>(scores);
    rows.weigh(scores, at, log_sums, log2_e);
    const column_values<box_size> row_dots(by_query + box_size);
    finish(pulls);
    rows.differentiate(args, scores, pulls, at, row_dots);
    const auto probabilities = scores.as_left(), gradients = pulls.as_left();
    start_mixing(rows.value_gradients, probabilities, stage + box_bytes);
    start_mixing(rows.key_gradients, gradients, stage);
    finish(rows.value_gradients);
    finish(rows.key_gradients);
}

template <class Shape> struct attention_pipeline {
    barrier full[Shape::stages], empty[Shape::stages];
    barrier posted[2], done[2];
    attention_job jobs[2]; /* of order -1 past the last */
    /* For keys: each stage's queries' log_sums, then their row dots. */
    alignas(float2) float by_query[Shape::owns_keys ? Shape::stages : 1][2 * box_size];

    __device__ __forceinline__ void initialise()
    {
        for (int stage = 0; stage < Shape::stages; stage++) {
            full[stage].initialise(Shape::owns_keys ? 1 + warp_size : 1);
            empty[stage].initialise(4 * Shape::groups);
        }
        for (int slot = 0; slot < 2; slot++) {
            posted[slot].initialise(1);
            done[slot].initialise(4 * Shape::groups);
        }
        fence_async_units();
    }
};

/* A place in the ring of stages. */
template <class Shape> struct stage_cursor {
    int stage = 0;
    unsigned round = 0;

    __device__ __forceinline__ uint32_t boxes(uint32_t memory) const
    {
        return memory + 2 * Shape::job_bytes + stage * Shape::stage_bytes;
    }

    __device__ __forceinline__ void advance()
    {
        if (++stage == Shape::stages) {
            stage = 0;
            round++;
        }
    }
};

template <class Shape> struct sm90_job : attention_job {
    int last_tile, reach;     /* of its longest tile; each of the others reaches one step less */
    int first_head, end_head; /* of queries */

    __device__ __forceinline__ sm90_job(const moe_attention_args &args, attention_job job)
        : attention_job(job), last_tile((args.length - 1) / box_size),
          reach(last_tile - order * Shape::groups),
          first_head(Shape::owns_keys ? head * (args.heads / args.kv_heads) : head),
          end_head(first_head + (Shape::owns_keys ? args.heads / args.kv_heads : 1))
    {
    }

    /* Of a step of the stream, and of the tile that reaches as far as that step. */
    __device__ __forceinline__ int position(int step) const
    {
        return (Shape::owns_keys ? last_tile - step : step) * box_size;
    }
};

template <class Shape>
static __device__ __forceinline__ void start_own_boxes(const moe_attention_args &args,
                                                       const attention_maps &maps, const sm90_job<Shape> &job,
                                                       uint32_t to, barrier &posted)
{
    const int tiles = min(Shape::groups, job.reach + 1);
    const int column = (Shape::owns_keys ? args.heads + job.head : job.head) * box_size;
    posted.arrive_expecting(tiles * Shape::own_boxes * box_bytes);
#pragma unroll 1
    for (int tile = 0; tile < tiles; tile++, to += Shape::own_boxes * box_bytes) {
        const int position = job.position(job.reach - tile);
        start_box(to, maps.qkv, job.sequence, position, column, posted);
        if constexpr (Shape::owns_keys) {
            start_box(to + box_bytes, maps.qkv, job.sequence, position, column + args.kv_heads * box_size,
                      posted);
        } else if constexpr (Shape::owns == side::queries) {
            start_box(to + box_bytes, maps.out_gradient, job.sequence, position, column, posted);
            start_box(to + 2 * box_bytes, maps.out, job.sequence, position, column, posted);
        }
    }
}

/* Keys and values or, for keys, queries and their outputs' gradients. */
template <class Shape>
static __device__ __forceinline__ void start_stage(const moe_attention_args &args, const attention_maps &maps,
                                                   score_corner at, int slot, uint32_t to, float *by_query,
                                                   barrier &full)
{
    if (is_elected()) {
        const int position = Shape::owns_keys ? at.query : at.key;
        full.arrive_expecting(Shape::stage_bytes);
        start_box(to, maps.qkv, at.sequence, position, slot * box_size, full);
        start_box(to + box_bytes, Shape::owns_keys ? maps.out_gradient : maps.qkv, at.sequence, position,
                  (Shape::owns_keys ? slot : slot + args.kv_heads) * box_size, full);
    }
    if constexpr (Shape::owns_keys) {
#pragma unroll
        for (int first = 0; first < 2 * box_size; first += warp_size) {
            const int query = at.query + first % box_size + lane_index();
            const float *from =
                by_position(args, first < box_size ? args.log_sums : args.row_dots, at.sequence, at.head);
            start_word_copy(shared_address(by_query + first + lane_index()), from + query,
                            query < args.length);
        }
        full.arrive_after_copies();
    }
}

template <class Shape>
static __device__ __forceinline__ void load_jobs(const moe_attention_args &args, const attention_maps &maps,
                                                 attention_pipeline<Shape> &pipe, uint32_t memory, int count,
                                                 unsigned *counters)
{
    stage_cursor<Shape> next;
    int index = static_cast<int>(blockIdx.x);
    for (unsigned number = 0;; number++) {
        pipe.done[number % 2].wait(number / 2 - 1);
        if (index >= count) {
            if (lane_index() == 0) {
                pipe.jobs[number % 2].order = -1;
                pipe.posted[number % 2].arrive();
                end_claims(counters);
            }
            break;
        }
        const sm90_job<Shape> job(args, find_job(index, count, args.sequences, Shape::own_heads(args)));
        if (is_elected()) {
            pipe.jobs[number % 2] = static_cast<const attention_job &>(job);
            start_own_boxes(args, maps, job, memory + number % 2 * Shape::job_bytes, pipe.posted[number % 2]);
        }
        for (int head = job.first_head; head < job.end_head; head++) {
            const int slot = Shape::owns_keys ? head : key_slot_of(args, head);
#pragma unroll 1
            for (int step = 0; step <= job.reach; step++, next.advance()) {
                pipe.empty[next.stage].wait(next.round - 1);
                start_stage<Shape>(args, maps, {job.sequence, head, job.position(step), job.position(step)},
                                   slot, next.boxes(memory), pipe.by_query[Shape::owns_keys ? next.stage : 0],
                                   pipe.full[next.stage]);
            }
        }
        index = static_cast<int>(gridDim.x + uniform(claim(counters)));
    }
    commit_copies();
    wait_for_copies<0>();
}

template <class Shape>
static __device__ __forceinline__ auto begin_rows(const moe_attention_args &args, const attention_job &job,
                                                  int first, uint32_t own, bool exists)
{
    if constexpr (Shape::owns == side::outputs) {
        return output_rows<1, box_size, Shape::drops>();
    } else if constexpr (Shape::owns_keys) {
        return key_rows<box_size, Shape::drops>();
    } else {
        query_rows<1, box_size, Shape::drops> rows(args, job, first);
        left_rows<1, box_size> out_gradients, outs;
        out_gradients.load(shared_tile<box_size>{own + box_bytes}.from(first % box_size));
        outs.load(shared_tile<box_size>{own + 2 * box_bytes}.from(first % box_size));
        if (exists)
            rows.find_dots(args, job, first, outs, out_gradients);
        return rows;
    }
}

template <class Shape>
static __device__ __forceinline__ void run_jobs(const moe_attention_args &args,
                                                attention_pipeline<Shape> &pipe, uint32_t memory, int warp)
{
    stage_cursor<Shape> next;
    for (unsigned number = 0;; number++) {
        pipe.posted[number % 2].wait(number / 2);
        const attention_job &posted = pipe.jobs[number % 2];
        const sm90_job<Shape> job(args,
                                  {uniform(posted.sequence), uniform(posted.head), uniform(posted.order)});
        if (job.order < 0)
            return;
        const int tile = static_cast<int>((warp / 4 + number) % Shape::groups); /* the longest goes round */
        const bool exists = job.reach - tile >= args.cached / box_size;
        const int reach = exists ? job.reach - tile : -1;
        const int first = job.position(max(reach, 0)) + warp % 4 * 16;
        const uint32_t own = memory + number % 2 * Shape::job_bytes + tile * Shape::own_boxes * box_bytes;
        auto rows = begin_rows<Shape>(args, job, first, own, exists);
#pragma unroll 1
        for (int head = job.first_head; head < job.end_head; head++) {
#pragma unroll 1
            for (int step = 0; step <= job.reach; step++, next.advance()) {
                const score_corner at = {job.sequence, head, Shape::owns_keys ? job.position(step) : first,
                                         Shape::owns_keys ? first : job.position(step)};
                pipe.full[next.stage].wait(next.round);
                if (step <= reach)
                    take_step(args, rows, at, own, next.boxes(memory),
                              pipe.by_query[Shape::owns_keys ? next.stage : 0]);
                pipe.empty[next.stage].arrive_as_warp();
            }
        }
        pipe.done[number % 2].arrive_as_warp();
        if (exists)
            rows.store(args, job, first);
    }
}

#endif

template <class Shape>
static __global__ void __launch_bounds__(Shape::threads, 1)
    sm90_attention_kernel(const __grid_constant__ moe_attention_args args,
                          const __grid_constant__ attention_maps maps, int jobs, unsigned *counters)
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(box_alignment) uint4 boxes[];
    __shared__ attention_pipeline<Shape> pipe;
    const uint32_t memory = uniform(shared_address(boxes));
    const int warp = uniform(static_cast<int>(threadIdx.x) / warp_size);
    if (threadIdx.x == 0)
        pipe.initialise();
    __syncthreads();
    follow_earlier_kernels();
    if (warp < 4 * Shape::groups) {
        set_registers<Shape::registers, Shape::threads>();
        run_jobs(args, pipe, memory, warp);
    } else {
        set_registers<Shape::load_registers, Shape::threads>();
        if (warp == 4 * Shape::groups)
            load_jobs(args, maps, pipe, memory, jobs, counters);
    }
#endif
}

template <class Shape>
static moe_status run_shape(moe_backend *backend, const moe_attention_args &args, const attention_maps &maps)
{
    const cuda_state &state = state_of(backend);
    const int tiles = divide_up(args.length, box_size) - args.cached / box_size;
    const int jobs = args.sequences * Shape::own_heads(args) * divide_up(tiles, Shape::groups);
    const unsigned blocks = std::min(state.processors, jobs);
    return launch(backend, "attention", sm90_attention_kernel<Shape>,
                  {blocks, Shape::threads, Shape::shared_bytes}, args, maps, jobs, state.tile_counters);
}

template <side SIDE>
static moe_status run(moe_backend *backend, const moe_attention_args &args, const attention_maps &maps)
{
    return args.dropout.rate > 0 ? run_shape<sm90_attention<SIDE, true>>(backend, args, maps)
                                 : run_shape<sm90_attention<SIDE, false>>(backend, args, maps);
}

moe_status attention_sm90(moe_backend *backend, const moe_attention_args &args)
{
    attention_maps maps = {};
    MOE_TRY(describe_tensor(args.qkv, {args.sequences, args.length, qkv_columns(args)}, &maps.qkv));
    return run<side::outputs>(backend, args, maps);
}

moe_status attention_backward_sm90(moe_backend *backend, const moe_attention_args &args)
{
    const tensor_shape outs = {args.sequences, args.length, args.heads * box_size};
    attention_maps maps = {};
    MOE_TRY(describe_tensor(args.qkv, {args.sequences, args.length, qkv_columns(args)}, &maps.qkv));
    MOE_TRY(describe_tensor(args.out, outs, &maps.out));
    MOE_TRY(describe_tensor(args.out_gradient, outs, &maps.out_gradient));
    MOE_TRY(run<side::queries>(backend, args, maps));
    return run<side::keys>(backend, args, maps);
}

} // namespace moe

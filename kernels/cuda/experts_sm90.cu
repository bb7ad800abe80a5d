/* The grouped products' main loop for Hopper, bound by wgmma. One block stays on each processor and takes
 * tiles of 128 x 256 (or 192) as they come. Its warps have four jobs.
 *
 * - One claims the next tile, just before it is needed, since the experts' tiles differ in cost.
 * - One starts the copy engine on B, and on A unless that is gathered.
 * - Two gather A's lines by cp.async, which the copy engine cannot do.
 * - Two warpgroups multiply 64 rows each. They hold a finished tile in registers, and finish it a piece at a
 *   time between the next tile's products, which hides part of the epilogue. */
#include "kernels/cuda/experts.cuh"
#include "kernels/cuda/hopper.cuh"

#include <algorithm>

namespace moe
{

constexpr int threads = 3 * warpgroup_threads;
constexpr int stages = 4;
constexpr int a_boxes = tile_rows / box_size;
constexpr int box_alignment = 1024;

template <int STRIPS> constexpr int stage_bytes = (a_boxes + STRIPS) * box_bytes;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int gather_warps = 2;
constexpr int multiply_warps = 8;
constexpr int queue_length = 8; /* the loaders are at most `stages` tiles ahead of the one being finished */

struct pipeline {
    barrier full[stages], empty[stages];
    barrier wanted, queued[queue_length];
    tile queue[queue_length];

    __device__ __forceinline__ const tile &wait_for_tile(unsigned number)
    {
        queued[number % queue_length].wait(number / queue_length);
        return queue[number % queue_length];
    }

    __device__ __forceinline__ void wait_until_empty(unsigned step)
    {
        empty[step % stages].wait(step / stages - 1);
    }
};

/* An expert with no rows takes one step over zeros, which gives its gradient. */
static __device__ __forceinline__ int steps_of(const tile &at)
{
    return max(1, divide_up(at.depth, box_size));
}

template <class Kind, int STRIPS>
static __device__ __forceinline__ void claim_tiles(const product &p, pipeline &pipe, unsigned *counters)
{
    unsigned index = blockIdx.x;
    for (unsigned number = 0;; number++) {
        const tile at = find_tile<Kind, STRIPS>(p, static_cast<int>(index));
        if (lane_index() == 0) {
            pipe.queue[number % queue_length] = at;
            pipe.queued[number % queue_length].arrive();
        }
        if (at.expert < 0)
            break;
        pipe.wanted.wait(number);
        index = __shfl_sync(whole_warp, lane_index() == 0 ? gridDim.x + atomicAdd(&counters[0], 1) : 0, 0);
    }
    /* The last block to be done leaves both counters at zero. */
    if (lane_index() == 0 && atomicInc(&counters[1], gridDim.x - 1) == gridDim.x - 1)
        counters[0] = 0;
}

template <class Kind, int STRIPS>
static __device__ __forceinline__ void copy_boxes(const CUtensorMap &a, const CUtensorMap &b, pipeline &pipe,
                                                  uint32_t memory)
{
    constexpr int steps_of_notice = 5;
    for (unsigned number = 0, step = 0;; number++) {
        const tile at = pipe.wait_for_tile(number);
        if (at.expert < 0)
            return;
        const int steps = steps_of(at);
        for (int own = 0; own < steps; own++, step++) {
            const int depth = at.first_depth + own * box_size;
            const uint32_t stage = memory + step % stages * stage_bytes<STRIPS>;
            barrier &full = pipe.full[step % stages];
            pipe.wait_until_empty(step);
            full.arrive_expecting(Kind::gathers ? STRIPS * box_bytes : stage_bytes<STRIPS>);
#pragma unroll
            for (int box = 0; !Kind::gathers && box < a_boxes; box++)
                start_box(stage + box * box_bytes, a, 0, at.first_row + box * box_size, depth, full);
#pragma unroll
            for (int box = 0; box < STRIPS; box++) {
                const uint32_t to = stage + (a_boxes + box) * box_bytes;
                const int strip = at.first_strip + box;
                if constexpr (Kind::has_deep_b)
                    start_box(to, b, Kind::is_gradient ? 0 : at.expert, depth, strip * strip_columns, full);
                else if constexpr (Kind::pairs_halves)
                    start_box(to, b, 2 * at.expert, strip * half_strip, depth, full);
                else
                    start_box(to, b, at.expert, strip * strip_columns, depth, full);
            }
            if (own == max(0, steps - steps_of_notice))
                pipe.wanted.arrive();
        }
    }
}

/* Copies 32 lines into each of BOXES boxes. A lane knows one line's token, or -1 for zeros. */
template <int BOXES>
static __device__ __forceinline__ void gather_lines(const product &p, uint32_t to, int token,
                                                    int first_column)
{
    constexpr int chunks = box_size / 8;
    const int chunk = lane_index() % chunks;
    const auto mine = reinterpret_cast<uintptr_t>(token_of<bf16>(p.a, token, p.a_columns) + first_column);
    const unsigned existing = __ballot_sync(whole_warp, token >= 0) >> lane_index() / chunks;
#pragma unroll
    for (int first = 0; first < warp_size; first += warp_size / chunks) {
        const int line = first + lane_index() / chunks;
        const bf16 *from = reinterpret_cast<const bf16 *>(__shfl_sync(whole_warp, mine, line)) + 8 * chunk;
        const uint32_t at =
            shared_tile<box_size>{to}.from(first / 8 * 8).address(first % 8 + lane_index() / chunks, chunk);
#pragma unroll
        for (int box = 0; box < BOXES; box++)
            start_copy(at + box * box_bytes, from + box * box_size,
                       (existing >> first & 1) && first_column + box * box_size + 8 * chunk < p.a_columns);
    }
}

template <class Kind, int STRIPS>
static __device__ __forceinline__ void gather_tokens(const product &p, pipeline &pipe, uint32_t memory,
                                                     int warp)
{
    constexpr int half_box_bytes = box_bytes / 2;
    for (unsigned number = 0, step = 0;; number++) {
        const tile at = pipe.wait_for_tile(number);
        if (at.expert < 0)
            break;
        /* This warp's lines are half of every step's rows or, for a gradient, of every step's depths. */
        const int32_t *tokens = p.args.row_token + (Kind::is_gradient ? at.first_depth : at.first_row);
        const int lines = Kind::is_gradient ? at.depth : at.rows;
        const auto look_up = [&](int box) {
            const int line = box * box_size + warp * warp_size + lane_index();
            return line < lines ? tokens[line] : -1;
        };
        int token = look_up(0);
        int next_token = look_up(1);
#pragma unroll 1
        for (int own = 0; own < steps_of(at); own++, step++) {
            const uint32_t to = memory + step % stages * stage_bytes<STRIPS> + warp * half_box_bytes;
            pipe.wait_until_empty(step);
            if constexpr (Kind::is_gradient) {
                gather_lines<a_boxes>(p, to, token, at.first_row);
                token = next_token;
                next_token = look_up(own + 2);
            } else {
                gather_lines<1>(p, to, token, own * box_size);
                gather_lines<1>(p, to + box_bytes, next_token, own * box_size);
            }
            pipe.full[step % stages].arrive_after_copies();
        }
    }
    commit_copies();
    wait_for_copies<0>();
}

/* A finished tile's pieces, of which the first AT_ONCE are not held back. */
template <class Kind, int STRIPS, int AT_ONCE> struct epilogue {
    static constexpr int pieces = 2 * STRIPS;
    const product &p;
    const tile *at; /* NULL while there is nothing to finish */
    int row;        /* this warp's first */
    typename Kind::held held[pieces];
    typename Kind::fetched fetched;

    __device__ __forceinline__ piece_place place(int piece) const
    {
        return place_in(*at, row + 8 * (piece / STRIPS), piece % STRIPS);
    }

    __device__ __forceinline__ void begin(const tile &finished)
    {
        at = &finished;
        fetched = Kind::fetch(p, place(0));
    }

    __device__ __forceinline__ void take(const float (&sums)[8 * STRIPS][4])
    {
#pragma unroll
        for (int piece = 0; piece < pieces; piece++)
            held[piece] = Kind::hold(sums + 8 * (piece % STRIPS), piece / STRIPS);
#pragma unroll
        for (int piece = 0; piece < AT_ONCE; piece++)
            finish(piece);
    }

    __device__ __forceinline__ void finish(int piece)
    {
        if (at)
            Kind::finish(p, place(piece), held[piece], fetched);
        if (piece + 1 < pieces)
            fetched = at ? Kind::fetch(p, place(piece + 1)) : typename Kind::fetched{};
    }
};

/* Brings to the L2 cache the gate_up that a warp's epilogue will read. */
template <int STRIPS>
static __device__ __forceinline__ void prefetch_gate_up(const product &p, const tile &at, int row)
{
    const int own_row = row + lane_index() / 2;
    const bf16 *half =
        row_of(reals(p.args.gate_up), at.first_row + own_row, 2 * p.columns) + lane_index() % 2 * p.columns;
#pragma unroll
    for (int strip = 0; strip < STRIPS; strip++)
        if (own_row < at.rows && at.first_strip + strip < p.strips)
            asm volatile("prefetch.global.L2 [%0];" ::"l"(half + (at.first_strip + strip) * strip_columns));
}

template <class Kind, int STRIPS, int AT_ONCE>
static __device__ __forceinline__ void multiply_tiles(const product &p, pipeline &pipe, uint32_t memory,
                                                      int warp)
{
    constexpr int pieces = 2 * STRIPS;
    const int group = warp / 4;
    epilogue<Kind, STRIPS, AT_ONCE> last = {p, nullptr, 16 * warp};
    float sums[8 * STRIPS][4];
    unsigned step = 0;
    const auto release = [&](unsigned done) {
        if (lane_index() == 0)
            pipe.empty[done % stages].arrive();
    };
    const auto run_step = [&](bool is_first) {
        const uint32_t stage = memory + step % stages * stage_bytes<STRIPS>;
        pipe.full[step % stages].wait(step / stages);
        begin_products();
#pragma unroll
        for (int slice = 0; slice < box_size / 16; slice++)
            start_product<Kind::is_gradient, Kind::has_deep_b>(
                sums, describe_operand<Kind::is_gradient>(stage + group * box_bytes, slice),
                describe_operand<Kind::has_deep_b>(stage + a_boxes * box_bytes, slice),
                slice > 0 || !is_first);
        commit_products();
        if (!is_first) {
            wait_for_products<1>();
            release(step - 1);
        }
        step++;
    };

    for (unsigned number = 0;; number++) {
        const tile &at = pipe.wait_for_tile(number);
        const int steps = __shfl_sync(whole_warp, at.expert < 0 ? 0 : steps_of(at), 0);
        if (__shfl_sync(whole_warp, at.rows, 0) <= group * box_size) {
            /* This group has no rows here: the other gets the tensor cores to itself. */
#pragma unroll
            for (int piece = AT_ONCE; piece < pieces; piece++)
                last.finish(piece);
            if (steps == 0)
                return;
            for (int own = 0; own < steps; own++, step++) {
                pipe.full[step % stages].wait(step / stages);
                release(step);
            }
            last.at = nullptr;
            continue;
        }
        run_step(true);
#pragma unroll
        for (int piece = AT_ONCE; piece < pieces; piece++) {
            last.finish(piece);
            if (piece - AT_ONCE + 1 < steps)
                run_step(false);
        }
        if constexpr (Kind::reads_gate_up)
            prefetch_gate_up<STRIPS>(p, at, 16 * warp);
#pragma unroll 1
        for (int own = pieces - AT_ONCE + 1; own < steps; own++)
            run_step(false);
        last.begin(at);
        wait_for_products<0>();
        pin(sums);
        release(step - 1);
        last.take(sums);
    }
}

#endif

template <class Kind, int STRIPS, int AT_ONCE>
static __global__ void __launch_bounds__(threads, 1)
    sm90_kernel(const __grid_constant__ product p, const __grid_constant__ CUtensorMap a,
                const __grid_constant__ CUtensorMap b, unsigned *counters)
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ uint4 shared[];
    __shared__ pipeline pipe;
    const uint32_t memory = divide_up<uint32_t>(shared_address(shared), box_alignment) * box_alignment;
    const int warp = __shfl_sync(whole_warp, static_cast<int>(threadIdx.x) / warp_size, 0);
    if (threadIdx.x == 0) {
        for (int stage = 0; stage < stages; stage++) {
            pipe.full[stage].initialise(1 + (Kind::gathers ? gather_warps * warp_size : 0));
            pipe.empty[stage].initialise(multiply_warps);
        }
        for (barrier &queued : pipe.queued)
            queued.initialise(1);
        pipe.wanted.initialise(1);
        fence_async_units();
    }
    __syncthreads();
    if (warp < multiply_warps) {
        raise_registers<224>();
        multiply_tiles<Kind, STRIPS, AT_ONCE>(p, pipe, memory, warp);
    } else {
        lower_registers<56>();
        const int job = warp - multiply_warps;
        if (job == gather_warps + 1)
            claim_tiles<Kind, STRIPS>(p, pipe, counters);
        else if (job == gather_warps && lane_index() == 0)
            copy_boxes<Kind, STRIPS>(a, b, pipe, memory);
        else if (job < gather_warps && Kind::gathers)
            gather_tokens<Kind, STRIPS>(p, pipe, memory, job);
    }
#endif
}

template <class Kind> static tensor_shape b_shape(const product &p)
{
    if (Kind::is_gradient)
        return {1, p.args.rows, p.columns};
    if (Kind::has_deep_b)
        return {p.args.experts, p.a_columns, p.columns};
    const int halves = Kind::pairs_halves ? 2 : 1;
    return {halves * p.args.experts, p.columns, p.a_columns, halves};
}

template <class Kind, int STRIPS, int AT_ONCE> static moe_status run(moe_backend *backend, const product &p)
{
    const cuda_state &state = state_of(backend);
    CUtensorMap a = {};
    CUtensorMap b = {};
    if (!Kind::gathers)
        MOE_TRY(describe_tensor(p.a.own, {1, p.args.rows, p.a_columns}, &a));
    MOE_TRY(describe_tensor(p.b, b_shape<Kind>(p), &b));
    const unsigned blocks = std::min<unsigned>(state.processors, most_tiles<Kind, STRIPS>(p));
    return launch(backend, "experts", sm90_kernel<Kind, STRIPS, AT_ONCE>,
                  {blocks, threads, stages * stage_bytes<STRIPS> + box_alignment}, p, a, b,
                  state.tile_counters);
}

template <class Kind> moe_status multiply_sm90(moe_backend *backend, const product &p)
{
    /* The registers hold a tile of 256 and half a tile more: all of another in bf16, or half of one in fp32.
     */
    constexpr int wide_at_once = Kind::is_gradient ? 4 : Kind::reads_gate_up ? 2 : 0;
    if (divide_up(p.strips, 3) == divide_up(p.strips, 4))
        return run<Kind, 3, 0>(backend, p);
    return run<Kind, 4, wide_at_once>(backend, p);
}

#define MOE_INSTANTIATE(Kind) template moe_status multiply_sm90<Kind>(moe_backend *, const product &);
MOE_PRODUCT_KINDS(MOE_INSTANTIATE)

} // namespace moe

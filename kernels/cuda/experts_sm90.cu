/* The grouped products' main loop for Hopper, bound by wgmma. One block stays on each processor and takes
 * tiles of 128 x 256 (or 192) as they come. Its warps have three jobs.
 *
 * - Two load. They gather A's lines by cp.async, which the copy engine cannot do. The first also starts the
 *   copy engine on the rest, and claims each tile just in time, since the experts' tiles differ in cost.
 * - Eight multiply, 16 rows each, and hand their sums over in patches.
 * - Two or four finish the patches, while the next tile is multiplied. */
#include "kernels/cuda/experts_kinds.cuh"
#include "kernels/cuda/hopper.cuh"

#include <algorithm>

namespace moe
{

constexpr int stages = 4;
constexpr int a_boxes = tile_rows / box_size;
constexpr int desks = tile_rows / patch_rows; /* where patches wait to be finished */
constexpr int desk_bytes = 8 << 10;           /* all the room that the stages leave */

template <int STRIPS> constexpr int stage_bytes = (a_boxes + STRIPS) * box_bytes;

struct tensor_maps {
    CUtensorMap a, b;
};

/* HELD of a tile's strips wait in the multiplying warps' registers until their desk has room. A finishing
 * warp takes BATCH units at a time. Four finishing warps need a warpgroup of their own; ptxas then refuses
 * products 256 wide, which do not fit a thread's share of the registers at launch. */
template <int STRIPS, int HELD, int BATCH, int FINISH_WARPS, int MULTIPLY_REGISTERS> struct sm90_shape {
    static constexpr int strips = STRIPS, held = HELD, batch = BATCH, finish_warps = FINISH_WARPS;
    static constexpr bool has_finish_group = FINISH_WARPS == 4;
    static constexpr int threads = (has_finish_group ? 4 : 3) * warpgroup_threads;
    static constexpr int product_strips = has_finish_group && STRIPS == 4 ? 2 : STRIPS;
    static constexpr int multiply_registers = MULTIPLY_REGISTERS;
    static constexpr int load_registers = has_finish_group ? 56 : 504 - 2 * multiply_registers;
    static constexpr int finish_registers = 512 - 2 * multiply_registers - load_registers;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int multiply_warps = 8;
constexpr int load_warps = 2;
constexpr int queue_length = 8; /* claims run at most stages + 2 tiles ahead of the one being finished */

struct pipeline {
    barrier full[stages], empty[stages];
    barrier queued[queue_length];
    barrier staged[desks][2], vacant[desks][2];
    tile queue[queue_length];

    __device__ __forceinline__ void initialise(bool gathers)
    {
        for (int stage = 0; stage < stages; stage++) {
            full[stage].initialise(1 + (gathers ? load_warps * warp_size : 0));
            empty[stage].initialise(multiply_warps);
        }
        for (barrier &next : queued)
            next.initialise(1);
        for (int slot = 0; slot < 2 * desks; slot++) {
            staged[slot / 2][slot % 2].initialise(multiply_warps / desks);
            vacant[slot / 2][slot % 2].initialise(1);
        }
        fence_async_units();
    }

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

/* The number of a tile that no block has yet, for the first lane. */
static __device__ __forceinline__ unsigned claim_tile(unsigned *counters)
{
    return lane_index() == 0 ? gridDim.x + atomicAdd(&counters[0], 1) : 0;
}

template <class Kind, int STRIPS>
static __device__ __forceinline__ void queue_tile(const product &p, pipeline &pipe, unsigned number,
                                                  unsigned claimed, unsigned *counters)
{
    const tile at = find_tile<Kind, STRIPS>(p, static_cast<int>(__shfl_sync(whole_warp, claimed, 0)));
    if (lane_index() > 0)
        return;
    pipe.queue[number % queue_length] = at;
    pipe.queued[number % queue_length].arrive();
    /* The last block to be done leaves both counters at zero. */
    if (at.expert < 0 && atomicInc(&counters[1], gridDim.x - 1) == gridDim.x - 1)
        counters[0] = 0;
}

template <class Kind, int STRIPS>
static __device__ __forceinline__ void start_boxes(const tensor_maps &maps, const tile &at, int depth,
                                                   uint32_t stage, barrier &full)
{
    full.arrive_expecting(Kind::gathers ? STRIPS * box_bytes : stage_bytes<STRIPS>);
#pragma unroll
    for (int box = 0; !Kind::gathers && box < a_boxes; box++)
        start_box(stage + box * box_bytes, maps.a, 0, at.first_row + box * box_size, depth, full);
#pragma unroll
    for (int box = 0; box < STRIPS; box++) {
        const uint32_t to = stage + (a_boxes + box) * box_bytes;
        const int strip = at.first_strip + box;
        if constexpr (Kind::has_deep_b)
            start_box(to, maps.b, Kind::is_gradient ? 0 : at.expert, depth, strip * strip_columns, full);
        else if constexpr (Kind::pairs_halves)
            start_box(to, maps.b, 2 * at.expert, strip * half_strip, depth, full);
        else
            start_box(to, maps.b, at.expert, strip * strip_columns, depth, full);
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

/* A loading warp's half of a tile's gathering: of every step's rows or, for a gradient, of its depths. */
template <class Kind> struct gatherer {
    const product &p;
    const tile &at;
    int warp, token, next_token;

    __device__ __forceinline__ gatherer(const product &product, const tile &own, int index)
        : p(product), at(own), warp(index), token(look_up(0)), next_token(look_up(1))
    {
    }

    __device__ __forceinline__ int look_up(int box) const
    {
        const int line = box * box_size + warp * warp_size + lane_index();
        if constexpr (Kind::is_gradient)
            return line < at.depth ? p.args.row_token[at.first_depth + line] : -1;
        return Kind::gathers && line < at.rows ? p.args.row_token[at.first_row + line] : -1;
    }

    __device__ __forceinline__ void start(int step, uint32_t stage, barrier &full)
    {
        const uint32_t to = stage + warp * (box_bytes / load_warps);
        if constexpr (Kind::is_gradient) {
            const int now = token;
            token = next_token;
            next_token = look_up(step + 2);
            gather_lines<a_boxes>(p, to, now, at.first_row);
        } else {
            gather_lines<1>(p, to, token, step * box_size);
            gather_lines<1>(p, to + box_bytes, next_token, step * box_size);
        }
        full.arrive_after_copies();
    }
};

template <class Kind, int STRIPS>
static __device__ __forceinline__ void load_tiles(const product &p, const tensor_maps &maps, pipeline &pipe,
                                                  uint32_t memory, int warp, unsigned *counters)
{
    constexpr int steps_of_notice = 4;
    unsigned claimed = blockIdx.x;
    if (warp == 0)
        queue_tile<Kind, STRIPS>(p, pipe, 0, claimed, counters);
    for (unsigned number = 0, step = 0;; number++) {
        const tile at = pipe.wait_for_tile(number);
        const int steps = steps_of(at);
        if (at.expert < 0)
            break;
        const int claim_step = max(0, steps - steps_of_notice);
        gatherer<Kind> gather(p, at, warp);
#pragma unroll 1
        for (int own = 0; own < steps; own++, step++) {
            const uint32_t stage = memory + step % stages * stage_bytes<STRIPS>;
            if (warp == 0 && own == claim_step)
                claimed = claim_tile(counters);
            pipe.wait_until_empty(step);
            if (warp == 0 && is_elected())
                start_boxes<Kind, STRIPS>(maps, at, at.first_depth + own * box_size, stage,
                                          pipe.full[step % stages]);
            if constexpr (Kind::gathers)
                gather.start(own, stage, pipe.full[step % stages]);
            if (warp == 0 && own == min(claim_step + 1, steps - 1))
                queue_tile<Kind, STRIPS>(p, pipe, number + 1, claimed, counters);
        }
    }
    commit_copies();
    wait_for_copies<0>();
}

/* The slots through which two multiplying warps pass patches to one finishing warp. Each side has a copy. */
template <class Kind> struct desk {
    static constexpr int slots = desk_bytes / Kind::patch_bytes;
    barrier *staged, *vacant;
    uint32_t memory;
    unsigned count; /* the patches that this side is done with */

    __device__ __forceinline__ desk(pipeline &pipe, uint32_t first_desk, int index, unsigned done)
        : staged(pipe.staged[index]), vacant(pipe.vacant[index]), memory(first_desk + index * desk_bytes),
          count(done)
    {
    }

    __device__ __forceinline__ uint32_t patch() const
    {
        return memory + count % slots * Kind::patch_bytes;
    }

    __device__ __forceinline__ bool has_room() const
    {
        return vacant[count % slots].is_over(count / slots - 1);
    }

    __device__ __forceinline__ void put(int row, const typename Kind::held &rows)
    {
        vacant[count % slots].wait(count / slots - 1);
        Kind::stage(patch(), row, rows);
        staged[count++ % slots].arrive_as_warp();
    }

    __device__ __forceinline__ void wait_for_patch()
    {
        staged[count % slots].wait(count / slots);
    }

    __device__ __forceinline__ void vacate()
    {
        vacant[count++ % slots].arrive_as_warp();
    }
};

template <class Kind, class Shape>
static __device__ __forceinline__ void finish_tiles(const product &p, pipeline &pipe, uint32_t memory,
                                                    int warp)
{
    constexpr int own_desks = desks / Shape::finish_warps;
    constexpr int patches = Shape::strips * own_desks;
    for (unsigned number = 0;; number++) {
        const tile &at = pipe.wait_for_tile(number);
        if (at.expert < 0)
            return;
        const auto desk_of = [&](int patch) { return warp * own_desks + patch % own_desks; };
        const auto place_of = [&](int patch) {
            return place_in(at, patch < patches ? desk_of(patch) * patch_rows : tile_rows, patch / own_desks);
        };
        finisher<Kind, Shape::batch> epilogue(p, place_of(0));
#pragma unroll 1
        for (int patch = 0; patch < patches; patch++) {
            desk<Kind> in(pipe, memory, desk_of(patch), number * Shape::strips + patch / own_desks);
            in.wait_for_patch();
            epilogue.finish(in.patch(), place_of(patch + 1), [&] { in.vacate(); });
        }
    }
}

template <class Kind, class Shape>
static __device__ __forceinline__ void start_step(float (&sums)[8 * Shape::strips][4], uint32_t a, uint32_t b,
                                                  bool adds)
{
    begin_products();
#pragma unroll
    for (int slice = 0; slice < box_size / 16; slice++)
#pragma unroll
        for (int strip = 0; strip < Shape::strips; strip += Shape::product_strips)
            start_product<Kind::is_gradient, Kind::has_deep_b, 8 * Shape::product_strips>(
                sums + 8 * strip, describe_operand<Kind::is_gradient>(a, slice),
                describe_operand<Kind::has_deep_b>(b + strip * box_bytes, slice), adds || slice > 0);
    commit_products();
}

template <class Kind, class Shape>
static __device__ __forceinline__ void multiply_tiles(pipeline &pipe, uint32_t memory, int warp)
{

    constexpr int at_once = Shape::strips - Shape::held;
    const int group = warp / 4;
    float sums[8 * Shape::strips][4];
    desk<Kind> out(pipe, memory + stages * stage_bytes<Shape::strips>, warp / 2, 0);
    typename Kind::held held[Shape::held];
    int next_held = Shape::held;
    const auto hand_over = [&](bool waits) {
#pragma unroll
        for (int strip = 0; strip < Shape::held; strip++)
            if (next_held == strip && (waits || out.has_room())) {
                out.put(warp % 2 * 16, held[strip]);
                next_held++;
            }
    };

    for (unsigned number = 0, step = 0;; number++) {
        const tile &at = pipe.wait_for_tile(number);
        const unsigned first = step;
        const unsigned end = step + __shfl_sync(whole_warp, at.expert < 0 ? 0 : steps_of(at), 0);
        if (__shfl_sync(whole_warp, at.rows, 0) > group * box_size) {
#pragma unroll 1
            do {
                const uint32_t stage = memory + step % stages * stage_bytes<Shape::strips>;
                pipe.full[step % stages].wait(step / stages);
                start_step<Kind, Shape>(sums, stage + group * box_bytes, stage + a_boxes * box_bytes,
                                        step != first);
                wait_for_products<1>();
                if (step != first)
                    pipe.empty[(step - 1) % stages].arrive_as_warp();
                hand_over(false);
            } while (++step != end);
            wait_for_products<0>();
            pin(sums);
            pipe.empty[(step - 1) % stages].arrive_as_warp();
        } else {
            /* This group has no rows here, so the other gets the tensor cores to itself. */
#pragma unroll 1
            for (; step != end; step++) {
                pipe.full[step % stages].wait(step / stages);
                pipe.empty[step % stages].arrive_as_warp();
                hand_over(false);
            }
        }
        hand_over(true);
        if (end == first)
            return;
#pragma unroll
        for (int strip = 0; strip < at_once; strip++)
            out.put(warp % 2 * 16, Kind::hold(sums + 8 * strip));
#pragma unroll
        for (int strip = 0; strip < Shape::held; strip++)
            held[strip] = Kind::hold(sums + 8 * (at_once + strip));
        next_held = 0;
    }
}

#endif

template <class Kind, class Shape>
static __global__ void __launch_bounds__(Shape::threads, 1)
    sm90_kernel(const __grid_constant__ product p, const __grid_constant__ tensor_maps maps,
                unsigned *counters)
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ uint4 shared[];
    __shared__ pipeline pipe;
    const uint32_t memory = align_for_boxes(shared_address(shared));
    const uint32_t first_desk = memory + stages * stage_bytes<Shape::strips>;
    const int warp = __shfl_sync(whole_warp, static_cast<int>(threadIdx.x) / warp_size, 0);
    const int helper = warp - multiply_warps;
    if (threadIdx.x == 0)
        pipe.initialise(Kind::gathers);
    __syncthreads();
    follow_earlier_kernels();
    if (warp < multiply_warps) {
        set_registers<Shape::multiply_registers, Shape::threads>();
        multiply_tiles<Kind, Shape>(pipe, memory, warp);
    } else if (helper < 4 || !Shape::has_finish_group) {
        set_registers<Shape::load_registers, Shape::threads>();
        if (helper < (Kind::gathers ? load_warps : 1))
            load_tiles<Kind, Shape::strips>(p, maps, pipe, memory, helper, counters);
        else if (helper >= load_warps && !Shape::has_finish_group)
            finish_tiles<Kind, Shape>(p, pipe, first_desk, helper - load_warps);
    } else if constexpr (Shape::has_finish_group) {
        set_registers<Shape::finish_registers, Shape::threads>();
        finish_tiles<Kind, Shape>(p, pipe, first_desk, helper - 4);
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

template <class Kind, class Shape> static moe_status run(moe_backend *backend, const product &p)
{
    constexpr size_t shared_bytes = box_alignment + stages * stage_bytes<Shape::strips> + desks * desk_bytes;
    const cuda_state &state = state_of(backend);
    tensor_maps maps = {};
    if (!Kind::gathers)
        MOE_TRY(describe_tensor(p.a.own, {1, p.args.rows, p.a_columns}, &maps.a));
    MOE_TRY(describe_tensor(p.b, b_shape<Kind>(p), &maps.b));
    const unsigned blocks = std::min<unsigned>(state.processors, most_tiles<Kind, Shape::strips>(p));
    return launch(backend, "experts", sm90_kernel<Kind, Shape>, {blocks, Shape::threads, shared_bytes}, p,
                  maps, state.tile_counters);
}

template <class Kind> moe_status multiply_sm90(moe_backend *backend, const product &p)
{
    if constexpr (Kind::is_gradient)
        return run<Kind, sm90_shape<4, 2, 8, 2, 216>>(backend, p);
    else if constexpr (Kind::reads_gate_up)
        /* With a short depth this epilogue sets the pace, so narrow tiles leave it more registers. */
        return p.a_columns <= 1024 ? run<Kind, sm90_shape<3, 1, 4, 4, 152>>(backend, p)
                                   : run<Kind, sm90_shape<4, 2, 2, 4, 176>>(backend, p);
    else
        return divide_up(p.strips, 3) == divide_up(p.strips, 4)
                   ? run<Kind, sm90_shape<3, 1, Kind::units, 2, 192>>(backend, p)
                   : run<Kind, sm90_shape<4, 2, Kind::units, 2, 192>>(backend, p);
}

#define MOE_INSTANTIATE(Kind) template moe_status multiply_sm90<Kind>(moe_backend *, const product &);
MOE_PRODUCT_KINDS(MOE_INSTANTIATE)

} // namespace moe

/* Muon's products, bound by mma.sync. A block takes a tile of 128 x 128, and each of its 4 warps 64 x 64 of
 * that. Operands come by cp.async, 32 deep, through three stages of 16 KB, so two blocks share a processor.
 * Of a symmetric result only the tiles on and below the diagonal are computed, and then mirrored. */
#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/muon.cuh"

namespace moe
{

constexpr int tile_side = 128, warp_side = 64, warps = 4;
constexpr int threads = warps * warp_size;
constexpr int stage_depth = 32, stages = 3;
constexpr int operand_bytes = tile_side * stage_depth * 2, stage_bytes = 2 * operand_bytes;

/* out[rows, columns] = a b, as `terms` scales it. */
struct muon_job {
    moe_muon_product terms;
    moe_muon_slot a, b;
    int rows, columns, depth;
    bool is_first;
};

static __host__ __device__ int triangle_tiles(int rows)
{
    const int across = divide_up(rows, tile_side);
    return across * (across + 1) / 2;
}

/* A thread's part in copying a tile's rows of a, or its columns of b, of which the matrix has `size`. The
 * matrix has a line for each of those or, if DEEP, for each depth. */
template <bool DEEP> struct operand {
    static constexpr int line_length = DEEP ? tile_side : stage_depth;
    using share = copy_share<DEEP ? stage_depth : tile_side, line_length, threads>;
    using tile = shared_tile<line_length>;
    const bf16 *matrix; /* copies do not care which 16 bits they move */
    int first, size, depth;

    __device__ __forceinline__ void start(uint32_t to, int first_depth) const
    {
        const int lines = DEEP ? depth : size, columns = DEEP ? size : depth;
        const int column = (DEEP ? first : first_depth) + share::column();
#pragma unroll
        for (int i = 0; i < share::count; i++) {
            const int line = (DEEP ? first_depth : first) + share::line(i);
            share::start(to, i, global_row(matrix + column, line, columns), line < lines && column < columns);
        }
    }
};

/* A warp's operands for 16 of the depth. */
template <bool DEEP_A, bool DEEP_B> struct muon_fragments {
    uint32_t a[4][4], b[4][4];

    __device__ __forceinline__ void load(uint32_t stage, int row, int column, int depth)
    {
        const typename operand<DEEP_A>::tile a_tile = {stage};
        const typename operand<DEEP_B>::tile b_tile = {stage + operand_bytes};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            a_tile.template load_left<DEEP_A>(a[i], row + 16 * i, depth);
            b_tile.template load_right<DEEP_B>(b[i], column + 16 * i, depth);
        }
    }

    __device__ __forceinline__ void multiply_into(float (&sums)[4][8][4]) const
    {
#pragma unroll
        for (int m = 0; m < 4; m++)
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const int n = m % 2 ? 7 - i : i; /* to and fro, so that each product reuses an operand */
                float(&to)[4] = sums[m][n];
                asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, "
                    "{%8,%9}, "
                    "{%0,%1,%2,%3};"
                    : "+f"(to[0]), "+f"(to[1]), "+f"(to[2]), "+f"(to[3])
                    : "r"(a[m][0]), "r"(a[m][1]), "r"(a[m][2]), "r"(a[m][3]), "r"(b[n / 2][2 * (n % 2)]),
                      "r"(b[n / 2][2 * (n % 2) + 1]));
            }
    }
};

/* A step multiplies the second half of the stage before while it loads its own first half. */
template <bool DEEP_A, bool DEEP_B>
static __device__ __forceinline__ void multiply(operand<DEEP_A> a, operand<DEEP_B> b, int row, int column,
                                                float (&sums)[4][8][4])
{
    extern __shared__ uint4 shared[];
    const uint32_t first_stage = shared_address(shared);
    const uint32_t last_stage = first_stage + (stages - 1) * stage_bytes;
    const auto start_stage = [&](uint32_t stage, int depth) {
        a.start(stage, depth);
        b.start(stage + operand_bytes, depth);
        commit_copies();
    };
#pragma unroll
    for (int stage = 0; stage < stages - 1; stage++)
        start_stage(first_stage + stage * stage_bytes, stage * stage_depth);

    muon_fragments<DEEP_A, DEEP_B> first_half, second_half;
    uint32_t reading = first_stage;
    uint32_t writing = last_stage;
    const auto step = [&](int depth, bool is_first) {
        wait_for_copies<stages - 2>();
        __syncthreads();
        first_half.load(reading, row, column, 0);
        if (!is_first)
            second_half.multiply_into(sums);
        second_half.load(reading, row, column, 16);
        start_stage(writing, depth + (stages - 1) * stage_depth);
        first_half.multiply_into(sums);
        writing = reading;
        reading = reading == last_stage ? first_stage : reading + stage_bytes;
    };
    step(0, true);
#pragma unroll 1
    for (int depth = stage_depth; depth < a.depth; depth += stage_depth)
        step(depth, false);
    second_half.multiply_into(sums);
    wait_for_copies<0>();
}

/* A warp's part of a matrix, as 8 x 8 blocks of 8 x 8 values, each laid out as half an accumulator. */
struct warp_square {
    int row, column;
    uint32_t pairs[8][8];

    __device__ __forceinline__ void load(const __half *matrix, int side)
    {
#pragma unroll
        for (int i = 0; i < 64; i++) {
            const int down = row + i / 8 * 8 + quad_index(), across = column + i % 8 * 8 + 2 * quad_lane();
            if (down < side && across < side)
                pairs[i / 8][i % 8] =
                    *reinterpret_cast<const uint32_t *>(global_row(matrix + across, down, side));
        }
    }

    __device__ __forceinline__ void store(__half *matrix, int rows, int columns) const
    {
#pragma unroll
        for (int i = 0; i < 16; i++) {
            const uint32_t *four = &pairs[i / 2][i % 2 * 4];
            const int down = row + i / 2 * 8 + quad_index(), across = column + i % 2 * 32 + 8 * quad_lane();
            store_if(down < rows && across < columns, reals(global_row(matrix + across, down, columns)),
                     gather_octet({{four[0], four[1], four[2], four[3]}}));
        }
    }

    __device__ __forceinline__ warp_square mirrored() const
    {
        warp_square mirror = {column, row, {}};
#pragma unroll
        for (int i = 0; i < 64; i++)
            asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                         : "=r"(mirror.pairs[i % 8][i / 8])
                         : "r"(pairs[i / 8][i % 8]));
        return mirror;
    }

    /* Becomes c sums + b itself + a I. Gives the sum of this lane's squares. */
    __device__ __forceinline__ float combine(const float (&sums)[4][8][4], const moe_muon_product &terms)
    {
        const int past_diagonal = column + 2 * quad_lane() - row - quad_index();
        float squares = 0;
#pragma unroll
        for (int i = 0; i < 64; i++) {
            const int down = i / 8, across = i % 8;
            const float *sum = &sums[down / 2][across][down % 2 * 2];
            const float2 old = unpack_fp16(pairs[down][across]);
            float low = terms.c * sum[0] + terms.b * old.x;
            float high = terms.c * sum[1] + terms.b * old.y;
            if (down == across) { /* warps' corners are multiples of their side */
                low += past_diagonal == 0 ? terms.a : 0;
                high += past_diagonal == -1 ? terms.a : 0;
            }
            squares += low * low + high * high;
            pairs[down][across] = pack_fp16(low, high);
        }
        return squares;
    }
};

template <bool DEEP_A, bool DEEP_B>
static __global__ void __launch_bounds__(threads, 2)
    muon_product_kernel(const __grid_constant__ muon_batch batch, const __grid_constant__ muon_job job)
{
    follow_earlier_kernels();
    const bool is_symmetric = job.terms.form != MOE_MUON_APPLY;
    const int tiles_across = divide_up(job.columns, tile_side);
    int down = 0, across = static_cast<int>(blockIdx.x);
    while (across >= (is_symmetric ? down + 1 : tiles_across)) {
        across -= is_symmetric ? down + 1 : tiles_across;
        down++;
    }
    const int warp = static_cast<int>(threadIdx.x) / warp_size;
    const int row = warp % 2 * warp_side, column = warp / 2 * warp_side;
    float sums[4][8][4] = {};
    multiply(operand<DEEP_A>{reals(batch.slot(job.a)), down * tile_side, job.rows, job.depth},
             operand<DEEP_B>{reals(batch.slot(job.b)), across * tile_side, job.columns, job.depth}, row,
             column, sums);

    const int partials = job.terms.power > 0 ? warps * triangle_tiles(moe_muon_side(&batch.args)) : 0;
    const moe_muon_product terms =
        moe_muon_with_unit(job.terms, moe_muon_unit(batch.sum_of_partials(partials)));
    warp_square result = {down * tile_side + row, across * tile_side + column, {}};
    if (job.terms.b != 0)
        result.load(batch.slot(terms.left), job.rows);
    const float squares = lanes_sum(result.combine(sums, terms));
    const bool has_mirror = is_symmetric && down != across;
    result.store(batch.slot(terms.out), job.rows, job.columns);
    if (has_mirror)
        result.mirrored().store(batch.slot(terms.out), job.rows, job.columns);
    if (job.is_first && lane_index() == 0)
        batch.partials()[blockIdx.x * warps + warp] = has_mirror ? 2 * squares : squares;
}

template <bool DEEP_A, bool DEEP_B>
static moe_status run(moe_backend *backend, const muon_batch &batch, const muon_job &job)
{
    const int tiles = job.terms.form == MOE_MUON_APPLY
                          ? divide_up(job.rows, tile_side) * divide_up(job.columns, tile_side)
                          : triangle_tiles(job.rows);
    return launch(backend, "muon", muon_product_kernel<DEEP_A, DEEP_B>,
                  {dim3(tiles, batch.args.count), threads, size_t{stages} * stage_bytes}, batch, job);
}

/* A square is its own transpose, so its lines serve as its rows or its columns. */
static moe_status run_product(moe_backend *backend, const muon_batch &batch, int index)
{
    const moe_muon_product &terms = moe_muon_products[index];
    const int rows = batch.args.rows, columns = batch.args.columns, side = moe_muon_side(&batch.args);
    const bool is_tall = rows > columns;
    if (terms.form == MOE_MUON_SQUARE)
        return run<false, false>(backend, batch, {terms, terms.left, terms.right, side, side, side, false});
    if (terms.form == MOE_MUON_GRAM) {
        const muon_job job = {terms,     terms.left, terms.right, side, side, is_tall ? rows : columns,
                              index == 0};
        return is_tall ? run<true, true>(backend, batch, job) : run<false, false>(backend, batch, job);
    }
    return is_tall ? run<false, false>(backend, batch,
                                       {terms, terms.right, terms.left, rows, columns, side, false})
                   : run<false, true>(backend, batch,
                                      {terms, terms.left, terms.right, rows, columns, side, false});
}

moe_status orthogonalise(moe_backend *backend, const muon_batch &batch)
{
    for (int index = 0; index < MOE_MUON_PRODUCTS; index++)
        MOE_TRY(run_product(backend, batch, index));
    return MOE_OK;
}

} // namespace moe

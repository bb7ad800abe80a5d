/* What the attention kernels share. A block of 4 warps owns a run of positions of one head, in registers, and
 * streams the other side's positions through shared memory, 64 at a time and one tile ahead.
 * With GROUPED, for a head size of 64 on Hopper, the four warps multiply together by wgmma; the rest is the
 * same. */
#pragma once

#include "kernels/cuda/hopper.cuh"

namespace moe
{

constexpr int attention_warps = 4;
constexpr int attention_threads = attention_warps * warp_size;
constexpr int stream_lines = 64;

__host__ __device__ inline int qkv_columns(const moe_attention_args &args)
{
    return (args.heads + 2 * args.kv_heads) * args.head_size;
}

/* A block's work. Heads are taken in batches whose data fits the L2 cache, and within a batch the longest
 * jobs, those of order 0, come first. */
struct attention_job {
    int sequence, head, order;

    __device__ __forceinline__ attention_job(int sequences, int heads)
    {
        constexpr int batch_heads = 64;
        const int index = static_cast<int>(blockIdx.x);
        const int jobs_each = static_cast<int>(gridDim.x) / (sequences * heads);
        const int first = index / (batch_heads * jobs_each) * batch_heads;
        const int size = min(batch_heads, sequences * heads - first);
        const int within = index - first * jobs_each;
        order = within / size;
        sequence = (first + within % size) / heads;
        head = (first + within % size) % heads;
    }
};

/* One head of one sequence, in a matrix with a row for each token. */
template <class Real> struct head_view {
    Real *first;
    int stride;

    __device__ __forceinline__ Real *at(int position) const
    {
        return row_of(first, position, stride);
    }
};

/* `slot` counts the heads along a row of qkv: queries, keys, then values. */
template <class Real>
__device__ __forceinline__ head_view<Real> qkv_head(const moe_attention_args &args, Real *qkv, int sequence,
                                                    int slot)
{
    return {row_of(qkv, sequence * args.length, qkv_columns(args)) + slot * args.head_size,
            qkv_columns(args)};
}

/* By position, though the cached ones have no row. */
template <class Real>
__device__ __forceinline__ head_view<Real> out_head(const moe_attention_args &args, Real *out, int sequence,
                                                    int head)
{
    const int columns = args.heads * args.head_size;
    return {row_of(out, sequence * (args.length - args.cached) - args.cached, columns) +
                head * args.head_size,
            columns};
}

/* Starts copying LINES positions from `first` on; those past `length` become zeros. */
template <int LINES, int HEAD, class Real>
__device__ __forceinline__ void start_tile(shared_tile<HEAD> tile, head_view<Real> head, int first,
                                           int length)
{
    constexpr int chunks = HEAD / 8;
    constexpr int together = attention_threads / chunks;
    const int chunk = static_cast<int>(threadIdx.x) % chunks;
    const int line = static_cast<int>(threadIdx.x) / chunks;
    const Real *from = head.at(first + line) + 8 * chunk;
#pragma unroll
    for (int skip = 0; skip < LINES; skip += together)
        start_copy(tile.from(skip).address(line, chunk), global_row(from, skip, head.stride),
                   first + line + skip < length);
}

/* Whether a block reads its own rows from shared memory for every product, instead of keeping them in
 * registers. wgmma needs that: the ptxas of CUDA 13.0 may reuse the registers of a left operand that a loop
 * still needs. */
template <bool GROUPED> constexpr bool rereads_own_rows = GROUPED;

/* A warp's 16 * M rows of DEPTH reals, as left operands. */
template <int M, int DEPTH> struct left_rows {
    uint32_t at[M][DEPTH / 16][4];

    __device__ __forceinline__ void load(shared_tile<DEPTH> tile)
    {
#pragma unroll
        for (int m = 0; m < M; m++)
#pragma unroll
            for (int k = 0; k < DEPTH / 16; k++)
                tile.template load_left<false>(at[m][k], 16 * m, 16 * k);
    }
};

/* A warp's 16 * M rows of COLUMNS sums. A lane has 2 * M of the rows. */
template <int M, int COLUMNS> struct row_sums {
    float at[M][COLUMNS / 8][4] = {};

    /* Which of the warp's rows this lane's row `own` is. */
    static __device__ __forceinline__ int row(int own)
    {
        return 8 * own + quad_index();
    }

    /* Calls visit(value, own row, column, this lane's index along the row). */
    template <class Visit> __device__ __forceinline__ void for_each(Visit visit)
    {
#pragma unroll
        for (int own = 0; own < 2 * M; own++)
#pragma unroll
            for (int i = 0; i < COLUMNS / 4; i++)
                visit(get(own, i), own, 8 * (i / 2) + 2 * quad_lane() + i % 2, i);
    }

    __device__ __forceinline__ float &get(int own, int index)
    {
        return at[own / 2][index / 2][2 * (own % 2) + index % 2];
    }

    /* Starts adding left right to the sums or, unless it ADDS, to zero. The lines of `right` are the
     * product's columns or, if DEEP_LINES, its depths. finish() must follow. */
    template <bool GROUPED, bool DEEP_LINES, bool ADDS, int DEPTH, int HEAD>
    __device__ __forceinline__ void start(const left_rows<M, DEPTH> &left, shared_tile<HEAD> right)
    {
        if constexpr (GROUPED && is_sm90a) {
            begin_products();
#pragma unroll
            for (int m = 0; m < M; m++) {
                start_product<DEEP_LINES, ADDS>(at[m], left.at[m][0],
                                                describe_operand<DEEP_LINES>(right.base, 0));
#pragma unroll
                for (int k = 1; k < DEPTH / 16; k++)
                    start_product<DEEP_LINES, true>(at[m], left.at[m][k],
                                                    describe_operand<DEEP_LINES>(right.base, k));
            }
            commit_products();
        } else if constexpr (!GROUPED) {
            if constexpr (!ADDS)
                *this = {};
#pragma unroll
            for (int block = 0; block < DEPTH / 16 * (COLUMNS / 16); block++) {
                const int k = block / (COLUMNS / 16);
                const int n = block % (COLUMNS / 16) * 2;
                uint32_t b[4];
                right.template load_right<DEEP_LINES>(b, 8 * n, 16 * k);
#pragma unroll
                for (int m = 0; m < M; m++) {
                    multiply_add(at[m][n], left.at[m][k], b[0], b[1]);
                    multiply_add(at[m][n + 1], left.at[m][k], b[2], b[3]);
                }
            }
        } else {
            __trap(); /* the host chooses GROUPED only where the build has wgmma */
        }
    }

    /* The dot product of each row of `left` with each line of `right`. */
    template <bool GROUPED, int HEAD>
    __device__ __forceinline__ void start_dots(const left_rows<M, HEAD> &left, shared_tile<HEAD> right)
    {
        start<GROUPED, false, false>(left, right);
    }

    /* Adds the lines of `right`, each times its column of `weights`. */
    template <bool GROUPED, int LINES>
    __device__ __forceinline__ void start_mixing(const left_rows<M, LINES> &weights,
                                                 shared_tile<COLUMNS> right)
    {
        start<GROUPED, true, true>(weights, right);
    }

    /* Makes the sums readable, given that LATER products were started after theirs. */
    template <bool GROUPED, int LATER = 0> __device__ __forceinline__ void finish()
    {
        if constexpr (GROUPED && is_sm90a) {
            wait_for_products<LATER>();
#pragma unroll
            for (int m = 0; m < M; m++)
                pin(at[m]);
        }
    }

    __device__ __forceinline__ left_rows<M, COLUMNS> as_left() const
    {
        left_rows<M, COLUMNS> left;
#pragma unroll
        for (int m = 0; m < M; m++)
#pragma unroll
            for (int i = 0; i < COLUMNS / 4; i++)
                left.at[m][i / 4][i % 4] =
                    pack_pair(at[m][i / 2][2 * (i % 2)], at[m][i / 2][2 * (i % 2) + 1]);
        return left;
    }

    /* Stores the rows, which are the positions from `first` on, where they lie in [begin, end). */
    __device__ __forceinline__ void store_to(head_view<bf16> head, int first, int begin, int end) const
    {
#pragma unroll
        for (int own = 0; own < 2 * M; own++)
#pragma unroll
            for (int n = 0; n < COLUMNS / 8; n += 4) {
                const packed_reals<8> octet = gather_octet(pack_row(&at[own / 2][n], own % 2));
                const int position = first + row(own);
                if (position >= begin && position < end)
                    store(head.at(position) + 8 * (n + quad_lane()), octet);
            }
    }
};

__device__ __forceinline__ float score_scale(int head_size)
{
    return 1 / sqrtf(static_cast<float>(head_size));
}

__device__ __forceinline__ float attention_dropout(const moe_attention_args &args, int sequence, int head,
                                                   int query, int key)
{
    return moe_dropout_scale(args.dropout, sequence * args.length + query, key * args.heads + head);
}

/* The two buffers of a stream: a tile each of two matrices. */
template <int HEAD> struct tile_stream {
    static constexpr int lines = 4 * stream_lines;
    shared_tile<HEAD> memory;

    __device__ __forceinline__ shared_tile<HEAD> tile(int step, int matrix) const
    {
        return memory.from((2 * (step % 2) + matrix) * stream_lines);
    }

    template <class Real>
    __device__ __forceinline__ void start(int step, head_view<Real> first, head_view<Real> second,
                                          int position, int length) const
    {
        start_tile<stream_lines>(tile(step, 0), first, position, length);
        start_tile<stream_lines>(tile(step, 1), second, position, length);
    }
};

/* Waits for all copies started so far, and for every warp to be done with the tile before. */
template <bool GROUPED> __device__ __forceinline__ void finish_tiles()
{
    commit_copies();
    wait_for_copies<0>();
    if constexpr (GROUPED && is_sm90a)
        fence_async_units();
    __syncthreads();
}

/* The block's shared memory, and the bytes to ask for so that it holds `lines`. */
template <int HEAD, bool GROUPED> __device__ __forceinline__ shared_tile<HEAD> attention_memory()
{
    extern __shared__ uint4 shared[];
    return {GROUPED ? align_for_boxes(shared_address(shared)) : shared_address(shared)};
}

template <class Variant> constexpr size_t attention_bytes(int lines)
{
    return sizeof(bf16) * Variant::head * lines + (Variant::grouped ? box_alignment : 0);
}

template <int HEAD, bool DROPS, bool GROUPED> struct attention_variant {
    static constexpr int head = HEAD;
    static constexpr bool drops = DROPS, grouped = GROUPED;
};

template <bool DROPS, class Run> moe_status with_head_size(moe_backend *backend, int head_size, Run run)
{
    switch (head_size) {
    case 32:
        return run(attention_variant<32, DROPS, false>{});
    case box_size:
        return state_of(backend).uses_sm90 ? run(attention_variant<box_size, DROPS, true>{})
                                           : run(attention_variant<box_size, DROPS, false>{});
    case 128:
        return run(attention_variant<128, DROPS, false>{});
    default:
        return MOE_FAIL("attention has no kernel for a head size of %d", head_size);
    }
}

/* Calls run() with the attention_variant that suits the arguments. */
template <class Run>
moe_status with_attention_variant(moe_backend *backend, const moe_attention_args &args, Run run)
{
    return args.dropout.rate > 0 ? with_head_size<true>(backend, args.head_size, run)
                                 : with_head_size<false>(backend, args.head_size, run);
}

} // namespace moe

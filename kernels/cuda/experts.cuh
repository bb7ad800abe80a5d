/* The experts' six grouped products, and their tiles. experts_kinds.cuh says what becomes of each one's sums;
 * experts_sm80.cu and experts_sm90.cu each add a main loop.
 *
 * A product is C = A B for each expert. Four give a result for each row: A has a line for each row, and B is
 * the expert's matrix. Two give a matrix's gradient: the rows are the depth, and both A and B have a line for
 * each. Only A is ever gathered by token. The experts' row counts are read on the device, and nothing is
 * padded. */
#pragma once

#include "kernels/cuda/mma.cuh"

namespace moe
{

constexpr int tile_rows = 128;
constexpr int strip_columns = 64; /* a tile is a whole number of strips wide */
constexpr int half_strip = strip_columns / 2;
static_assert(strip_columns == MOE_PART_COLUMNS, "a strip gives one part of a weight's gradient");

struct product {
    moe_experts_args args;
    moe_tokens a; /* by token if gathered; otherwise by row, in `own` */
    const bf16 *b;
    int a_columns; /* the length of A's lines: the depth, or a gradient's rows */
    int columns;   /* of C */
    int strips;
};

struct tile {
    int expert; /* -1 past the last tile */
    int first_row, rows;
    int first_strip;
    int first_depth, depth;
};

template <class Kind> moe_status multiply_sm80(moe_backend *backend, const product &p);
template <class Kind> moe_status multiply_sm90(moe_backend *backend, const product &p);

/* No fewer than the tiles of STRIPS strips that any split of the rows among the experts gives. */
template <class Kind, int STRIPS> unsigned most_tiles(const product &p)
{
    const int down = Kind::is_gradient ? p.args.experts * divide_up(p.a_columns, tile_rows)
                                       : p.args.rows / tile_rows + p.args.experts;
    return down * divide_up(p.strips, STRIPS);
}

/* The expert of a gradient's turn number `turn`, or -1. A tile takes as long as its expert has rows, so the
 * fullest go first: those with over twice the mean, then those over the mean, then the rest. */
__device__ __forceinline__ int expert_in_turn(const moe_experts_args &args, int turn)
{
    const int mean = args.rows / args.experts;
    for (int fullness = 2; fullness >= 0; fullness--)
        for (int first = 0; first < args.experts; first += warp_size) {
            const int mine = first + lane_index();
            const int rows = mine < args.experts ? args.starts[mine + 1] - args.starts[mine] : 0;
            const bool is_due = mine < args.experts && (rows > mean) + (rows / 2 > mean) == fullness;
            const unsigned due = __ballot_sync(whole_warp, is_due);
            if (turn < __popc(due))
                return first +
                       __reduce_max_sync(whole_warp, is_due && count_below(due) == turn ? lane_index() : 0);
            turn -= __popc(due);
        }
    return -1;
}

/* The expert whose rows hold tile number `index`, or -1. The index becomes that among the expert's tiles. */
__device__ __forceinline__ int expert_of_rows(const moe_experts_args &args, int across, int &index)
{
    for (int first = 0; first < args.experts; first += warp_size) {
        const int mine = first + lane_index();
        const int rows = mine < args.experts ? args.starts[mine + 1] - args.starts[mine] : 0;
        const int end = running_sum(divide_up(rows, tile_rows) * across);
        const int passed = __popc(__ballot_sync(whole_warp, end <= index));
        index -= passed > 0 ? __shfl_sync(whole_warp, end, passed - 1) : 0;
        if (passed < warp_size)
            return first + passed;
    }
    return -1;
}

/* Tile number `index`. Tiles run expert by expert, and within one in bands of 8 tiles down, so that those
 * under way at one time share their operands in the L2 cache. A whole warp calls it. */
template <class Kind, int STRIPS> __device__ __forceinline__ tile find_tile(const product &p, int index)
{
    constexpr int band = 8;
    const int across = divide_up(p.strips, STRIPS);
    int down = divide_up(p.a_columns, tile_rows);
    const int expert = Kind::is_gradient ? expert_in_turn(p.args, index / (down * across))
                                         : expert_of_rows(p.args, across, index);
    if (expert < 0)
        return {-1, 0, 0, 0, 0, 0};

    const int start = p.args.starts[expert];
    const int rows = p.args.starts[expert + 1] - start;
    if constexpr (Kind::is_gradient)
        index %= down * across;
    else
        down = divide_up(rows, tile_rows);
    const int band_first = index / (band * across) * band;
    const int height = min(band, down - band_first);
    const int within = index - band_first * across;
    const int row = (band_first + within % height) * tile_rows;
    const int first_strip = within / height * STRIPS;
    if constexpr (Kind::is_gradient)
        return {expert, row, min(tile_rows, p.a_columns - row), first_strip, start, rows};
    else
        return {expert, start + row, min(tile_rows, rows - row), first_strip, 0, p.a_columns};
}

} // namespace moe

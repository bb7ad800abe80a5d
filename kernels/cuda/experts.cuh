/* The experts' six grouped products, apart from their main loops: what each multiplies, how its tiles are
 * numbered, and what becomes of its sums. experts_sm80.cu and experts_sm90.cu each add a main loop.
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

/* A piece is a row of a strip of C. A quad holds it, 16 sums to a lane. */
struct piece_place {
    int expert, row, strip;
    bool exists;
};

using strip_sums = const float (*)[4];

/* Each kind of product has:
 *   gathers, is_gradient  as above
 *   has_deep_b            B's lines are depths, not columns of C
 *   pairs_halves          B has two halves, and a strip is 32 columns from each
 *   hold(sums, half)      a piece in as few registers as it allows, so that it can wait for its turn
 *   fetch(place)          starts the loads that finishing a piece needs
 *   finish(place, ...)    stores it. Whole warps call all three. */
struct product_kind {
    static constexpr bool gathers = true, is_gradient = false, has_deep_b = false, pairs_halves = false;
    static constexpr bool reads_gate_up = false;

    struct fetched {
    };

    static __device__ __forceinline__ fetched fetch(const product &, piece_place)
    {
        return {};
    }
};

struct row_product : product_kind {
    struct held {
        packed_reals<8> halves[2];
    };

    static __device__ __forceinline__ held hold(strip_sums sums, int half)
    {
        return {{pack_row(sums, half), pack_row(sums + 4, half)}};
    }

    /* Where this lane's 8 columns of a strip's first or second half start. */
    static __device__ __forceinline__ int column_of(piece_place place, int half)
    {
        return place.strip * strip_columns + half * half_strip + 8 * quad_lane();
    }
};

__device__ __forceinline__ float sigmoid(float x)
{
    return quick_inverse(1 + quick_exp2(-log2_e * x));
}

struct up_kind : row_product {
    static constexpr bool pairs_halves = true;

    struct fetched {
        float weight;
    };

    static __device__ __forceinline__ fetched fetch(const product &p, piece_place place)
    {
        return {place.exists ? p.args.row_weight[place.row] : 0};
    }

    static __device__ __forceinline__ void finish(const product &p, piece_place place, held piece,
                                                  fetched row)
    {
        const packed_reals<8> gate = gather_octet(piece.halves[0]);
        const packed_reals<8> up = gather_octet(piece.halves[1]);
        const int column = place.strip * half_strip + 8 * quad_lane();
        if (!place.exists || column >= p.columns)
            return;
        bf16 *gate_up = row_of(reals(p.args.gate_up), place.row, 2 * p.columns) + column;
        store(gate_up, gate);
        store(gate_up + p.columns, up);
        const floats<8> g = widen(gate);
        floats<8> hidden = widen(up);
#pragma unroll
        for (int i = 0; i < 8; i++)
            hidden.at[i] *= row.weight * g.at[i] * sigmoid(g.at[i]);
        store(row_of(reals(p.args.hidden), place.row, p.columns) + column, hidden);
    }
};

struct down_kind : row_product {
    static constexpr bool gathers = false;

    static __device__ __forceinline__ void finish(const product &p, piece_place place, held piece, fetched)
    {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const packed_reals<8> octet = gather_octet(piece.halves[half]);
            if (place.exists && column_of(place, half) < p.columns)
                store(row_of(reals(p.args.out), place.row, p.columns) + column_of(place, half), octet);
        }
    }
};

struct up_backward_kind : down_kind {
    static constexpr bool has_deep_b = true;
};

struct down_backward_kind : row_product {
    static constexpr bool has_deep_b = true, reads_gate_up = true;

    struct fetched {
        packed_reals<8> gate[2], up[2];
        float weight;
    };

    static __device__ __forceinline__ fetched fetch(const product &p, piece_place place)
    {
        fetched row = {};
        const bf16 *gate_up = row_of(reals(p.args.gate_up), place.row, 2 * p.columns);
#pragma unroll
        for (int half = 0; half < 2; half++)
            if (place.exists && column_of(place, half) < p.columns) {
                row.gate[half] = load_packed<8>(gate_up + column_of(place, half));
                row.up[half] = load_packed<8>(gate_up + p.columns + column_of(place, half));
            }
        row.weight = place.exists ? p.args.row_weight[place.row] : 0;
        return row;
    }

    static __device__ __forceinline__ void finish(const product &p, piece_place place, held piece,
                                                  fetched row)
    {
        bf16 *gate_up = row_of(reals(p.args.gate_up), place.row, 2 * p.columns);
        float dot = 0;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const packed_reals<8> pulls = gather_octet(piece.halves[half]);
            const int column = column_of(place, half);
            if (!place.exists || column >= p.columns)
                continue;
            floats<8> gate = widen(row.gate[half]);
            floats<8> up = widen(row.up[half]);
            floats<8> hidden = widen(pulls);
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const float pull = hidden.at[i];
                const float s = sigmoid(gate.at[i]);
                const float silu = gate.at[i] * s;
                const float activation = silu * up.at[i];
                dot += pull * activation;
                hidden.at[i] = row.weight * activation;
                gate.at[i] = row.weight * pull * up.at[i] * (s + silu * (1 - s));
                up.at[i] = row.weight * pull * silu;
            }
            store(gate_up + column, gate);
            store(gate_up + p.columns + column, up);
            store(row_of(reals(p.args.hidden), place.row, p.columns) + column, hidden);
        }
        dot = lanes_sum<4>(dot);
        if (place.exists && place.strip < p.strips && quad_lane() == 0)
            row_of(p.args.parts, place.row, p.strips)[place.strip] = dot;
    }
};

/* Only one thread ever touches a gradient's element, so adding by reduction is ordered; it just spares the
 * thread the wait for a load. */
struct gradient_product : product_kind {
    static constexpr bool is_gradient = true, has_deep_b = true;

    struct held {
        float2 pairs[8];
    };

    static __device__ __forceinline__ held hold(strip_sums sums, int half)
    {
        held piece;
#pragma unroll
        for (int i = 0; i < 8; i++)
            piece.pairs[i] = {sums[i][2 * half], sums[i][2 * half + 1]};
        return piece;
    }

    /* Calls put(pair, its column less the first) for each of this lane's pairs that exists. */
    template <class Put>
    static __device__ __forceinline__ void for_each_pair(const product &p, piece_place place,
                                                         const held &piece, Put put)
    {
        const int columns = place.exists ? p.columns - place.strip * strip_columns : 0;
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (8 * i < columns)
                put(piece.pairs[i], 8 * i);
    }

    static __device__ __forceinline__ int first_column(piece_place place)
    {
        return place.strip * strip_columns + 2 * quad_lane();
    }

    static __device__ __forceinline__ void reduce_into(float *to, float value)
    {
        asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(value) : "memory");
    }
};

struct down_gradient_kind : gradient_product {
    static __device__ __forceinline__ void finish(const product &p, piece_place place, const held &piece,
                                                  fetched)
    {
        float *to = row_of(p.args.down_gradient, place.expert * p.a_columns + place.row, p.columns) +
                    first_column(place);
        if (p.args.accumulate)
            for_each_pair(p, place, piece, [&](float2 pair, int column) {
                reduce_into(to + column, pair.x);
                reduce_into(to + column + 1, pair.y);
            });
        else
            for_each_pair(p, place, piece,
                          [&](float2 pair, int column) { *reinterpret_cast<float2 *>(to + column) = pair; });
    }
};

/* Computed transposed, so that the gathered operand is A here too. */
struct up_gradient_kind : gradient_product {
    static __device__ __forceinline__ void finish(const product &p, piece_place place, const held &piece,
                                                  fetched)
    {
        float *to = row_of(p.args.up_gradient, place.expert * p.columns + first_column(place), p.a_columns) +
                    place.row;
        if (p.args.accumulate)
            for_each_pair(p, place, piece, [&](float2 pair, int column) {
                reduce_into(row_of(to, column, p.a_columns), pair.x);
                reduce_into(row_of(to, column + 1, p.a_columns), pair.y);
            });
        else
            for_each_pair(p, place, piece, [&](float2 pair, int column) {
                *row_of(to, column, p.a_columns) = pair.x;
                *row_of(to, column + 1, p.a_columns) = pair.y;
            });
    }
};

#define MOE_PRODUCT_KINDS(X) \
    X(up_kind)               \
    X(down_kind) X(down_backward_kind) X(down_gradient_kind) X(up_backward_kind) X(up_gradient_kind)

template <class Kind> moe_status multiply_sm80(moe_backend *backend, const product &p);
template <class Kind> moe_status multiply_sm90(moe_backend *backend, const product &p);

/* No fewer than the tiles of STRIPS strips that any split of the rows among the experts gives. */
template <class Kind, int STRIPS> unsigned most_tiles(const product &p)
{
    const int down = Kind::is_gradient ? p.args.experts * divide_up(p.a_columns, tile_rows)
                                       : p.args.rows / tile_rows + p.args.experts;
    return down * divide_up(p.strips, STRIPS);
}

/* Tile number `index`. Tiles run expert by expert, and within one in bands of 8 tiles down, so that those
 * under way at one time share their operands in the L2 cache. A whole warp calls it. */
template <class Kind, int STRIPS> __device__ __forceinline__ tile find_tile(const product &p, int index)
{
    constexpr int band = 8;
    const int across = divide_up(p.strips, STRIPS);
    int expert = -1;
    int down = divide_up(p.a_columns, tile_rows);
    if constexpr (Kind::is_gradient) {
        expert = index / (down * across) < p.args.experts ? index / (down * across) : -1;
        index %= down * across;
    }
    for (int first = 0; !Kind::is_gradient && expert < 0 && first < p.args.experts; first += warp_size) {
        const int mine = first + lane_index();
        const int rows = mine < p.args.experts ? p.args.starts[mine + 1] - p.args.starts[mine] : 0;
        const int end = running_sum(divide_up(rows, tile_rows) * across);
        const int passed = __popc(__ballot_sync(whole_warp, end <= index));
        expert = passed < warp_size ? first + passed : -1;
        index -= passed > 0 ? __shfl_sync(whole_warp, end, passed - 1) : 0;
    }
    if (expert < 0)
        return {-1, 0, 0, 0, 0, 0};

    const int start = p.args.starts[expert];
    const int rows = p.args.starts[expert + 1] - start;
    if constexpr (!Kind::is_gradient)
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

/* The piece of this lane's quad, among the 8 rows from the tile's `row` on. */
__device__ __forceinline__ piece_place place_in(const tile &at, int row, int strip)
{
    return {at.expert, at.first_row + row + quad_index(), at.first_strip + strip,
            row + quad_index() < at.rows};
}

} // namespace moe

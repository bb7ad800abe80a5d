/* What each of the experts' products multiplies, and what becomes of its sums.
 *
 * Sums leave the accumulators in patches of 32 rows by one strip, through shared memory, where one warp reads
 * a patch back in units of 16 bytes a lane. Global memory then sees whole cache lines, and the warp that
 * finishes a patch need not be one that computed it. */
#pragma once

#include "kernels/cuda/experts.cuh"

namespace moe
{

constexpr int patch_rows = 32;

struct patch_place {
    int expert, first_row, strip;
    int rows; /* that exist, from first_row on; may be 0 or less, or more than a patch has */
};

__device__ __forceinline__ patch_place place_in(const tile &at, int row, int strip)
{
    return {at.expert, at.first_row + row, at.first_strip + strip, at.rows - row};
}

/* A kind of product has:
 *   gathers, is_gradient     as in experts.cuh
 *   has_deep_b               B's lines are depths, not columns of C
 *   pairs_halves             B has two halves, and a strip is 32 columns from each
 *   hold(sums)               16 rows of a strip in as few registers as they allow
 *   stage(patch, row, held)  writes those to a patch in shared memory
 *   read(patch, unit)        this lane's part of a unit of the patch
 *   fetch(p, place, unit)    starts the loads that finishing the unit needs
 *   finish(...)              computes and stores the unit's results
 * Whole warps call them all. */
struct product_kind {
    static constexpr bool gathers = true, is_gradient = false, has_deep_b = false, pairs_halves = false;
    static constexpr bool reads_gate_up = false;

    static __device__ __forceinline__ int fetch(const product &, patch_place, int)
    {
        return 0;
    }
};

using strip_sums = const float (*)[4];

/* Its patches are bf16, and a unit is 4 rows. */
struct row_product : product_kind {
    static constexpr int patch_bytes = patch_rows * strip_columns * 2;
    static constexpr int units = 8;
    using patch_tile = shared_tile<strip_columns>;

    struct held {
        uint32_t blocks[4][4];
    };

    static __device__ __forceinline__ held hold(strip_sums sums)
    {
        held rows;
#pragma unroll
        for (int i = 0; i < 16; i++)
            rows.blocks[i / 4][i % 4] = pack_pair(sums[i / 2][2 * (i % 2)], sums[i / 2][2 * (i % 2) + 1]);
        return rows;
    }

    static __device__ __forceinline__ void stage(uint32_t patch, int row, const held &rows)
    {
#pragma unroll
        for (int i = 0; i < 4; i++)
            patch_tile{patch}.store_block(rows.blocks[i], row, 16 * i);
    }

    static __device__ __forceinline__ int row_in(int unit)
    {
        return 4 * unit + lane_index() / 8;
    }

    static __device__ __forceinline__ int column_in(patch_place place)
    {
        return place.strip * strip_columns + lane_index() % 8 * 8;
    }

    static __device__ __forceinline__ bool exists(const product &p, patch_place place, int unit)
    {
        return 4 * unit < (column_in(place) < p.columns ? place.rows - row_in(0) : 0);
    }

    /* This lane's place in a matrix of `columns`. */
    template <class T>
    static __device__ __forceinline__ T *in_matrix(T *matrix, int columns, patch_place place, int unit)
    {
        return global_row(global_row(matrix + column_in(place), place.first_row + row_in(0), columns),
                          4 * unit, columns);
    }

    static __device__ __forceinline__ packed_reals<8> read(uint32_t patch, int unit)
    {
        return load_shared<packed_reals<8>>(
            patch_tile{patch}.from(unit / 2 * 8).address(row_in(unit % 2), lane_index() % 8));
    }
};

struct down_kind : row_product {
    static constexpr bool gathers = false;

    static __device__ __forceinline__ void finish(const product &p, patch_place place, int unit,
                                                  packed_reals<8> sums, int)
    {
        if (exists(p, place, unit))
            store(in_matrix(reals(p.args.out), p.columns, place, unit), sums);
    }
};

struct up_backward_kind : down_kind {
    static constexpr bool has_deep_b = true;
};

__device__ __forceinline__ float sigmoid(float x)
{
    return quick_inverse(1 + quick_exp2(-log2_e * x));
}

/* A unit is 8 rows, and a lane has 8 columns of both the gate and the up projection. */
struct up_kind : row_product {
    static constexpr bool pairs_halves = true;
    static constexpr int units = 4;

    struct gate_and_up {
        packed_reals<8> gate, up;
    };

    /* Neighbouring quads take rows 4 apart, which lie in different banks. */
    static __device__ __forceinline__ int row_in(int unit)
    {
        return 8 * unit + quad_index() % 2 * 4 + quad_index() / 2;
    }

    static __device__ __forceinline__ gate_and_up read(uint32_t patch, int unit)
    {
        const patch_tile rows = patch_tile{patch}.from(8 * unit);
        return {load_shared<packed_reals<8>>(rows.address(row_in(0), quad_lane())),
                load_shared<packed_reals<8>>(rows.address(row_in(0), 4 + quad_lane()))};
    }

    static __device__ __forceinline__ float fetch(const product &p, patch_place place, int unit)
    {
        return row_in(unit) < place.rows ? p.args.row_weight[place.first_row + row_in(unit)] : 0;
    }

    static __device__ __forceinline__ void finish(const product &p, patch_place place, int unit,
                                                  gate_and_up sums, float weight)
    {
        const int row = place.first_row + row_in(unit);
        const int column = place.strip * half_strip + 8 * quad_lane();
        if (row_in(unit) >= place.rows || column >= p.columns)
            return;
        bf16 *gate_up = row_of(reals(p.args.gate_up), row, 2 * p.columns) + column;
        store(gate_up, sums.gate);
        store(gate_up + p.columns, sums.up);
        const floats<8> gate = widen(sums.gate);
        floats<8> hidden = widen(sums.up);
#pragma unroll
        for (int i = 0; i < 8; i++)
            hidden.at[i] *= weight * gate.at[i] * sigmoid(gate.at[i]);
        store(row_of(reals(p.args.hidden), row, p.columns) + column, hidden);
    }
};

struct down_backward_kind : row_product {
    static constexpr bool has_deep_b = true, reads_gate_up = true;

    struct saved {
        packed_reals<8> gate, up;
        float weight;
    };

    static __device__ __forceinline__ saved fetch(const product &p, patch_place place, int unit)
    {
        const bf16 *gate = in_matrix(reals(p.args.gate_up), 2 * p.columns, place, unit);
        saved row = {};
        if (exists(p, place, unit))
            row = {load_packed<8>(gate), load_packed<8>(gate + p.columns),
                   p.args.row_weight[place.first_row + row_in(unit)]};
        return row;
    }

    static __device__ __forceinline__ void finish(const product &p, patch_place place, int unit,
                                                  packed_reals<8> sums, const saved &row)
    {
        const floats<8> pulls = widen(sums);
        floats<8> gate = widen(row.gate);
        floats<8> up = widen(row.up);
        floats<8> hidden;
        float dot = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float s = sigmoid(gate.at[i]);
            const float silu = gate.at[i] * s;
            const float activation = silu * up.at[i];
            const float pull = row.weight * pulls.at[i];
            dot += pulls.at[i] * activation;
            hidden.at[i] = row.weight * activation;
            gate.at[i] = pull * (activation + s * (up.at[i] - activation)); /* up times silu's slope */
            up.at[i] = pull * silu;
        }
        const bool is_real = exists(p, place, unit);
        if (is_real) {
            bf16 *gate_up = in_matrix(reals(p.args.gate_up), 2 * p.columns, place, unit);
            store(gate_up, gate);
            store(gate_up + p.columns, up);
            store(in_matrix(reals(p.args.hidden), p.columns, place, unit), hidden);
        }
        dot = lanes_sum<8>(is_real ? dot : 0);
        if (is_real && lane_index() % 8 == 0)
            *global_row(p.args.parts + place.strip, place.first_row + row_in(unit), p.strips) = dot;
    }
};

/* Its patches are fp32: two squares of the gradient, 32 x 32, permuted as Hopper's copy engine wants them. A
 * TRANSPOSED product's rows are the gradient's columns: that lets the gathered operand be A for both
 * matrices. */
template <bool TRANSPOSED> struct gradient_kind : product_kind {
    static constexpr bool is_gradient = true, has_deep_b = true;
    static constexpr int patch_bytes = patch_rows * strip_columns * 4;
    static constexpr int units = 16;

    struct position {
        int line, column;
    };

    static __host__ __device__ __forceinline__ float *gradient(const product &p)
    {
        return TRANSPOSED ? p.args.up_gradient : p.args.down_gradient;
    }

    /* The place in an expert's gradient of the product's row and column. */
    static __host__ __device__ __forceinline__ position in_gradient(int row, int column)
    {
        return TRANSPOSED ? position{column, row} : position{row, column};
    }

    static __device__ __forceinline__ position corner(patch_place place, int square)
    {
        return in_gradient(place.first_row, place.strip * strip_columns + square * patch_rows);
    }

    struct held {
        float sums[8][4];
    };

    static __device__ __forceinline__ held hold(strip_sums sums)
    {
        held rows;
#pragma unroll
        for (int i = 0; i < 32; i++)
            rows.sums[i / 4][i % 4] = sums[i / 4][i % 4];
        return rows;
    }

    /* Of line `eight + line`, where `eight` is a multiple of 8. The second square's lines follow the first's.
     */
    static __device__ __forceinline__ uint32_t address(uint32_t patch, int eight, int line, int column)
    {
        return shared_tile<strip_columns>{patch}.from(eight).address(line, column / 4) + 4 * (column % 4);
    }

    static __device__ __forceinline__ void stage(uint32_t patch, int row, const held &rows)
    {
#pragma unroll
        for (int i = 0; i < 16; i++) {
            const float *pair = &rows.sums[i / 2][2 * (i % 2)];
            const int down = row + 8 * (i % 2);
            const int across = 8 * (i / 2);
            if constexpr (TRANSPOSED) {
                const uint32_t to = address(patch, across, 2 * quad_lane(), down + quad_index());
                store_shared(to, __float_as_uint(pair[0]));
                store_shared(address(patch, across, 2 * quad_lane() + 1, down + quad_index()),
                             __float_as_uint(pair[1]));
            } else {
                store_shared(address(patch, across / patch_rows * patch_rows + down, quad_index(),
                                     across % patch_rows + 2 * quad_lane()),
                             pair[0], pair[1]);
            }
        }
    }

    /* A unit is 4 lines of a square. */
    static __device__ __forceinline__ floats<4> read(uint32_t patch, int unit)
    {
        return load_shared<floats<4>>(
            address(patch, unit / 2 * 8, unit % 2 * 4 + lane_index() / 8, lane_index() % 8 * 4));
    }

    /* Adding in the L2 cache spares the wait for a load. Only one lane ever touches an element, so the order
     * of sums is still fixed. */
    static __device__ __forceinline__ void finish(const product &p, patch_place place, int unit,
                                                  floats<4> sums, int)
    {
        const position size = in_gradient(p.a_columns, p.columns);
        const position first = corner(place, unit / 8);
        const int line = first.line + lane_index() / 8, column = first.column + lane_index() % 8 * 4;
        float *to = global_row(row_of(gradient(p), place.expert * size.line + line, size.column) + column,
                               unit % 8 * 4, size.column);
        if (unit % 8 * 4 >= (column < size.column ? size.line - line : 0))
            return;
        if (!p.args.accumulate) {
            store(to, sums);
            return;
        }
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
        atomicAdd(reinterpret_cast<float4 *>(to), reinterpret_cast<const float4 &>(sums));
#else
#pragma unroll
        for (int i = 0; i < 4; i++)
            atomicAdd(to + i, sums.at[i]);
#endif
    }
};

using down_gradient_kind = gradient_kind<false>;
using up_gradient_kind = gradient_kind<true>;

#define MOE_PRODUCT_KINDS(X) \
    X(up_kind)               \
    X(down_kind) X(down_backward_kind) X(down_gradient_kind) X(up_backward_kind) X(up_gradient_kind)

/* Finishes one warp's run of patches, BATCH units at a time, with the next batch's loads under way. */
template <class Kind, int BATCH> struct finisher {
    using fetched = decltype(Kind::fetch(product{}, {}, 0));
    const product &p;
    patch_place place;
    fetched ahead[BATCH];

    __device__ __forceinline__ finisher(const product &product, patch_place first) : p(product), place(first)
    {
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            ahead[i] = Kind::fetch(p, place, i);
    }

    /* Calls vacate() as soon as the patch's memory has been read. */
    template <class Vacate>
    __device__ __forceinline__ void finish(uint32_t patch, patch_place next, Vacate vacate)
    {
#pragma unroll
        for (int first = 0; first < Kind::units; first += BATCH) {
            const bool is_last = first + BATCH == Kind::units;
            decltype(Kind::read(0, 0)) sums[BATCH];
            fetched now[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                sums[i] = Kind::read(patch, first + i);
                now[i] = ahead[i];
            }
            if (is_last)
                vacate();
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                ahead[i] = Kind::fetch(p, is_last ? next : place, (first + BATCH) % Kind::units + i);
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                Kind::finish(p, place, first + i, sums[i], now[i]);
        }
        place = next;
    }
};

} // namespace moe

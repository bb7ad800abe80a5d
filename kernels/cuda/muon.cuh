/* The matrices that Muon has in scratch at one time. A block's row of the grid is its matrix. */
#pragma once

#include "kernels/cuda/common.cuh"

#include "kernels/muon.h"

#include <cuda_fp16.h>

namespace moe
{

struct muon_batch {
    moe_muon_args args; /* `count` is this batch's */
    size_t matrix_bytes;

    /* In fp16: bf16 is too coarse for the Gram matrix. */
    __device__ __forceinline__ __half *slot(moe_muon_slot which) const
    {
        char *first = static_cast<char *>(args.scratch) + blockIdx.y * matrix_bytes;
        return reinterpret_cast<__half *>(first) + moe_muon_slot_start(&args, which);
    }

    /* Of a sum of squares: first the direction's, then the Gram matrix's. */
    __device__ __forceinline__ float *partials() const
    {
        return reinterpret_cast<float *>(slot(MOE_MUON_SLOTS));
    }

    /* A whole warp calls it. */
    __device__ __forceinline__ float sum_of_partials(int count) const
    {
        float sum = 0;
        for (int i = lane_index(); i < count; i += warp_size)
            sum += partials()[i];
        return lanes_sum(sum);
    }
};

/* Takes MOE_MUON_X through moe_muon_products. */
moe_status orthogonalise(moe_backend *backend, const muon_batch &batch);

__device__ __forceinline__ uint32_t pack_fp16(float low, float high)
{
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t &>(pair);
}

__device__ __forceinline__ float2 unpack_fp16(uint32_t pair)
{
    return __half22float2(reinterpret_cast<const __half2 &>(pair));
}

} // namespace moe

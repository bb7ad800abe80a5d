/* A float's bits, and its rounding to bf16: to nearest, ties to even. Inline, since it is compiled for both
 * the host and the GPU. */
#pragma once

#include "kernels/random.h"

#include <string.h>

enum { MOE_FLOAT_INFINITY = 0x7f800000, MOE_FLOAT_NAN = 0x7fc00000 };

MOE_INLINE uint32_t moe_bits_of(float value)
{
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

MOE_INLINE float moe_float_of(uint32_t bits)
{
    float value = 0;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* These order as the sizes do, with infinity and NaN on top. */
MOE_INLINE uint32_t moe_magnitude_bits(float value)
{
    return moe_bits_of(value) & 0x7fffffffU;
}

/* bits / 2^shift, for a shift of 2 to 31. */
MOE_INLINE uint32_t moe_round_shift(uint32_t bits, uint32_t shift)
{
    return (bits + (0xffffffffU >> (33 - shift)) + (bits >> shift & 1)) >> shift;
}

MOE_INLINE uint32_t moe_to_bf16(float value)
{
    const uint32_t nan_mask = 0U - (uint32_t)(moe_magnitude_bits(value) > MOE_FLOAT_INFINITY);
    return moe_round_shift((moe_bits_of(value) & ~nan_mask) | (MOE_FLOAT_NAN & nan_mask), 16);
}

MOE_INLINE float moe_from_bf16(uint32_t code)
{
    return moe_float_of(code << 16);
}

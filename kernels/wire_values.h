/* The rounding of values for a narrow wire, in integer arithmetic, since an RTX 3090 has no FP8 instructions.
 * Inline, since it is compiled for both the host and the GPU. All rounding is to nearest, ties to even.
 *
 * E4M3 has a sign, 4 bits of exponent with a bias of 7, and 3 of fraction. Its largest value is 448, it has
 * no infinity, and 0x7f is NaN. A block's scale is a power of two, stored as a float's exponent field, so
 * scaling is exact. A block with a NaN or an infinity gets the scale 0xff, and arrives as NaN throughout. */
#pragma once

#include "kernels/float_bits.h"
#include "kernels/wire_args.h"

enum { MOE_SCALE_NAN = 0xff };

/* The least scale, from 2^-126 up, that brings a block's largest magnitude within 448 = 1.75 * 2^8. */
MOE_INLINE uint32_t moe_fp8_scale(uint32_t most_bits)
{
    const uint32_t exponent = (most_bits + 0x1fffffU) >> 23; /* one more for a fraction above 0.75 */
    if (most_bits >= MOE_FLOAT_INFINITY)
        return MOE_SCALE_NAN;
    return exponent > 8 ? exponent - 8 : 1;
}

/* `scale` is that of the value's block. */
MOE_INLINE uint32_t moe_to_fp8(float value, uint32_t scale)
{
    const uint32_t size = moe_magnitude_bits(value * moe_float_of((254 - scale) << 23));
    const uint32_t exponent = size >> 23; /* 121 is that of 2^-6, the least normal value */
    const uint32_t normal = moe_round_shift(size - (120U << 23), 20);
    const uint32_t clamped = exponent < 116 ? 116 : exponent > 120 ? 120 : exponent;
    const uint32_t subnormal = moe_round_shift((size & 0x7fffffU) | 0x800000U, 141 - clamped);
    const uint32_t code = (moe_bits_of(value) >> 24 & 0x80) | (exponent > 120 ? normal : subnormal);
    return scale == MOE_SCALE_NAN ? 0x7f : code;
}

MOE_INLINE float moe_from_fp8(uint32_t code, uint32_t scale)
{
    /* A subnormal is read as if it had the least normal exponent, less the leading 1 that this gives it. */
    const uint32_t size = code & 0x7f, is_subnormal = size < 8;
    const float read = moe_float_of((size << 20) + ((120 + is_subnormal) << 23));
    const float value = (read - moe_float_of(is_subnormal * (121U << 23))) * moe_float_of(scale << 23);
    const uint32_t is_nan = (uint32_t)(size == 0x7f) | (uint32_t)(scale == MOE_SCALE_NAN);
    return moe_float_of(moe_bits_of(value) | (code & 0x80) << 24 | is_nan * MOE_FLOAT_NAN);
}

MOE_INLINE void moe_put_pair(uint8_t *to, uint32_t code)
{
    to[0] = (uint8_t)code;
    to[1] = (uint8_t)(code >> 8);
}

MOE_INLINE uint32_t moe_get_pair(const uint8_t *from)
{
    return from[0] | (uint32_t)from[1] << 8;
}

/* Writes all of an fp8 record that follows its scales. */
MOE_INLINE void moe_fp8_put_extras(const moe_wire_args *args, moe_record_layout layout, int token,
                                   uint8_t *record)
{
    uint8_t *next = record + layout.extras;
    for (size_t i = (size_t)token * args->top_k; next < record + layout.used_bytes; i++) {
        if (args->with == MOE_WITH_CHOICES) {
            const moe_choice choice = ((const moe_choice *)args->extras)[i];
            moe_put_pair(next, (uint32_t)choice.expert);
            moe_put_pair(next + 2, moe_to_bf16(choice.weight));
        } else {
            moe_put_pair(next, moe_to_bf16(((const float *)args->extras)[i]));
        }
        next += args->with == MOE_WITH_CHOICES ? 4 : 2;
    }
    for (; next < record + layout.bytes; next++)
        *next = 0;
}

MOE_INLINE void moe_fp8_get_extras(const moe_wire_args *args, moe_record_layout layout, int token,
                                   const uint8_t *record)
{
    const uint8_t *next = record + layout.extras;
    for (size_t i = (size_t)token * args->top_k; next < record + layout.used_bytes; i++) {
        if (args->with == MOE_WITH_CHOICES) {
            moe_choice *choice = (moe_choice *)args->extras + i;
            choice->expert = (int16_t)moe_get_pair(next);
            choice->weight = moe_from_bf16(moe_get_pair(next + 2));
        } else {
            ((float *)args->extras)[i] = moe_from_bf16(moe_get_pair(next));
        }
        next += args->with == MOE_WITH_CHOICES ? 4 : 2;
    }
}

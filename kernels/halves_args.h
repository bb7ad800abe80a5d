/* Arguments of the kernels that put gradients on the wire as bf16, and their arithmetic, which is compiled
 * for both back ends. A half is the bits of a bf16 value, even where reals are floats. */
#pragma once

#include "kernels/random.h"

#include <stddef.h>
#include <string.h>

/* halves[i] = values[i], rounded to the nearest, and ties to even. */
typedef struct {
    const float *values;
    uint16_t *halves;
    size_t count;
} moe_to_halves_args;

/* values[i] += halves[0, i], then halves[1, i], and so on, in fp32. */
typedef struct {
    float *values;
    const uint16_t *halves; /* [parts, count] */
    size_t count;
    int parts;
} moe_add_halves_args;

MOE_INLINE void moe_to_half_at(moe_to_halves_args args, size_t i)
{
    const float value = args.values[i];
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U; /* which rounding could turn into a number */
    args.halves[i] = (uint16_t)(is_nan ? 0x7fc0U : (bits + 0x7fffU + (bits >> 16 & 1U)) >> 16);
}

MOE_INLINE void moe_add_halves_at(moe_add_halves_args args, size_t i)
{
    float sum = args.values[i];
    for (int part = 0; part < args.parts; part++) {
        const uint32_t bits = (uint32_t)args.halves[(size_t)part * args.count + i] << 16;
        float value = 0;
        memcpy(&value, &bits, sizeof value);
        sum += value;
    }
    args.values[i] = sum;
}

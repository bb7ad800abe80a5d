/* Mixtral's scores, which compete: they sum to 1 over a token's experts. */
#pragma once

#include "kernels/random.h"

MOE_INLINE float moe_softmax_score(float log_probability)
{
    return expf(log_probability);
}

MOE_INLINE float moe_softmax_slope(float log_probability)
{
    return expf(log_probability);
}

/* DeepSeek-V3's scores: each depends on its own logit alone. */
#pragma once

#include "kernels/random.h"

MOE_INLINE float moe_sigmoid_score(float logit)
{
    return 1.0F / (1.0F + expf(-logit));
}

MOE_INLINE float moe_sigmoid_slope(float logit)
{
    return moe_sigmoid_score(logit) * moe_sigmoid_score(-logit);
}

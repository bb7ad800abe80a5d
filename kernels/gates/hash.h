/* Routing by token id. Each expert draws a number for the id, and the highest draws win, so that a token's
 * experts are distinct and every set of them is as likely as any other. */
#pragma once

#include "kernels/random.h"

/* No expert is favoured, and nothing is learnt. */
MOE_INLINE float moe_hash_score(float logit)
{
    (void)logit;
    return 1;
}

MOE_INLINE float moe_hash_slope(float logit)
{
    (void)logit;
    return 0;
}

/* A whole number below 2^24. It is not keyed by the seed, so a model needs only its shape to repeat it. */
MOE_INLINE float moe_hash_draw(int layer, int32_t id, int expert)
{
    return (float)(moe_random(moe_random((uint64_t)layer, (uint64_t)id), (uint64_t)expert) >> 40);
}

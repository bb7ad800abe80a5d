/* Arguments of the kernels that normalise queries and keys. See kernels.h for the conventions. */
#pragma once

#include "kernels/random.h"

#include <stddef.h>

/* RMSNorm in place, of the `runs` runs of `size` columns that begin each token's row. A run is one head, or
 * all of a token's queries or keys. The rest of the row is left alone.
 *
 * qk_norm          normalised = values * inverse_rms; values = normalised * gain.
 * qk_norm_backward turns `values` from the gradient after the norm into the gradient before it. */
typedef struct {
    void *values;       /* [tokens, stride] */
    const float *gain;  /* [size] */
    void *normalised;   /* [tokens, runs, size], for backward; NULL if not wanted */
    float *inverse_rms; /* [tokens, runs], likewise */
    int tokens, stride, runs, size;
    float epsilon;

    float *gain_gradient;
    bool accumulate; /* for gain_gradient */
} moe_qk_norm_args;

/* Where in `values` a run starts, counting the runs of all tokens. */
MOE_INLINE size_t moe_qk_norm_start(const moe_qk_norm_args *args, size_t run)
{
    return run / args->runs * args->stride + run % args->runs * args->size;
}

MOE_INLINE float moe_qk_norm_inverse_rms(const moe_qk_norm_args *args, float squares)
{
    return 1.0F / sqrtf(squares / (float)args->size + args->epsilon);
}

/* One value's gradient. `scaled` is its gradient after the norm times its gain, and `along` the run's sum of
 * scaled * normalised: the part along the run itself, which the norm removes. */
MOE_INLINE float moe_qk_norm_gradient(const moe_qk_norm_args *args, size_t run, float scaled,
                                      float normalised, float along)
{
    return (scaled - normalised * (along / (float)args->size)) * args->inverse_rms[run];
}

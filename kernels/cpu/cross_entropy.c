/* The loss of each token, and in place of its logits their gradient. */
#include "kernels/cpu/backend.h"
#include "kernels/cpu/vectors.h"

#include <omp.h>

moe_status moe_cpu_cross_entropy(moe_backend *backend, const moe_cross_entropy_args *args)
{
    moe_cpu_scratch spare_rows;
    MOE_TRY(moe_cpu_take_scratch(backend, (size_t)args->vocab * sizeof(float), &spare_rows));
#pragma omp parallel for num_threads(moe_cpu_threads(backend))
    for (int token = 0; token < args->tokens; token++) {
        float *logits = (float *)args->logits + (size_t)token * args->stride;
        float *gradient = args->wants_gradient ? logits : moe_cpu_piece(spare_rows, omp_get_thread_num());
        const int target = args->targets[token];
        if (target < 0) {
            args->losses[token] = 0;
            moe_clear(gradient, args->vocab);
            continue;
        }
        const float target_logit = logits[target];
        args->losses[token] = moe_softmax(gradient, logits, args->vocab, args->gradient_scale) - target_logit;
        gradient[target] -= args->gradient_scale;
    }
    return MOE_OK;
}

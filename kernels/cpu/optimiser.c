/* AdamW, bound by memory. The weights are their own operands. */
#include "kernels/cpu/backend.h"

moe_status moe_cpu_adamw(moe_backend *backend, const moe_adamw_args *args)
{
    if (*args->halted || !moe_totals_are_finite(*args->totals)) {
        *args->halted = 1;
        return MOE_OK;
    }
    const float kept = 1.0F - args->learning_rate * args->weight_decay;
    const size_t count = args->count;
    const float scale = moe_clip_scale(*args->totals, args->clip);
    const float step = args->learning_rate / args->correction1;
    const float unbias = 1.0F / sqrtf(args->correction2);
    const float beta1 = args->beta1;
    const float beta2 = args->beta2;
    const float epsilon = args->epsilon;
    const float *gradients = args->gradients;
    float *weights = args->weights;
    float *means = args->first_moments;
    float *squares = args->second_moments;
#pragma omp parallel for simd num_threads(moe_cpu_threads(backend)) \
    firstprivate(gradients, weights, means, squares)
    for (size_t i = 0; i < count; i++) {
        const float gradient = gradients[i] * scale;
        const float mean = beta1 * means[i] + (1.0F - beta1) * gradient;
        const float square = beta2 * squares[i] + (1.0F - beta2) * gradient * gradient;
        means[i] = mean;
        squares[i] = square;
        weights[i] = weights[i] * kept - step * mean / (sqrtf(square) * unbias + epsilon);
    }
    return MOE_OK;
}

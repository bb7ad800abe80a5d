/* Sums and AdamW, both bound by memory. */
#include "kernels/cpu/backend.h"

enum { SUM_PARTS = 64 };

static double sum_run(const float *values, size_t count, bool squares)
{
    double sum = 0;
    if (squares) {
#pragma omp simd reduction(+ : sum)
        for (size_t i = 0; i < count; i++)
            sum += (double)values[i] * values[i];
    } else {
#pragma omp simd reduction(+ : sum)
        for (size_t i = 0; i < count; i++)
            sum += values[i];
    }
    return sum;
}

moe_status moe_cpu_sum(moe_backend *backend, const moe_sum_args *args)
{
    double sums[SUM_PARTS];
#pragma omp parallel for num_threads(moe_cpu_threads(backend))
    for (size_t part = 0; part < SUM_PARTS; part++) {
        const size_t first = args->count * part / SUM_PARTS;
        const size_t end = args->count * (part + 1) / SUM_PARTS;
        sums[part] = sum_run(args->values + first, end - first, args->squares);
    }
    double total = *args->total;
    for (int part = 0; part < SUM_PARTS; part++)
        total += sums[part];
    *args->total = (float)total;
    return MOE_OK;
}

/* Updates weights `first` to `end`, after scaling them by `kept`. */
static void update(const moe_backend *backend, const moe_adamw_args *args, size_t first, size_t end,
                   float kept)
{
    const float norm = sqrtf(args->totals->gradient_squares);
    const float scale = args->clip > 0 ? fminf(1.0F, args->clip / (norm + 1e-6F)) : 1.0F;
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
    for (size_t i = first; i < end; i++) {
        const float gradient = gradients[i] * scale;
        const float mean = beta1 * means[i] + (1.0F - beta1) * gradient;
        const float square = beta2 * squares[i] + (1.0F - beta2) * gradient * gradient;
        means[i] = mean;
        squares[i] = square;
        weights[i] = weights[i] * kept - step * mean / (sqrtf(square) * unbias + epsilon);
    }
}

moe_status moe_cpu_adamw(moe_backend *backend, const moe_adamw_args *args)
{
    if (*args->halted || !isfinite(args->totals->loss_sum) || !isfinite(args->totals->gradient_squares)) {
        *args->halted = 1;
        return MOE_OK;
    }
    const size_t first_decayed = args->first_decayed < args->count ? args->first_decayed : args->count;
    update(backend, args, 0, first_decayed, 1.0F);
    update(backend, args, first_decayed, args->count, 1.0F - args->learning_rate * args->weight_decay);
    return moe_cpu_to_reals(backend, &(moe_convert_args){args->weights, args->operands, args->count});
}

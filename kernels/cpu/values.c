/* Random values, and conversions, which here are copies. */
#include "kernels/cpu/backend.h"

#include <string.h>

moe_status moe_cpu_draw(moe_backend *backend, const moe_draw_args *args)
{
#pragma omp parallel for num_threads(moe_cpu_threads(backend))
    for (size_t i = 0; i < args->count; i++)
        args->values[i] = args->mean + args->deviation * moe_random_normal(args->key, args->first_index + i);
    return MOE_OK;
}

moe_status moe_cpu_to_reals(moe_backend *backend, const moe_convert_args *args)
{
    (void)backend;
    if (args->count > 0 && args->reals != args->floats)
        memcpy(args->reals, args->floats, args->count * sizeof(float));
    return MOE_OK;
}

moe_status moe_cpu_to_floats(moe_backend *backend, const moe_convert_args *args)
{
    (void)backend;
    if (args->count > 0 && args->reals != args->floats)
        memcpy(args->floats, args->reals, args->count * sizeof(float));
    return MOE_OK;
}

/* Gradients to and from bf16, bound by memory. */
#include "kernels/cpu/backend.h"

moe_status moe_cpu_to_halves(moe_backend *backend, const moe_to_halves_args *args)
{
    const moe_to_halves_args all = *args;
#pragma omp parallel for num_threads(moe_cpu_threads(backend))
    for (size_t i = 0; i < all.count; i++)
        moe_to_half_at(all, i);
    return MOE_OK;
}

moe_status moe_cpu_add_halves(moe_backend *backend, const moe_add_halves_args *args)
{
    const moe_add_halves_args all = *args;
#pragma omp parallel for num_threads(moe_cpu_threads(backend))
    for (size_t i = 0; i < all.count; i++)
        moe_add_halves_at(all, i);
    return MOE_OK;
}

/* Capacity, bias and shares. One thread does it: it is a few operations a choice. */
#include "kernels/balance.h"
#include "kernels/cpu/backend.h"

moe_status moe_cpu_drop_excess(moe_backend *backend, const moe_drop_excess_args *args)
{
    (void)backend;
    for (int index = 0; index < args->count || index < args->experts; index++)
        moe_drop_item(args, index);
    return MOE_OK;
}

moe_status moe_cpu_count_load(moe_backend *backend, const moe_count_load_args *args)
{
    (void)backend;
    for (int index = 0; index < args->layers * args->experts; index++)
        moe_count_load_item(args, index);
    return MOE_OK;
}

moe_status moe_cpu_update_bias(moe_backend *backend, const moe_update_bias_args *args)
{
    (void)backend;
    for (int index = 0; index < args->layers * args->experts; index++)
        moe_update_bias_item(args, index);
    return MOE_OK;
}

moe_status moe_cpu_update_shares(moe_backend *backend, const moe_update_shares_args *args)
{
    (void)backend;
    for (int index = 0; index < args->count; index++)
        moe_update_share_item(args, index);
    return MOE_OK;
}

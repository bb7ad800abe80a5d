/* Capacity, bias and shares. A thread takes one item; all are small, and bound by latency. */
#include "kernels/cuda/common.cuh"

#include "kernels/balance.h"

#include <algorithm>

namespace moe
{

constexpr unsigned threads = 256;

static __global__ void drop_kernel(moe_drop_excess_args args)
{
    follow_earlier_kernels();
    moe_drop_item(&args, grid_thread());
}

moe_status drop_excess(moe_backend *backend, const moe_drop_excess_args *args)
{
    return launch(backend, "drop_excess", drop_kernel,
                  {blocks_for(std::max(args->count, args->experts), threads), threads}, *args);
}

static __global__ void count_load_kernel(moe_count_load_args args)
{
    follow_earlier_kernels();
    const int index = static_cast<int>(grid_thread());
    if (index < args.layers * args.experts)
        moe_count_load_item(&args, index);
}

moe_status count_load(moe_backend *backend, const moe_count_load_args *args)
{
    return launch(backend, "count_load", count_load_kernel,
                  {blocks_for(args->layers * args->experts, threads), threads}, *args);
}

static __global__ void update_bias_kernel(moe_update_bias_args args)
{
    follow_earlier_kernels();
    const int index = static_cast<int>(grid_thread());
    if (index < args.layers * args.experts)
        moe_update_bias_item(&args, index);
}

moe_status update_bias(moe_backend *backend, const moe_update_bias_args *args)
{
    return launch(backend, "update_bias", update_bias_kernel,
                  {blocks_for(args->layers * args->experts, threads), threads}, *args);
}

static __global__ void update_shares_kernel(moe_update_shares_args args)
{
    follow_earlier_kernels();
    const int index = static_cast<int>(grid_thread());
    if (index < args.count)
        moe_update_share_item(&args, index);
}

moe_status update_shares(moe_backend *backend, const moe_update_shares_args *args)
{
    return launch(backend, "update_shares", update_shares_kernel, {blocks_for(args->count, threads), threads},
                  *args);
}

} // namespace moe

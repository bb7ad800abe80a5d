/* One item of each kernel that limits or balances the experts' load, for both back ends. */
#pragma once

#include "kernels/gate_args.h"
#include "kernels/random.h"

/* `index` runs over the choices and over the experts, whichever are more. */
MOE_INLINE void moe_drop_item(const moe_drop_excess_args *args, size_t index)
{
    if (index < (size_t)args->count) {
        const moe_choice choice = args->choices[index];
        const moe_choice none = {-1, 0};
        args->kept[index] = args->slots[index] - args->starts[choice.expert] < args->capacity ? choice : none;
    }
    if (index < (size_t)args->experts) {
        const int excess = args->starts[index + 1] - args->starts[index] - args->capacity;
        args->dropped[index] = excess > 0 ? (float)excess : 0;
    }
}

/* For the rest, `index` is layer * experts + expert. */
MOE_INLINE void moe_count_load_item(const moe_count_load_args *args, int index)
{
    const int layer = index / args->experts;
    const float count = args->statistics[layer * (2 * args->experts + 1) + index % args->experts];
    args->load[index] = (args->accumulate ? args->load[index] : 0) + (int32_t)count;
}

/* In whole numbers, so that a load exactly at the mean leaves its bias alone. */
MOE_INLINE void moe_update_bias_item(const moe_update_bias_args *args, int index)
{
    const int32_t *layer_load = args->load + (index - index % args->experts);
    int64_t shortfall = 0;
    for (int expert = 0; expert < args->experts; expert++)
        shortfall += (int64_t)layer_load[expert] - args->load[index];
    if (shortfall != 0 && !*args->halted)
        args->bias[index] += shortfall > 0 ? args->rate : -args->rate;
}

MOE_INLINE void moe_update_share_item(const moe_update_shares_args *args, int index)
{
    if (!*args->halted)
        args->shares[index] = (float)args->load[index] * args->scale;
}

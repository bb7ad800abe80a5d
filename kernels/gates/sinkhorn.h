/* Sinkhorn's balancing of one sequence. It looks for offsets with which exp(logit + token's + expert's) sums
 * to 1 for each token and to length / experts for each expert, by setting the two kinds in turn. The offsets
 * only steer the choice, so they have no gradient. */
#pragma once

#include "kernels/gate_args.h"
#include "kernels/random.h"

/* Fixed, as a test for convergence would make the host wait for the device. */
enum { MOE_SINKHORN_ROUNDS = 20 };

/* A logsumexp in the making, of a run of values or of a share of them. */
typedef struct {
    float highest, sum; /* the sum is of exp(value - highest) */
} moe_log_sum;

/* Of values[i * stride] + offsets[i], for every `step`th i from `first` up to `end`. NULL offsets are 0. */
MOE_INLINE moe_log_sum moe_log_sum_of(const float *values, size_t stride, const float *offsets, int first,
                                      int step, int end)
{
    moe_log_sum result = {-INFINITY, 0};
    for (int i = first; i < end; i += step)
        result.highest = fmaxf(result.highest, values[i * stride] + (offsets ? offsets[i] : 0));
    for (int i = first; i < end; i += step)
        result.sum += expf(values[i * stride] + (offsets ? offsets[i] : 0) - result.highest);
    return result;
}

/* The scratch holds the tokens' offsets, and then these [sequences, experts]. */
MOE_INLINE float *moe_sinkhorn_offsets(const moe_gate_args *args, int sequence)
{
    return args->scratch + args->tokens + (size_t)sequence * args->experts;
}

MOE_INLINE void moe_sinkhorn_balance_token(const moe_gate_args *args, int token, int round)
{
    const float *offsets = round > 0 ? moe_sinkhorn_offsets(args, token / args->length) : NULL;
    const moe_log_sum row =
        moe_log_sum_of(args->logits + (size_t)token * args->experts, 1, offsets, 0, 1, args->experts);
    args->scratch[token] = -(row.highest + logf(row.sum));
}

/* One lane's share of what an expert holds of a sequence. */
MOE_INLINE moe_log_sum moe_sinkhorn_column(const moe_gate_args *args, int sequence, int expert, int lane,
                                           int lanes)
{
    const size_t first = (size_t)sequence * args->length;
    return moe_log_sum_of(args->logits + first * args->experts + expert, args->experts, args->scratch + first,
                          lane, lanes, args->length);
}

MOE_INLINE void moe_sinkhorn_balance_expert(const moe_gate_args *args, int sequence, int expert,
                                            moe_log_sum column)
{
    moe_sinkhorn_offsets(args, sequence)[expert] =
        logf((float)args->length / (float)args->experts / column.sum) - column.highest;
}

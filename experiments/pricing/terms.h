/* What a step is priced on, and what its price consists of. */
#pragma once

#include "experiments/pricing/workload.h"

typedef struct {
    const moe_workload *work;
    const moe_wiring *wiring; /* of at least the layout's ranks; NULL for links that take no time */
    moe_outlook compute, link;
    int only_rank; /* runs alone, and its peers are always ready; -1 for all ranks */
} moe_pricing;

static inline moe_pricing moe_likely_pricing(const moe_workload *work, const moe_wiring *wiring)
{
    return (moe_pricing){work, wiring, MOE_LIKELY, MOE_LIKELY, .only_rank = -1};
}

typedef enum {
    MOE_BYTES_TOKENS, /* to the experts and back, with their counts */
    MOE_BYTES_STAGES, /* between them, both ways */
    MOE_BYTES_GRADIENTS,
    MOE_BYTES_WEIGHTS,
    MOE_BYTES_KINDS
} moe_bytes_kind;

typedef struct {
    double seconds;
    /* Means over the ranks, which add up to that. The bubble is the wait for another stage to be ready. All
     * other waits are exposed communication, those for a busier rank of the same stage too. */
    double compute_seconds, exposed_seconds, bubble_seconds;
    double part_seconds[MOE_PARTS]; /* summed over the ranks */
    double bytes[MOE_BYTES_KINDS];  /* sent by all ranks */
} moe_price;

/* The step of one model and layout on one link, with its range. */
#pragma once

#include "experiments/pricing/search.h"

typedef struct {
    double likely, low, high;
} moe_range;

typedef struct {
    const moe_link *link; /* NULL on one card by itself */
    moe_model_options model;
    double memory_bytes; /* of the fullest rank */
    bool fits;
    moe_price price; /* the likely one */

    /* moe_predict_range fills these. */
    double seconds[MOE_OUTLOOKS][MOE_OUTLOOKS]; /* by the outlook of the compute, and of the link */
    moe_range step_seconds;
    double comm_share, bubble_share; /* the two reasons for which compute stands still, as `train` has them */
    double link_share;               /* what a link that took no time would save */
    double hours_per_billion_tokens;
} moe_prediction;

/* What is priced, and where. */
typedef struct {
    const moe_workload *work;
    const moe_link *link;     /* these two are NULL for one card */
    const moe_wiring *wiring; /* of that link */
} moe_setup;

/* What a rank has for the memory that moe_model_plan counts. */
size_t moe_rank_room(const moe_workload *work, int ranks);

moe_status moe_predict_likely(moe_setup setup, const moe_model_options *model, moe_prediction *step);
moe_status moe_predict_range(moe_setup setup, moe_prediction *step);

/* The likely step of the best that fits, where `freedom` has the moe_freedom's that may depart from `start`.
 * If none fits, it is the step of `start`. */
moe_status moe_predict_best(moe_setup setup, const moe_model_options *start, unsigned freedom,
                            moe_prediction *step);

/* How many times as long `step` takes as `base`. Both get the same outlook at a time, as on one machine. */
moe_range moe_time_ratio(const moe_prediction *step, const moe_prediction *base);

static inline int moe_step_ranks(const moe_prediction *step)
{
    return step->model.layout.mesh.ranks;
}

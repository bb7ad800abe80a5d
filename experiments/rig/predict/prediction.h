/* Step times for each of some settings on each of some links, with their ranges. */
#pragma once

#include "experiments/pricing/price.h"
#include "experiments/training/footprint.h"

typedef struct {
    int ranks, expert_ranks;
    int batch, micro_batch;
    moe_wire_format wire;
    int overlap;
    moe_gradient_wire gradient_wire;
    bool recompute;
} moe_setting;

typedef struct {
    double likely, low, high;
} moe_range;

typedef struct {
    const moe_link *link;
    moe_setting setting; /* its micro-batch is lowered if the card would not hold it */
    bool was_lowered, fits;
    double memory_bytes; /* of the fullest rank */

    double seconds[MOE_OUTLOOKS][MOE_OUTLOOKS]; /* by the outlook of the compute, and of the link */
    moe_range step_seconds;
    double comm_share; /* all the time that compute stands still, as `train` reports it */
    double link_share; /* what a link that took no time would save; the rest is waiting for busier ranks */
    double hours_per_billion_tokens;
    double exchange_bytes, sum_bytes; /* a step, sent by all ranks */
    bool is_best;                     /* of those that fit, on its link, ranks and batch */
} moe_prediction;

typedef struct {
    /* The question, which the caller sets. */
    const moe_workload *work;
    const moe_topology *topology; /* may be NULL */
    moe_links links;
    moe_setting *settings;
    int setting_count;

    moe_prediction *rows; /* [settings, links]; the caller frees it, even after a failure */
    int count;
} moe_answer;

/* Goes through the links and their alternatives, but only those that some setting uses. It begins with all
 * zeros. */
typedef struct {
    int index; /* in the answer's links */
    const moe_link *link;
    int most_ranks; /* that it is used for */
} moe_used_link;

bool moe_next_used_link(const moe_answer *answer, moe_used_link *used);

moe_status moe_predict(moe_answer *answer);

moe_model_options moe_setting_shape(const moe_workload *work, moe_setting setting);

/* The largest, up to the setting's, that a rank's memory holds; 0 if it holds none. */
int moe_fitting_micro_batch(const moe_workload *work, moe_setting setting);

moe_status moe_price_setting(const moe_pricing *by, moe_setting setting, moe_price *price);

/* How many times as long `row` takes as `base`. Both get the same outlook at a time, as on one machine. */
moe_range moe_time_ratio(const moe_prediction *row, const moe_prediction *base);

/* The fastest that fits at a batch; `link` may be NULL and `ranks` 0, for any. NULL if none fits. */
const moe_prediction *moe_fastest(const moe_answer *answer, int batch, const moe_link *link, int ranks);

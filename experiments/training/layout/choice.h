/* Chooses what the options leave open of a training layout. It needs no device, and measures nothing. */
#pragma once

#include "experiments/pricing/search.h"

/* The moe_freedom's that the options leave. */
unsigned moe_layout_freedom(const moe_options *options, const moe_model_options *model);

/* Completes a model that moe_plan_model made of `options`, from nominal costs. `bytes` is what a rank has
 * for it. If nothing fits, the model is left small, so that its refusal can say what would. */
moe_status moe_choose_layout(const moe_options *options, moe_device_kind device, size_t bytes,
                             moe_model_options *model);

/* What is known of some ranks. */
typedef struct {
    const moe_workload *work;
    const moe_wiring *wiring; /* NULL for nominal links */
    size_t bytes;
} moe_rig_figures;

/* Those that are absent have a price of 0 seconds. */
typedef struct {
    moe_priced_layout best;      /* absent if none fits; its model is then small, as above */
    moe_priced_layout runner_up; /* the best with other stages or groups */
    moe_priced_layout usual;     /* that of no layout options; absent if it does not fit */
} moe_layout_ranking;

/* The same choice as --layout auto makes it. */
moe_status moe_rank_layouts(const moe_options *options, const moe_model_options *model, moe_rig_figures rig,
                            moe_layout_ranking *ranking);

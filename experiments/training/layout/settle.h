/* Settles a training layout on the ranks that will run it. */
#pragma once

#include "experiments/launch/session.h"
#include "experiments/model/options.h"

typedef struct {
    unsigned freedom; /* the moe_freedom's that were open */
    size_t bytes;     /* that each rank had for the model */
} moe_settlement;

/* Completes a model that moe_plan_model made of `options`, and leaves
 * the session's rank open on its mesh. Only under --layout auto does it measure, and say what it chose.
 * Collective; its failure is agreed. */
moe_status moe_settle_layout(moe_session *session, const moe_options *options, moe_model_options *model,
                             moe_settlement *settled);

/* Writes those choices into the options, so that a resumed or repeated run makes none. */
moe_status moe_keep_layout(moe_options *options, const moe_model_options *model, moe_settlement settled);

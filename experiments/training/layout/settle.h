/* Chooses what the options leave open of a training layout, on the ranks that will run it. */
#pragma once

#include "experiments/launch/session.h"
#include "experiments/model/options.h"

/* Completes a model that moe_plan_model made of `options`, and leaves the session's rank open on its mesh.
 * Collective; its failure is agreed. */
moe_status moe_settle_layout(moe_session *session, const moe_options *options, moe_model_options *model);

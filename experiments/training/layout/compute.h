/* What a model's compute costs on these ranks, from a few steps of a small cut of it. */
#pragma once

#include "experiments/launch/session.h"
#include "experiments/pricing/workload.h"

/* `bytes` is what a rank has for a model; the whole need not fit. Collective, on an open rank; its failure is
 * agreed. */
moe_status moe_time_compute(moe_session *session, const moe_model_options *model, size_t bytes,
                            moe_workload *work);

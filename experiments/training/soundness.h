/* What must hold of a model's state before it may replace the last checkpoint. */
#pragma once

#include "experiments/model/model.h"

/* Whether the weights and the optimiser's state are finite on every rank. A finite gradient does not ensure
 * it, as the update may overflow. Collective. */
moe_status moe_state_is_finite(moe_model *model, bool *is_finite);

/* Fails on every rank, naming a tensor and the odd ranks, unless all copies of each weight have the same
 * bits: those of the dense tensors, of the router's bias, and of experts that several groups hold.
 * Collective. */
moe_status moe_check_copies_agree(moe_model *model);

/* How a model that is only run is spread over ranks. It needs no world and no device. */
#pragma once

#include "experiments/model/planning.h"
#include "experiments/options/fields.h"

/* Gives the model the layout of the options, which have been checked, with its layers split to suit `room`,
 * and tells whether it fits. Without --stages, one for generation takes the fewest stages in which it does.
 */
bool moe_spread(const moe_options *options, moe_split_terms room, moe_model_options *model);

/* The ranks that the options call for at least. */
int moe_spread_least_ranks(const moe_options *options);

/* The fewest ranks on which the model fits; if `most` are too few, as many as the options allow. */
int moe_spread_fewest_ranks(const moe_options *options, moe_split_terms room, moe_model_options model,
                            int most);

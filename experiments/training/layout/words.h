/* A training layout, as flags and as JSON. */
#pragma once

#include "experiments/model/options.h"
#include "experiments/support/json.h"

/* Adds the layout's keys, which are named as its options are, and the batch. */
json_object *moe_add_layout_json(json_object *object, const moe_model_options *model);

#pragma once

#include "experiments/commands/json_values.h"
#include "experiments/links/advice.h"

/* NULL if there is no memory. */
json_t *moe_prediction_as_json(const moe_advice *advice);

#pragma once

#include "experiments/rig/predict/answer.h"
#include "experiments/support/json.h"

json_object *moe_prediction_as_json(const moe_answer *answer);

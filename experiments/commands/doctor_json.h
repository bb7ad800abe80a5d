#pragma once

#include "experiments/commands/json_values.h"
#include "experiments/links/checkup.h"

json_t *moe_checkup_as_json(const moe_checkup *checkup);

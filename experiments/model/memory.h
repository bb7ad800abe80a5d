/* Lays out a model's memory. Private to model/. */
#pragma once

#include "experiments/model/state.h"

/* Fills a zeroed model's tables and sizes, with no device. moe_model_release may follow a failure. */
moe_status moe_model_describe(moe_model *model, const moe_model_options *options, moe_device_kind device,
                              int rank);
void moe_model_release(moe_model *model);

/* Points every buffer into model->memory; while that is NULL, only counts their bytes. */
void moe_model_lay_out(moe_model *model);

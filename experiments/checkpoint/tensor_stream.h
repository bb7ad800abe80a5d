/* Moves a model's tensors between its ranks and a checkpoint's file, a piece at a time, so that host memory
 * does not grow with the model. Only a model made for training can be saved, or be resumable: then the
 * moments and the routers' shares go along.
 * Both are collective, and all ranks fail alike. `file` is NULL on all ranks but the first. */
#pragma once

#include "experiments/checkpoint/file.h"
#include "experiments/model/model.h"

moe_status moe_tensors_save(moe_model *model, moe_hdf5_file *file, bool is_resumable);
moe_status moe_tensors_load(moe_model *model, moe_hdf5_file *file, bool is_resumable);

/* eval --routing: each token's loss and choices, as an HDF5 file. docs/formats.md describes it. */
#pragma once

#include "experiments/launch/session.h"
#include "experiments/model/model.h"

typedef struct moe_routing_file moe_routing_file;

/* Refuses a path that is being written or is taken. `force` replaces an earlier routing file and nothing
 * else, which keeps every input and all other results safe. */
moe_status moe_routing_file_check(const char *path, bool force);

/* Rank 0 begins a draft beside --routing, for `tokens` predicted tokens. Collective; its failure is agreed.
 * Closing follows, even then. */
moe_status moe_routing_file_open(moe_session *session, moe_model *model, int64_t tokens,
                                 moe_routing_file **file);

/* An evaluation's `watch`: adds the model's latest micro-batch, which was `batch`. Collective; a failure to
 * write is agreed. */
moe_status moe_routing_file_add(void *watcher, const moe_batch *batch, int tokens);

/* Puts the draft in its place if `status` is MOE_OK, and else removes it. Closing NULL gives `status`. Not
 * collective. */
moe_status moe_routing_file_close(moe_routing_file *file, moe_status status);

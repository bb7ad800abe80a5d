/* The trainer of `moerig train` on new weights and random tokens, for timing it. */
#pragma once

#include "experiments/model/model.h"

typedef struct moe_rehearsal moe_rehearsal;

/* It takes the seed, the dropout and the routers' losses from `options`. All of these are collective.
 * Destroying also follows a creation that failed, and does nothing with NULL. */
moe_status moe_rehearsal_create(moe_rank *rank, const moe_options *options, const moe_model_options *model,
                                moe_rehearsal **rehearsal);
void moe_rehearsal_destroy(moe_rehearsal *rehearsal);

/* As the trainer queues a step, and reads the oldest. */
moe_status moe_rehearsal_queue(moe_rehearsal *rehearsal, bool traced);
moe_status moe_rehearsal_read(moe_rehearsal *rehearsal, moe_page *page);

/* A look at the links between all ranks, in a few seconds however slow they are. */
#pragma once

#include "experiments/pricing/link.h"
#include "experts/rank.h"

/* What is known of a rank's links with nothing timed. */
void moe_describe_links(const moe_rank *rank, moe_link_timings *timings);

/* Collective, on a rank whose group is all of several ranks. All get the same timings. */
moe_status moe_time_links(moe_rank *rank, moe_link_timings *timings);

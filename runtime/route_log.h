/* Only NCCL's log tells which routes it took, so that is sent to a file and read back. Private to runtime/.
 * NCCL opens its log once in a process's life, and so there is one of these to a process. */
#pragma once

#include "runtime/paths.h"

/* Before the first call into NCCL. A user who has set NCCL_DEBUG keeps the log, and routes stay unknown. */
void moe_route_log_capture(void);

/* Reads the lines added since the last call, which must be of `team`'s communicator, and notes in
 * routes_to[rank] how this rank sends to each. Of a pair's several routes, it keeps the slowest. */
void moe_route_log_read(const moe_world *world, moe_team team, uint8_t routes_to[MOE_MAX_RANKS]);

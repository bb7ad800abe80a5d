/* Only NCCL's log tells which routes it took, so that is sent to a file and read back. Private to runtime/.
 * NCCL opens its log once in a process's life, and so there is one of these to a process. */
#pragma once

#include "runtime/hardware/paths.h"

typedef struct {
    int source, destination; /* in their communicator */
    int block;               /* of NCCL's kernels, which it calls a channel */
    moe_route_kind route;    /* peer-to-peer reads the same over NVLink and PCIe, so it is MOE_ROUTE_P2P */
} moe_nccl_connection;

/* Whether a line of NCCL's log tells of a connection. */
bool moe_read_nccl_route(const char *line, moe_nccl_connection *connection);

/* The routes must be known, so the log is captured even if the user has set NCCL_DEBUG. */
void moe_route_log_insist(void);

/* Before the first call into NCCL. Unless we insist, a user who has set NCCL_DEBUG keeps the log, and routes
 * stay unknown. If we do, what the user asked of it goes to standard error as it is read. */
void moe_route_log_capture(void);

/* Around the making of a communicator: older NCCLs then print their version among the results, if they keep
 * a log. The second takes what the first gave, and removes the file's name, as NCCL has it open by now. */
int moe_route_log_mute_output(void);
void moe_route_log_restore_output(int output);

/* The ranks of a communicator, by their index in it. */
typedef struct {
    int count, own; /* the second is this rank's index */
    int ranks[MOE_MAX_RANKS];
} moe_members;

/* Reads the lines added since the last call, which must be of one communicator, and notes in routes_to[rank]
 * how this rank sends to each. Of a pair's several routes, it keeps the slowest. Gives the number of thread
 * blocks that those connections need. */
int moe_route_log_read(const moe_members *members, uint8_t routes_to[MOE_MAX_RANKS]);

/* Reads past the lines added since, and frees their space. After a failure, it passes warnings on unasked. */
void moe_route_log_drain(bool has_failed);

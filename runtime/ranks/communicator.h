/* A world's MPI communicator: that of an MPI which it starts, or a copy of another program's. Private to
 * runtime/. */
#pragma once

#include "runtime/ranks/state.h"

/* Messages pair up only within a topic, so ranks that are out of step time out rather than read nonsense. */
typedef enum {
    MOE_TOPIC_AGREEMENT,
    MOE_TOPIC_BARRIER,
    MOE_TOPIC_BROADCAST,
    MOE_TOPIC_GATHER,
    MOE_TOPIC_REDUCTION,
    MOE_TOPIC_PAIR,
    MOE_TOPIC_TRANSFER,
    MOE_TOPIC_CLOSE,
    MOE_TOPIC_ROLL_CALL,
    MOE_TOPIC_CHECKSUM,
    MOE_TOPIC_PROGRESS,
    /* These two serve all channels between stages, as no two of them have the same source and destination. */
    MOE_TOPIC_HERALD, /* a byte ahead of a transfer, for which its receiver may wait long */
    MOE_TOPIC_STAGES,
} moe_topic;

/* Each fills in the world's ranks. The first starts MPI; the second copies a communicator of the MPI that
 * another program has started. Stopping undoes either. */
moe_status moe_mpi_start(moe_world *world);
moe_status moe_mpi_borrow(moe_world *world, const MPI_Comm *communicator);
void moe_mpi_stop(moe_world *world);
void moe_mpi_abort(int exit_status);
void moe_mpi_version(char *text, size_t capacity);

/* Turns what an MPI call returned into a status. */
moe_status moe_mpi_check(int error);

/* Whether this thread may call an MPI that another program owns. Any thread may ask, at any time. */
moe_status moe_mpi_check_borrowed(void);

/* The rank's thread, the progress threads and the watchdog take turns in MPI, a poll at a time. */
void moe_mpi_lock(void);
void moe_mpi_unlock(void);

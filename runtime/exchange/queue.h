/* The transfers that are under way: their order against the compute stream, their tickets, their records in
 * the timeline, and the watch for one that never ends. Private to runtime/exchange/. */
#pragma once

#include "runtime/exchange/progress_thread.h"
#include "runtime/exchange/transport.h"

/* The host gets at most this many transfers of a channel ahead of the device. It then waits for an event,
 * under watch. Were it to run on, it would block in a launch once the driver's queue filled, unable to say
 * for whom. */
enum { MAX_QUEUED = 16 };

/* What a transport is to do. */
typedef struct {
    enum { ALL_TO_ALL, BETWEEN_STAGES, SUM, REDUCE_SCATTER } kind;
    moe_channel channel;
    moe_team team;
    moe_all_to_all lists; /* of the first two kinds; the second has one message */
    float *values;        /* of the others */
    size_t count;         /* of a sum */
    const size_t *starts; /* of a reduce-scatter */
} transfer_order;

typedef struct {
    moe_label label;
    moe_position position; /* with the step that started it, which the host may since have left */
    transfer_order order;
    moe_stopwatch stopwatch;
    moe_event *ready, *done;

    /* The caller's lists, for a progress thread that reads them after the start. */
    moe_message *messages;
    int message_capacity;
    size_t starts[MOE_MAX_RANKS + 1];
} queued_transfer;

typedef struct {
    struct moe_queue *queue;
    moe_progress_thread *progress;    /* if the transport blocks the host */
    queued_transfer ring[MAX_QUEUED]; /* by ticket */

    /* Tickets count from 1. These are the latest that was started, finished, and seen to be over. */
    moe_ticket started, finished, ended;
} channel_queue;

/* Starts zeroed, but for the first two. */
typedef struct moe_queue {
    const moe_transport_ops *ops;
    moe_transport transport;
    moe_timeline *timeline; /* or NULL */
    channel_queue channels[MOE_CHANNELS];

    /* The transfer between stages that the host is waiting for, if any, and the end of the compute that it
     * had queued by then. */
    const queued_transfer *_Atomic awaited;
    moe_event *computed;

    double idle_seconds, watched; /* since a transfer last ended, as in moe_count_idle_time */
    char failure[MOE_MESSAGE_BYTES];
} moe_queue;

/* Puts every wait for the device under the timeout, and with several ranks opens the transport. Collective.
 * Closing follows it, even after a failure, and waits for what is queued unless something has failed. */
moe_status moe_queue_open(moe_queue *queue);
void moe_queue_close(moe_queue *queue);

moe_status moe_queue_start(moe_queue *queue, moe_label label, const transfer_order *order,
                           moe_ticket *ticket);
moe_status moe_queue_finish(moe_queue *queue, moe_channel kind, moe_ticket ticket);

/* Moves the rank's position to a transfer of the step being queued. */
const moe_position *moe_queue_reach(moe_queue *queue, moe_label label);

/* Names such a transfer in the latest error, and makes that the answer to every later check. */
moe_status moe_queue_fail(moe_queue *queue, moe_label label);
moe_status moe_queue_check_health(const moe_queue *queue);

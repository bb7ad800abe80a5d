/* Moves device memory between ranks, over NCCL or MPI, beside the compute stream.
 * A transfer is a start and a finish. It starts after the compute work queued so far, and compute work
 * queued after its finish sees its result. All members of a team start its transfers in the same order,
 * even those in which they have nothing to send or receive. NCCL runs a transfer while compute goes on; MPI
 * runs all of it within the start. After one failure, every call fails. */
#pragma once

#include "runtime/paths.h"
#include "runtime/timeline.h"

typedef enum { MOE_TRANSPORT_NCCL, MOE_TRANSPORT_MPI, MOE_TRANSPORT_AUTO } moe_transport_kind;

/* Messages between two ranks pair up in the order listed, and their sizes match. Empty ones are skipped. */
typedef struct {
    int place; /* the peer's, in this rank's group; never this rank's own */
    void *data;
    size_t bytes;
} moe_message;

typedef struct {
    moe_label label;
    const moe_message *sends, *receives; /* the lists are read during the start only */
    int send_count, receive_count;
} moe_all_to_all;

/* Stands for a started transfer. Any number may be under way. */
typedef int64_t moe_ticket;

typedef struct moe_exchange moe_exchange;

/* Collective, after the world's groups are formed. AUTO is NCCL on GPUs and MPI on CPUs. */
moe_status moe_exchange_open(moe_world *world, moe_device *device, moe_timeline *timeline,
                             moe_transport_kind transport, moe_exchange **exchange);
void moe_exchange_close(moe_exchange *exchange);

/* "nccl" or "mpi". */
const char *moe_exchange_transport_name(const moe_exchange *exchange);

/* Whether any two ranks of the world use one GPU. Their timings then say nothing about a link. */
bool moe_exchange_shares_gpu(const moe_exchange *exchange);

/* How the bytes of each pair of ranks really travel. */
const moe_routes *moe_exchange_routes(const moe_exchange *exchange);

/* Starts an all-to-all in this rank's group. In a group of one, it and its finish cost nothing. */
moe_status moe_exchange_start(moe_exchange *exchange, const moe_all_to_all *transfer, moe_ticket *ticket);

/* Starts summing `values` over a team, in place. Every member gets the same bits, run after run.
 * In a team of one, it and its finish cost nothing. */
moe_status moe_exchange_start_sum(moe_exchange *exchange, moe_label label, moe_team team, float *values,
                                  size_t count, moe_ticket *ticket);

/* Finishes the ticket's transfer and all those started before it. Finishing again does nothing. */
moe_status moe_exchange_finish(moe_exchange *exchange, moe_ticket ticket);

/* Waits for the compute stream, then gives the host all[place] = that group member's `bytes` bytes of
 * device memory at `mine`. `all` comes from moe_device_allocate_host. Timed as a transfer from the moment
 * this rank's bytes are ready. */
moe_status moe_exchange_swap_counts(moe_exchange *exchange, moe_label label, const void *mine, size_t bytes,
                                    void *all);

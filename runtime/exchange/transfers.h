/* A transfer is a start and a finish. It starts after the compute work queued so far, and compute work
 * queued after its finish sees its result. All members of a team start its transfers in the same order,
 * even those in which they have nothing to send or receive. Transfers run one after another while compute
 * goes on, with no help from the caller, so their memory must be left alone until the finish. Under NCCL a
 * finish holds up only the compute stream; under MPI it holds up the host. A failure may first show in a
 * later call, and after one, every call fails.
 *
 * Transfers between stages run beside the teams' and each other. All ranks must start all their transfers in
 * one global order, in which they would end even if each start lasted until its transfer was over. CUDA may
 * make it so: to load a kernel at its first launch, or to allocate or free, it can wait for all that is
 * queued, and streams that share a hardware queue start in order. */
#pragma once

#include "runtime/exchange/transport.h"

typedef struct moe_exchange moe_exchange;

/* Starts an all-to-all in this rank's group. In a group of one, it and its finish cost nothing. */
moe_status moe_exchange_start(moe_exchange *exchange, const moe_all_to_all *transfer, moe_ticket *ticket);

/* The same in any team but the pipeline, which has its channels instead. */
moe_status moe_exchange_start_in(moe_exchange *exchange, moe_team team, const moe_all_to_all *transfer,
                                 moe_ticket *ticket);

/* Starts summing `values` over a team, in place. Every member gets the same bits, run after run.
 * In a team of one, it and its finish cost nothing. */
moe_status moe_exchange_start_sum(moe_exchange *exchange, moe_label label, moe_team team, float *values,
                                  size_t count, moe_ticket *ticket);

/* In the next two, member m's shard is the items from starts[m] up to starts[m + 1], which may be none.
 * `starts` is the same on all members, and is read during the start only. */

/* Starts summing each member's shard of `values` over a team, into that member's own. Its other values stay
 * as they are. The bits repeat run after run, and under MPI they are those of a sum. */
moe_status moe_exchange_start_reduce_scatter(moe_exchange *exchange, moe_label label, moe_team team,
                                             float *values, const size_t *starts, moe_ticket *ticket);

/* Starts copying every member's shard to the same items of all the others. */
moe_status moe_exchange_start_all_gather(moe_exchange *exchange, moe_label label, moe_team team, void *items,
                                         size_t item_bytes, const size_t *starts, moe_ticket *ticket);

/* Finishes the ticket's transfer and all those started before it. Finishing again does nothing. */
moe_status moe_exchange_finish(moe_exchange *exchange, moe_ticket ticket);

/* Starts a send to, or a receive from, a neighbour in the pipeline. One of no bytes costs nothing. A ticket
 * holds within its channel. The finish holds up the host under any transport, until the transfer is over but
 * not until compute is. A receive may be posted long before: the timeout runs only once it is awaited. */
moe_status moe_exchange_start_between_stages(moe_exchange *exchange, moe_channel channel, moe_label label,
                                             void *data, size_t bytes, moe_ticket *ticket);
moe_status moe_exchange_finish_between_stages(moe_exchange *exchange, moe_channel channel, moe_ticket ticket);

/* Waits for the compute stream, then gives the host all[expert rank] = that group member's `bytes` bytes of
 * device memory at `mine`. `all` comes from moe_device_allocate_host. Timed as a transfer from the moment
 * this rank's bytes are ready. */
moe_status moe_exchange_swap_counts(moe_exchange *exchange, moe_label label, const void *mine, size_t bytes,
                                    void *all);

/* Stands in for all the peers of one rank, which are always ready. What the rank sends is copied to the host,
 * and what it receives from the host, on the channel's stream, which is then held until ports.h says that a
 * link would have been done. The other rank of a pair is this one's mirror image: it routes the same tokens
 * to the opposite experts. A neighbouring stage sends noise. Gradients and weights from peers are dropped.
 *
 * The program is linked with ld --wrap, as .make/speed.mk lists. */
#pragma once

#include "experts/rank.h"

typedef struct {
    moe_mesh mesh; /* its groups have one or two ranks */
    int rank, experts;
    /* A finish holds up the host, as under MPI. Otherwise it holds up a GPU's stream, as under NCCL. */
    bool blocks_host;
} peers_shape;

/* A process has one such world, and opens one rank in it. */
moe_status peers_open_world(const peers_shape *shape, moe_world **world);

/* These two are for when nothing is under way. */
void peers_set_link(double bytes_per_second, double latency_seconds);

typedef struct {
    double sent, received;
    double tokens; /* those of `sent` that are for the experts' all-to-all */
} peers_bytes;

/* Since the last call. */
peers_bytes peers_take_bytes(void);

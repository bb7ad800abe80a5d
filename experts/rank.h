/* All that one rank computes and communicates with. */
#pragma once

#include "kernels/kernels.h"
#include "runtime/exchange/exchange.h"
#include "runtime/ranks/join.h"

/* The timeline's parts. */
typedef enum {
    MOE_PART_ATTENTION, /* with the embedding and the norms */
    MOE_PART_ROUTER,
    MOE_PART_EXPERTS,
    MOE_PART_HEAD,
    MOE_PART_OPTIMISER,
    MOE_PARTS
} moe_part;

/* The kinds of transfer in the timeline: a layer's five phases, then the sums. */
typedef enum {
    MOE_PHASE_PLAN,
    MOE_PHASE_DISPATCH,
    MOE_PHASE_COMBINE,
    MOE_PHASE_DISPATCH_BACKWARD, /* the gradients of the tokens, and of their weights, return */
    MOE_PHASE_COMBINE_BACKWARD,  /* the gradients of the outputs go to the experts */
    MOE_PHASES,
    MOE_TRANSFER_GRADIENTS = MOE_PHASES,
    MOE_TRANSFER_STATISTICS,  /* the routers' counts, the loss and the gradient's norm */
    MOE_TRANSFER_ACTIVATIONS, /* these two between stages */
    MOE_TRANSFER_ACTIVATION_GRADIENTS,
} moe_transfer_kind;

typedef struct {
    moe_device_kind device;
    moe_transport_kind transport;
    moe_path path; /* only steers: moe_exchange_routes tells what was taken */
    moe_kernel_class kernel_class;
    moe_mesh mesh;
} moe_rank_options;

typedef struct {
    moe_world *world; /* the caller's */
    moe_device *device;
    moe_backend *backend;
    moe_timeline *timeline;
    moe_exchange *exchange;
} moe_rank;

/* Collective; all ranks fail alike. AUTO is a GPU if every rank sees one. A host's ranks take its GPUs in
 * turn, NVLink partners first; in a borrowed world, each keeps its current one. moe_rank_close may follow a
 * failure. */
moe_status moe_rank_open(moe_rank *rank, moe_world *world, moe_rank_options options);
void moe_rank_close(moe_rank *rank);

/* This rank's even share of what is free in the memory that it draws on. Collective. No rank should allocate
 * until all have returned. */
moe_status moe_rank_free_bytes(const moe_rank *rank, size_t *bytes);

/* The label of a transfer; `layer` is -1 for none. */
moe_label moe_transfer_label(moe_transfer_kind kind, int layer);

/* That of one chunk of a phase; `chunk` counts from 0, and the name from 1. */
moe_label moe_chunk_label(moe_transfer_kind phase, int layer, int chunk);

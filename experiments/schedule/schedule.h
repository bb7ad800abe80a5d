/* A step is a list of operations for each stage, which all of that stage's ranks run in order. The trainer
 * runs the list, and the simulator prices it and adds up its bytes.
 *
 * The lists start all transfers in one global order. So they run to their end even if each start holds up its
 * rank until the transfer is over, which is the worst that unbuffered sends, streams and host waits can do.
 */
#pragma once

#include "experiments/schedule/layout.h"

/* A transfer that an operation starts is in the teams' channel, unless it names another. */
typedef enum {
    /* Forward, for one micro-batch. */
    MOE_OP_BEGIN_FORWARD, /* takes the batch; embeds it, or takes the residual that was received */
    MOE_OP_ATTENTION,     /* with a block's two norms */
    MOE_OP_ROUTE,         /* then the host waits for the group's counts */
    MOE_OP_DISPATCH,      /* packs, and starts the dispatch */
    MOE_OP_EXPERTS,       /* finishes that, computes, and starts the combine */
    MOE_OP_COMBINE,       /* runs the shared experts, finishes that, and adds up */
    MOE_OP_END_FORWARD,   /* the final norm, or the residual made ready to send */
    MOE_OP_STATISTICS,    /* starts summing the routers' over the stage */
    MOE_OP_HEAD,          /* the classifier: forward, and in training all of backward */

    /* Backward, which gives the gradients of inputs, and of the small tensors. */
    MOE_OP_BEGIN_BACKWARD,   /* finishes the statistics; the final norm, or the gradient that was received */
    MOE_OP_RECOMPUTE,        /* a block, as far as its experts */
    MOE_OP_COMBINE_BACKWARD, /* makes rows again that were not saved; packs, and starts towards the experts */
    MOE_OP_EXPERTS_BACKWARD, /* finishes that, computes, and starts the way back */
    MOE_OP_DISPATCH_BACKWARD,  /* the shared experts; finishes that, adds up, and runs the router backward */
    MOE_OP_ATTENTION_BACKWARD, /* with the two norms */
    MOE_OP_END_BACKWARD,       /* the embedding's gradient, or the residual's made ready to send */

    /* The gradients of the large matrices, for which no other rank waits. */
    MOE_OP_EXPERT_WEIGHTS,
    MOE_OP_ATTENTION_WEIGHTS,

    /* A micro-batch's send or receive, in the operation's channel between stages. */
    MOE_OP_START,
    MOE_OP_FINISH,

    /* Once a step. The first three are for the buckets of a layer, or of -1: the embedding and the gains. */
    MOE_OP_GATHER,          /* starts gathering the weights that the last step made */
    MOE_OP_AWAIT_WEIGHTS,   /* finishes that */
    MOE_OP_REDUCE,          /* starts summing the gradients */
    MOE_OP_AWAIT_GRADIENTS, /* finishes all such sums */
    MOE_OP_CLEAR,  /* zeroes the gradients, in a stage that puts some off; all micro-batches then add */
    MOE_OP_UPDATE, /* sums the loss and the gradient's norm over all ranks, and runs the optimiser */
    MOE_OP_KINDS
} moe_operation_kind;

typedef struct {
    uint8_t kind;    /* a moe_operation_kind */
    uint8_t channel; /* a moe_channel */
    int16_t layer;   /* in the model; -1 for none */
    int micro_batch; /* -1 for none */
} moe_operation;

typedef struct {
    moe_operation *operations;
    int count;
} moe_schedule;

moe_schedule moe_schedule_build(const moe_schedule_shape *shape, int stage);
void moe_schedule_destroy(moe_schedule *schedule);

/* How many micro-batches a stage has in each state at once. Micro-batch m takes place m % count of each. */
typedef struct {
    int running;    /* within forward or backward; in the last stage, also between the two */
    int saved;      /* from the start of forward to the last weight gradient */
    int put_off;    /* from the start of backward to the same; 0 if the stage puts none off */
    int in_transit; /* in each channel between stages, from a start or an end of a pass to their last use */
} moe_stage_room;

moe_stage_room moe_schedule_room(const moe_schedule_shape *shape, int stage);

/* How a model and its steps are spread over ranks. */
#pragma once

#include "runtime/ranks/mesh.h"

#include <stdbool.h>

enum {
    MOE_MOST_IN_FLIGHT = 8,
    MOE_MOST_SLACK = 8,
    MOE_MOST_MICRO_BATCHES = 1 << 16, /* of a step; each leaves its routers' statistics in host memory */
};

typedef struct {
    moe_mesh mesh;
    int first_layers[MOE_MAX_RANKS + 1]; /* of each stage, which has at least one; then the end of the last */
    int in_flight; /* the micro-batches of a bundle, which take turns at each exchange */
    /* Buys a smaller bubble with memory. At 0 the order is plain one-forward-one-backward. Each odd step has
     * a stage put off its weight gradients by one more bundle than the stage before it does. Each even step
     * has it run one more forward ahead of the stage after it. */
    int slack;
} moe_layout;

/* The layers split evenly, one micro-batch at a time, and no slack. */
moe_layout moe_layout_of(moe_mesh mesh, int layers);

typedef struct {
    int first_layer, end_layer;
    bool is_first, is_last; /* it has the embedding; the classifier */
} moe_stage;

moe_stage moe_layout_stage(const moe_layout *layout, int stage);

static inline int moe_stage_layers(moe_stage stage)
{
    return stage.end_layer - stage.first_layer;
}

/* For a channel between stages. */
static inline bool moe_stage_has_channel(moe_stage stage, moe_channel channel)
{
    return channel == MOE_FROM_PREVIOUS || channel == MOE_TO_PREVIOUS ? !stage.is_first : !stage.is_last;
}

/* All that the order of a step follows from. */
typedef struct {
    moe_layout layout;
    int micro_batches;
    bool is_training; /* otherwise there is only forward, and the head */
    bool recompute;   /* weight gradients can then not be put off */
} moe_schedule_shape;

/* A step's batch is cut into micro-batches of `sequences` for each rank of a stage. The last may be short. */
int moe_count_micro_batches(const moe_layout *layout, int batch, int sequences);

typedef struct {
    int first, count; /* a rank's, within the batch; the same for all ranks of a pipeline */
    int of_all;       /* over the ranks of a stage */
} moe_sequences;

moe_sequences moe_micro_batch_sequences(const moe_layout *layout, int batch, int sequences, int micro_batch,
                                        int rank);

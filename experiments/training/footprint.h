/* What a training run will take of each card and of the wire, worked out with no device and no data. */
#pragma once

#include "experiments/model/model.h"

typedef struct {
    moe_model_options model; /* `sequences` is the micro-batch */
    moe_device_kind device;  /* not AUTO */
    int ranks, expert_ranks;
    int batch;
} moe_run_shape;

/* Of the fullest rank. */
typedef struct {
    moe_model_memory model;
    size_t fixed_bytes;   /* the back end's; the transports keep nothing in device memory themselves */
    size_t peak_bytes;    /* those two: what a run reports as its peak */
    size_t assumed_bytes; /* for CUDA's context, the libraries' kernels and NCCL's buffers; not measured */
    size_t needed_bytes;  /* the last two: what a card must have */
} moe_footprint;

moe_status moe_footprint_of(const moe_run_shape *run, moe_footprint *footprint);

/* The largest micro-batch, up to `most`, that needs no more than `card_bytes`; 0 if none does. */
int moe_footprint_largest_micro_batch(const moe_run_shape *run, int most, size_t card_bytes);

/* What all ranks send in a step. The tokens' part takes every token to choose its experts at random, and is
 * what /comm/bytes counts; the rest is exact, and is what /comm/allreduce_bytes counts. */
typedef struct {
    double token_bytes;
    moe_model_traffic model;
} moe_step_traffic;

moe_status moe_step_traffic_of(const moe_run_shape *run, moe_step_traffic *traffic);

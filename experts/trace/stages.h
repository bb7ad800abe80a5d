/* What a trace's root attributes say of how its run is laid out. */
#pragma once

#include "runtime/hdf5/file.h"
#include "runtime/ranks/mesh.h"

/* As run, never auto. All zero for a writer that has no stages and no micro-batches. */
typedef struct {
    moe_mesh mesh;
    int32_t stage_layers[MOE_MAX_RANKS];
    int32_t in_flight, slack, micro_batch;
} moe_trace_stages;

moe_status moe_trace_stages_write(moe_hdf5_file *file, const moe_trace_stages *stages);

/* Gives all zero for a trace that has none of it. The caller checks that the numbers make sense. */
moe_status moe_trace_stages_read(moe_hdf5_file *file, moe_trace_stages *stages);

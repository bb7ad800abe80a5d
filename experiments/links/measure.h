/* The measurements of a profile. Each is collective, on a rank whose group is all the ranks. */
#pragma once

#include "experiments/formats/profile_figures.h"
#include "experiments/links/replay.h"

typedef struct {
    int64_t min_bytes, max_bytes;
    const moe_replay *replay;  /* or NULL */
    void (*on_progress)(void); /* or NULL */
} moe_measure_options;

/* Fills in all but the profile's outcome. Needs two ranks or more. */
moe_status moe_measure_path(moe_rank *rank, const moe_measure_options *options, moe_path_profile *profile);

/* Only checks a few transfers, small and large. */
moe_status moe_check_path(moe_rank *rank);

/* Of ranks that share a GPU, the first takes part. */
moe_status moe_measure_copies(moe_rank *rank, const moe_measure_options *options, moe_host_copies *copies);

/* A sweep's runs gathered into points, each with its results over the seeds that finished. */
#pragma once

#include "experiments/formats/sweep_file.h"
#include "experiments/report/contents.h"

typedef enum {
    MOE_MEASURE_LOSS,
    MOE_MEASURE_SPEED,
    MOE_MEASURE_IMBALANCE,
    MOE_MEASURE_PARAMETERS,
    MOE_MEASURE_ACTIVE_PARAMETERS,
    MOE_MEASURES
} moe_measure;

typedef struct {
    const char *name;
    const char **values; /* of each varied option, as the sweep was given them */
    const moe_sweep_run *runs;
    int run_count, statuses[MOE_SWEEP_STATUSES];
    bool shared_gpu;                  /* it then has no speed */
    moe_point measures[MOE_MEASURES]; /* the mean, the lowest and the highest; NaN if no run has it */
} moe_sweep_point;

typedef struct {
    const moe_sweep *sweep;
    moe_sweep_point *items;
    int count;
} moe_sweep_points;

moe_sweep_points moe_gather_points(moe_contents *contents, const moe_sweep *sweep);

/* Loss, speed and imbalance against each varied option. */
void moe_add_sweep_figures(moe_contents *contents, moe_sweep_points points);

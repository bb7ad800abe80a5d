/* The checkpoint's file. */
#pragma once

#include <stdint.h>

/* Where a run stands. */
typedef struct {
    int64_t step;          /* the steps done */
    int64_t data_position; /* the sequences drawn */
    uint64_t data_fingerprint;
    double best_val_loss;
    const char *options; /* the text of config.ini */
} moe_run_state;

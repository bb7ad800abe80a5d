/* What a trace records of all that its run depends on, so that unlike runs and steps can be told apart. */
#pragma once

#include "runtime/hdf5/file.h"

typedef enum {
    MOE_INPUT_DATA, /* all the tokens, and their split */
    MOE_INPUT_HELD_OUT,
    MOE_INPUT_TOKENIZER,
    MOE_INPUT_INIT, /* the weights that the run started from */
    MOE_INPUTS
} moe_input_kind;

/* A fingerprint is 0 if the run has no such input, or has not recorded it. */
typedef struct {
    uint64_t fingerprints[MOE_INPUTS];
} moe_run_inputs;

/* Their names in files: "data_fingerprint". */
extern const char *const moe_input_keys[MOE_INPUTS];

/* What a stretch of steps ran with. */
typedef struct {
    int64_t first_step;
    char *config;  /* the text of config.ini */
    char *machine; /* each rank's device, the transport, the path and the layout, in words */
} moe_trace_stretch;

/* It owns its texts. All zero is empty. */
typedef struct {
    moe_run_inputs inputs;
    moe_trace_stretch *stretches; /* in order */
    int stretch_count;
} moe_trace_identity;

/* A trace that lists no stretches has one, from `known_step` on, as its root attributes describe it. */
moe_status moe_trace_identity_read(moe_hdf5_file *file, int64_t known_step, moe_trace_identity *identity);

/* Into a new trace whose root attributes are written: the `earlier` stretches that begin before `first_step`,
 * and then what those attributes describe, if that differs. */
moe_status moe_trace_identity_write(moe_hdf5_file *file, const moe_run_inputs *inputs,
                                    const moe_trace_identity *earlier, int64_t first_step);

void moe_trace_identity_free(moe_trace_identity *identity);

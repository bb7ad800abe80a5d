/* The trained model that a command's MODEL argument names. */
#pragma once

#include "experiments/commands/command.h"
#include "experiments/training/checkpoint.h"

typedef struct {
    moe_checkpoint *checkpoint;
    moe_model_config config;  /* as stored; the command may change its context before loading */
    bool reads_text;          /* its ids are bytes */
    moe_tokenizer *tokenizer; /* its own or --tokenizer, or NULL */
    moe_model *model;
} moe_trained;

/* Both are collective, and their failures are agreed. Opening reads no tensor; loading opens the rank. */
moe_status moe_trained_open(moe_session *session, moe_trained *trained);
moe_status moe_trained_load(moe_session *session, moe_trained *trained, moe_model_use use, int sequences);

/* Follows moe_trained_open, whatever happens. `status` is the command's. */
void moe_trained_close(const moe_session *session, moe_trained *trained, moe_status status);

/* The fewest of this host's GPUs that hold the model for generation; 1 on the CPU, or when in doubt. It needs
 * no world. */
int moe_trained_fewest_ranks(const moe_options *options);

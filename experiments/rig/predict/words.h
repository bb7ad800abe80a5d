/* Phrases that the text, the JSON and the report of a prediction share. */
#pragma once

#include "experiments/rig/predict/answer.h"
#include "experiments/support/units.h"

/* What to add to the subject's `train` command. The caller frees it. */
char *moe_train_flags(const moe_subject *subject, const moe_model_options *model);

const char *moe_gradient_wire_name(moe_gradient_wire wire);

/* "4 GPUs" or "1 CPU rank". */
moe_words moe_ranks_words(const moe_workload *work, int ranks);

moe_words moe_hours_words(double hours);

typedef struct {
    char text[128];
} moe_phrase;

/* "3 stages", "groups of 2", "4 stages with groups of 2". */
moe_phrase moe_mesh_phrase(const moe_mesh *mesh);

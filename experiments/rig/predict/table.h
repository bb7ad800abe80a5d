/* The step of each layout that was asked for, as `train` would run it given only its stages and groups. */
#pragma once

#include "experiments/rig/predict/prediction.h"
#include "experiments/rig/predict/question.h"

typedef struct {
    moe_prediction step;
    bool was_lowered; /* its micro-batch, which the card would not hold */
    bool is_best;     /* of those that fit, on its link, ranks and batch */
} moe_row;

typedef struct {
    moe_row *rows; /* by batch, ranks, mesh, wire and link; the caller frees them, even after a failure */
    int count;
} moe_table;

moe_status moe_fill_table(const moe_question *question, moe_table *table);

/* The fastest that fits at a batch; `link` may be NULL and `ranks` 0, for any. NULL if none fits. */
const moe_row *moe_fastest_row(const moe_table *table, int batch, const moe_link *link, int ranks);

/* The subject's model on a mesh, before `train` chooses what is open. */
moe_status moe_model_on(const moe_question *question, moe_mesh mesh, int batch, moe_model_options *model);

/* Steps through the wires and overlaps that bear on a model's mesh, from an `index` of 0. */
bool moe_set_wire(moe_model_options *model, const moe_number_list *wires, const moe_number_list *overlaps,
                  int index);

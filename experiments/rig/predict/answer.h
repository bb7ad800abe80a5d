/* All that `moerig predict` works out, which a report may show too. */
#pragma once

#include "experiments/rig/predict/advice.h"
#include "experiments/rig/predict/baseline.h"

/* Its parts point at each other, so it stays where it is made. */
typedef struct {
    moe_question question;
    moe_baseline baseline;
    moe_table table;
    moe_advice advice;
} moe_answer;

/* Predicts `run` on `links`, as predict's other options ask. `run` is NULL for the model of those options.
 * moe_answer_free follows, even after a failure. */
moe_status moe_predict(const moe_options *options, const char *run, const moe_strings *links,
                       moe_answer *answer);
void moe_answer_free(moe_answer *answer);

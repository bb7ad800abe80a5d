/* An answer of `moerig predict`, in words and as a table. */
#pragma once

#include "experiments/rig/predict/answer.h"

#include <stdio.h>

/* What it rests on, the table, the advice and the verdict. */
void moe_print_prediction(FILE *stream, const moe_answer *answer);

/* What that, or one of its parts, writes. The caller frees it. */
char *moe_prediction_text(const moe_answer *answer, void (*write)(FILE *, const moe_answer *));

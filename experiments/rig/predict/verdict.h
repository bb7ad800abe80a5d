/* What an answer comes to, by the advised flags: whether the model fits, and what links and cards are worth.
 */
#pragma once

#include "experiments/rig/predict/answer.h"

#include <stdio.h>

/* A line for a model that does not fit on one card, and one for each batch. */
void moe_write_verdict(FILE *stream, const moe_answer *answer);

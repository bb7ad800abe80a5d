/* What an answer rests on. Each writes a fact to a line, indented. */
#pragma once

#include "experiments/rig/predict/answer.h"

#include <stdio.h>

void moe_write_measured(FILE *stream, const moe_answer *answer);
void moe_write_assumed(FILE *stream, const moe_answer *answer);

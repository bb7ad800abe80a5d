/* A run of a corpus's tokens to evaluate on. Every token but the first is a target, once. */
#pragma once

#include "experiments/data/corpus.h"

typedef struct {
    moe_corpus *corpus;
    int64_t first, tokens;
} moe_token_span;

/* How many consecutive windows of `context` cover its tokens - 1 targets. The last may be partial. */
int64_t moe_token_span_windows(moe_token_span span, int context);

/* Fills inputs[context] and targets[context]. Past the span's end, inputs are 0 and targets -1. */
moe_status moe_token_span_read_window(moe_token_span span, int context, int64_t window, int32_t *inputs,
                                      int32_t *targets);

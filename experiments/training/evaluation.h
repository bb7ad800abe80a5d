/* A model's loss over a run of tokens, in consecutive windows of its context. */
#pragma once

#include "experiments/model/model.h"

typedef struct {
    /* Gives `count` tokens from number `first` on, where first + count <= `tokens`. */
    moe_status (*read)(void *source, int64_t first, int64_t count, int32_t *tokens);
    void *source;
    int64_t tokens; /* at least 2; all but the first are predicted, once each */

    /* If not NULL, gets on every rank the experts of the first `sample_tokens` tokens, as
     * [layers, sample_tokens, top_k]. They are fewer than `tokens`. */
    int32_t *sample;
    int sample_tokens;
} moe_evaluation;

typedef struct {
    double loss;    /* in nats a token */
    int64_t tokens; /* predicted */
} moe_evaluation_result;

/* The model is one for evaluation or training. The result is the same on every rank and, but for rounding, on
 * any number of them. Collective; if one rank cannot read its tokens, all fail alike. */
moe_status moe_evaluate(moe_model *model, const moe_evaluation *evaluation, moe_evaluation_result *result);

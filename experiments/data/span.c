#include "experiments/data/span.h"

int64_t moe_token_span_windows(moe_token_span span, int context)
{
    return (span.tokens - 1 + context - 1) / context;
}

moe_status moe_token_span_read_window(moe_token_span span, int context, int64_t window, int32_t *inputs,
                                      int32_t *targets)
{
    const int64_t start = window * context;
    const int64_t left = span.tokens - 1 - start;
    const int count = left < 0 ? 0 : (int)(left < context ? left : context);
    if (count > 0) {
        MOE_TRY(moe_corpus_read(span.corpus, span.first + start, count, inputs));
        MOE_TRY(moe_corpus_read(span.corpus, span.first + start + 1, count, targets));
    }
    for (int i = count; i < context; i++) {
        inputs[i] = 0;
        targets[i] = -1;
    }
    return MOE_OK;
}

/* Writes a model as a folder that transformers loads with no custom code. It needs no device, and holds one
 * piece of one tensor at a time. */
#pragma once

#include "experiments/formats/checkpoint_file.h"
#include "experiments/hugging_face/config.h"

typedef struct {
    const char *out;
    bool replaces; /* a model in `out`; files that are no part of one are always left alone */
    moe_hf_config config;
    moe_float_type type;
    int64_t shard_bytes;

    moe_status (*read_piece)(void *source, const moe_tensor *tensor, moe_piece piece, float *values);
    void *source;

    /* Adds the tokenizer's files, as moe_hf_write_text does. */
    moe_status (*write_tokenizer)(void *source, const char *out, moe_strings *names);
} moe_hf_export;

typedef struct {
    int64_t parameters, weight_bytes;
    int shards;
} moe_hf_export_result;

/* Every file is written as a draft, and only then are they renamed, config.json last. So a failure leaves
 * what was in `out`, and a kill never leaves a mixture that loads. */
moe_status moe_hf_export_model(const moe_hf_export *request, moe_hf_export_result *result);

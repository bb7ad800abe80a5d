/* A Hugging Face config.json, of transformers 4 or 5, to and from a model's config. */
#pragma once

#include "experiments/hugging_face/family.h"

#define MOE_HF_CONFIG "config.json"
#define MOE_HF_GENERATION_CONFIG "generation_config.json"

enum { MOE_HF_MOST_END_TOKENS = 16 };

/* Each is -1 for none. */
typedef struct {
    int32_t begin, pad;
    int32_t ends[MOE_HF_MOST_END_TOKENS];
    int end_count;
} moe_hf_special_tokens;

typedef struct {
    const moe_hf_family *family;
    /* Its context is the longest that the model takes. A dense model is one of a single expert. */
    moe_model_config model;
    int window; /* a sliding one, which spans that context but bars a longer one; 0 for none */
    moe_hf_special_tokens tokens;
} moe_hf_config;

/* Reads a folder's config.json. Every key is implemented, is known to change nothing that the model computes,
 * or is refused by name. */
moe_status moe_hf_config_read(const char *folder, moe_hf_config *config);

/* Those of config.json, but for the ends of a text, on which generation_config.json has the last word. */
moe_status moe_hf_read_special_tokens(const char *folder, moe_hf_special_tokens *tokens);

/* config.json's text, which the caller frees. */
moe_status moe_hf_config_write(const moe_hf_config *config, moe_float_type type, char **text);

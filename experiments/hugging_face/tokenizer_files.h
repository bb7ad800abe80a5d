/* The files that go with a model's weights: its tokenizer, chat template and settings for generation.
 * Writers make drafts (see runtime/durable.h) in `out`, and add each file's name to `names` before beginning
 * it. */
#pragma once

#include "experiments/formats/words.h"

/* NULL ends the list. */
extern const char *const moe_hf_tokenizer_files[];

moe_status moe_hf_write_text(const char *out, const char *name, const char *text, moe_strings *names);

/* Copies those of the files that `folder` holds. */
moe_status moe_hf_copy_tokenizer(const char *folder, const char *out, moe_strings *names);

/* A tokenizer whose ids are the text's bytes. */
moe_status moe_hf_write_byte_tokenizer(const char *out, moe_strings *names);

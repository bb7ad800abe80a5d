#include "experiments/hugging_face/tokenizer_files.h"

#include "experiments/formats/model_files.h"
#include "runtime/durable.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const char *const moe_hf_tokenizer_files[] = {"tokenizer.json",
                                              "tokenizer_config.json",
                                              "special_tokens_map.json",
                                              "added_tokens.json",
                                              "vocab.json",
                                              "merges.txt",
                                              "tokenizer.model",
                                              "chat_template.jinja",
                                              "generation_config.json",
                                              NULL};

/* The generic class takes tokenizer.json as it is, where a family's own would add its special tokens. */
static const char plain_config[] = "{\n"
                                   "  \"tokenizer_class\": \"PreTrainedTokenizerFast\",\n"
                                   "  \"clean_up_tokenization_spaces\": false,\n"
                                   "  \"model_input_names\": [\"input_ids\", \"attention_mask\"]\n"
                                   "}\n";

static moe_status write_bytes(const char *out, const char *name, const char *data, size_t bytes,
                              moe_strings *names)
{
    char path[PATH_MAX], draft[PATH_MAX];
    MOE_TRY(moe_join_path(out, name, path));
    MOE_TRY(moe_draft_path(path, draft));
    MOE_TRY(moe_strings_add(names, name));
    FILE *file = fopen(draft, "wbe");
    const bool is_written = file && fwrite(data, 1, bytes, file) == bytes;
    if (!file || fclose(file) != 0 || !is_written)
        return MOE_FAIL("cannot write %s: %s", path, strerror(errno));
    return MOE_OK;
}

moe_status moe_hf_write_text(const char *out, const char *name, const char *text, moe_strings *names)
{
    return write_bytes(out, name, text, strlen(text), names);
}

static moe_status copy_file(const char *folder, const char *name, const char *out, moe_strings *names)
{
    char path[PATH_MAX];
    int file = -1;
    int64_t bytes = 0;
    MOE_TRY(moe_join_path(folder, name, path));
    MOE_TRY(moe_model_file_open(path, &file, &bytes));
    char *data = malloc(bytes + 1);
    moe_status status =
        data ? moe_model_file_read(file, path, 0, data, bytes) : MOE_FAIL("out of host memory for %s", path);
    if (status == MOE_OK)
        status = write_bytes(out, name, data, bytes, names);
    free(data);
    close(file);
    return status;
}

moe_status moe_hf_copy_tokenizer(const char *folder, const char *out, moe_strings *names)
{
    for (const char *const *name = moe_hf_tokenizer_files; *name; name++)
        if (moe_folder_holds(folder, *name))
            MOE_TRY(copy_file(folder, *name, out, names));
    return MOE_OK;
}

/* Byte-level BPE spells a byte as its Latin-1 character if that is visible, and the others in turn from
 * U+0100. */
static json_t *byte_vocabulary(void)
{
    json_t *vocab = json_object();
    int failures = 0;
    for (int byte = 0, next_spare = 0x100; byte < 0x100; byte++) {
        const bool is_visible = (byte > ' ' && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
        const int code = is_visible ? byte : next_spare++;
        const char one[] = {(char)code, '\0'};
        const char two[] = {(char)(0xc0 | code >> 6), (char)(0x80 | (code & 0x3f)), '\0'};
        failures += json_object_set_new(vocab, code < 0x80 ? one : two, json_integer(byte)) != 0;
    }
    if (!failures)
        return vocab;
    json_decref(vocab);
    return NULL;
}

moe_status moe_hf_write_byte_tokenizer(const char *out, moe_strings *names)
{
    json_t *bytes = json_pack("{ss sb sb sb}", "type", "ByteLevel", "add_prefix_space", false, "trim_offsets",
                              false, "use_regex", false);
    json_t *tokenizer = json_pack("{ss s[] sn sO sn sO s{ss so s[]}}", "version", "1.0", "added_tokens",
                                  "normalizer", "pre_tokenizer", bytes, "post_processor", "decoder", bytes,
                                  "model", "type", "BPE", "vocab", byte_vocabulary(), "merges");
    char *text = json_dumps(tokenizer, JSON_INDENT(2));
    json_decref(tokenizer);
    json_decref(bytes);
    const moe_status status = text ? moe_hf_write_text(out, "tokenizer.json", text, names)
                                   : MOE_FAIL("out of host memory for the tokenizer");
    free(text);
    MOE_TRY(status);
    return moe_hf_write_text(out, "tokenizer_config.json", plain_config, names);
}

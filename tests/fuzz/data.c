/* Parts: a file's ending, and its contents. A .bin file is read as tokens, and any other is tokenized as text
 * or JSON Lines. After a "+", the contents repeat until they fill several of the reader's pieces. */
#include "experiments/data/corpus.h"
#include "experiments/data/token_stream.h"
#include "experiments/formats/json_peek.h"
#include "experiments/formats/json_spelling.h"
#include "experiments/formats/json_text.h"
#include "kernels/random.h"
#include "tests/fuzz/targets.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { REPEATED_BYTES = 3 * MOE_HEAD_BYTES };

static const char TOKENIZER[] =
    "{\"normalizer\": {\"type\": \"NFC\"}, \"pre_tokenizer\": {\"type\": \"ByteLevel\"},"
    "\"added_tokens\": [{\"id\": 5, \"content\": \"<|endoftext|>\"}],"
    "\"model\": {\"vocab\": {\"a\": 0, \"b\": 1, \"ab\": 2, \"\u0120\": 3, \"t\": 4}, \"merges\": [\"a "
    "b\"]}}";

static moe_status read_tokens(const moe_strings *files)
{
    moe_corpus *corpus = NULL;
    MOE_TRY(moe_corpus_open(files, NULL, &corpus));
    const moe_corpus_facts *facts = moe_corpus_facts_of(corpus);
    int32_t *tokens = malloc(facts->tokens * sizeof *tokens);
    PROMISE(tokens);
    const moe_status status = moe_corpus_read(corpus, 0, (int)facts->tokens, tokens);
    for (int64_t i = 0; status == MOE_OK && i < facts->tokens; i++)
        PROMISE(tokens[i] >= 0 && tokens[i] <= facts->largest_id);
    free(tokens);
    moe_corpus_close(corpus);
    return status;
}

static moe_status go_on(void *listener, const moe_stream_tally *tally)
{
    (void)listener, (void)tally;
    return MOE_OK;
}

/* `*ids` is a hash of them. */
static moe_status tokenize(const moe_strings *files, size_t piece_bytes, uint64_t *ids)
{
    static moe_tokenizer *tokenizer;
    PROMISE(tokenizer || moe_tokenizer_read(TOKENIZER, "tokenizer", &tokenizer) == MOE_OK);
    const moe_token_stream stream = {
        .tokenizer = tokenizer, .files = files, .threads = 1, .piece_bytes = piece_bytes, .notify = go_on};
    moe_token_file out = moe_token_file_begin(memfd_create("tokens", MFD_CLOEXEC), "tokens",
                                              moe_tokenizer_vocab(tokenizer), false);
    moe_stream_tally tally;
    const moe_status status = moe_stream_tokens(&stream, &out, &tally);
    for (uint64_t words[512] = {0}; read(out.descriptor, words, sizeof words) > 0;)
        for (size_t i = 0; i < sizeof words / sizeof *words; i++)
            *ids = moe_random(*ids, words[i]);
    close(out.descriptor);
    return status;
}

static moe_status tokenize_whole_and_in_pieces(const moe_strings *files)
{
    uint64_t whole = 0, in_pieces = 0;
    const moe_status status = tokenize(files, MOE_HEAD_BYTES, &in_pieces);
    PROMISE(status != MOE_OK || (tokenize(files, 0, &whole) == MOE_OK && whole == in_pieces));
    return status;
}

/* The product peeks only at huge lines. Here any is peeked at, in small sips, and held to Jansson's reading.
 */
static void peek_at_line(const char *line, size_t bytes)
{
    char *copy = malloc(bytes + 1), *peeked = malloc(bytes + MOE_CHARACTER_BYTES + 1);
    PROMISE(copy && peeked);
    moe_json_peek peek;
    const bool is_found = moe_json_peek_at(line, bytes, "text", &peek);
    size_t length = 0;
    for (size_t sip = is_found; sip > 0; length += sip)
        sip = moe_json_peek_read(&peek, peeked + length, MOE_CHARACTER_BYTES + 1);

    const moe_json_source source = {.name = "line", .fix = "", .flags = JSON_ALLOW_NUL};
    json_t *record = NULL, *text = NULL;
    if (moe_json_parse(memcpy(copy, line, bytes), bytes, source, &record) == MOE_OK &&
        moe_json_find_member(record, "text", &text) == MOE_OK && json_is_string(text))
        PROMISE(is_found && length == json_string_length(text) &&
                memcmp(peeked, json_string_value(text), length) == 0);
    json_decref(record);
    free(copy);
    free(peeked);
}

static void peek_at_lines(fuzz_input input)
{
    for (const char *line = input.bytes, *end = line + input.length, *next; line < end; line = next) {
        next = memchr(line, '\n', end - line);
        next = next ? next + 1 : end;
        peek_at_line(line, next - line);
    }
}

static void write_repeated(const char *name, fuzz_input contents)
{
    const size_t length = (REPEATED_BYTES / contents.length + 1) * contents.length;
    char *bytes = malloc(length);
    PROMISE(bytes);
    for (size_t at = 0; at < length; at += contents.length)
        memcpy(bytes + at, contents.bytes, contents.length);
    fuzz_write(name, (fuzz_input){bytes, length});
    free(bytes);
}

moe_status fuzz_data(fuzz_input input)
{
    char *ending = fuzz_text(fuzz_next_part(&input));
    char *name = strstr(ending, "bin") ? "data.bin" : strstr(ending, "jsonl") ? "data.jsonl" : "data.txt";
    if (ending[0] == '+' && input.length > 0)
        write_repeated(name, input);
    else
        fuzz_write(name, input);
    free(ending);
    peek_at_lines(input);
    const moe_strings files = {.items = &name, .count = 1};
    MOE_TRY(read_tokens(&files));
    return moe_is_token_path(name) ? MOE_OK : tokenize_whole_and_in_pieces(&files);
}

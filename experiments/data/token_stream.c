/* In rounds: one thread reads some pieces, all encode them, and one writes their ids in order. */
#include "experiments/data/token_stream.h"

#include "experiments/formats/encoding.h"
#include "experiments/formats/json_peek.h"
#include "experiments/formats/json_spelling.h"
#include "experiments/formats/json_text.h"

#include <ctype.h>
#include <inttypes.h>
#include <omp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

enum { MOST_THREADS = 32, PIECES_A_THREAD = 4, NO_SEPARATOR = -1, UNKNOWN_SEPARATOR = -2 };

/* A round takes no more pieces once it holds this much, as it may if they are huge lines. */
enum { ROUND_BYTES = 32 << 20 };

typedef struct {
    moe_text_piece piece;
    moe_ids ids; /* with a separator before each document */
    int64_t documents;
    moe_status status;
    char message[MOE_MESSAGE_BYTES];
} task;

typedef struct {
    const moe_token_stream *stream;
    const char *field;
    int32_t separator;
    int threads;
    moe_encoder *encoders[MOST_THREADS];
    moe_text_reader reader;
    task tasks[MOST_THREADS * PIECES_A_THREAD];
} job;

static moe_status choose_separator(job *work)
{
    const char *name = work->stream->end_of_text;
    if (name && strcmp(name, MOE_NO_END_OF_TEXT) == 0) {
        work->separator = NO_SEPARATOR;
        return MOE_OK;
    }
    const int32_t id = moe_tokenizer_end_of_text(work->stream->tokenizer, name);
    if (name && id < 0)
        return MOE_REFUSE("end-of-text is '%s', but the tokenizer has no such token; give one of its "
                          "added_tokens, or none",
                          name);
    work->separator = id < 0 ? UNKNOWN_SEPARATOR : id;
    return MOE_OK;
}

static moe_status begin_document(const job *work, task *part)
{
    part->documents++;
    return moe_ids_add(&part->ids, &work->separator, work->separator >= 0);
}

/* Parsing a huge line takes seconds, so its text is held to the limit on words before that. */
static moe_status check_words(const job *work, const char *line, size_t bytes)
{
    const size_t most = (size_t)MOE_LONGEST_WORD_MIB << 20, room = most + 2 * (size_t)MOE_CHARACTER_BYTES;
    moe_json_peek peek;
    if (bytes <= most || !moe_json_peek_at(line, bytes, work->field, &peek))
        return MOE_OK;
    char *window = malloc(room); /* it begins where a word does */
    if (!window)
        return MOE_FAIL("out of memory");
    size_t held = 0, searched = 0, passed = 1;
    while (passed > 0 && (held += moe_json_peek_read(&peek, window + held, room - held)) > most) {
        passed = moe_last_word_end(work->stream->tokenizer, window, held, searched, most);
        searched = most - passed;
        held -= passed;
        memmove(window, window + passed, held);
    }
    free(window);
    return passed > 0 ? MOE_OK : MOE_REFUSE("the text " MOE_HAS_ENDLESS_WORD, MOE_LONGEST_WORD_MIB);
}

static moe_status encode_record(const job *work, moe_encoder *encoder, task *part, json_t *record)
{
    json_t *text = NULL;
    MOE_TRY(moe_json_find_member(record, work->field, &text));
    if (!json_is_string(text))
        return MOE_REFUSE(
            "the line has no string named \"%s\"; give --field the name of the one with the text",
            work->field);
    if (json_string_length(text) == 0)
        return MOE_OK;
    MOE_TRY(begin_document(work, part));
    return moe_encode(encoder, json_string_value(text), json_string_length(text), &part->ids);
}

static moe_status encode_line(const job *work, moe_encoder *encoder, task *part, int64_t number, char *line,
                              size_t bytes)
{
    const size_t marks = moe_mark_bytes(line, bytes); /* in any line, if files were joined */
    while (bytes > marks && isspace((unsigned char)line[bytes - 1]))
        bytes--;
    if (bytes == marks || line[marks] == '#' || (bytes - marks >= 2 && memcmp(line + marks, "//", 2) == 0))
        return MOE_OK;
    const moe_json_source source = {.name = part->piece.name,
                                    .first_line = number,
                                    .fix = "each line must be one whole object, so mend or remove it",
                                    .flags = JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL,
                                    .ignores_numbers = true};
    json_t *record = NULL;
    moe_status status = check_words(work, line, bytes);
    if (status == MOE_OK) {
        MOE_TRY(moe_json_parse(line + marks, bytes - marks, source, &record));
        status = encode_record(work, encoder, part, record);
    }
    json_decref(record);
    if (status != MOE_OK)
        moe_set_error("%s:%" PRId64 ": %s", source.name, number, moe_error_message());
    return status;
}

static moe_status encode_lines(const job *work, moe_encoder *encoder, task *part)
{
    const moe_text_piece *piece = &part->piece;
    int64_t line = piece->first_line;
    for (size_t at = 0; at < piece->bytes; line++) {
        const char *end = memchr(piece->text + at, '\n', piece->bytes - at);
        const size_t bytes = end ? (size_t)(end - piece->text) - at : piece->bytes - at;
        MOE_TRY(encode_line(work, encoder, part, line, piece->text + at, bytes));
        at += bytes + 1;
    }
    return MOE_OK;
}

static moe_status encode_piece(const job *work, moe_encoder *encoder, task *part)
{
    if (part->piece.is_json_lines)
        return encode_lines(work, encoder, part);
    if (part->piece.begins_file)
        MOE_TRY(begin_document(work, part));
    const moe_status status = moe_encode(encoder, part->piece.text, part->piece.bytes, &part->ids);
    if (status != MOE_OK)
        moe_set_error("%s: %s", part->piece.name, moe_error_message());
    return status;
}

static void encode_pieces(job *work, int count)
{
#pragma omp parallel for schedule(dynamic) num_threads(work->threads)
    for (int i = 0; i < count; i++) {
        task *part = &work->tasks[i];
        part->status = encode_piece(work, work->encoders[omp_get_thread_num()], part);
        if (part->status != MOE_OK) /* a message belongs to its thread */
            snprintf(part->message, sizeof part->message, "%s", moe_error_message());
    }
}

static moe_status write_piece(const job *work, const task *part, moe_token_file *out, moe_stream_tally *tally)
{
    if (part->status != MOE_OK) {
        moe_set_error("%s", part->message);
        return part->status;
    }
    const bool is_first = tally->documents == 0;
    tally->bytes += (int64_t)part->piece.bytes;
    tally->documents += part->documents;
    tally->dropped_bytes += (int64_t)part->ids.dropped_bytes;
    if (tally->documents > 1 && work->separator == UNKNOWN_SEPARATOR)
        return MOE_REFUSE("the tokenizer has no <|endoftext|> to put between documents; give --end-of-text "
                          "the token that it has for that, or none");
    if (part->ids.count == 0)
        return MOE_OK;
    const size_t skipped = is_first && work->separator >= 0;
    return moe_token_file_add(out, part->ids.items + skipped, part->ids.count - skipped);
}

static moe_status run_round(job *work, moe_token_file *out, moe_stream_tally *tally, bool *has_ended)
{
    int count = 0;
    for (size_t held = 0; count < work->threads * PIECES_A_THREAD && held < ROUND_BYTES && !*has_ended;) {
        MOE_TRY(moe_text_reader_next(&work->reader, &work->tasks[count].piece));
        held += work->tasks[count].piece.bytes;
        *has_ended = work->tasks[count].piece.bytes == 0;
        count += !*has_ended;
    }
    encode_pieces(work, count);
    for (int i = 0; i < count; i++)
        MOE_TRY(write_piece(work, &work->tasks[i], out, tally));
    return work->stream->notify(work->stream->listener, tally);
}

static void clear_tasks(job *work)
{
    for (int i = 0; i < work->threads * PIECES_A_THREAD; i++) {
        free(work->tasks[i].piece.text);
        free(work->tasks[i].ids.items);
        work->tasks[i] = (task){0};
    }
}

static moe_status run(job *work, moe_token_file *out, moe_stream_tally *tally)
{
    const moe_token_stream *stream = work->stream;
    MOE_TRY(choose_separator(work));
    for (int i = 0; i < work->threads; i++)
        MOE_TRY(moe_encoder_create(stream->tokenizer, &work->encoders[i]));
    work->reader = (moe_text_reader){.files = stream->files,
                                     .all_are_json_lines = stream->field != NULL,
                                     .encoder = work->encoders[0],
                                     .piece_bytes = stream->piece_bytes};
    for (bool has_ended = false; !has_ended;) {
        const moe_status status = run_round(work, out, tally, &has_ended);
        clear_tasks(work);
        MOE_TRY(status);
    }
    if (out->format.tokens > 0)
        return MOE_OK;
    const char *first = stream->files->items[0];
    return MOE_REFUSE("there is no text in %s%s; give files that hold some",
                      strcmp(first, MOE_STANDARD_INPUT) == 0 ? "standard input" : first,
                      stream->files->count > 1 ? " or the other files" : "");
}

moe_status moe_stream_tokens(const moe_token_stream *stream, moe_token_file *out, moe_stream_tally *tally)
{
    *tally = (moe_stream_tally){0};
    job *work = calloc(1, sizeof *work);
    if (!work)
        return MOE_FAIL("out of memory");
    work->stream = stream;
    work->field = stream->field ? stream->field : "text";
    work->threads = MIN(stream->threads, MOST_THREADS);
    const moe_status status = run(work, out, tally);
    moe_text_reader_close(&work->reader);
    for (int i = 0; i < work->threads; i++)
        moe_encoder_destroy(work->encoders[i]);
    free(work);
    return status;
}

#include "experiments/data/text_reader.h"

#include "experiments/data/file_format.h"
#include "experiments/formats/encoding.h"
#include "experiments/formats/json_text.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { PIECE_BYTES = 1 << 18 };

static moe_status open_next(moe_text_reader *reader)
{
    const char *path = reader->files->items[reader->next_file++];
    const bool is_input = strcmp(path, MOE_STANDARD_INPUT) == 0;
    reader->descriptor = is_input ? dup(STDIN_FILENO) : open(path, O_RDONLY | O_CLOEXEC);
    if (reader->descriptor < 0)
        return MOE_REFUSE("cannot open %s: %s; check the path and its permissions", path, strerror(errno));
    reader->is_open = true;
    reader->split_bytes = 0;
    reader->rest = (moe_text_piece){.name = is_input ? "standard input" : path,
                                    .begins_file = true,
                                    .is_json_lines =
                                        reader->all_are_json_lines ||
                                        fnmatch("*.@(jsonl|ndjson)", path, FNM_EXTMATCH | FNM_CASEFOLD) == 0,
                                    .first_line = 1};
    return MOE_OK;
}

/* Adds a piece's bytes to the rest, or as many as the file has left. */
static moe_status read_more(moe_text_reader *reader, bool *has_ended)
{
    moe_text_piece *rest = &reader->rest;
    const size_t wanted = rest->bytes + (reader->piece_bytes ? reader->piece_bytes : PIECE_BYTES);
    char *grown = realloc(rest->text, wanted);
    if (!grown)
        return MOE_FAIL("out of memory for %zu bytes of %s that cannot be cut; break up its longest line",
                        wanted, rest->name);
    rest->text = grown;
    while (rest->bytes < wanted && !*has_ended) {
        const ssize_t got = read(reader->descriptor, rest->text + rest->bytes, wanted - rest->bytes);
        if (got < 0 && errno != EINTR)
            return MOE_FAIL("cannot read %s: %s", rest->name, strerror(errno));
        rest->bytes += got > 0 ? (size_t)got : 0;
        *has_ended = got == 0;
    }
    return MOE_OK;
}

/* Turns the rest into UTF-8 from `first` on, and keeps back a last character that is not yet whole. */
static moe_status recode(moe_text_reader *reader, size_t first, bool has_ended)
{
    moe_text_piece *rest = &reader->rest;
    const size_t wide_bytes = reader->split_bytes + rest->bytes - first;
    char *grown = realloc(rest->text, first + 3 * wide_bytes + 1);
    if (!grown)
        return MOE_FAIL("out of memory");
    rest->text = grown;
    char *text = grown + first, *wide = text + 2 * wide_bytes;
    memmove(wide + reader->split_bytes, text, rest->bytes - first);
    memcpy(wide, reader->split_character, reader->split_bytes);
    size_t left = wide_bytes, bytes = 0;
    MOE_TRY(moe_recode(rest->name, reader->encoding, wide, &left, text, &bytes));
    if (left > 0 && has_ended)
        return MOE_REFUSE("%s ends within a character of %s; save it again", rest->name, reader->encoding);
    reader->split_bytes = left;
    memcpy(reader->split_character, wide + wide_bytes - left, left);
    const size_t marks = rest->begins_file && first == 0 ? moe_mark_bytes(text, bytes) : 0;
    memmove(text, text + marks, bytes - marks);
    rest->bytes = first + bytes - marks;
    return MOE_OK;
}

/* For a rest that has no place to cut. */
static moe_status check_length(const moe_text_piece *rest)
{
    if (rest->is_json_lines && rest->bytes > (size_t)MOE_JSON_MOST_MIB << 20)
        return MOE_REFUSE(
            "%s:%lld: the line is longer than the limit of %d MiB; give each document a line of its own",
            rest->name, (long long)rest->first_line, MOE_JSON_MOST_MIB);
    if (!rest->is_json_lines && rest->bytes > (size_t)MOE_LONGEST_WORD_MIB << 20)
        return MOE_REFUSE("%s " MOE_HAS_ENDLESS_WORD, rest->name, MOE_LONGEST_WORD_MIB);
    return MOE_OK;
}

static moe_status find_cut(const moe_text_reader *reader, size_t searched, size_t *cut)
{
    const moe_text_piece *rest = &reader->rest;
    if (!rest->is_json_lines)
        return moe_encoder_find_cut(reader->encoder, rest->text, rest->bytes, searched, cut);
    const char *line_end = memrchr(rest->text + searched, '\n', rest->bytes - searched);
    *cut = line_end ? (size_t)(line_end - rest->text) + 1 : 0;
    return MOE_OK;
}

static moe_status give_out(moe_text_piece *rest, size_t cut, moe_text_piece *piece)
{
    char *after = malloc(rest->bytes - cut + 1);
    if (!after)
        return MOE_FAIL("out of memory");
    memcpy(after, rest->text + cut, rest->bytes - cut);
    *piece = *rest;
    piece->bytes = cut;
    rest->text = after;
    rest->bytes -= cut;
    rest->begins_file = false;
    const char *at = piece->text, *end = at + cut;
    for (; piece->is_json_lines && (at = memchr(at, '\n', end - at)); at++)
        rest->first_line++;
    return MOE_OK;
}

static moe_status read_piece(moe_text_reader *reader, moe_text_piece *piece)
{
    moe_text_piece *rest = &reader->rest;
    for (size_t cut = 0;;) {
        const size_t searched = rest->bytes;
        bool has_ended = false;
        MOE_TRY(read_more(reader, &has_ended));
        if (rest->begins_file && searched == 0) { /* a pipe is first seen here */
            moe_file_format format;
            MOE_TRY(
                moe_identify_file(rest->name, (unsigned char *)rest->text, (int64_t)rest->bytes, &format));
            reader->encoding = moe_wide_encoding(rest->text, rest->bytes);
        }
        if (reader->encoding)
            MOE_TRY(recode(reader, searched, has_ended));
        if (has_ended) {
            if (rest->bytes > 0) {
                *piece = *rest;
                rest->text = NULL;
            }
            moe_text_reader_close(reader);
            return MOE_OK;
        }
        MOE_TRY(find_cut(reader, searched, &cut));
        if (cut > 0)
            return give_out(rest, cut, piece);
        MOE_TRY(check_length(rest));
    }
}

moe_status moe_text_reader_next(moe_text_reader *reader, moe_text_piece *piece)
{
    *piece = (moe_text_piece){0};
    while (piece->bytes == 0 && (reader->is_open || reader->next_file < reader->files->count)) {
        if (!reader->is_open)
            MOE_TRY(open_next(reader));
        MOE_TRY(read_piece(reader, piece));
    }
    return MOE_OK;
}

void moe_text_reader_close(moe_text_reader *reader)
{
    if (reader->is_open)
        close(reader->descriptor);
    reader->is_open = false;
    free(reader->rest.text);
    reader->rest = (moe_text_piece){0};
}

/* Reads files of text or JSON Lines, one after another, in pieces that can be tokenized apart. */
#pragma once

#include "experiments/formats/tokenizer.h"
#include "experiments/formats/words.h"

/* The file that stands for standard input. */
#define MOE_STANDARD_INPUT "-"

typedef struct {
    char *text; /* the caller frees it */
    size_t bytes;
    const char *name; /* of its file */
    bool begins_file;
    bool is_json_lines; /* then it is whole lines */
    int64_t first_line;
} moe_text_piece;

/* Set the first four, and zero the rest. */
typedef struct {
    const moe_strings *files;
    bool all_are_json_lines; /* else only *.jsonl and *.ndjson are */
    moe_encoder *encoder;    /* finds where text can be cut */
    size_t piece_bytes;      /* 0 for 256 KiB; otherwise a multiple of MOE_HEAD_BYTES */

    int next_file, descriptor;
    bool is_open;
    const char *encoding; /* of a file in UTF-16 or UTF-32, which is given out as UTF-8 */
    char split_character[4];
    size_t split_bytes;
    moe_text_piece rest; /* read, but not yet given out */
} moe_text_reader;

/* Gives a piece of no bytes after the last. A piece is about piece_bytes, unless a line of JSON or a word is
 * longer; docs/limits.md says by how much. */
moe_status moe_text_reader_next(moe_text_reader *reader, moe_text_piece *piece);
void moe_text_reader_close(moe_text_reader *reader);

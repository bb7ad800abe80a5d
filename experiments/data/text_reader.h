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

/* Set the first three, and zero the rest. */
typedef struct {
    const moe_strings *files;
    bool all_are_json_lines; /* else only *.jsonl and *.ndjson are */
    moe_encoder *encoder;    /* finds where text can be cut */

    int next_file, descriptor;
    bool is_open;
    moe_text_piece rest; /* read, but not yet given out */
} moe_text_reader;

/* Gives a piece of no bytes after the last. A piece is about 256 KiB, unless a line of JSON or a word is
 * longer. */
moe_status moe_text_reader_next(moe_text_reader *reader, moe_text_piece *piece);
void moe_text_reader_close(moe_text_reader *reader);

/* What a data file holds, told from its name, its size and its first bytes. */
#pragma once

#include "runtime/status.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* llm.c's header is 256 int32: magic, version, token count, then zeros. */
enum { MOE_HEAD_BYTES = 1024, MOE_LLMC_HEADER_BYTES = 1024 };

typedef struct {
    int token_bytes; /* 1 for text, else 2 or 4, little-endian */
    int header_bytes;
    int64_t tokens;
    bool looks_binary; /* would be read as text, but has zero bytes */
    bool is_wide;      /* text in UTF-16 or UTF-32 */
} moe_file_format;

bool moe_is_token_path(const char *path);

/* `head` is the file's first MOE_HEAD_BYTES, or all of a shorter one. A file that is damaged, or is not what
 * its name says, is refused for what it is. */
moe_status moe_identify_file(const char *path, const unsigned char *head, int64_t bytes,
                             moe_file_format *format);

void moe_make_llmc_header(const moe_file_format *format, unsigned char header[MOE_LLMC_HEADER_BYTES]);

/* The token at `at`. */
static inline uint32_t moe_decode_token(const unsigned char *at, int token_bytes)
{
    uint32_t id = at[0];
    if (token_bytes > 1)
        id |= (uint32_t)at[1] << 8;
    if (token_bytes > 2)
        id |= (uint32_t)at[2] << 16 | (uint32_t)at[3] << 24;
    return id;
}

static inline void moe_encode_token(unsigned char *at, int token_bytes, uint32_t id)
{
    for (int i = 0; i < token_bytes; i++)
        at[i] = (unsigned char)(id >> 8 * i);
}

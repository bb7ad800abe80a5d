#include "experiments/data/file_format.h"

#include "experiments/formats/encoding.h"
#include "experiments/formats/foreign_file.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>
#include <strings.h>

enum { ENOUGH_TO_JUDGE_BYTES = 256 };

static const struct {
    uint32_t magic, version;
    int token_bytes;
} llmc_formats[] = {{20240520, 1, 2}, {20240801, 7, 4}};

bool moe_is_token_path(const char *path)
{
    const char *suffix = strrchr(path, '.');
    return suffix && strcasecmp(suffix, ".bin") == 0;
}

static bool looks_like_prose(const unsigned char *head, size_t length)
{
    for (size_t i = 0; i < length; i++)
        if (!isprint(head[i]) && !isspace(head[i]))
            return false;
    return length >= ENOUGH_TO_JUDGE_BYTES && (memchr(head, ' ', length) || memchr(head, '\n', length));
}

/* Wider ids read as uint16 would be a stream in which every other token is tiny. */
static bool looks_like_wider_ids(const unsigned char *head, size_t length)
{
    size_t large = 0;
    for (size_t i = 0; i + 4 <= length; i += 4) {
        if (moe_decode_token(head + i + 2, 2) > 3)
            return false;
        large += moe_decode_token(head + i, 2) > 3;
    }
    return length >= ENOUGH_TO_JUDGE_BYTES && large > length / 16;
}

static moe_status read_llmc_header(const char *path, const unsigned char *head, int64_t bytes, size_t row,
                                   moe_file_format *format)
{
    if (!moe_is_token_path(path))
        return MOE_REFUSE("%s is an llm.c token file, but only a name that ends in .bin is read as tokens; "
                          "rename it",
                          path);
    if (bytes < MOE_LLMC_HEADER_BYTES)
        return MOE_REFUSE("%s is truncated inside its llm.c header; copy or make it again", path);
    const uint32_t version = moe_decode_token(head + 4, 4);
    if (version != llmc_formats[row].version)
        return MOE_REFUSE(
            "%s has version %u of llm.c's format %u, but only version %u is known; make it again", path,
            version, llmc_formats[row].magic, llmc_formats[row].version);
    *format = (moe_file_format){.token_bytes = llmc_formats[row].token_bytes,
                                .header_bytes = MOE_LLMC_HEADER_BYTES,
                                .tokens = moe_decode_token(head + 8, 4)};
    const int64_t promised_bytes = MOE_LLMC_HEADER_BYTES + format->tokens * format->token_bytes;
    if (bytes != promised_bytes)
        return MOE_REFUSE("%s is %s: its header promises %" PRId64 " tokens in %" PRId64 " bytes, but it has "
                          "%" PRId64 " bytes; copy or make it again",
                          path, bytes < promised_bytes ? "truncated" : "too long", format->tokens,
                          promised_bytes, bytes);
    return MOE_OK;
}

void moe_make_llmc_header(const moe_file_format *format, unsigned char header[MOE_LLMC_HEADER_BYTES])
{
    const size_t row = format->token_bytes == llmc_formats[0].token_bytes ? 0 : 1;
    memset(header, 0, MOE_LLMC_HEADER_BYTES);
    moe_encode_token(header, 4, llmc_formats[row].magic);
    moe_encode_token(header + 4, 4, llmc_formats[row].version);
    moe_encode_token(header + 8, 4, (uint32_t)format->tokens);
}

static moe_status check_bare_tokens(const char *path, const unsigned char *head, size_t length, int64_t bytes)
{
    if (looks_like_prose(head, length))
        return MOE_REFUSE("%s holds text, but a .bin file is read as tokens; rename it to end in .txt", path);
    if (bytes % 2)
        return MOE_REFUSE("%s is truncated, or holds no uint16 tokens: its %" PRId64
                          " bytes are an odd number; "
                          "copy or make it again",
                          path, bytes);
    if (looks_like_wider_ids(head, length))
        return MOE_REFUSE("%s seems to hold ids of 32 or 64 bits, but a file without a header is read as "
                          "uint16; write it as uint16, or as uint32 under llm.c's header",
                          path);
    return MOE_OK;
}

moe_status moe_identify_file(const char *path, const unsigned char *head, int64_t bytes,
                             moe_file_format *format)
{
    const size_t length = bytes < MOE_HEAD_BYTES ? (size_t)bytes : MOE_HEAD_BYTES;
    MOE_TRY(moe_refuse_foreign_file(path, head, length));
    for (size_t row = 0; row < sizeof llmc_formats / sizeof *llmc_formats; row++)
        if (length >= 4 && moe_decode_token(head, 4) == llmc_formats[row].magic)
            return read_llmc_header(path, head, bytes, row, format);

    if (moe_is_token_path(path)) {
        *format = (moe_file_format){.token_bytes = 2, .tokens = bytes / 2};
        return check_bare_tokens(path, head, length, bytes);
    }
    const char *wide = moe_wide_encoding(head, length);
    *format = (moe_file_format){
        .token_bytes = 1, .tokens = bytes, .looks_binary = !wide && memchr(head, 0, length), .is_wide = wide};
    return MOE_OK;
}

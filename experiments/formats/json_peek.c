#include "experiments/formats/json_peek.h"

#include "experiments/formats/json_text.h"
#include "experiments/formats/words.h"

#include <string.h>
#include <utf8proc.h>

enum { KEY_BYTES = 256, UNIT_ESCAPE_BYTES = 6 };

/* Letters of either case have bit 6, and count from 1. */
static int32_t hex_digit(unsigned char digit)
{
    return (digit + 9 * (digit >> 6)) & 0xf;
}

/* The UTF-16 unit of the \u escape that comes next, or -1. */
static inline int32_t take_unit(moe_json_peek *peek)
{
    const char *at = peek->at;
    if (peek->end - at < UNIT_ESCAPE_BYTES || at[0] != '\\' || at[1] != 'u')
        return -1;
    peek->at += UNIT_ESCAPE_BYTES;
    return hex_digit(at[2]) << 12 | hex_digit(at[3]) << 8 | hex_digit(at[4]) << 4 | hex_digit(at[5]);
}

static size_t unescape(moe_json_peek *peek, char *out)
{
    int32_t code = take_unit(peek);
    if (code >= 0xd800 && code < 0xdc00)
        code = 0x10000 + ((code & 0x3ff) << 10 | (take_unit(peek) & 0x3ff));
    if (code >= 0)
        return (size_t)utf8proc_encode_char(code, (utf8proc_uint8_t *)out);
    static const char controls[256] = {['b'] = '\b', ['f'] = '\f', ['n'] = '\n', ['r'] = '\r', ['t'] = '\t'};
    const char *letter = peek->at + 1, *control = &controls[(unsigned char)*letter];
    *out = *(*control ? control : letter);
    peek->at += 2;
    return 1;
}

size_t moe_json_peek_read(moe_json_peek *peek, char *out, size_t room)
{
    moe_json_peek own = *peek; /* which `out` cannot alias */
    size_t bytes = 0;
    while (bytes + MOE_CHARACTER_BYTES <= room && own.at < own.end && *own.at != own.quote) {
        if (*own.at == '\\' && own.at + 1 < own.end)
            bytes += unescape(&own, out + bytes);
        else
            out[bytes++] = *own.at++;
    }
    *peek = own;
    return bytes;
}

/* Gives its last byte, or the text's. */
static const char *pass_comment(const char *start, const char *end)
{
    const bool is_block = end - start >= 2 && memcmp(start, "/*", 2) == 0;
    const char *last =
        is_block ? memmem(start + 2, end - start - 2, "*/", 2) : memchr(start, '\n', end - start);
    return last ? last + is_block : end - 1;
}

typedef enum { OTHER_NAME, SAME_NAME, EXACT_NAME } likeness;

static likeness compare_name(moe_json_peek string, const char *key)
{
    char name[KEY_BYTES];
    name[moe_json_peek_read(&string, name, sizeof name - 1)] = '\0';
    return strcmp(name, key) == 0 ? EXACT_NAME : moe_same_name(name, key) ? SAME_NAME : OTHER_NAME;
}

bool moe_json_peek_at(const char *text, size_t bytes, const char *key, moe_json_peek *peek)
{
    likeness latest = OTHER_NAME, best = OTHER_NAME;
    bool is_value = false;
    int depth = 0;
    for (const char *at = text, *end = text + bytes; at < end; at++) {
        depth += (*at == '{' || *at == '[') - (*at == '}' || *at == ']');
        is_value = *at == ':' || (is_value && *at != ',');
        if (*at == '/' || *at == '#') {
            at = pass_comment(at, end);
        } else if (*at == '"' || *at == '\'') {
            const moe_json_peek string = {at + 1, end, *at};
            if (depth == 1 && !is_value) {
                latest = compare_name(string, key);
            } else if (depth == 1 && latest != OTHER_NAME && latest >= best) {
                *peek = string;
                best = latest;
            }
            const char *quote = at + moe_json_closing_quote(at, end);
            at = quote < end ? quote : end - 1;
        }
    }
    return best != OTHER_NAME;
}

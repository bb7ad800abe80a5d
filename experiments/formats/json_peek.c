#include "experiments/formats/json_peek.h"

#include "experiments/formats/words.h"

#include <string.h>
#include <utf8proc.h>

enum { KEY_BYTES = 256, UNIT_ESCAPE_BYTES = 6 };

/* The UTF-16 unit of the \u escape that comes next, or -1. */
static int32_t take_unit(moe_json_peek *peek)
{
    const char *at = peek->at;
    if (peek->end - at < UNIT_ESCAPE_BYTES || at[0] != '\\' || at[1] != 'u')
        return -1;
    int32_t unit = 0;
    for (int i = 2; i < UNIT_ESCAPE_BYTES; i++)
        unit = unit << 4 | ((at[i] + 9 * (at[i] > '9')) & 0xf);
    peek->at += UNIT_ESCAPE_BYTES;
    return unit;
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

/* Gives the string's closing quote, or the text's last byte. `name` is left empty if the string is long. */
static const char *pass_string(moe_json_peek string, char name[KEY_BYTES])
{
    name[moe_json_peek_read(&string, name, KEY_BYTES - 1)] = '\0';
    for (char rest[KEY_BYTES]; moe_json_peek_read(&string, rest, sizeof rest) > 0;)
        name[0] = '\0';
    return string.at < string.end ? string.at : string.end - 1;
}

bool moe_json_peek_at(const char *text, size_t bytes, const char *key, moe_json_peek *peek)
{
    char name[KEY_BYTES] = "";
    bool is_value = false, is_found = false;
    int depth = 0;
    for (const char *at = text, *end = text + bytes; at < end; at++) {
        if (*at == '/' || *at == '#')
            return false;
        depth += (*at == '{' || *at == '[') - (*at == '}' || *at == ']');
        is_value = *at == ':' || (is_value && *at != ',');
        if (*at != '"' && *at != '\'')
            continue;
        const moe_json_peek string = {at + 1, end, *at};
        if (depth == 1 && is_value && name[0] && moe_same_name(name, key)) {
            *peek = string;
            is_found = true;
            if (strcmp(name, key) == 0)
                break;
        }
        at = pass_string(string, name);
    }
    return is_found;
}

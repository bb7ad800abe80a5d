#include "experiments/formats/pasted_text.h"

#include "experiments/formats/words.h"

#include <ctype.h>
#include <errno.h>
#include <iconv.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LARGEST_BYTES = 1 << 24, LONGEST_ESCAPE = 24 };

static const char *const BLANKS[] = {
    " ",
    "\t",
    "\v",
    "\f",
    "|",
    "&nbsp;",
    "\u00a0",
    "\u2002",
    "\u2003",
    "\u2004",
    "\u2005",
    "\u2006",
    "\u2007",
    "\u2008",
    "\u2009",
    "\u200a",
    "\u202f",
    "\u3000",
    "\xa0" /* Latin-1 */,
    NULL,
};
static const char *const INVISIBLES[] = {"\ufeff", "\u200b", "\u200e", "\u200f", "\u2060", NULL};
static const char *const LINE_ENDS[] = {"\r\r\n", "\r\n", "\n", "\r", "\xc2\x85", "\u2028", "\u2029", NULL};

/* ESC as it is, as `cat -v` and logs spell it, as pages show it, and lost. */
static const char *const ESCAPES[] = {"\x1b[",    "^[[",     "\\x1b[",  "\\033[", "\\e[",
                                      "\\u001b[", "\u241b[", "\ufffd[", "[",      NULL};

static const char *utf16_kind(const char *text, size_t length)
{
    if (length >= 2 && (memcmp(text, "\xff\xfe", 2) == 0 || memcmp(text, "\xfe\xff", 2) == 0))
        return "UTF-16";
    size_t zeros[2] = {0, 0};
    for (size_t at = 0; at < length; at++)
        zeros[at % 2] += text[at] == 0;
    if (length < 8 || length % 2 != 0 || (zeros[0] > 0 && zeros[1] > 0) || zeros[0] + zeros[1] < length / 3)
        return NULL;
    return zeros[0] > 0 ? "UTF-16BE" : "UTF-16LE";
}

moe_status moe_recode_utf16(const char *name, char *text, size_t *length)
{
    const char *kind = utf16_kind(text, *length);
    if (!kind)
        return MOE_OK;
    char *wide = malloc(*length);
    if (!wide)
        return MOE_FAIL("out of memory");
    memcpy(wide, text, *length);
    char *from = wide;
    char *to = text;
    size_t room = 2 * *length;
    iconv_t converter = iconv_open("UTF-8", kind);
    const bool is_open = (intptr_t)converter != -1;
    const bool converted = is_open && iconv(converter, &from, length, &to, &room) != (size_t)-1;
    if (is_open)
        iconv_close(converter);
    free(wide);
    *length = (size_t)(to - text);
    return converted ? MOE_OK : MOE_REFUSE("%s is damaged UTF-16; save it as UTF-8", name);
}

/* The length of the first of `choices` that `at` begins with, or 0. */
static size_t starts_with(const char *at, const char *const *choices)
{
    for (; *choices; choices++)
        if (*at == **choices && strncmp(at, *choices, strlen(*choices)) == 0)
            return strlen(*choices);
    return 0;
}

static size_t escape_bytes(const char *at)
{
    const size_t opening = starts_with(at, ESCAPES);
    if (opening == 0)
        return 0;
    const size_t end = opening + strspn(at + opening, "0123456789;?");
    const bool is_whole = *at == '\x1b' ? isalpha((unsigned char)at[end]) : at[end] == 'm' && end > opening;
    return is_whole && end < LONGEST_ESCAPE ? end + 1 : 0;
}

/* In place: the result is never longer, but for its last line end. */
static void clean(char *text)
{
    char *to = text;
    bool is_line_empty = true, owes_blank = false;
    for (const char *at = text; *at;) {
        const size_t line_end = starts_with(at, LINE_ENDS), blank = starts_with(at, BLANKS);
        const size_t unseen = escape_bytes(at) + starts_with(at, INVISIBLES);
        if (line_end > 0) {
            at += line_end;
            *to++ = '\n';
            is_line_empty = true;
        } else if (blank + unseen > 0) {
            at += blank + unseen;
            owes_blank = owes_blank || blank > 0;
        } else if (iscntrl((unsigned char)*at) || (is_line_empty && *at == '>')) {
            at++;
        } else {
            if (owes_blank && !is_line_empty)
                *to++ = ' ';
            is_line_empty = owes_blank = false;
            for (size_t left = moe_utf8_bytes(at, strnlen(at, 4)); left > 1; left--)
                *to++ = *at++;
            *to++ = *at++;
        }
    }
    if (!is_line_empty)
        *to++ = '\n';
    *to = '\0';
}

moe_status moe_pasted_text_clean(const char *bytes, size_t length, const char *name, char **text)
{
    *text = NULL;
    char *copy = calloc(2 * length + 2, 1);
    if (!copy)
        return MOE_FAIL("out of memory");
    memcpy(copy, bytes, length);
    moe_status status = moe_recode_utf16(name, copy, &length);
    while (length > 0 && copy[length - 1] == '\0')
        length--;
    if (status == MOE_OK && memchr(copy, 0, length))
        status = MOE_REFUSE("%s is not text, as it holds a zero byte", name);
    if (status != MOE_OK) {
        free(copy);
        return status;
    }
    copy[length] = '\0';
    clean(copy);
    *text = copy;
    return MOE_OK;
}

static moe_status load(const char *path, char *bytes, size_t *length)
{
    FILE *file = fopen(path, "rb");
    *length = file ? fread(bytes, 1, LARGEST_BYTES + 1, file) : 0;
    const int error = !file || ferror(file) ? errno : 0;
    if (file)
        fclose(file);
    if (error)
        return MOE_REFUSE("cannot read %s: %s", path, strerror(error));
    if (*length == 0)
        return MOE_REFUSE("%s is empty", path);
    return *length <= LARGEST_BYTES ? MOE_OK : MOE_REFUSE("%s is larger than 16 MiB", path);
}

moe_status moe_pasted_text_read(const char *path, const char *what, char **text)
{
    *text = NULL;
    size_t length = 0;
    char *bytes = malloc(LARGEST_BYTES + 1);
    moe_status status = bytes ? load(path, bytes, &length) : MOE_FAIL("out of memory");
    if (status == MOE_OK)
        status = moe_pasted_text_clean(bytes, length, path, text);
    free(bytes);
    if (status == MOE_BAD_INPUT)
        moe_set_error("%s; give a file that holds %s", moe_error_message(), what);
    return status;
}

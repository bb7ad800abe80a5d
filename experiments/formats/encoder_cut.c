/* Where a long text can be cut without changing its ids. */
#include "experiments/formats/encoding.h"
#include "experiments/formats/tokenizer_parts.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <utf8proc.h>

enum { CUT_MARGIN_BYTES = 256 };

typedef enum { OTHER, LETTER_OR_DIGIT, PUNCTUATION, SPACE_OR_CONTROL } character_kind;

static bool is_continuation(char byte)
{
    return (byte & 0xc0) == 0x80;
}

/* Bytes that are not UTF-8 may be taken for any kind. Checking them would double the time of a search. */
static character_kind kind_of(const char *character, size_t bytes)
{
    utf8proc_int32_t code = (unsigned char)character[0];
    if (code < 0x80 && isalnum(code))
        return LETTER_OR_DIGIT;
    if (bytes > 1)
        code &= 0x7f >> bytes;
    for (size_t i = 1; i < bytes; i++)
        code = code << 6 | (character[i] & 0x3f);
    const int category = utf8proc_get_property(code)->category;
    if (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_CC)
        return SPACE_OR_CONTROL;
    if (category >= UTF8PROC_CATEGORY_PC && category <= UTF8PROC_CATEGORY_PO)
        return PUNCTUATION;
    const bool is_letter = category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LO;
    const bool is_digit = category >= UTF8PROC_CATEGORY_ND && category <= UTF8PROC_CATEGORY_NO;
    return is_letter || is_digit ? LETTER_OR_DIGIT : OTHER;
}

/* The usual patterns end a word, whatever came before, at a space after anything but white space, and at
 * white space or punctuation after a letter or a digit. */
size_t moe_last_word_end(const moe_tokenizer *tokenizer, const char *text, size_t bytes, size_t least,
                         size_t most)
{
    if (tokenizer->pattern_count == 0 && tokenizer->bpe.ranks != 0) /* merges may join anything */
        return 0;
    size_t at = most + 1;
    while (at < MIN(bytes, most + MOE_CHARACTER_BYTES) && is_continuation(text[at]))
        at++;
    for (character_kind after = OTHER; at > least && most > least;) {
        size_t last = at - 1;
        while (last > 0 && at - last < MOE_CHARACTER_BYTES && is_continuation(text[last]))
            last--;
        const character_kind before = kind_of(text + last, at - last);
        const bool may_end = after == SPACE_OR_CONTROL || (after == PUNCTUATION && text[at] != '\'');
        if (may_end && (before == LETTER_OR_DIGIT || (text[at] == ' ' && before != SPACE_OR_CONTROL)))
            return at;
        after = before;
        at = last;
    }
    return 0;
}

/* Tries a cut on the text around it, in which an added token or an unusual pattern may join the two sides. */
static moe_status try_cut(moe_encoder *encoder, const char *at, size_t margin, bool *is_clean)
{
    moe_ids ids = {0};
    moe_status status = moe_encode(encoder, at - margin, 2 * margin, &ids);
    const size_t whole = ids.count;
    if (status == MOE_OK)
        status = moe_encode(encoder, at - margin, margin, &ids);
    if (status == MOE_OK)
        status = moe_encode(encoder, at, margin, &ids);
    *is_clean = whole > 0 && ids.count == 2 * whole &&
                memcmp(ids.items, ids.items + whole, whole * sizeof *ids.items) == 0;
    free(ids.items);
    return status;
}

moe_status moe_encoder_find_cut(moe_encoder *encoder, const char *text, size_t bytes, size_t least,
                                size_t *cut)
{
    const moe_tokenizer *tokenizer = moe_encoder_tokenizer(encoder);
    const size_t margin = CUT_MARGIN_BYTES + (tokenizer->added_count ? tokenizer->added[0].bytes : 0);
    *cut = bytes - MIN(bytes, margin);
    while ((*cut = moe_last_word_end(tokenizer, text, bytes, MAX(least, margin), *cut)) > 0) {
        bool is_clean = false;
        MOE_TRY(try_cut(encoder, text + *cut, margin, &is_clean));
        if (is_clean)
            break;
        --*cut;
    }
    return MOE_OK;
}

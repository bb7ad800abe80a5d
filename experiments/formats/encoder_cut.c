/* Where a long text can be cut without changing its ids. */
#include "experiments/formats/tokenizer_parts.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <utf8proc.h>

enum { CUT_MARGIN_BYTES = 256 };

/* The first letter of a character's Unicode category, which is Z for a control too; 0 if it is not UTF-8. */
static char category_at(const char *text)
{
    utf8proc_int32_t code = 0;
    if (utf8proc_iterate((const utf8proc_uint8_t *)text, 4, &code) < 0)
        return 0;
    if (utf8proc_category(code) == UTF8PROC_CATEGORY_CC)
        return 'Z';
    return utf8proc_category_string(code)[0];
}

/* Where the usual patterns end a word whatever came before: at a space after anything but white space, and at
 * white space or punctuation after a letter or a digit. */
static bool ends_word(const char *at)
{
    const char after = category_at(at);
    if ((after != 'Z' && after != 'P') || *at == '\'')
        return false;
    const char *last = at - 1;
    while (at - last < 4 && (*last & 0xc0) == 0x80)
        last--;
    const char before = category_at(last);
    return before == 'L' || before == 'N' || (*at == ' ' && before != 'Z');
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
    const bool has_words = tokenizer->pattern_count > 0 || tokenizer->bpe.ranks == 0; /* or merges join all */
    *cut = 0;
    for (size_t at = bytes - MIN(bytes, margin); !*cut && at > MAX(least, margin); at--) {
        bool is_clean = false;
        if (has_words && ends_word(text + at))
            MOE_TRY(try_cut(encoder, text + at, margin, &is_clean));
        *cut = is_clean ? at : 0;
    }
    return MOE_OK;
}

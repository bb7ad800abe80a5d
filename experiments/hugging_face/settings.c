#include "experiments/hugging_face/settings.h"

#include "experiments/formats/words.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* A new reference. */
static json_t *plain_scalar(json_t *value)
{
    const char *text = json_string_value(value);
    long double number = json_number_value(value);
    if (json_is_real(value) || (text && moe_read_number(text, &number)))
        return number == floorl(number) && fabsl(number) < 0x1p53 ? json_integer((json_int_t)number)
                                                                  : json_real((double)number);
    if (text && (strcasecmp(text, "true") == 0 || strcasecmp(text, "false") == 0))
        return json_boolean(strcasecmp(text, "true") == 0);
    return text && strcasecmp(text, "null") == 0 ? json_null() : json_incref(value);
}

/* Takes the reference to `value`. */
static moe_status set_member(json_t *object, const char *key, json_t *value)
{
    char *plain = strdup(key);
    for (char *at = plain; at && *at; at++)
        *at = (char)(*at == '-' ? '_' : tolower((unsigned char)*at));
    const bool is_repeated = plain && json_object_get(object, plain);
    const bool is_set = json_object_set_new(object, plain, value) == 0;
    free(plain);
    if (is_repeated)
        return MOE_REFUSE("%s is there twice, spelt in two ways; remove one", key);
    return is_set ? MOE_OK : MOE_FAIL("out of memory");
}

/* `*plain` is a new reference, even after a failure. A table of labels keeps its keys. */
// NOLINTNEXTLINE(misc-no-recursion): two levels deep
static moe_status make_plain(json_t *value, int levels, json_t **plain)
{
    const bool has_members = levels > 0 && json_is_object(value),
               has_items = levels > 0 && json_is_array(value);
    *plain = has_members ? json_object() : has_items ? json_array() : plain_scalar(value);
    for (size_t i = 0; has_items && i < json_array_size(value); i++)
        if (json_array_append_new(*plain, plain_scalar(json_array_get(value, i))) != 0)
            return MOE_FAIL("out of memory");
    for (void *at = json_object_iter(value); has_members && at; at = json_object_iter_next(value, at)) {
        const char *key = json_object_iter_key(at);
        const bool holds_labels = strcasestr(key, "label") != NULL;
        json_t *member = NULL;
        const moe_status status =
            make_plain(json_object_iter_value(at), holds_labels ? 0 : levels - 1, &member);
        MOE_TRY(set_member(*plain, key, member));
        MOE_TRY(status);
    }
    return *plain ? MOE_OK : MOE_FAIL("out of memory");
}

moe_status moe_hf_settings_read(const char *folder, const char *name, json_t **object)
{
    json_t *written = NULL;
    *object = NULL;
    MOE_TRY(moe_model_file_json(folder, name, &written));
    const moe_status status = make_plain(written, 2, object);
    json_decref(written);
    return moe_hf_settings_locate(folder, name, status);
}

moe_status moe_hf_settings_locate(const char *folder, const char *name, moe_status status)
{
    char path[PATH_MAX], message[MOE_MESSAGE_BYTES], key[100], line[16] = "";
    if (status == MOE_OK || moe_join_path(folder, name, path) != MOE_OK)
        return status;
    snprintf(message, sizeof message, "%s", moe_error_message());
    snprintf(key, sizeof key, "%.*s", (int)strcspn(message, " "), message);
    const int number = moe_json_line_of(path, key);
    if (number > 0)
        snprintf(line, sizeof line, ":%d", number);
    moe_set_error("%s%s: %s", path, line, message);
    return status;
}

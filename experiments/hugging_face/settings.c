#include "experiments/hugging_face/settings.h"

#include "experiments/formats/json_spelling.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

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
        return MOE_REFUSE(MOE_JSON_SPELT_TWICE, key);
    return is_set ? MOE_OK : MOE_FAIL("out of memory");
}

/* `*plain` is a new reference, even after a failure. A table of labels keeps its keys. */
// NOLINTNEXTLINE(misc-no-recursion): two levels deep
static moe_status make_plain(json_t *value, int levels, json_t **plain)
{
    const bool has_members = levels > 0 && json_is_object(value),
               has_items = levels > 0 && json_is_array(value);
    *plain = has_members ? json_object() : has_items ? json_array() : moe_json_plain_scalar(value);
    for (size_t i = 0; has_items && i < json_array_size(value); i++)
        if (json_array_append_new(*plain, moe_json_plain_scalar(json_array_get(value, i))) != 0)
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
    char path[PATH_MAX];
    if (status == MOE_OK || moe_join_path(folder, name, path) != MOE_OK)
        return status;
    return moe_json_locate(path, NULL, status);
}

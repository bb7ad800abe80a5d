/* Reads one string of a JSON object without parsing the rest, which takes Jansson seconds for a huge one. It
 * checks nothing: of text that is not JSON it may give any part. */
#pragma once

#include "experiments/formats/encoding.h"

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    const char *at, *end;
    char quote;
} moe_json_peek;

/* Finds the string that moe_json_find_member would. */
bool moe_json_peek_at(const char *text, size_t bytes, const char *key, moe_json_peek *peek);

/* Gives the string's next bytes, unescaped. It leaves less than MOE_CHARACTER_BYTES of the room unused, until
 * the string ends. */
size_t moe_json_peek_read(moe_json_peek *peek, char *out, size_t room);

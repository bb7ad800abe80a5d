/* A model folder's files of settings, which people edit by hand. */
#pragma once

#include "experiments/formats/model_files.h"

/* Reads one as its author meant it: keys in lower case and with '_' for '-', a whole number as an integer
 * however it is written (1e4, 4096.0), and numbers, true, false and null without quotes. The caller gives up
 * the reference. */
moe_status moe_hf_settings_read(const char *folder, const char *name, json_t **object);

/* Returns `status`. Before a failure's message it puts the file, and the line of the key that begins it. */
moe_status moe_hf_settings_locate(const char *folder, const char *name, moe_status status);

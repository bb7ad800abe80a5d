/* The output of other tools, as it comes from terminals, web pages, mail and Windows. */
#pragma once

#include "runtime/status.h"

#include <stddef.h>

/* Reads a file or a pipe of up to 16 MiB and cleans it. `what` says what it should hold, for errors: "the
 * output of nvidia-smi topo -m". Refuses a file that is missing, empty or not text. The caller frees it. */
moe_status moe_pasted_text_read(const char *path, const char *what, char **text);

/* Clean text has the lines of the original, each ended by '\n', and:
 * - is UTF-8 if the original was UTF-8 or UTF-16; other bytes are kept as they are;
 * - has no ANSI escapes (even those that lost their ESC, as "[4m"), byte-order marks or control characters;
 * - has one ' ' for each run of blanks (tabs, no-break and other Unicode spaces, "&nbsp;", the '|' of a
 *   Markdown table), and none at the ends of a line;
 * - has no '>' of quoted mail at the start of a line.
 * `name` stands for the bytes in errors. */
moe_status moe_pasted_text_clean(const char *bytes, size_t length, const char *name, char **text);

/* Turns text that begins with UTF-16's byte-order mark, or is plainly UTF-16 without one, into UTF-8, and
 * leaves any other alone. `text` has room for 2 * `*length` bytes. */
moe_status moe_recode_utf16(const char *name, char *text, size_t *length);

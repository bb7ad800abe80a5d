/* The output of other tools, as it comes from terminals, web pages, mail and Windows. */
#pragma once

#include "runtime/status.h"

#include <stdbool.h>

/* Reads a file or a pipe as text_file.h does, and cleans it. `what` says what it should hold, for errors:
 * "the output of nvidia-smi topo -m". The caller frees it. Clean text has the lines of the original, and:
 * - no ANSI escapes (even those that lost their ESC, as "[4m"), byte-order marks or control characters;
 * - one ' ' for each run of blanks (tabs, no-break and other Unicode spaces, "&nbsp;", the '|' of a Markdown
 *   table), and none at the ends of a line;
 * - no '>' of quoted mail at the start of a line. */
moe_status moe_pasted_text_read(const char *path, const char *what, char **text);

/* Reads a word that is a measured figure: 0, or from 1e-9 to 1e15, so that no sum or ratio of them overflows.
 * The tools print a decimal comma under some locales, which becomes a point, and never group digits. */
bool moe_read_figure(char *word, double *value);

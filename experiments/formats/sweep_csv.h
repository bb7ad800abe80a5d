/* sweep.csv: the table of sweep.h5, for spreadsheets. */
#pragma once

#include "experiments/formats/sweep_file.h"

#include <stdio.h>

/* The columns are `point`, `status`, `reason`, `folder`, the options, and the results, of which one that has
 * an option's name is `actual_NAME`. Text is quoted, and if a spreadsheet would take it for a formula, it
 * gets an apostrophe before it. Numbers are bare, and a gap is empty. */
moe_status moe_sweep_write_csv(const char *path, const moe_sweep *sweep);

/* One cell of text, by that rule. */
void moe_csv_write_text(FILE *out, const char *text);

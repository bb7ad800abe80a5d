/* Compares a buffer with its expected values, and says where it is wrong: the pattern of bad rows and columns
 * usually names the tile, warp or edge at fault. */
#include "tests/kernels/case.h"

#include <stdio.h>
#include <stdlib.h>

enum { RUNS_SHOWN = 6, SINGLE_VALUE_ALLOWANCE = 8 };

typedef struct {
    size_t bad, not_numbers, first;
    double error_squares;
    bool *bad_rows, *bad_columns;
} findings;

static bool is_measured(const buffer *checked, size_t i)
{
    const bool is_integer = checked->kind == INTEGERS || (checked->kind == CHOICES && i % 2 == 0);
    return !is_integer && fabs(checked->expected[i]) < ANYTHING;
}

/* The root mean square of the expected values from `first` to `end`. */
static double typical_size(const buffer *checked, size_t first, size_t end)
{
    double squares = 0;
    size_t count = 0;
    for (size_t i = first; i < end; i++)
        if (is_measured(checked, i)) {
            squares += checked->expected[i] * checked->expected[i];
            count++;
        }
    return fmax(checked->scale, count ? sqrt(squares / (double)count) : 0);
}

static void compare_row(const buffer *checked, size_t row, double size, findings *found)
{
    const size_t first = row * checked->columns;
    size = fmax(size, typical_size(checked, first, first + checked->columns));
    for (size_t i = first; i < first + checked->columns; i++) {
        const double got = checked->got[i];
        const double expected = checked->expected[i];
        if (got == expected || expected == ANYTHING || (isnan(got) && isnan(expected)))
            continue;
        if (is_measured(checked, i) && isfinite(got)) {
            const double allowed = checked->is_uneven ? fabs(expected) + checked->scale
                                                      : SINGLE_VALUE_ALLOWANCE * (fabs(expected) + size);
            found->error_squares += (got - expected) * (got - expected);
            if (fabs(got - expected) <= checked->tolerance * allowed)
                continue;
        }
        found->first = found->bad++ ? found->first : i;
        found->not_numbers += isnan(got) != 0;
        found->bad_rows[row] = found->bad_columns[i - first] = true;
    }
}

static void print_runs(FILE *report, const char *name, const bool *is_bad, size_t count)
{
    size_t runs = 0;
    fprintf(report, "; bad %s", name);
    for (size_t i = 0; i < count; i++) {
        if (!is_bad[i])
            continue;
        const size_t first = i;
        while (i + 1 < count && is_bad[i + 1])
            i++;
        if (runs++ < RUNS_SHOWN)
            fprintf(report, " %zu-%zu", first, i);
    }
    if (runs > RUNS_SHOWN)
        fprintf(report, " (%zu runs)", runs);
    fprintf(report, " of %zu", count);
}

static void print_findings(FILE *report, const buffer *checked, const findings *found)
{
    const size_t first = found->first;
    fprintf(report, "; %zu bad, %zu of them NaN or unwritten\n    first at row %zu, column %zu:", found->bad,
            found->not_numbers, first / checked->columns, first % checked->columns);
    for (size_t i = first; i < first + 3 && i < checked->count; i++)
        fprintf(report, " got %.6g for %.6g%s", checked->got[i], checked->expected[i],
                i < first + 2 ? "," : "");
    print_runs(report, "rows", found->bad_rows, checked->rows);
    print_runs(report, "columns", found->bad_columns, checked->columns);
}

double buffer_compare(const buffer *checked, char *report, size_t report_bytes)
{
    bool *flags = calloc(checked->rows + checked->columns + 1, sizeof *flags);
    if (!flags)
        abort();
    findings found = {.bad_rows = flags, .bad_columns = flags + checked->rows};
    const double size = typical_size(checked, 0, checked->count);
    for (size_t row = 0; row < checked->rows; row++)
        compare_row(checked, row, size, &found);
    size_t measured = 0;
    for (size_t i = 0; i < checked->count; i++)
        measured += is_measured(checked, i);
    const double error = found.error_squares > 0 ? sqrt(found.error_squares / (double)measured) / size : 0;

    report[0] = '\0';
    if (found.bad || error > checked->tolerance) {
        FILE *stream = fmemopen(report, report_bytes, "w");
        if (!stream)
            abort();
        fprintf(stream, "relative L2 %.3g, allowed %.3g", error, checked->tolerance);
        if (found.bad)
            print_findings(stream, checked, &found);
        fclose(stream);
    }
    free(flags);
    return error;
}

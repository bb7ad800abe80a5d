#include "experiments/formats/p2p_log.h"

#include "experiments/formats/pasted_text.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

enum { LINE_BYTES = 1024 };

static const char enabled_title[] = "Bidirectional P2P=Enabled";

typedef struct {
    int gpus; /* 0 if there is no such matrix */
    double cells[MOE_MAX_GPUS][MOE_MAX_GPUS];
} matrix;

bool moe_looks_like_p2p_log(const char *text)
{
    return strcasestr(text, "P2P Connectivity Matrix") || strcasestr(text, "directional P2P=") ||
           strcasestr(text, "GPU Bandwidth Latency Test]");
}

/* Moves to the next line that holds a digit, and reads its numbers, after the corner "D\D" or "GPU" if it has
 * one. Gives their count, or 0 if anything else is on it. */
static int read_next_line(const char **text, double numbers[MOE_MAX_GPUS + 1])
{
    char line[LINE_BYTES] = "", *rest = NULL;
    while (!strpbrk(line, "0123456789")) {
        *text += strcspn(*text, "\n");
        if (!**text)
            return 0;
        ++*text;
        snprintf(line, sizeof line, "%.*s", (int)strcspn(*text, "\n"), *text);
    }
    int count = 0;
    for (char *word = strtok_r(line, " ", &rest); word; word = strtok_r(NULL, " ", &rest)) {
        if (count == 0 && !isdigit((unsigned char)*word))
            continue;
        if (count > MOE_MAX_GPUS || !moe_read_figure(word, &numbers[count++]))
            return 0;
    }
    return count;
}

/* Reads the matrix under the first `title` that has one. One that is cut off or ragged is refused. */
static moe_status read_matrix(const char *text, const char *title, matrix *found)
{
    double numbers[MOE_MAX_GPUS + 1];
    int gpus = 0;
    found->gpus = 0;
    while (gpus == 0) {
        text = strcasestr(text, title);
        if (!text)
            return MOE_OK;
        gpus = read_next_line(&text, numbers);
        for (int column = 0; column < gpus; column++)
            gpus = numbers[column] == column && gpus <= MOE_MAX_GPUS ? gpus : 0;
    }
    for (int row = 0; row < gpus; row++) {
        if (read_next_line(&text, numbers) != gpus + 1 || numbers[0] != row)
            return MOE_REFUSE("its matrix '%s' lacks a whole row for GPU %d", title, row);
        memcpy(found->cells[row], numbers + 1, gpus * sizeof *numbers);
    }
    found->gpus = gpus;
    return MOE_OK;
}

static double sum_off_diagonal(const matrix *values)
{
    double sum = 0;
    for (int row = 0; row < values->gpus; row++)
        for (int column = 0; column < values->gpus; column++)
            sum += row == column ? 0 : values->cells[row][column];
    return sum;
}

static moe_status read_log(const char *text, moe_p2p_log *log)
{
    matrix values;
    const bool knows_access =
        read_matrix(text, "P2P Connectivity Matrix", &values) == MOE_OK && values.gpus > 0;
    for (int from = 0; knows_access && from < values.gpus; from++)
        for (int to = 0; to < values.gpus; to++)
            log->peer_pairs += from != to && values.cells[from][to] > 0;

    MOE_TRY(read_matrix(text, enabled_title, &values));
    if (values.gpus == 0 && knows_access && log->peer_pairs == 0)
        MOE_TRY(read_matrix(text, "Bidirectional P2P=Disabled", &values));
    if (values.gpus == 0)
        return MOE_REFUSE("it lacks the matrix '%s', and an exchange sends both ways at once", enabled_title);
    if (values.gpus == 1)
        return MOE_REFUSE("it ran on one GPU, which uses no link");
    log->gpus = values.gpus;
    for (int from = 0; from < log->gpus; from++)
        for (int to = 0; to < log->gpus; to++) {
            if (from != to && values.cells[from][to] == 0)
                return MOE_REFUSE("its bandwidth from GPU %d to GPU %d is 0", from, to);
            log->gb_per_s[from][to] = from == to ? 0 : values.cells[from][to] / 2;
        }
    if (read_matrix(text, "P2P=Enabled Latency", &values) == MOE_OK && values.gpus == log->gpus)
        log->latency_seconds = 1e-6 * sum_off_diagonal(&values) / (log->gpus * (log->gpus - 1));
    return MOE_OK;
}

moe_status moe_p2p_log_read(const char *text, const char *name, moe_p2p_log *log)
{
    *log = (moe_p2p_log){0};
    if (read_log(text, log) == MOE_OK)
        return MOE_OK;
    return MOE_REFUSE("%s is output of p2pBandwidthLatencyTest with no usable figure: %s; give the whole "
                      "output of a run on two or more GPUs",
                      name, moe_error_message());
}

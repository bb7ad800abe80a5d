#include "experiments/formats/nccl_log.h"

#include "experiments/formats/pasted_text.h"

#include <ctype.h>
#include <math.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { LINE_BYTES = 512, MOST_WORDS = 24, MOST_ROWS = 4096, MOST_DEVICES = 256, LEAST_TOP_BYTES = 1 << 20 };

/* From the best stand-in for an all-to-all to the worst; the rest send one way only. */
typedef enum { ALL_TO_ALL, SEND_RECEIVE, UNNAMED, ALL_REDUCE, ALL_GATHER, ONE_WAY } test_kind;

static const struct {
    const char *name;
    test_kind kind;
} collectives[] = {
    {"alltoall", ALL_TO_ALL},   {"alltoallv", ALL_TO_ALL},  {"sendrecv", SEND_RECEIVE},
    {"all_reduce", ALL_REDUCE}, {"all_gather", ALL_GATHER}, {"reduce_scatter", ALL_GATHER},
    {"hypercube", ALL_GATHER},  {"broadcast", ONE_WAY},     {"reduce", ONE_WAY},
    {"gather", ONE_WAY},        {"scatter", ONE_WAY},
};

enum { COLLECTIVES = sizeof collectives / sizeof *collectives };

typedef struct {
    double size, seconds, algorithm_rate, bus_rate; /* the rates in GB/s */
    bool reduces, has_root, is_wrong;
} log_row;

typedef struct {
    int collective; /* in the table, or -1 */
    int ranks;
    bool shares_gpu, is_wrong;
    int garbled_line;
    int row_count;
    log_row rows[MOST_ROWS]; /* these two are not cleared between tests */
    char devices[MOST_DEVICES][96];
} test_so_far;

typedef struct {
    test_so_far test;
    moe_nccl_log *log;
    test_kind best_kind;
    char why_not[256]; /* of the first test that was of no use */
} log_reader;

/* Copies the next line, and moves past it. */
static bool take_line(const char **text, char line[LINE_BYTES])
{
    if (!**text)
        return false;
    const size_t length = strcspn(*text, "\n");
    snprintf(line, LINE_BYTES, "%.*s", (int)length, *text);
    *text += length + ((*text)[length] == '\n');
    return true;
}

static bool is_whole(const char *word)
{
    word += *word == '-';
    return *word && !word[strspn(word, "0123456789")];
}

static bool is_type(const char *word)
{
    static const char *const stems[] = {"float", "half", "double", "bfloat", "int", "uint", "f8", "fp8"};
    for (size_t i = 0; i < sizeof stems / sizeof *stems; i++)
        if (strncasecmp(word, stems[i], strlen(stems[i])) == 0)
            return true;
    return false;
}

/* A row is: size, count, type, [redop], [root], and twice time, algbw, busbw, errors. A launcher's prefix may
 * come before it. A time below 10,000 has decimals, which tells it from a root. */
static bool read_row(char *line, log_row *row)
{
    char *words[MOST_WORDS], *rest = NULL;
    int count = 0, at = 2;
    for (char *word = strtok_r(line, " ", &rest); word && count < MOST_WORDS;
         word = strtok_r(NULL, " ", &rest))
        words[count++] = word;
    while (at < count && !(is_type(words[at]) && is_whole(words[at - 1]) && is_whole(words[at - 2])))
        at++;
    *row = (log_row){0};
    if (at + 4 >= count || !moe_read_figure(words[at - 2], &row->size))
        return false;
    at++;
    if (isalpha((unsigned char)*words[at]))
        row->reduces = strcasecmp(words[at++], "none") != 0;
    if (is_whole(words[at]) && strlen(words[at]) < 5)
        row->has_root = *words[at++] != '-';
    if (at + 3 >= count || !moe_read_figure(words[at], &row->seconds) ||
        !moe_read_figure(words[at + 1], &row->algorithm_rate) ||
        !moe_read_figure(words[at + 2], &row->bus_rate))
        return false;
    row->seconds *= 1e-6;
    for (at += 3; at < count; at += 4) /* the old layout has a rounding error here, with an exponent */
        row->is_wrong |= is_whole(words[at]) && strtod(words[at], NULL) > 0;
    return true;
}

bool moe_looks_like_nccl_log(const char *text)
{
    char line[LINE_BYTES];
    log_row row;
    while (take_line(&text, line))
        if (strcasestr(line, "nThread ") || strcasestr(line, "algbw busbw") || read_row(line, &row))
            return true;
    return false;
}

/* The collective of the program that a line names, as in "./build/all_reduce_perf -g 2", or -1. */
static int find_collective(const char *line)
{
    const char *end = strcasestr(line, "_perf"), *start = end;
    while (end && start > line && (isalpha((unsigned char)start[-1]) || start[-1] == '_'))
        start--;
    for (int i = 0; end && i < COLLECTIVES; i++)
        if (strlen(collectives[i].name) == (size_t)(end - start) &&
            strncasecmp(start, collectives[i].name, end - start) == 0)
            return i;
    return -1;
}

/* "# Rank 0 Group 0 Pid 318 on host0 device 0 [0000:b4:00] NVIDIA ...": from "on" to "]" names the GPU. */
static void note_device(test_so_far *test, const char *line)
{
    const char *start = strcasestr(line, " on "), *end = start ? strchr(start, ']') : NULL;
    if (!end || !strcasestr(line, "Rank ") || !strcasestr(line, " Pid ") || !strcasestr(start, " device "))
        return;
    if (test->ranks < MOST_DEVICES) {
        snprintf(test->devices[test->ranks], sizeof *test->devices, "%.*s", (int)(end - start), start);
        for (int other = 0; other < test->ranks; other++)
            test->shares_gpu |= strcmp(test->devices[other], test->devices[test->ranks]) == 0;
    }
    test->ranks++;
}

static const log_row *fastest_row(const test_so_far *test)
{
    const log_row *fastest = test->rows;
    for (const log_row *row = test->rows; row < test->rows + test->row_count; row++)
        fastest = row->algorithm_rate > fastest->algorithm_rate ? row : fastest;
    return fastest;
}

static test_kind kind_of(const test_so_far *test)
{
    const log_row *row = fastest_row(test);
    if (row->has_root)
        return ONE_WAY;
    if (test->collective >= 0)
        return collectives[test->collective].kind;
    if (!row->reduces)
        return UNNAMED;
    return row->bus_rate >= 0.99 * row->algorithm_rate ? ALL_REDUCE : ALL_GATHER;
}

/* The share of a row's size that each rank sends. The printed rates have two decimals, so it is taken from
 * the number of ranks where one of the collectives' formulas agrees with them. */
static double sent_share(const test_so_far *test)
{
    const log_row *row = fastest_row(test);
    const double printed = row->bus_rate / row->algorithm_rate, slack = 0.002 + 0.015 / row->algorithm_rate;
    const double others = test->ranks > 1 ? (test->ranks - 1.0) / test->ranks : 1;
    double nearest = 1;
    for (int times = 1; times <= 2; times++)
        nearest = fabs(times * others - printed) < fabs(nearest - printed) ? times * others : nearest;
    return fabs(nearest - printed) <= slack ? nearest : printed;
}

static const char *find_fault(const test_so_far *test)
{
    if (test->shares_gpu)
        return "its ranks share one GPU, so it measures no link between cards";
    if (test->is_wrong)
        return "it reports wrong values, so the link corrupts data; see 'moerig doctor'";
    if (test->ranks == 1 || (fastest_row(test)->bus_rate == 0 && fastest_row(test)->algorithm_rate > 0.02))
        return "its bus bandwidth is 0, as in a run on one rank, which uses no link";
    if (kind_of(test) == ONE_WAY)
        return "its collective sends one way only, which overstates an exchange";
    if (test->rows[test->row_count - 1].size < LEAST_TOP_BYTES || fastest_row(test)->bus_rate == 0)
        return "it stops below 1 MB or 0.01 GB/s, too early to show the bandwidth";
    return NULL;
}

static void keep_test(const test_so_far *test, moe_nccl_test *kept)
{
    const double share = sent_share(test);
    *kept = (moe_nccl_test){.ranks = test->ranks,
                            .rows = test->row_count < MOE_NCCL_ROWS ? test->row_count : MOE_NCCL_ROWS};
    if (test->collective >= 0)
        snprintf(kept->collective, sizeof kept->collective, "%s", collectives[test->collective].name);
    for (int i = 0; i < kept->rows; i++) {
        const log_row *row = &test->rows[kept->rows > 1 ? i * (test->row_count - 1) / (kept->rows - 1) : 0];
        kept->sent_bytes[i] = share * row->size;
        kept->seconds[i] = row->seconds;
    }
}

static void finish_test(log_reader *reader)
{
    test_so_far *test = &reader->test;
    if (test->row_count == 0)
        return;
    const char *fault = find_fault(test);
    if (test->garbled_line && !*reader->why_not)
        snprintf(reader->why_not, sizeof reader->why_not,
                 "on line %d, the size over the time is not the bandwidth, so its columns are out of place",
                 test->garbled_line);
    if (fault && !*reader->why_not)
        snprintf(reader->why_not, sizeof reader->why_not, "%s", fault);
    if (!fault && !test->garbled_line) {
        const test_kind kind = kind_of(test);
        if (kind < reader->best_kind) {
            reader->best_kind = kind;
            keep_test(test, &reader->log->exchange);
        }
        if (kind == ALL_REDUCE && reader->log->all_reduce.rows == 0)
            keep_test(test, &reader->log->all_reduce);
    }
    memset(test, 0, offsetof(test_so_far, rows));
    test->collective = -1;
}

static void add_row(log_reader *reader, log_row row, int line_number)
{
    test_so_far *test = &reader->test;
    const double last_size = test->row_count > 0 ? test->rows[test->row_count - 1].size : 0;
    if (row.size < last_size) { /* the same ranks start again, with another type or operation */
        const bool shares_gpu = test->shares_gpu;
        const int ranks = test->ranks, collective = test->collective;
        finish_test(reader);
        test->shares_gpu = shares_gpu, test->ranks = ranks, test->collective = collective;
    }
    test->is_wrong |= row.is_wrong;
    if (row.size <= 0 || row.size == last_size || test->row_count == MOST_ROWS)
        return;
    const double rate = row.seconds > 0 ? row.size / row.seconds / 1e9 : INFINITY;
    if (!test->garbled_line && fabs(rate - row.algorithm_rate) > 0.011 + 0.02 * row.algorithm_rate)
        test->garbled_line = line_number;
    test->rows[test->row_count++] = row;
}

moe_status moe_nccl_log_read(const char *text, const char *name, moe_nccl_log *log)
{
    log_reader *reader = calloc(1, sizeof *reader);
    if (!reader)
        return MOE_FAIL("out of memory for %s", name);
    *log = (moe_nccl_log){0};
    reader->log = log;
    reader->best_kind = ONE_WAY;
    reader->test.collective = -1;
    char line[LINE_BYTES];
    for (int number = 1; take_line(&text, line); number++) {
        const int collective = find_collective(line);
        log_row row;
        if (collective >= 0 && strcasestr(line, "concluded")) {
            reader->test.collective = collective;
            finish_test(reader);
            reader->test.collective = -1;
        } else if (collective >= 0 || strcasestr(line, "nThread ") || strcasestr(line, "Using devices")) {
            finish_test(reader);
            reader->test.ranks = 0;
            reader->test.shares_gpu = false;
            reader->test.collective = collective >= 0 ? collective : reader->test.collective;
        } else if (strcasestr(line, "Out of bounds values")) {
            reader->test.is_wrong |= strcasestr(line, "FAILED") != NULL;
        } else if (strcasestr(line, " Pid ")) {
            note_device(&reader->test, line);
        } else if (read_row(line, &row)) {
            add_row(reader, row, number);
        }
    }
    finish_test(reader);
    log->is_all_to_all = reader->best_kind == ALL_TO_ALL;
    const moe_status status =
        log->exchange.rows > 0
            ? MOE_OK
            : MOE_REFUSE("%s is a log of nccl-tests with no usable figure: %s; give a log of "
                         "'alltoall_perf -b 1K -e 256M -f 2 -g N', on two or more GPUs",
                         name, *reader->why_not ? reader->why_not : "it has no whole row of results");
    free(reader);
    return status;
}

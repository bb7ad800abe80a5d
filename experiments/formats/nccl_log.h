/* The logs of nccl-tests, in the old layout and the new, as saved or pasted. */
#pragma once

#include "runtime/status.h"

#include <stdbool.h>

enum { MOE_NCCL_ROWS = 64 };

/* One test's out-of-place figures, without its rows of size 0. Of a longer test, rows are thinned evenly. */
typedef struct {
    char collective[24];              /* "alltoall"; empty if the log does not name it */
    int ranks;                        /* 0 if the log does not list them */
    int rows;                         /* 0 for no test */
    double sent_bytes[MOE_NCCL_ROWS]; /* by each rank, ascending: the bus bandwidth times the time */
    double seconds[MOE_NCCL_ROWS];
} moe_nccl_test;

typedef struct {
    moe_nccl_test exchange;   /* the test nearest to an all-to-all */
    bool is_all_to_all;       /* whether the log names it as one */
    moe_nccl_test all_reduce; /* may be no test */
} moe_nccl_log;

/* Whether clean text (pasted_text.h) has a heading or a row of such a log. */
bool moe_looks_like_nccl_log(const char *text);

/* Refuses, with the reason, a log with no test that measured a link both ways. `name` stands for the text. */
moe_status moe_nccl_log_read(const char *text, const char *name, moe_nccl_log *log);

/* What the timeline keeps of a page until it is read. Private to timeline/. */
#pragma once

#include "runtime/timeline/spans.h"

/* What begins at an event, if not a part. A TRANSFER's next entry is its TRANSFER_END. */
enum { STALL = MOE_TIMELINE_PARTS, PAGE_END, TRANSFER, TRANSFER_END };

typedef struct {
    moe_event *event;
    int begins;
    moe_label label; /* a part's has no name */
    moe_task task;
    moe_stream stream;   /* that the event is in */
    moe_channel channel; /* of a TRANSFER, or that a STALL waits on */
    moe_team team;       /* of a TRANSFER */

    /* Once read. */
    double seconds, end_seconds;
    double idle_seconds; /* how long a TRANSFER or a STALL waited for another stage */
} page_entry;

typedef struct {
    moe_label label;
    double start, end;
} host_wait;

typedef struct {
    page_entry *entries;
    moe_timed_transfer *transfers;
    host_wait *waits;
    int entry_count, entry_capacity, transfer_count, transfer_capacity, wait_count, wait_capacity;
    int64_t last_tickets[MOE_STREAMS];
    bool is_detailed;
    const char *const *part_names; /* NULL unless it keeps spans */
} page_record;

static inline bool moe_tasks_are_same(moe_task a, moe_task b)
{
    return a.micro_batch == b.micro_batch && a.pass == b.pass;
}

/* These three take turns on a page whose events have been read. The second tells each transfer how long it
 * waited for others, on a clock that is `offset_seconds` behind rank 0's, and is collective. */
void moe_page_find_ends(page_record *record);
moe_status moe_page_find_waits(page_record *record, moe_world *world, double offset_seconds);
void moe_page_add_up(page_record *record, moe_page *page);

/* Then this fills in at most SPANS_EACH spans for each entry, and one for each wait, and counts them. */
enum { SPANS_EACH = 3 };
int moe_page_list_spans(const page_record *page, double offset_seconds, moe_timed_span *spans);

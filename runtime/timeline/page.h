/* What the timeline keeps of a page until it is read. Private to timeline.c. */
#pragma once

#include "runtime/timeline/spans.h"

/* What begins at an event, if not a part. A TRANSFER's next entry is its TRANSFER_END. */
enum { STALL = MOE_TIMELINE_PARTS, PAGE_END, TRANSFER, TRANSFER_END };

typedef struct {
    moe_event *event;
    int begins;
    moe_label label;   /* a part's has no name */
    moe_stream stream; /* that the event is in */
    moe_team team;     /* of a TRANSFER */
    double seconds;    /* once read */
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

/* Fills in the seconds of a page that has been read: its parts', the exposed ones, and its transfers'. */
void moe_page_add_up(page_record *record, moe_page *page);

/* Fills in at most one span for each entry and each wait of a page that has been read, and counts them. */
int moe_page_list_spans(const page_record *page, double offset_seconds, moe_timed_span *spans);

#include "runtime/timeline/page.h"

#include <math.h>
#include <stdio.h>

void moe_page_add_up(page_record *record, moe_page *page)
{
    const page_entry *span = record->entries, *transfer_start = record->entries;
    moe_timed_transfer *transfer = record->transfers;
    for (const page_entry *entry = span + 1; entry < record->entries + record->entry_count; entry++) {
        if (entry->begins == TRANSFER) {
            transfer_start = entry;
        } else if (entry->begins == TRANSFER_END) {
            (transfer++)->seconds = fmax(entry->seconds - transfer_start->seconds, 0);
        } else {
            double *total =
                span->begins == STALL ? &page->exposed_seconds : &page->part_seconds[span->begins];
            *total += fmax(entry->seconds - span->seconds, 0);
            span = entry;
        }
    }
}

static moe_timed_span make_span(moe_span_kind kind, moe_label label, double start, double end)
{
    moe_timed_span span = {.kind = kind, .layer = label.layer, .start = start, .end = fmax(start, end)};
    snprintf(span.what, sizeof span.what, "%s", label.name);
    return span;
}

static moe_timed_span transfer_span(const page_entry *entry, const moe_timed_transfer *transfer)
{
    const moe_span_kind kind = entry->stream == MOE_STREAM_COMPUTE ? MOE_SPAN_COUNT_SWAP : MOE_SPAN_TRANSFER;
    moe_timed_span span = make_span(kind, entry->label, entry[0].seconds, entry[1].seconds);
    span.wait_seconds = transfer->wait_seconds;
    for (int rank = 0; rank < MOE_MAX_RANKS; rank++)
        span.bytes += transfer->bytes_to[rank];
    return span;
}

static moe_timed_span compute_span(const page_record *page, const page_entry *begun, double end)
{
    if (begun->begins == STALL)
        return make_span(MOE_SPAN_EXPOSED, begun->label, begun->seconds, end);
    const moe_label label = {.name = page->part_names[begun->begins], .layer = begun->label.layer};
    return make_span(MOE_SPAN_COMPUTE, label, begun->seconds, end);
}

int moe_page_list_spans(const page_record *page, double offset_seconds, moe_timed_span *spans)
{
    const page_entry *first = page->entries, *last = first + page->entry_count - 1, *begun = first;
    const moe_timed_transfer *transfer = page->transfers;
    int count = 0;
    spans[count++] = make_span(MOE_SPAN_PAGE, (moe_label){"page", 0, -1}, first->seconds, last->seconds);
    for (const page_entry *entry = first + 1; entry <= last; entry++) {
        if (entry->begins == TRANSFER) {
            spans[count++] = transfer_span(entry, transfer++);
        } else if (entry->begins != TRANSFER_END) {
            spans[count++] = compute_span(page, begun, entry->seconds);
            begun = entry;
        }
    }
    for (const host_wait *wait = page->waits; wait != NULL && wait < page->waits + page->wait_count; wait++)
        spans[count++] = make_span(MOE_SPAN_HOST_WAIT, wait->label, wait->start, wait->end);
    for (int i = 0; i < count; i++) {
        spans[i].start += offset_seconds;
        spans[i].end += offset_seconds;
    }
    return count;
}

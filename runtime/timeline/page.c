#include "runtime/timeline/page.h"

#include <math.h>
#include <stdio.h>

void moe_page_find_ends(page_record *record)
{
    double next_seconds = -INFINITY; /* in the compute stream */
    for (int index = record->entry_count - 1; index >= 0; index--) {
        page_entry *entry = &record->entries[index];
        entry->end_seconds =
            fmax(entry->seconds, entry->begins == TRANSFER ? entry[1].seconds : next_seconds);
        entry->idle_seconds = 0;
        if (entry->begins < TRANSFER)
            next_seconds = entry->seconds;
    }
}

/* A stall is bubble for as long as a transfer in its channel waits for another stage. No entry before
 * `*oldest` can be that transfer, for this stall or a later one. */
static double find_bubble(const page_entry *stall, const page_entry **oldest)
{
    double seconds = 0;
    for (const page_entry *entry = *oldest; entry <= stall || entry->begins >= TRANSFER; entry++) {
        const bool is_idle = entry->begins == TRANSFER && entry->channel == stall->channel &&
                             entry->idle_seconds > 0 && entry->seconds + entry->idle_seconds > stall->seconds;
        if (is_idle)
            seconds += fmax(fmin(entry->seconds + entry->idle_seconds, stall->end_seconds) -
                                fmax(entry->seconds, stall->seconds),
                            0);
        else if (entry == *oldest)
            ++*oldest;
    }
    return fmin(seconds, stall->end_seconds - stall->seconds);
}

void moe_page_add_up(page_record *record, moe_page *page)
{
    const page_entry *oldest[MOE_CHANNELS];
    for (moe_channel channel = 0; channel < MOE_CHANNELS; channel++)
        oldest[channel] = record->entries;
    for (page_entry *entry = record->entries; entry < record->entries + record->entry_count; entry++) {
        const double seconds = entry->end_seconds - entry->seconds;
        if (entry->begins < STALL)
            page->part_seconds[entry->begins] += seconds;
        if (entry->begins != STALL)
            continue;
        entry->idle_seconds = find_bubble(entry, &oldest[entry->channel]);
        page->bubble_seconds += entry->idle_seconds;
        page->exposed_seconds += seconds - entry->idle_seconds;
        if (entry->channel != MOE_CHANNEL_TEAMS)
            page->stage_exposed_seconds += seconds - entry->idle_seconds;
    }
}

static moe_timed_span make_span(moe_span_kind kind, moe_label label, int micro_batch, double start,
                                double end)
{
    moe_timed_span span = {.kind = kind,
                           .layer = label.layer,
                           .micro_batch = micro_batch,
                           .start = start,
                           .end = fmax(start, end)};
    snprintf(span.what, sizeof span.what, "%s", label.name);
    return span;
}

static moe_timed_span transfer_span(const page_entry *entry, const moe_timed_transfer *transfer)
{
    const moe_span_kind kind = entry->stream == MOE_STREAM_COMPUTE ? MOE_SPAN_COUNT_SWAP : MOE_SPAN_TRANSFER;
    moe_timed_span span = make_span(kind, entry->label, entry->task.micro_batch,
                                    entry->end_seconds - transfer->seconds, entry->end_seconds);
    span.wait_seconds = transfer->wait_seconds;
    span.channel = entry->channel;
    for (int rank = 0; rank < MOE_MAX_RANKS; rank++)
        span.bytes += transfer->bytes_to[rank];
    return span;
}

/* A part, or a stall with any bubble first. */
static int list_compute(const page_record *page, const page_entry *entry, moe_timed_span *spans)
{
    const double bubble_end = entry->seconds + entry->idle_seconds;
    const bool is_stall = entry->begins == STALL;
    const moe_label label = {is_stall ? entry->label.name : page->part_names[entry->begins], 0,
                             entry->label.layer};
    int count = 0;
    if (entry->idle_seconds > 0)
        spans[count++] =
            make_span(MOE_SPAN_BUBBLE, label, entry->task.micro_batch, entry->seconds, bubble_end);
    spans[count++] = make_span(is_stall ? MOE_SPAN_EXPOSED : MOE_SPAN_COMPUTE, label, entry->task.micro_batch,
                               bubble_end, entry->end_seconds);
    return count;
}

static int list_passes(const page_record *page, moe_timed_span *spans)
{
    int count = 0;
    moe_task before = {0};
    for (const page_entry *entry = page->entries; entry->begins != PAGE_END; entry++) {
        const moe_task task = entry->task;
        if (entry->begins >= TRANSFER)
            continue;
        if (task.pass && moe_tasks_are_same(task, before))
            spans[count - 1].end = entry->end_seconds;
        else if (task.pass)
            spans[count++] = make_span(MOE_SPAN_PASS, (moe_label){task.pass, 0, -1}, task.micro_batch,
                                       entry->seconds, entry->end_seconds);
        before = task;
    }
    return count;
}

int moe_page_list_spans(const page_record *page, double offset_seconds, moe_timed_span *spans)
{
    const page_entry *first = page->entries, *last = first + page->entry_count - 1;
    const moe_timed_transfer *transfer = page->transfers;
    spans[0] = make_span(MOE_SPAN_PAGE, (moe_label){"page", 0, -1}, -1, first->seconds, last->seconds);
    int count = 1 + list_passes(page, spans + 1);
    for (const page_entry *entry = first; entry < last; entry++) {
        if (entry->begins == TRANSFER)
            spans[count++] = transfer_span(entry, transfer++);
        else if (entry->begins != TRANSFER_END)
            count += list_compute(page, entry, spans + count);
    }
    for (const host_wait *wait = page->waits; wait != NULL && wait < page->waits + page->wait_count; wait++)
        spans[count++] = make_span(MOE_SPAN_HOST_WAIT, wait->label, -1, wait->start, wait->end);
    for (int i = 0; i < count; i++) {
        spans[i].start += offset_seconds;
        spans[i].end += offset_seconds;
    }
    return count;
}

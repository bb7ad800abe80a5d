/* A page is a list of events. Those in the compute stream cut its time into spans, each a part or a stall;
 * a transfer has two more. Events and lists are kept from page to page, so a steady run allocates nothing. */
#include "runtime/timeline/timeline.h"

#include "runtime/timeline/common_clock.h"
#include "runtime/timeline/page.h"

#include <stdlib.h>
#include <string.h>

enum { PAGES = 2 };

struct moe_timeline {
    moe_world *world;
    moe_device *device;
    moe_common_clock clock;
    page_record pages[PAGES];
    int64_t pages_closed, pages_read;
    page_record *open; /* or NULL */
    int part, layer;
    moe_task task;
    const char *const *part_names; /* for the next page */
    moe_timed_transfer *given;     /* the transfers of the page read last */
    int given_capacity;
    moe_timed_span *spans; /* likewise */
};

static moe_status note_device_wait(void *timeline, double start_seconds)
{
    return moe_timeline_add_wait(timeline, (moe_label){"device", 0, -1}, start_seconds);
}

moe_status moe_timeline_create(moe_world *world, moe_device *device, moe_timeline **timeline)
{
    *timeline = NULL;
    moe_common_clock clock;
    MOE_TRY(moe_common_clock_start(&clock, world));
    *timeline = malloc(sizeof **timeline);
    if (!*timeline)
        return MOE_FAIL("out of host memory");
    **timeline = (moe_timeline){.world = world, .device = device, .clock = clock};
    return MOE_OK;
}

void moe_timeline_destroy(moe_timeline *timeline)
{
    if (!timeline)
        return;
    for (page_record *page = timeline->pages; page < timeline->pages + PAGES; page++) {
        for (int i = 0; i < page->entry_capacity; i++)
            moe_event_destroy(timeline->device, page->entries[i].event);
        free(page->entries);
        free(page->transfers);
        free(page->waits);
    }
    if (timeline->device->listener == timeline)
        timeline->device->note_wait = NULL;
    free(timeline->spans);
    free(timeline->given);
    free(timeline);
}

/* A list with room for one more item, and zeros in any new ones. NULL leaves the old list as it was. */
static void *with_room(void *items, size_t item_bytes, int count, int *capacity)
{
    if (count < *capacity)
        return items;
    const int added = *capacity + 16;
    char *grown = realloc(items, (*capacity + added) * item_bytes);
    if (grown) {
        memset(grown + *capacity * item_bytes, 0, added * item_bytes);
        *capacity += added;
    }
    return grown;
}

/* Its event is yet to be set. */
static moe_status add_entry(moe_timeline *timeline, int begins, moe_label label)
{
    page_record *page = timeline->open;
    page_entry *entries = with_room(page->entries, sizeof *entries, page->entry_count, &page->entry_capacity);
    if (!entries)
        return MOE_FAIL("out of host memory");
    page->entries = entries;
    page_entry *entry = &entries[page->entry_count];
    if (!entry->event)
        MOE_TRY(moe_event_create(timeline->device, &entry->event));
    entry->begins = begins;
    entry->label = label;
    entry->task = timeline->task;
    page->entry_count++;
    return MOE_OK;
}

/* Ends the compute stream's span, if the page has one yet, and begins the next. */
static moe_status begin_span(moe_timeline *timeline, int begins, moe_label label)
{
    const page_record *page = timeline->open;
    MOE_TRY(add_entry(timeline, begins, label));
    if (page->part_names && page->entry_count > 1)
        moe_device_end_range(timeline->device);
    if (page->part_names && begins != PAGE_END) {
        label.name = begins == STALL ? label.name : page->part_names[begins];
        moe_device_begin_range(
            timeline->device,
            moe_name_span(begins == STALL ? MOE_SPAN_EXPOSED : MOE_SPAN_COMPUTE, label).text);
    }
    return moe_event_set(timeline->device, page->entries[page->entry_count - 1].event, MOE_STREAM_COMPUTE);
}

static moe_status begin_part(moe_timeline *timeline)
{
    return begin_span(timeline, timeline->part, (moe_label){.layer = timeline->layer});
}

void moe_timeline_keep_spans(moe_timeline *timeline, const char *const *part_names)
{
    timeline->part_names = part_names;
    timeline->device->note_wait = note_device_wait;
    timeline->device->listener = timeline;
}

static bool is_recording(const moe_timeline *timeline)
{
    return timeline && timeline->open && timeline->open->is_detailed;
}

moe_status moe_timeline_open_page(moe_timeline *timeline, bool detailed)
{
    if (timeline->open || timeline->pages_closed - timeline->pages_read == PAGES)
        return MOE_FAIL("a page of the timeline was opened before an earlier one was closed or read");
    page_record *page = timeline->open = &timeline->pages[timeline->pages_closed % PAGES];
    page->entry_count = page->transfer_count = page->wait_count = 0;
    memset(page->last_tickets, 0, sizeof page->last_tickets);
    page->is_detailed = detailed;
    page->part_names = detailed ? timeline->part_names : NULL;
    timeline->part = 0;
    timeline->layer = -1;
    timeline->task = (moe_task){.micro_batch = -1};
    return begin_part(timeline);
}

moe_status moe_timeline_close_page(moe_timeline *timeline)
{
    if (!timeline->open)
        return MOE_FAIL("the timeline has no open page to close");
    MOE_TRY(begin_span(timeline, PAGE_END, (moe_label){0}));
    timeline->open = NULL;
    timeline->pages_closed++;
    return MOE_OK;
}

moe_status moe_timeline_enter_task(moe_timeline *timeline, int part, int layer, moe_task task)
{
    if (part < 0 || part >= MOE_TIMELINE_PARTS)
        return MOE_FAIL("the timeline has no part %d", part);
    if (!is_recording(timeline))
        return MOE_OK;
    const bool has_new_name = layer != timeline->layer || !moe_tasks_are_same(task, timeline->task);
    const bool is_new = part != timeline->part || (timeline->open->part_names && has_new_name);
    timeline->part = part;
    timeline->layer = layer;
    timeline->task = task;
    return is_new ? begin_part(timeline) : MOE_OK;
}

moe_status moe_timeline_enter(moe_timeline *timeline, int part)
{
    return timeline ? moe_timeline_enter_task(timeline, part, timeline->layer, timeline->task) : MOE_OK;
}

moe_status moe_timeline_begin_stall(moe_timeline *timeline, moe_label label, moe_channel channel)
{
    if (!is_recording(timeline))
        return MOE_OK;
    MOE_TRY(begin_span(timeline, STALL, label));
    timeline->open->entries[timeline->open->entry_count - 1].channel = channel;
    return MOE_OK;
}

moe_status moe_timeline_end_stall(moe_timeline *timeline)
{
    return is_recording(timeline) ? begin_part(timeline) : MOE_OK;
}

moe_status moe_timeline_add_transfer(moe_timeline *timeline, const moe_transfer_facts *facts,
                                     moe_stopwatch *stopwatch)
{
    *stopwatch = (moe_stopwatch){.label = facts->label, .stream = facts->stream};
    if (!is_recording(timeline))
        return MOE_OK;
    page_record *page = timeline->open;
    moe_timed_transfer *transfers =
        with_room(page->transfers, sizeof *transfers, page->transfer_count, &page->transfer_capacity);
    if (!transfers)
        return MOE_FAIL("out of host memory");
    page->transfers = transfers;
    moe_timed_transfer *transfer = &transfers[page->transfer_count++];
    *transfer = (moe_timed_transfer){.label = facts->label, .channel = facts->channel};
    memcpy(transfer->bytes_to, facts->bytes_to, sizeof transfer->bytes_to);
    page->last_tickets[facts->stream] = facts->ticket;

    MOE_TRY(add_entry(timeline, TRANSFER, facts->label));
    MOE_TRY(add_entry(timeline, TRANSFER_END, facts->label));
    page_entry *entry = &page->entries[page->entry_count - 2];
    entry->team = facts->team;
    entry->channel = facts->channel;
    entry->stream = facts->stream;
    stopwatch->start = entry[0].event;
    stopwatch->end = entry[1].event;
    stopwatch->has_range = page->part_names != NULL;
    return MOE_OK;
}

moe_status moe_timeline_add_wait(moe_timeline *timeline, moe_label label, double start_seconds)
{
    if (!timeline || (!timeline->open && timeline->pages_read == timeline->pages_closed))
        return MOE_OK;
    page_record *page =
        timeline->open ? timeline->open : &timeline->pages[(timeline->pages_closed - 1) % PAGES];
    if (!page->part_names)
        return MOE_OK;
    host_wait *waits = with_room(page->waits, sizeof *waits, page->wait_count, &page->wait_capacity);
    if (!waits)
        return MOE_FAIL("out of host memory");
    page->waits = waits;
    waits[page->wait_count++] = (host_wait){label, start_seconds, moe_seconds()};
    return MOE_OK;
}

static moe_status read_events(moe_timeline *timeline, page_record *page)
{
    moe_device *device = timeline->device;
    for (moe_stream stream = MOE_STREAM_EXCHANGE; device->catch_up && stream < MOE_STREAMS; stream++)
        MOE_TRY(device->catch_up(device->watcher, stream, page->last_tickets[stream]));
    MOE_TRY(moe_event_wait(timeline->device, page->entries[page->entry_count - 1].event));
    for (page_entry *entry = page->entries; entry < page->entries + page->entry_count; entry++) {
        if (entry->begins >= TRANSFER) /* it may outlast the page */
            MOE_TRY(moe_event_wait(timeline->device, entry->event));
        MOE_TRY(moe_event_seconds(timeline->device, entry->event, &entry->seconds));
    }
    return MOE_OK;
}

/* The page's record may be opened again at once, so it swaps its list for the one given out last time. */
static void give_transfers(moe_timeline *timeline, page_record *record, moe_page *page)
{
    moe_timed_transfer *transfers = record->transfers;
    const int capacity = record->transfer_capacity;
    record->transfers = timeline->given;
    record->transfer_capacity = timeline->given_capacity;
    timeline->given = transfers;
    timeline->given_capacity = capacity;
    page->transfers = transfers;
    page->transfer_count = record->transfer_count;
}

static moe_status give_spans(moe_timeline *timeline, const page_record *record, moe_page *page)
{
    free(timeline->spans);
    page->spans = timeline->spans =
        calloc(SPANS_EACH * record->entry_count + record->wait_count, sizeof *page->spans);
    if (!page->spans)
        return MOE_FAIL("out of host memory");
    page->span_count = moe_page_list_spans(record, timeline->clock.offset_seconds, timeline->spans);
    return MOE_OK;
}

moe_status moe_timeline_read_page(moe_timeline *timeline, moe_page *page)
{
    if (timeline->pages_read == timeline->pages_closed)
        return MOE_FAIL("the timeline has no closed page to read");
    page_record *record = &timeline->pages[timeline->pages_read % PAGES];
    MOE_TRY(read_events(timeline, record));
    timeline->pages_read++;
    *page = (moe_page){.start = record->entries[0].seconds,
                       .end = record->entries[record->entry_count - 1].seconds};
    if (!record->is_detailed)
        return MOE_OK;

    moe_page_find_ends(record);
    MOE_TRY(moe_common_clock_renew(&timeline->clock, timeline->world));
    MOE_TRY(moe_page_find_waits(record, timeline->world, timeline->clock.offset_seconds));
    moe_page_add_up(record, page);
    if (record->part_names)
        MOE_TRY(give_spans(timeline, record, page));
    give_transfers(timeline, record, page);
    return MOE_OK;
}

/* A page is a list of marks. Those in the compute stream cut its time into spans, each a part or a stall;
 * a transfer has two more. Marks and lists are kept from page to page, so a steady run allocates nothing. */
#include "runtime/clock.h"
#include "runtime/recording.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { PAGES = 2 };

/* What begins at a mark, if not a part. */
enum { STALL = MOE_TIMELINE_PARTS, PAGE_END, TRANSFER, TRANSFER_END };

typedef struct {
    moe_mark *mark;
    int begins;
    moe_team team;  /* of a TRANSFER */
    double seconds; /* once read */
} page_entry;

typedef struct {
    page_entry *entries;
    moe_timed_transfer *transfers;
    int entry_count, entry_capacity, transfer_count, transfer_capacity;
    bool is_detailed;
} page_record;

struct moe_timeline {
    moe_world *world;
    moe_device *device;
    moe_common_clock clock;
    page_record pages[PAGES];
    int64_t pages_closed, pages_read;
    page_record *open; /* or NULL */
    int part;
    moe_timed_transfer *given; /* the transfers of the page read last */
    int given_capacity;
};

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
            moe_mark_destroy(timeline->device, page->entries[i].mark);
        free(page->entries);
        free(page->transfers);
    }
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

static moe_status add_entry(moe_timeline *timeline, moe_stream stream, int begins)
{
    page_record *page = timeline->open;
    page_entry *entries = with_room(page->entries, sizeof *entries, page->entry_count, &page->entry_capacity);
    if (!entries)
        return MOE_FAIL("out of host memory");
    page->entries = entries;
    page_entry *entry = &entries[page->entry_count];
    if (!entry->mark)
        MOE_TRY(moe_mark_create(timeline->device, &entry->mark));
    entry->begins = begins;
    page->entry_count++;
    return moe_mark_set(timeline->device, entry->mark, stream);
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
    page->entry_count = page->transfer_count = 0;
    page->is_detailed = detailed;
    timeline->part = 0;
    return add_entry(timeline, MOE_STREAM_COMPUTE, timeline->part);
}

moe_status moe_timeline_close_page(moe_timeline *timeline)
{
    if (!timeline->open)
        return MOE_FAIL("the timeline has no open page to close");
    MOE_TRY(add_entry(timeline, MOE_STREAM_COMPUTE, PAGE_END));
    timeline->open = NULL;
    timeline->pages_closed++;
    return MOE_OK;
}

moe_status moe_timeline_enter(moe_timeline *timeline, int part)
{
    if (part < 0 || part >= MOE_TIMELINE_PARTS)
        return MOE_FAIL("the timeline has no part %d", part);
    if (!is_recording(timeline) || part == timeline->part)
        return MOE_OK;
    timeline->part = part;
    return add_entry(timeline, MOE_STREAM_COMPUTE, part);
}

moe_status moe_timeline_begin_stall(moe_timeline *timeline)
{
    return is_recording(timeline) ? add_entry(timeline, MOE_STREAM_COMPUTE, STALL) : MOE_OK;
}

moe_status moe_timeline_end_stall(moe_timeline *timeline)
{
    return is_recording(timeline) ? add_entry(timeline, MOE_STREAM_COMPUTE, timeline->part) : MOE_OK;
}

moe_status moe_timeline_begin_transfer(moe_timeline *timeline, moe_stream stream, moe_label label,
                                       moe_team team, const int64_t *bytes_to)
{
    if (!is_recording(timeline))
        return MOE_OK;
    page_record *page = timeline->open;
    moe_timed_transfer *transfers =
        with_room(page->transfers, sizeof *transfers, page->transfer_count, &page->transfer_capacity);
    if (!transfers)
        return MOE_FAIL("out of host memory");
    page->transfers = transfers;
    moe_timed_transfer *transfer = &transfers[page->transfer_count++];
    *transfer = (moe_timed_transfer){.label = label};
    memcpy(transfer->bytes_to, bytes_to, sizeof transfer->bytes_to);
    MOE_TRY(add_entry(timeline, stream, TRANSFER));
    page->entries[page->entry_count - 1].team = team;
    return MOE_OK;
}

moe_status moe_timeline_end_transfer(moe_timeline *timeline, moe_stream stream)
{
    return is_recording(timeline) ? add_entry(timeline, stream, TRANSFER_END) : MOE_OK;
}

static moe_status read_marks(moe_timeline *timeline, page_record *page)
{
    MOE_TRY(moe_mark_wait(timeline->device, page->entries[page->entry_count - 1].mark));
    for (page_entry *entry = page->entries; entry < page->entries + page->entry_count; entry++) {
        if (entry->begins >= TRANSFER) /* it may outlast the page */
            MOE_TRY(moe_mark_wait(timeline->device, entry->mark));
        MOE_TRY(moe_mark_seconds(timeline->device, entry->mark, &entry->seconds));
    }
    return MOE_OK;
}

static void add_up_spans(page_record *record, moe_page *page)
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

/* A team's members start the same transfers in the same order, so their lists of start times line up. */
static moe_status find_waits(moe_timeline *timeline, page_record *page, moe_team team)
{
    struct {
        moe_timed_transfer *transfer;
        double start;
    } *mine = malloc(page->transfer_count * sizeof *mine);
    double *latest = malloc(page->transfer_count * sizeof *latest);
    moe_status status = mine && latest ? MOE_OK : MOE_FAIL("out of host memory");

    int count = 0;
    moe_timed_transfer *transfer = page->transfers;
    for (int i = 0; status == MOE_OK && i < page->entry_count; i++) {
        const page_entry *entry = &page->entries[i];
        if (entry->begins == TRANSFER && entry->team == team) {
            mine[count].transfer = transfer;
            mine[count].start = latest[count] = entry->seconds + timeline->clock.offset_seconds;
            count++;
        }
        transfer += entry->begins == TRANSFER;
    }
    if (status == MOE_OK)
        status = moe_world_max(timeline->world, team, latest, count);
    for (int i = 0; status == MOE_OK && i < count; i++)
        mine[i].transfer->wait_seconds = fmin(latest[i] - mine[i].start, mine[i].transfer->seconds);
    free(mine);
    free(latest);
    return status;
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

moe_status moe_timeline_read_page(moe_timeline *timeline, moe_page *page)
{
    if (timeline->pages_read == timeline->pages_closed)
        return MOE_FAIL("the timeline has no closed page to read");
    page_record *record = &timeline->pages[timeline->pages_read++ % PAGES];
    MOE_TRY(read_marks(timeline, record));
    *page = (moe_page){.start = record->entries[0].seconds,
                       .end = record->entries[record->entry_count - 1].seconds};
    if (!record->is_detailed)
        return MOE_OK;

    add_up_spans(record, page);
    MOE_TRY(moe_common_clock_renew(&timeline->clock, timeline->world));
    for (moe_team team = 0; record->transfer_count > 0 && team < MOE_TEAMS; team++)
        MOE_TRY(find_waits(timeline, record, team));
    give_transfers(timeline, record, page);
    return MOE_OK;
}

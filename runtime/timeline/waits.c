/* A team's members start the same transfers in the same order, and a stage's n-th send is its neighbour's
 * n-th receive. So lists of start times line up, and their maximum tells when each transfer could really
 * begin. */
#include "runtime/ranks/collectives.h"
#include "runtime/timeline/page.h"

#include <math.h>
#include <stdlib.h>

/* The two ends of a channel between stages share a list. List 0 is for transfers of the whole team. */
static int list_of(moe_channel channel, int stage)
{
    const int lists[MOE_CHANNELS] = {[MOE_FROM_PREVIOUS] = 2 * stage - 1,
                                     [MOE_TO_PREVIOUS] = 2 * stage,
                                     [MOE_TO_NEXT] = 2 * stage + 1,
                                     [MOE_FROM_NEXT] = 2 * stage + 2};
    return lists[channel];
}

static moe_status find_longest_list(const page_record *page, moe_world *world, moe_team team, int *length)
{
    int counts[MOE_CHANNELS] = {0};
    double most = 0;
    for (const page_entry *entry = page->entries; entry < page->entries + page->entry_count; entry++)
        if (entry->begins == TRANSFER && entry->team == team)
            most = fmax(most, ++counts[entry->channel]);
    if (team == MOE_TEAM_PIPELINE)
        MOE_TRY(moe_world_max(world, team, &most, 1));
    *length = (int)most;
    return MOE_OK;
}

static void note_wait(const moe_world *world, page_entry *entry, moe_timed_transfer *transfer, double seconds)
{
    transfer->seconds = entry->end_seconds - entry->seconds;
    seconds = fmin(seconds, transfer->seconds);
    entry->idle_seconds = moe_mesh_team_spans_stages(&world->mesh, entry->team) ? seconds : 0;
    if (entry->channel == MOE_CHANNEL_TEAMS)
        transfer->wait_seconds = seconds;
    else
        transfer->seconds -= seconds;
}

static moe_status find_team_waits(page_record *page, moe_world *world, moe_team team, double offset_seconds)
{
    const int lists = team == MOE_TEAM_PIPELINE ? 2 * world->mesh.stages - 1 : 1;
    int length = 0;
    MOE_TRY(find_longest_list(page, world, team, &length));
    if (length == 0)
        return MOE_OK;
    double *latest = calloc((size_t)length * lists, sizeof *latest); /* [length, lists] */
    if (!latest)
        return MOE_FAIL("out of host memory");
    const page_entry *end = page->entries + page->entry_count;
    int put[MOE_CHANNELS] = {0}, taken[MOE_CHANNELS] = {0};
    for (const page_entry *entry = page->entries; entry < end; entry++)
        if (entry->begins == TRANSFER && entry->team == team)
            latest[put[entry->channel]++ * lists + list_of(entry->channel, world->stage)] =
                entry->seconds + offset_seconds;
    const moe_status status = moe_world_max(world, team, latest, length * lists);

    moe_timed_transfer *transfer = page->transfers;
    for (page_entry *entry = page->entries; status == MOE_OK && entry < end; entry++) {
        if (entry->begins == TRANSFER && entry->team == team)
            note_wait(world, entry, transfer,
                      latest[taken[entry->channel]++ * lists + list_of(entry->channel, world->stage)] -
                          (entry->seconds + offset_seconds));
        transfer += entry->begins == TRANSFER;
    }
    free(latest);
    return status;
}

moe_status moe_page_find_waits(page_record *record, moe_world *world, double offset_seconds)
{
    for (moe_team team = 0; team < MOE_TEAMS; team++)
        MOE_TRY(find_team_waits(record, world, team, offset_seconds));
    return MOE_OK;
}

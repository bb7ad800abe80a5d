/* Transfers that run while their rank does something else. The ranks are one group. */
#include "tests/runtime/rig.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>

enum { MESSAGE_BYTES = 9 << 20, SUM_VALUES = 1000, MOST_RANGES = 16 };

static const moe_label DISPATCH = {"dispatch", 0, 2}, SUM = {"sum", 1, -1};

/* Starts passing bytes to the next rank, and then a sum. Memory holds those sent, received and summed. */
static moe_status start_both(test_rig *rig, size_t bytes, moe_ticket *ticket)
{
    const int expert_ranks = rig->world->mesh.expert_ranks, me = rig->world->expert_rank;
    moe_message out = {(me + 1) % expert_ranks, rig->memory, bytes};
    moe_message in = {(me + expert_ranks - 1) % expert_ranks, rig->memory + bytes, bytes};
    MOE_TRY(moe_exchange_start(rig->exchange, &(moe_all_to_all){DISPATCH, &out, &in, 1, 1}, ticket));
    memset(&in, 0, sizeof in); /* the lists are read during the start only */
    return moe_exchange_start_sum(rig->exchange, SUM, MOE_TEAM_ALL, (float *)(rig->memory + 2 * bytes),
                                  SUM_VALUES, ticket);
}

/* Rank 0 starts before the others may, and finishes only after they have. It comes straight from a tight loop
 * of transfers, in which nothing needed a thread. */
static moe_status transfers_need_no_help(test_rig *rig)
{
    moe_world *world = rig->world;
    const size_t bytes = MESSAGE_BYTES, all_bytes = 2 * bytes + SUM_VALUES * sizeof(float);
    float *values = (float *)(rig->host + 2 * bytes);
    memset(rig->host, world->rank + 1, 2 * bytes);
    for (int i = 0; i < SUM_VALUES; i++)
        values[i] = (float)i;
    MOE_TRY(moe_device_copy(rig->device, MOE_STREAM_COMPUTE, rig->memory, rig->host, all_bytes));
    moe_ticket ticket = 0;
    for (int i = 0; i < 10; i++) {
        MOE_TRY(moe_exchange_start(rig->exchange, &(moe_all_to_all){.label = DISPATCH}, &ticket));
        MOE_TRY(moe_exchange_finish(rig->exchange, ticket));
    }
    if (world->rank == 0)
        MOE_TRY(start_both(rig, bytes, &ticket));
    MOE_TRY(moe_world_barrier(world));
    if (world->rank > 0) {
        MOE_TRY(start_both(rig, bytes, &ticket));
        MOE_TRY(moe_exchange_finish(rig->exchange, ticket));
    }
    MOE_TRY(moe_world_barrier(world));
    MOE_TRY(moe_exchange_finish(rig->exchange, ticket));
    MOE_TRY(moe_device_copy(rig->device, MOE_STREAM_COMPUTE, rig->host, rig->memory, all_bytes));
    MOE_TRY(moe_device_finish_stream(rig->device, MOE_STREAM_COMPUTE));
    size_t wrong = 0;
    for (size_t at = bytes; at < 2 * bytes; at++)
        wrong += rig->host[at] != (world->rank + world->ranks - 1) % world->ranks + 1;
    for (int i = 0; i < SUM_VALUES; i++)
        wrong += values[i] != (float)(i * world->ranks);
    rig_expect(wrong == 0, "%zu bytes and sums are wrong", wrong);
    return MOE_OK;
}

static pthread_mutex_t range_lock = PTHREAD_MUTEX_INITIALIZER;
static moe_span_name ranges[MOST_RANGES];
static int range_count;
static _Thread_local int range_depth;

static void begin_range(const char *name)
{
    pthread_mutex_lock(&range_lock);
    snprintf(ranges[range_count++ % MOST_RANGES].text, sizeof ranges->text, "%s", name);
    pthread_mutex_unlock(&range_lock);
    range_depth++;
}

static void end_range(void)
{
    range_depth--;
}

static int count_ranges(const char *name)
{
    int count = 0;
    for (int i = 0; i < range_count && i < MOST_RANGES; i++)
        count += strcmp(ranges[i].text, name) == 0;
    return count;
}

static moe_status write_page(test_rig *rig, const char *const *part_names)
{
    moe_ticket ticket = 0;
    moe_page page;
    moe_timeline_keep_spans(rig->timeline, part_names);
    MOE_TRY(moe_timeline_open_page(rig->timeline, true));
    MOE_TRY(moe_timeline_enter_task(rig->timeline, 1, 2, (moe_task){.micro_batch = -1}));
    MOE_TRY(start_both(rig, 1024, &ticket));
    MOE_TRY(moe_exchange_finish(rig->exchange, ticket));
    MOE_TRY(moe_timeline_close_page(rig->timeline));
    return moe_timeline_read_page(rig->timeline, &page);
}

static moe_status ranges_name_the_kept_spans(test_rig *rig)
{
    static const char *const part_names[] = {"first", "experts"};
    static const struct {
        const char *name;
        int count;
    } expected[] = {{"first", 1}, {"experts of layer 2", 4}, {"dispatch of layer 2", 1},
                    {"sum", 1},   {"exposed sum", 2},        {"exposed dispatch of layer 2", 1}};
    static moe_device_ops ops;
    ops = *rig->device->ops;
    ops.begin_range = begin_range;
    ops.end_range = end_range;
    rig->device->ops = &ops;
    MOE_TRY(write_page(rig, part_names));
    MOE_TRY(write_page(rig, NULL));
    rig_expect(range_depth == 0, "%d ranges were left open", range_depth);
    for (size_t i = 0; i < sizeof expected / sizeof *expected; i++)
        rig_expect(count_ranges(expected[i].name) == expected[i].count, "%d ranges are named '%s'",
                   count_ranges(expected[i].name), expected[i].name);
    return MOE_OK;
}

const rig_case overlap_cases[] = {
    {"transfers_need_no_help", transfers_need_no_help},
    {"ranges_name_the_kept_spans", ranges_name_the_kept_spans},
    {NULL, NULL},
};

/* What the timeline makes of transfers whose times the test dictates. Those are in hours, beside which the
 * real time that a case takes, and the error in the ranks' common clock, round to nothing. */
#include "tests/runtime/rig.h"

#include <math.h>
#include <stdatomic.h>

static const double HOUR_SECONDS = 3600;

static double began_seconds; /* the case, on this rank's clock */
static int ending_hour;      /* of the next transfer */
static atomic_bool has_ended;

static double at_hour(int hour)
{
    return began_seconds + hour * HOUR_SECONDS;
}

static long hours(double seconds)
{
    return lround(seconds / HOUR_SECONDS);
}

static moe_status end_on_time(moe_transport *transport, moe_team team, const moe_all_to_all *transfer)
{
    MOE_TRY(moe_mpi_transport.all_to_all(transport, team, transfer));
    rig_stream_seconds[MOE_STREAM_EXCHANGE] = at_hour(ending_hour);
    has_ended = true;
    return MOE_OK;
}

moe_transport_ops rig_scripted_transport(bool blocks_host)
{
    moe_transport_ops transport = moe_mpi_transport;
    transport.all_to_all = end_on_time;
    transport.blocks_host = blocks_host;
    return transport;
}

static moe_status open_page(test_rig *rig)
{
    MOE_TRY(moe_world_barrier(rig->world));
    rig_stream_seconds[MOE_STREAM_COMPUTE] = rig_stream_seconds[MOE_STREAM_EXCHANGE] = began_seconds =
        moe_seconds();
    return moe_timeline_open_page(rig->timeline, true);
}

static void compute_until(int hour)
{
    rig_stream_seconds[MOE_STREAM_COMPUTE] = at_hour(hour);
}

/* A byte to every other member, in a transfer that is to end at `hour`. */
static moe_status greet(test_rig *rig, moe_team team, int hour, moe_ticket *ticket)
{
    moe_message sends[MOE_MAX_RANKS] = {0}, receives[MOE_MAX_RANKS] = {0};
    const int members = moe_team_size(rig->world, team), peers = members - 1;
    for (int i = 0; i < peers; i++) {
        const int member = (moe_team_index(rig->world, team) + 1 + i) % members;
        sends[i] = (moe_message){member, rig->memory, 1};
        receives[i] = (moe_message){member, rig->memory + 1 + i, 1};
    }
    ending_hour = hour;
    has_ended = false;
    return moe_exchange_start_in(rig->exchange, team,
                                 &(moe_all_to_all){RIG_LABEL, sends, receives, peers, peers}, ticket);
}

static void expect_transfer(const moe_page *page, int index, int lasted, int waited)
{
    const moe_timed_transfer *transfer = &page->transfers[index];
    rig_expect(hours(transfer->seconds) == lasted && hours(transfer->wait_seconds) == waited,
               "transfer %d took %ld hours and waited %ld, not %d and %d", index, hours(transfer->seconds),
               hours(transfer->wait_seconds), lasted, waited);
}

static void expect_compute(const moe_page *page, int computed, int exposed)
{
    rig_expect(hours(page->part_seconds[0]) == computed && hours(page->exposed_seconds) == exposed &&
                   hours(page->end - page->start) == computed + exposed,
               "%ld hours were compute and %ld exposed, not %d and %d", hours(page->part_seconds[0]),
               hours(page->exposed_seconds), computed, exposed);
}

/* The last rank is ten hours late for a transfer in its group. The other groups feel that only in the
 * transfer of all ranks that follows. Each takes an hour, once all have come. */
static moe_status late_rank_shows_as_waiting(test_rig *rig)
{
    const moe_world *world = rig->world;
    const int lateness = world->rank == world->ranks - 1 ? 10 : 0;
    const int group_lateness = world->rank >= world->ranks - world->mesh.expert_ranks ? 10 : 0;
    moe_ticket ticket = 0;
    moe_page page;
    MOE_TRY(open_page(rig));
    compute_until(lateness);
    MOE_TRY(greet(rig, MOE_TEAM_GROUP, group_lateness + 1, &ticket));
    MOE_TRY(moe_exchange_finish(rig->exchange, ticket));
    MOE_TRY(greet(rig, MOE_TEAM_ALL, 12, &ticket));
    MOE_TRY(moe_exchange_finish(rig->exchange, ticket));
    MOE_TRY(moe_timeline_close_page(rig->timeline));
    MOE_TRY(moe_timeline_read_page(rig->timeline, &page));
    expect_transfer(&page, 0, group_lateness - lateness + 1, group_lateness - lateness);
    expect_transfer(&page, 1, 11 - group_lateness, 10 - group_lateness);
    expect_compute(&page, lateness, 12 - lateness);
    return MOE_OK;
}

/* Compute is held, with no call to the exchange, until the transfer has ended. */
static moe_status hidden_transfer_keeps_its_own_time(test_rig *rig)
{
    const int lateness = rig->world->rank == rig->world->ranks - 1 ? 3 : 0;
    moe_ticket ticket = 0;
    moe_page page;
    MOE_TRY(open_page(rig));
    compute_until(lateness);
    MOE_TRY(greet(rig, MOE_TEAM_ALL, 4, &ticket));
    while (!has_ended)
        moe_nap(1e-3);
    compute_until(9);
    MOE_TRY(moe_exchange_finish(rig->exchange, ticket));
    MOE_TRY(moe_timeline_close_page(rig->timeline));
    MOE_TRY(moe_timeline_read_page(rig->timeline, &page));
    expect_transfer(&page, 0, 4 - lateness, 3 - lateness);
    expect_compute(&page, 9, 0);
    return MOE_OK;
}

/* Rank 0 has closed its page before the others start. */
static moe_status reading_waits_for_a_transfer_that_outlasts_its_page(test_rig *rig)
{
    moe_ticket ticket = 0;
    moe_page page;
    MOE_TRY(open_page(rig));
    if (rig->world->rank > 0)
        MOE_TRY(moe_world_barrier(rig->world));
    MOE_TRY(greet(rig, MOE_TEAM_ALL, 5, &ticket));
    MOE_TRY(moe_timeline_close_page(rig->timeline));
    if (rig->world->rank == 0)
        MOE_TRY(moe_world_barrier(rig->world));
    MOE_TRY(moe_timeline_read_page(rig->timeline, &page));
    expect_transfer(&page, 0, 5, 0);
    return moe_exchange_finish(rig->exchange, ticket);
}

/* Writes a transfer into the timeline as an exchange would, with nothing sent. */
static moe_status note_transfer(test_rig *rig, moe_team team, moe_channel channel, int start, int end)
{
    const moe_transfer_facts facts = {
        .label = RIG_LABEL, .team = team, .channel = channel, .stream = MOE_STREAM_EXCHANGE + channel};
    moe_stopwatch stopwatch;
    MOE_TRY(moe_timeline_add_transfer(rig->timeline, &facts, &stopwatch));
    rig_stream_seconds[facts.stream] = at_hour(start);
    MOE_TRY(moe_stopwatch_start(&stopwatch, rig->device));
    rig_stream_seconds[facts.stream] = at_hour(end);
    return moe_stopwatch_stop(&stopwatch, rig->device);
}

static moe_status note_stall(test_rig *rig, moe_channel channel, int start, int end)
{
    compute_until(start);
    MOE_TRY(moe_timeline_begin_stall(rig->timeline, RIG_LABEL, channel));
    compute_until(end);
    return moe_timeline_end_stall(rig->timeline);
}

/* Each receive is posted at hour 0. Stage s sends at hour 10 (s + 1), which takes 3 hours, and the next needs
 * that from hour 2 on. Only stage 1 sends back, from 40 to 45, which stage 0 needs from 43 on. The sum of all
 * ranks then waits for stage 0, from hour 50 to 60, and takes one more. */
static moe_status write_staged_page(test_rig *rig)
{
    const int stage = rig->world->stage, sum_start = stage == 0 ? 60 : 50;
    MOE_TRY(open_page(rig));
    if (stage == 0)
        MOE_TRY(note_transfer(rig, MOE_TEAM_PIPELINE, MOE_FROM_NEXT, 0, 45));
    if (stage > 0) {
        MOE_TRY(note_transfer(rig, MOE_TEAM_PIPELINE, MOE_FROM_PREVIOUS, 0, 10 * stage + 3));
        MOE_TRY(note_stall(rig, MOE_FROM_PREVIOUS, 2, 10 * stage + 3));
    }
    if (stage < rig->world->mesh.stages - 1)
        MOE_TRY(note_transfer(rig, MOE_TEAM_PIPELINE, MOE_TO_NEXT, 10 * stage + 10, 10 * stage + 13));
    if (stage == 1)
        MOE_TRY(note_transfer(rig, MOE_TEAM_PIPELINE, MOE_TO_PREVIOUS, 40, 45));
    if (stage == 0) { /* the first stall is for another channel than the one that is idle meanwhile */
        MOE_TRY(note_stall(rig, MOE_TO_NEXT, 12, 13));
        MOE_TRY(note_stall(rig, MOE_FROM_NEXT, 43, 45));
    }
    MOE_TRY(note_transfer(rig, MOE_TEAM_ALL, MOE_CHANNEL_TEAMS, sum_start, 61));
    MOE_TRY(note_stall(rig, MOE_CHANNEL_TEAMS, sum_start, 61));
    return moe_timeline_close_page(rig->timeline);
}

static moe_status waiting_for_another_stage_is_bubble(test_rig *rig)
{
    const moe_mesh before = rig->world->mesh;
    const moe_mesh mesh = {.ranks = 4, .stages = 4, .expert_ranks = 1, .order = {0, 3, 1, 2}};
    moe_page page;
    MOE_TRY(moe_world_arrange(rig->world, &mesh));
    MOE_TRY(write_staged_page(rig));
    MOE_TRY(moe_timeline_read_page(rig->timeline, &page));
    const int stage = rig->world->stage, bubble = stage == 0 ? 0 : 10 * stage - 2 + 10;
    rig_expect(hours(page.bubble_seconds) == bubble && hours(page.exposed_seconds) == 4 &&
                   hours(page.stage_exposed_seconds) == 3 && hours(page.part_seconds[0]) == 61 - 4 - bubble,
               "stage %d had %ld hours of bubble, and %ld exposed, %ld of them between stages", stage,
               hours(page.bubble_seconds), hours(page.exposed_seconds), hours(page.stage_exposed_seconds));
    expect_transfer(&page, 0, stage == 0 ? 5 : 3, 0);
    return moe_world_arrange(rig->world, &before);
}

/* For a transport that runs on by itself, whose finish holds up the compute stream; and for one that does
 * not. */
const rig_case stream_cases[] = {{"late_rank_shows_as_waiting", late_rank_shows_as_waiting},
                                 {"waiting_for_another_stage_is_bubble", waiting_for_another_stage_is_bubble},
                                 {NULL, NULL}};
const rig_case thread_cases[] = {
    {"hidden_transfer_keeps_its_own_time", hidden_transfer_keeps_its_own_time},
    {"reading_waits_for_a_transfer_that_outlasts_its_page",
     reading_waits_for_a_transfer_that_outlasts_its_page},
    {NULL, NULL},
};

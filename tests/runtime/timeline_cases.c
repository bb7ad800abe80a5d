#include "tests/runtime/rig.h"

/* Sends 1000 (expert rank + 1) bytes, in two messages, to the next expert rank. */
static moe_status pass_on(test_rig *rig, moe_label label)
{
    const int expert_ranks = rig->world->mesh.expert_ranks, me = rig->world->expert_rank;
    const int next = (me + 1) % expert_ranks, previous = (me + expert_ranks - 1) % expert_ranks,
              count = expert_ranks > 1 ? 2 : 0;
    char *in = rig->memory + RIG_BYTES / 2;
    const moe_message sends[] = {{next, rig->memory, 1000}, {next, rig->memory + 1000, (size_t)1000 * me}};
    const moe_message receives[] = {{previous, in, 1000}, {previous, in + 1000, (size_t)1000 * previous}};
    moe_ticket ticket = 0;
    MOE_TRY(
        moe_exchange_start(rig->exchange, &(moe_all_to_all){label, sends, receives, count, count}, &ticket));
    return moe_exchange_finish(rig->exchange, ticket);
}

static moe_status sum_over_all(test_rig *rig, moe_label label)
{
    moe_ticket ticket = 0;
    const size_t count = (size_t)100 * rig->world->ranks;
    MOE_TRY(moe_exchange_start_sum(rig->exchange, label, MOE_TEAM_ALL, (float *)rig->memory, count, &ticket));
    return moe_exchange_finish(rig->exchange, ticket);
}

/* Groups make different numbers of transfers here, as they do when one needs more rounds than another. */
static moe_status bytes_are_counted(test_rig *rig)
{
    const moe_world *world = rig->world;
    const int rounds = moe_team_index(world, MOE_TEAM_REPLICAS) + 1;
    MOE_TRY(moe_timeline_open_page(rig->timeline, true));
    MOE_TRY(moe_exchange_swap_counts(rig->exchange, (moe_label){"plan", 0, 7}, rig->memory, 8, rig->host));
    for (int round = 0; round < rounds; round++)
        MOE_TRY(pass_on(rig, (moe_label){"dispatch", 1, 7}));
    MOE_TRY(sum_over_all(rig, (moe_label){"sum", 2, 7}));
    MOE_TRY(moe_timeline_close_page(rig->timeline));
    moe_page page;
    MOE_TRY(moe_timeline_read_page(rig->timeline, &page));

    /* What was read stays valid while later pages are written. */
    for (int i = 0; i < 2; i++) {
        MOE_TRY(moe_timeline_open_page(rig->timeline, true));
        MOE_TRY(pass_on(rig, (moe_label){"later", 0, 8}));
        MOE_TRY(moe_timeline_close_page(rig->timeline));
    }
    const int expected_count = (world->mesh.expert_ranks > 1 ? 1 + rounds : 0) + (world->ranks > 1);
    rig_expect(page.transfer_count == expected_count, "%d transfers, not %d", page.transfer_count,
               expected_count);
    const int first = world->rank - world->expert_rank,
              next = first + (world->expert_rank + 1) % world->mesh.expert_ranks;
    for (int i = 0; i < page.transfer_count; i++) {
        const moe_timed_transfer *transfer = &page.transfers[i];
        const int kind = i + 1 == page.transfer_count ? 2 : i > 0;
        rig_expect(transfer->label.kind == kind && transfer->label.layer == 7, "transfer %d is misnamed", i);
        for (int rank = 0; rank < MOE_MAX_RANKS; rank++) {
            const bool is_peer =
                rank != world->rank && rank >= first && rank < first + world->mesh.expert_ranks;
            const int expected[] = {is_peer ? 8 : 0, rank == next ? 1000 * (world->expert_rank + 1) : 0,
                                    rank == (world->rank + 1) % world->ranks ? 800 * (world->ranks - 1) : 0};
            rig_expect(transfer->bytes_to[rank] == expected[kind],
                       "transfer %d sent rank %d %lld bytes, not %d", i, rank,
                       (long long)transfer->bytes_to[rank], expected[kind]);
        }
    }
    MOE_TRY(moe_timeline_read_page(rig->timeline, &page));
    return moe_timeline_read_page(rig->timeline, &page);
}

const rig_case timeline_cases[] = {
    {"bytes_are_counted", bytes_are_counted},
    {NULL, NULL},
};

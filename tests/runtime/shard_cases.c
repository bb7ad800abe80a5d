/* Reduce-scatter and all-gather, in every team. */
#include "tests/runtime/rig.h"

#include <math.h>
#include <string.h>

enum { MARGIN = 3, LAYOUTS = 3 };

/* Equal shards; unequal ones, the second of them empty; and one larger than MPI takes at a time.
 * Gives the items in all, with a margin at each end that is in no shard. */
static size_t lay_out(int layout, int members, size_t *starts)
{
    starts[0] = MARGIN;
    for (int member = 0; member < members; member++) {
        const size_t sizes[LAYOUTS] = {1001, member == 1 ? 0 : 17 + 9001 * (size_t)member,
                                       member == 1 ? 600011 : 5};
        starts[member + 1] = starts[member] + sizes[layout];
    }
    return starts[members] + MARGIN;
}

/* The rank whose shard holds item `i`; this rank for the margins. */
static int owner_of(const moe_world *world, moe_team team, const size_t *starts, size_t i)
{
    for (int member = 0; member < moe_team_size(world, team); member++)
        if (i >= starts[member] && i < starts[member + 1])
            return moe_team_rank(world, team, member);
    return world->rank;
}

static moe_status check_reduce_scatter(test_rig *rig, moe_team team, int layout)
{
    const moe_world *world = rig->world;
    const int members = moe_team_size(world, team), me = moe_team_index(world, team);
    size_t starts[MOE_MAX_RANKS + 1] = {0}, wrong = 0;
    const size_t count = lay_out(layout, members, starts), first = starts[me], end = starts[me + 1];
    moe_ticket ticket = 0;
    MOE_TRY(rig_upload_values(rig, count));
    MOE_TRY(moe_exchange_start_reduce_scatter(rig->exchange, RIG_LABEL, team, (float *)rig->memory, starts,
                                              &ticket));
    memset(starts, 0, sizeof starts); /* they are read during the start only */
    MOE_TRY(rig_finish_and_download(rig, ticket, 0, count * sizeof(float)));

    const bool is_in_order = strcmp(moe_exchange_transport_name(rig->exchange), "mpi") == 0;
    for (size_t i = 0; i < count; i++) {
        const float value = ((float *)rig->host)[i];
        float sum = 0;
        for (int member = 0; member < members; member++)
            sum += rig_value(moe_team_rank(world, team, member), i);
        if (i < first || i >= end)
            wrong += value != rig_value(world->rank, i);
        else
            wrong += is_in_order ? value != sum : !(fabsf(value - sum) < 1e-5F);
    }
    rig_expect(wrong == 0, "%zu of %zu values are wrong in layout %d of team %d", wrong, count, layout, team);
    return MOE_OK;
}

static moe_status check_all_gather(test_rig *rig, moe_team team, int layout, size_t item_bytes)
{
    size_t starts[MOE_MAX_RANKS + 1] = {0}, wrong = 0;
    const size_t count = lay_out(layout, moe_team_size(rig->world, team), starts), bytes = count * item_bytes;
    moe_ticket ticket = 0;
    MOE_TRY(rig_upload_values(rig, count));
    MOE_TRY(moe_exchange_start_all_gather(rig->exchange, RIG_LABEL, team, rig->memory, item_bytes, starts,
                                          &ticket));
    MOE_TRY(rig_finish_and_download(rig, ticket, 0, bytes));
    for (size_t at = 0; at < bytes; at++) {
        const float value = rig_value(owner_of(rig->world, team, starts, at / item_bytes), at / sizeof value);
        char expected[sizeof value];
        memcpy(expected, &value, sizeof value);
        wrong += rig->host[at] != expected[at % sizeof value];
    }
    rig_expect(wrong == 0, "%zu of %zu bytes are wrong in layout %d of team %d", wrong, bytes, layout, team);
    return MOE_OK;
}

static moe_status reduce_scatter(test_rig *rig)
{
    for (moe_team team = 0; team < RIG_TEAMS; team++)
        for (int layout = 0; layout < LAYOUTS; layout++)
            MOE_TRY(check_reduce_scatter(rig, team, layout));
    return MOE_OK;
}

static moe_status all_gather(test_rig *rig)
{
    for (moe_team team = 0; team < RIG_TEAMS; team++) {
        MOE_TRY(check_all_gather(rig, team, 0, sizeof(float)));
        MOE_TRY(check_all_gather(rig, team, 1, sizeof(float)));
        MOE_TRY(check_all_gather(rig, team, 1, 1));
    }
    return MOE_OK;
}

const rig_case shard_cases[] = {
    {"reduce_scatter", reduce_scatter},
    {"all_gather", all_gather},
    {NULL, NULL},
};

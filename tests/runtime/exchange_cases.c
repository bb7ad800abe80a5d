#include "tests/runtime/rig.h"

#include <math.h>

enum { MESSAGES = 3, HALF = RIG_BYTES / 2, POISON = 0xee };

/* The size of message `index` from one member to another. */
typedef size_t (*message_sizes)(int source, int destination, int index);

static char pattern(int source, int destination, int index, size_t at)
{
    return (char)((at * 2654435761U >> 11) + 17U * (size_t)source + 59U * (size_t)destination + index);
}

/* Lists messages by index and then by peer, so that those of one pair are not neighbours, with a byte between
 * each two. */
static moe_status check_all_to_all(test_rig *rig, moe_team team, message_sizes size)
{
    const moe_world *world = rig->world;
    const int me = moe_team_index(world, team);
    moe_message sends[MESSAGES * MOE_MAX_RANKS] = {0}, receives[MESSAGES * MOE_MAX_RANKS] = {0};
    int indices[MESSAGES * MOE_MAX_RANKS] = {0}, count = 0;
    size_t sent = 0, received = HALF;
    for (int index = 0; index < MESSAGES; index++) {
        for (int expert_rank = 0; expert_rank < moe_team_size(world, team); expert_rank++) {
            if (expert_rank == me)
                continue;
            sends[count] = (moe_message){expert_rank, rig->memory + sent, size(me, expert_rank, index)};
            receives[count] =
                (moe_message){expert_rank, rig->memory + received, size(expert_rank, me, index)};
            const int peer = moe_team_rank(world, team, expert_rank);
            for (size_t at = 0; at < sends[count].bytes; at++)
                rig->host[sent + at] = pattern(world->rank, peer, index, at);
            sent += sends[count].bytes + 1;
            received += receives[count].bytes + 1;
            indices[count++] = index;
        }
    }
    moe_ticket ticket = 0;
    MOE_TRY(moe_device_fill(rig->device, rig->memory, POISON, RIG_BYTES));
    MOE_TRY(rig_upload(rig, sent));
    MOE_TRY(moe_exchange_start_in(rig->exchange, team,
                                  &(moe_all_to_all){RIG_LABEL, sends, receives, count, count}, &ticket));
    MOE_TRY(rig_finish_and_download(rig, ticket, HALF, received - HALF));

    for (int i = 0; i < count; i++) {
        const char *data = rig->host + ((char *)receives[i].data - rig->memory);
        const int peer = moe_team_rank(world, team, receives[i].member);
        size_t wrong = 0;
        for (size_t at = 0; at < receives[i].bytes; at++)
            wrong += data[at] != pattern(peer, world->rank, indices[i], at);
        rig_expect(wrong == 0, "%zu of %zu bytes from rank %d are wrong", wrong, receives[i].bytes, peer);
        rig_expect(data[receives[i].bytes] == (char)POISON, "a message from rank %d overran", peer);
    }
    return MOE_OK;
}

static size_t uneven_sizes(int source, int destination, int index)
{
    return (size_t)((source + 2 * destination + index) % 4) * (20011 + source);
}

static size_t no_sizes(int source, int destination, int index)
{
    (void)source, (void)destination, (void)index;
    return 0;
}

/* Between the first two members only, and in all larger than the stage that MPI uses for GPUs. */
static size_t large_sizes(int source, int destination, int index)
{
    return source + destination == 1 ? (size_t)(source == 0 ? 6000007 : 1000003) + index : 0;
}

static moe_status uneven_messages(test_rig *rig)
{
    for (moe_team team = 0; team < RIG_TEAMS; team++)
        MOE_TRY(check_all_to_all(rig, team, uneven_sizes));
    return MOE_OK;
}

static moe_status empty_messages(test_rig *rig)
{
    moe_ticket ticket = 0;
    MOE_TRY(moe_exchange_start(rig->exchange, &(moe_all_to_all){.label = RIG_LABEL}, &ticket));
    return check_all_to_all(rig, MOE_TEAM_GROUP, no_sizes);
}

static moe_status large_messages(test_rig *rig)
{
    return check_all_to_all(rig, MOE_TEAM_GROUP, large_sizes);
}

static moe_status check_sum(test_rig *rig, moe_team team, size_t count, uint64_t *digest)
{
    float *values = (float *)rig->host;
    const size_t bytes = (count + 1) * sizeof *values;
    moe_ticket ticket = 0;
    MOE_TRY(rig_upload_values(rig, count + 1));
    MOE_TRY(moe_exchange_start_sum(rig->exchange, RIG_LABEL, team, (float *)rig->memory, count, &ticket));
    MOE_TRY(rig_finish_and_download(rig, ticket, 0, bytes));

    size_t wrong = 0;
    for (size_t i = 0; i < count; i++) {
        double sum = 0;
        for (int member = 0; member < moe_team_size(rig->world, team); member++)
            sum += rig_value(moe_team_rank(rig->world, team, member), i);
        wrong += !(fabs(values[i] - sum) < 1e-5);
    }
    rig_expect(wrong == 0, "%zu of %zu sums over team %d are wrong", wrong, count, team);
    rig_expect(values[count] == rig_value(rig->world->rank, count), "a sum of %zu overran", count);
    *digest = 0;
    for (size_t i = 0; i < count * sizeof *values; i++)
        *digest = *digest * 1099511628211U + (unsigned char)rig->host[i];
    return MOE_OK;
}

static moe_status sums(test_rig *rig)
{
    for (moe_team team = 0; team < RIG_TEAMS; team++) {
        const size_t count = team == MOE_TEAM_ALL ? (1 << 20) + 77 : 10007;
        uint64_t first = 0, second = 0, all[MOE_MAX_RANKS];
        MOE_TRY(check_sum(rig, team, 1, &first));
        MOE_TRY(check_sum(rig, team, count, &first));
        MOE_TRY(check_sum(rig, team, count, &second));
        rig_expect(first == second, "a sum over team %d did not repeat", team);
        MOE_TRY(moe_world_all_gather(rig->world, team, &first, sizeof first, all));
        rig_expect(first == all[0], "the members of team %d got different bits", team);
    }
    return MOE_OK;
}

/* More than the exchange keeps events for. */
static moe_status many_under_way(test_rig *rig)
{
    enum { TRANSFERS = 20 };
    float *values = (float *)rig->host;
    for (int i = 0; i < TRANSFERS; i++)
        values[i] = (float)i;
    MOE_TRY(rig_upload(rig, TRANSFERS * sizeof *values));
    moe_ticket tickets[TRANSFERS];
    for (int i = 0; i < TRANSFERS; i++)
        MOE_TRY(moe_exchange_start_sum(rig->exchange, RIG_LABEL, (moe_team)(i % RIG_TEAMS),
                                       (float *)rig->memory + i, 1, &tickets[i]));
    MOE_TRY(moe_exchange_finish(rig->exchange, tickets[TRANSFERS - 1]));
    MOE_TRY(rig_finish_and_download(rig, tickets[0], 0, TRANSFERS * sizeof *values));
    for (int i = 0; i < TRANSFERS; i++)
        rig_expect(values[i] == (float)(i * moe_team_size(rig->world, (moe_team)(i % RIG_TEAMS))),
                   "sum %d is %g", i, values[i]);
    return MOE_OK;
}

static moe_status counts(test_rig *rig)
{
    enum { BYTES = 12 };
    const moe_world *world = rig->world;
    MOE_TRY(moe_device_fill(rig->device, rig->memory, world->rank + 1, RIG_BYTES));
    MOE_TRY(moe_exchange_swap_counts(rig->exchange, RIG_LABEL, rig->memory + RIG_BYTES - BYTES, BYTES,
                                     rig->host));
    for (int i = 0; i < BYTES * world->mesh.expert_ranks; i++)
        rig_expect(rig->host[i] == moe_team_rank(world, MOE_TEAM_GROUP, i / BYTES) + 1, "byte %d is %d", i,
                   rig->host[i]);
    return MOE_OK;
}

const rig_case exchange_cases[] = {
    {"uneven_messages", uneven_messages},
    {"empty_messages", empty_messages},
    {"large_messages", large_messages},
    {"sums", sums},
    {"many_under_way", many_under_way},
    {"counts", counts},
    {NULL, NULL},
};

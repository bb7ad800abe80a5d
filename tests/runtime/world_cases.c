#include "tests/runtime/rig.h"

#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

static moe_status check_team(moe_world *world, moe_team team)
{
    const int count = moe_team_size(world, team);
    int members[MOE_MAX_RANKS] = {0}, sum = 0, lowest = MOE_MAX_RANKS, highest = 0;
    for (int member = 0; member < count; member++) {
        members[member] = moe_team_rank(world, team, member);
        sum += members[member];
        lowest = MIN(lowest, members[member]);
        highest = MAX(highest, members[member]);
    }
    int everywhere[MOE_MAX_RANKS], at_first[MOE_MAX_RANKS], from_last = world->rank;
    double sums[] = {world->rank, 0.5}, maxima[] = {world->rank, -1 - world->rank};
    MOE_TRY(moe_world_all_gather(world, team, &world->rank, sizeof(int), everywhere));
    MOE_TRY(moe_world_gather(world, team, &world->rank, sizeof(int), at_first));
    MOE_TRY(moe_world_broadcast(world, team, count - 1, &from_last, sizeof from_last));
    MOE_TRY(moe_world_sum(world, team, sums, 2));
    MOE_TRY(moe_world_max(world, team, maxima, 2));

    const size_t bytes = count * sizeof(int);
    const int last = members[count > 0 ? count - 1 : 0];
    rig_expect(memcmp(everywhere, members, bytes) == 0, "all_gather is wrong in team %d", team);
    rig_expect(world->rank != members[0] || memcmp(at_first, members, bytes) == 0, "gather is wrong");
    rig_expect(from_last == last, "team %d heard from rank %d", team, from_last);
    rig_expect(sums[0] == sum && sums[1] == 0.5 * count, "sums are %g and %g", sums[0], sums[1]);
    rig_expect(maxima[0] == highest && maxima[1] == -1 - lowest, "maxima are %g and %g", maxima[0],
               maxima[1]);
    return MOE_OK;
}

static moe_status collectives(test_rig *rig)
{
    for (moe_team team = 0; team < MOE_TEAMS; team++)
        MOE_TRY(check_team(rig->world, team));
    return MOE_OK;
}

static moe_status agreement(test_rig *rig)
{
    moe_world *world = rig->world;
    rig_expect(moe_world_agree(world, MOE_OK) == MOE_OK, "success was not agreed");
    const int lowest = world->ranks / 2;
    moe_status mine = MOE_OK;
    if (world->rank >= lowest)
        mine = world->rank == lowest ? MOE_REFUSE("the first") : MOE_FAIL("a later one");
    moe_status agreed = moe_world_agree(world, mine);
    rig_expect(agreed == MOE_BAD_INPUT && strcmp(moe_error_message(), "the first") == 0,
               "the ranks agreed on %d, '%s'", agreed, moe_error_message());
    return MOE_OK;
}

/* The first 2 GiB are one small file mapped again and again, so that they take little memory. */
static moe_status huge_message(test_rig *rig)
{
    const size_t window = 1 << 22, body = (size_t)1 << 31, bytes = body + window;
    moe_world *world = rig->world;
    if (world->rank > 1)
        return MOE_OK;
    char *data =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    const int file = memfd_create("window", 0);
    if (data == MAP_FAILED || file < 0 || ftruncate(file, (off_t)window) != 0)
        return MOE_FAIL("cannot map the message");
    for (size_t at = 0; at < body; at += window)
        if (mmap(data + at, window, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == MAP_FAILED)
            return MOE_FAIL("cannot map the message");
    if (world->rank == 0) {
        data[0] = 'a';
        data[bytes - 1] = 'z';
    }
    MOE_TRY(world->rank == 0 ? moe_world_send(world, 1, data, bytes)
                             : moe_world_receive(world, 0, data, bytes));
    rig_expect(data[0] == 'a' && data[bytes - 1] == 'z', "the message lost its start or its end");
    munmap(data, bytes);
    close(file);
    return MOE_OK;
}

const rig_case world_cases[] = {
    {"collectives", collectives},
    {"agreement", agreement},
    {NULL, NULL},
};

const rig_case huge_cases[] = {{"huge_message", huge_message}, {NULL, NULL}};

/* Teams, against lists that are written out by hand. */
#include "runtime/hardware/topology.h"
#include "runtime/ranks/world.h"
#include "tests/expect.h"

#include <stdio.h>

/* 3 stages of 2 groups of 2:  stage 0 is 0 7 | 3 9,  stage 1 is 11 1 | 5 2,  stage 2 is 4 10 | 8 6. */
static const moe_mesh SHUFFLED = {12, 3, 2, {0, 7, 3, 9, 11, 1, 5, 2, 4, 10, 8, 6}};

/* `expected` has the members in order, and the rank that asks in brackets. */
static void expect_team(const moe_mesh *mesh, int rank, moe_team team, const char *expected)
{
    char text[8 * MOE_MAX_RANKS] = "";
    for (int index = 0, length = 0; index < moe_mesh_team_size(mesh, rank, team); index++)
        length += snprintf(text + length, sizeof text - length,
                           index == moe_mesh_team_index(mesh, rank, team) ? " [%d]" : " %d",
                           moe_mesh_team_rank(mesh, rank, team, index));
    assert_string_equal(text + 1, expected);
}

static void teams_follow_the_order_but_all_ranks_keep_their_numbers(void **state)
{
    (void)state;
    expect_team(&SHUFFLED, 2, MOE_TEAM_ALL, "0 1 [2] 3 4 5 6 7 8 9 10 11");
    expect_team(&SHUFFLED, 2, MOE_TEAM_GROUP, "5 [2]");
    expect_team(&SHUFFLED, 2, MOE_TEAM_REPLICAS, "1 [2]");
    expect_team(&SHUFFLED, 2, MOE_TEAM_STAGE, "11 1 5 [2]");
    expect_team(&SHUFFLED, 2, MOE_TEAM_PIPELINE, "9 [2] 6");
    expect_team(&SHUFFLED, 4, MOE_TEAM_REPLICAS, "[4] 8");
    expect_team(&SHUFFLED, 4, MOE_TEAM_PIPELINE, "0 11 [4]");
}

static void the_ends_are_the_first_and_last_stages_and_leave_the_rest_alone(void **state)
{
    (void)state;
    expect_team(&SHUFFLED, 3, MOE_TEAM_ENDS, "0 7 [3] 9 4 10 8 6");
    expect_team(&SHUFFLED, 10, MOE_TEAM_ENDS, "0 7 3 9 4 [10] 8 6");
    expect_team(&SHUFFLED, 5, MOE_TEAM_ENDS, "[5]");
    expect_team(&(moe_mesh){4, 2, 2, {0, 2, 3, 1}}, 3, MOE_TEAM_ENDS, "0 2 [3] 1");
    expect_team(&(moe_mesh){3, 1, 1, {0, 2, 1}}, 2, MOE_TEAM_ENDS, "0 [2] 1");
    expect_team(&(moe_mesh){3, 1, 1, {0, 2, 1}}, 2, MOE_TEAM_PIPELINE, "[2]");
}

static void expect_members_to_agree(const moe_mesh *mesh, int rank, moe_team team)
{
    const int members = moe_mesh_team_size(mesh, rank, team);
    assert_int_equal(moe_mesh_team_rank(mesh, rank, team, moe_mesh_team_index(mesh, rank, team)), rank);
    for (int index = 0; index < members; index++) {
        const int member = moe_mesh_team_rank(mesh, rank, team, index);
        assert_int_equal(moe_mesh_team_size(mesh, member, team), members);
        assert_int_equal(moe_mesh_team_index(mesh, member, team), index);
        assert_int_equal(moe_mesh_team_rank(mesh, member, team, 0), moe_mesh_team_rank(mesh, rank, team, 0));
    }
}

static void all_members_see_the_same_team_in_every_shape(void **state)
{
    (void)state;
    moe_mesh mesh = SHUFFLED;
    for (mesh.stages = 1; mesh.stages <= mesh.ranks; mesh.stages++)
        for (mesh.expert_ranks = 1; mesh.expert_ranks <= mesh.ranks; mesh.expert_ranks++)
            for (int rank = 0; mesh.ranks % (mesh.stages * mesh.expert_ranks) == 0 && rank < mesh.ranks;
                 rank++)
                for (moe_team team = 0; team < MOE_TEAMS; team++)
                    expect_members_to_agree(&mesh, rank, team);
}

static void teams_with_the_same_members_are_alike_in_any_order(void **state)
{
    (void)state;
    const moe_mesh two_pairs = {4, 2, 2, {0, 2, 3, 1}};
    assert_int_equal(moe_mesh_first_alike(&two_pairs, 3, MOE_TEAM_ENDS), MOE_TEAM_ALL);
    assert_int_equal(moe_mesh_first_alike(&two_pairs, 3, MOE_TEAM_STAGE), MOE_TEAM_GROUP);
    for (moe_team team = 0; team < MOE_TEAMS; team++) /* though the group and the replicas are both two */
        assert_int_equal(moe_mesh_first_alike(&SHUFFLED, 3, team), team);
}

static void both_ends_of_a_channel_have_the_same_turn(void **state)
{
    (void)state;
    int ends = 0;
    for (int rank = 0; rank < SHUFFLED.ranks; rank++) {
        for (int turn = 0; turn < MOE_CHANNEL_TURNS; turn++) {
            const moe_channel own =
                moe_channel_in_turn(moe_mesh_team_index(&SHUFFLED, rank, MOE_TEAM_PIPELINE), turn);
            const int peer = moe_mesh_neighbour(&SHUFFLED, rank, own);
            if (peer < 0)
                continue;
            const moe_channel its =
                moe_channel_in_turn(moe_mesh_team_index(&SHUFFLED, peer, MOE_TEAM_PIPELINE), turn);
            assert_int_equal(moe_mesh_neighbour(&SHUFFLED, peer, its), rank);
            assert_int_not_equal(moe_channel_sends(own), moe_channel_sends(its));
            ends++;
        }
    }
    assert_int_equal(ends, 4 * (2 + 4 + 2));
    assert_int_equal(moe_mesh_neighbour(&SHUFFLED, 2, MOE_TO_NEXT), 6);
    assert_int_equal(moe_mesh_neighbour(&SHUFFLED, 2, MOE_TO_PREVIOUS), 9);
}

static void ranks_are_named_with_their_stages_if_there_are_several(void **state)
{
    (void)state;
    assert_string_equal(moe_name_ranks_in(&SHUFFLED, 1 << 11).text, "rank 11 in stage 1");
    assert_string_equal(moe_name_ranks_in(&SHUFFLED, 1 << 3 | 1 << 4 | 1 << 9).text,
                        "ranks 3, 4, 9 in stages 0, 2");
    assert_string_equal(moe_name_ranks_in(&(moe_mesh){2, 1, 2, {0, 1}}, 2).text, "rank 1");
}

static void each_stage_gets_an_nvlink_pair_though_its_cards_are_not_neighbours(void **state)
{
    (void)state;
    enum { GPUS = 8 };
    static const int partners[GPUS] = {5, 3, 7, 1, 6, 0, 4, 2};
    moe_topology topology = {.gpus = GPUS};
    for (int a = 0; a < GPUS; a++)
        for (int b = 0; b < GPUS; b++) {
            topology.links[a][b] = a == b ? MOE_LINK_SELF : b == partners[a] ? MOE_LINK_NVLINK : MOE_LINK_PHB;
            topology.nvlinks[a][b] = b == partners[a] ? 4 : 0;
        }
    int gpu_of[MOE_MAX_GPUS], taken = 0;
    moe_topology_rank_order(&topology, gpu_of);
    const moe_mesh mesh = moe_mesh_in_order(GPUS, 4, 2);
    for (int rank = 0; rank < GPUS; rank++) {
        const int other = 1 - moe_mesh_team_index(&mesh, rank, MOE_TEAM_GROUP);
        assert_int_equal(gpu_of[moe_mesh_team_rank(&mesh, rank, MOE_TEAM_GROUP, other)],
                         partners[gpu_of[rank]]);
        taken |= 1 << gpu_of[rank];
    }
    assert_int_equal(taken, (1 << GPUS) - 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(teams_follow_the_order_but_all_ranks_keep_their_numbers),
        cmocka_unit_test(the_ends_are_the_first_and_last_stages_and_leave_the_rest_alone),
        cmocka_unit_test(all_members_see_the_same_team_in_every_shape),
        cmocka_unit_test(teams_with_the_same_members_are_alike_in_any_order),
        cmocka_unit_test(both_ends_of_a_channel_have_the_same_turn),
        cmocka_unit_test(ranks_are_named_with_their_stages_if_there_are_several),
        cmocka_unit_test(each_stage_gets_an_nvlink_pair_though_its_cards_are_not_neighbours),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

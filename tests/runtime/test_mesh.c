/* Teams, against lists that are written out by hand. */
#include "runtime/ranks/mesh.h"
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

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(teams_follow_the_order_but_all_ranks_keep_their_numbers),
        cmocka_unit_test(the_ends_are_the_first_and_last_stages_and_leave_the_rest_alone),
        cmocka_unit_test(all_members_see_the_same_team_in_every_shape),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

#include "runtime/ranks/world.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

moe_timeout moe_split_timeout(double timeout_seconds)
{
    static const double MOST_ENDING_SECONDS = 10;
    const double ending_seconds = fmin(timeout_seconds / 2, MOST_ENDING_SECONDS);
    return (moe_timeout){timeout_seconds - ending_seconds, ending_seconds};
}

void moe_world_reach(moe_world *world, int64_t step, const char *phase)
{
    world->step = step;
    *world->position = moe_position_at(step, phase, -1);
}

static void append_numbers(moe_ranks_name *name, const char *noun, uint64_t numbers)
{
    size_t length = strlen(name->text);
    length += snprintf(name->text + length, sizeof name->text - length, "%s%s", noun,
                       numbers & (numbers - 1) ? "s" : "");
    for (int number = 0, named = 0; number < MOE_MAX_RANKS; number++)
        if (numbers >> number & 1)
            length += snprintf(name->text + length, sizeof name->text - length, "%s %d", named++ ? "," : "",
                               number);
}

moe_ranks_name moe_name_ranks(uint64_t ranks)
{
    moe_ranks_name name = {""};
    append_numbers(&name, "rank", ranks);
    return name;
}

moe_ranks_name moe_name_ranks_in(const moe_mesh *mesh, uint64_t ranks)
{
    moe_ranks_name name = moe_name_ranks(ranks);
    if (mesh->stages <= 1)
        return name;
    uint64_t stages = 0;
    for (int rank = 0; rank < mesh->ranks; rank++)
        stages |= (ranks >> rank & 1) << moe_mesh_team_index(mesh, rank, MOE_TEAM_PIPELINE);
    append_numbers(&name, " in stage", stages);
    return name;
}

moe_ranks_name moe_name_own_rank(const moe_world *world)
{
    return moe_name_ranks_in(&world->mesh, (uint64_t)1 << world->rank);
}

moe_status moe_world_arrange(moe_world *world, const moe_mesh *mesh)
{
    if (mesh->ranks != world->ranks || mesh->stages < 1 || mesh->ranks % mesh->stages != 0)
        return MOE_REFUSE("%d ranks cannot form %d stages; choose a --stages that divides %d", world->ranks,
                          mesh->stages, world->ranks);
    const int stage_ranks = moe_mesh_stage_ranks(mesh);
    if (mesh->expert_ranks < 1 || stage_ranks % mesh->expert_ranks != 0)
        return MOE_REFUSE("%d ranks cannot form groups of %d; choose an --expert-ranks that divides %d",
                          stage_ranks, mesh->expert_ranks, stage_ranks);
    world->mesh = *mesh;
    world->stage = moe_team_index(world, MOE_TEAM_PIPELINE);
    world->expert_rank = moe_team_index(world, MOE_TEAM_GROUP);
    return MOE_OK;
}

int moe_team_size(const moe_world *world, moe_team team)
{
    return moe_mesh_team_size(&world->mesh, world->rank, team);
}

int moe_team_rank(const moe_world *world, moe_team team, int index)
{
    return moe_mesh_team_rank(&world->mesh, world->rank, team, index);
}

int moe_team_index(const moe_world *world, moe_team team)
{
    return moe_mesh_team_index(&world->mesh, world->rank, team);
}

int moe_neighbour(const moe_world *world, moe_channel channel)
{
    return moe_mesh_neighbour(&world->mesh, world->rank, channel);
}

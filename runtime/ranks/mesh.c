#include "runtime/ranks/mesh.h"

#include <stdbool.h>

moe_mesh moe_mesh_in_order(int ranks, int stages, int expert_ranks)
{
    moe_mesh mesh = {.ranks = ranks, .stages = stages, .expert_ranks = expert_ranks};
    for (int rank = 0; rank < ranks; rank++)
        mesh.order[rank] = (uint8_t)rank;
    return mesh;
}

int moe_mesh_stage_ranks(const moe_mesh *mesh)
{
    return mesh->ranks / mesh->stages;
}

/* A team's members in the mesh's order: `stride` apart, but for a gap after the first `run` of them. */
typedef struct {
    int first, stride, members, run, gap;
    int index; /* of the rank that asks */
} team_span;

static team_span span_of(const moe_mesh *mesh, int rank, moe_team team)
{
    int at = 0;
    while (at + 1 < mesh->ranks && mesh->order[at] != rank)
        at++;
    const int stage_ranks = moe_mesh_stage_ranks(mesh), stage = at / stage_ranks, within = at % stage_ranks;
    const int group_ranks = mesh->expert_ranks, expert_rank = within % group_ranks;
    if (team == MOE_TEAM_GROUP)
        return (team_span){
            .first = at - expert_rank, .stride = 1, .members = group_ranks, .index = expert_rank};
    if (team == MOE_TEAM_REPLICAS)
        return (team_span){.first = at - within + expert_rank,
                           .stride = group_ranks,
                           .members = stage_ranks / group_ranks,
                           .index = within / group_ranks};
    if (team == MOE_TEAM_PIPELINE)
        return (team_span){.first = within, .stride = stage_ranks, .members = mesh->stages, .index = stage};
    if (team == MOE_TEAM_STAGE || mesh->stages == 1)
        return (team_span){.first = at - within, .stride = 1, .members = stage_ranks, .index = within};
    const bool is_last = stage == mesh->stages - 1;
    if (stage > 0 && !is_last)
        return (team_span){.first = at, .members = 1};
    return (team_span){.stride = 1,
                       .members = 2 * stage_ranks,
                       .run = stage_ranks,
                       .gap = mesh->ranks - 2 * stage_ranks,
                       .index = within + (is_last ? stage_ranks : 0)};
}

int moe_mesh_team_size(const moe_mesh *mesh, int rank, moe_team team)
{
    return team == MOE_TEAM_ALL ? mesh->ranks : span_of(mesh, rank, team).members;
}

int moe_mesh_team_rank(const moe_mesh *mesh, int rank, moe_team team, int index)
{
    if (team == MOE_TEAM_ALL)
        return index;
    const team_span span = span_of(mesh, rank, team);
    return mesh->order[span.first + index * span.stride + (index >= span.run ? span.gap : 0)];
}

int moe_mesh_team_index(const moe_mesh *mesh, int rank, moe_team team)
{
    return team == MOE_TEAM_ALL ? rank : span_of(mesh, rank, team).index;
}

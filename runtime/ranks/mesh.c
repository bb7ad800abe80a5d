#include "runtime/ranks/mesh.h"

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

static uint64_t members_of(const moe_mesh *mesh, int rank, moe_team team)
{
    uint64_t members = 0;
    for (int index = 0; index < moe_mesh_team_size(mesh, rank, team); index++)
        members |= (uint64_t)1 << moe_mesh_team_rank(mesh, rank, team, index);
    return members;
}

moe_team moe_mesh_first_alike(const moe_mesh *mesh, int rank, moe_team team)
{
    moe_team first = 0;
    while (members_of(mesh, rank, first) != members_of(mesh, rank, team))
        first++;
    return first;
}

int moe_mesh_neighbour(const moe_mesh *mesh, int rank, moe_channel channel)
{
    const int way = channel == MOE_TO_NEXT || channel == MOE_FROM_NEXT ? 1 : -1;
    const int stage = moe_mesh_team_index(mesh, rank, MOE_TEAM_PIPELINE) + way;
    return stage < 0 || stage == mesh->stages ? -1 : moe_mesh_team_rank(mesh, rank, MOE_TEAM_PIPELINE, stage);
}

moe_channel moe_channel_in_turn(int stage, int turn)
{
    static const moe_channel ends[MOE_CHANNEL_TURNS][2] = {{MOE_TO_NEXT, MOE_FROM_PREVIOUS},
                                                           {MOE_FROM_PREVIOUS, MOE_TO_NEXT},
                                                           {MOE_FROM_NEXT, MOE_TO_PREVIOUS},
                                                           {MOE_TO_PREVIOUS, MOE_FROM_NEXT}};
    return ends[turn][stage % 2];
}

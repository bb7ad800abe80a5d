/* Which rank does what: ranks = stages x groups in a stage x expert ranks. Arithmetic alone, with no world.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { MOE_MAX_RANKS = 64 };

typedef struct {
    int ranks, stages, expert_ranks;
    uint8_t order[MOE_MAX_RANKS]; /* the ranks by stage, then by group, then by expert rank; 0 is first */
} moe_mesh;

/* The ranks of one transfer, as some rank sees them. The first is in the order of their numbers, and the rest
 * in the mesh's. */
typedef enum {
    MOE_TEAM_ALL,
    MOE_TEAM_GROUP,    /* its group, which holds each expert of the stage once */
    MOE_TEAM_REPLICAS, /* the ranks of its stage with its expert rank, one from each group */
    MOE_TEAM_STAGE,
    MOE_TEAM_ENDS,     /* the first and last stages, which share a tied embedding; any other rank is alone */
    MOE_TEAM_PIPELINE, /* the ranks that its sequences pass through, one from each stage */
    MOE_TEAMS
} moe_team;

/* A rank's transfers take turns within a channel, and the channels run side by side. All teams share the
 * first. Each of the others is one direction to or from the rank's neighbour in its pipeline. */
typedef enum {
    MOE_CHANNEL_TEAMS,
    MOE_FROM_PREVIOUS, /* these two carry activations */
    MOE_TO_NEXT,
    MOE_FROM_NEXT, /* and these their gradients */
    MOE_TO_PREVIOUS,
    MOE_CHANNELS
} moe_channel;

/* The ranks in the order of their numbers. */
moe_mesh moe_mesh_in_order(int ranks, int stages, int expert_ranks);

int moe_mesh_stage_ranks(const moe_mesh *mesh);

int moe_mesh_team_size(const moe_mesh *mesh, int rank, moe_team team);

/* The rank of member `index` of a rank's team. */
int moe_mesh_team_rank(const moe_mesh *mesh, int rank, moe_team team, int index);

/* A rank's own index in its team: its stage in the pipeline, its expert rank in the group. */
int moe_mesh_team_index(const moe_mesh *mesh, int rank, moe_team team);

static inline bool moe_mesh_team_spans_stages(const moe_mesh *mesh, moe_team team)
{
    return mesh->stages > 1 && (team == MOE_TEAM_ALL || team == MOE_TEAM_ENDS || team == MOE_TEAM_PIPELINE);
}

/* The first team that has the same members as a rank's `team`, in any order. */
moe_team moe_mesh_first_alike(const moe_mesh *mesh, int rank, moe_team team);

/* The rank at the other end of a rank's channel between stages; -1 before the first stage and after the last.
 */
int moe_mesh_neighbour(const moe_mesh *mesh, int rank, moe_channel channel);

static inline bool moe_channel_sends(moe_channel channel)
{
    return channel == MOE_TO_NEXT || channel == MOE_TO_PREVIOUS;
}

/* A stage's four channels in an order in which both ends of each have the same turn, from 0. */
enum { MOE_CHANNEL_TURNS = MOE_CHANNELS - 1 };
moe_channel moe_channel_in_turn(int stage, int turn);

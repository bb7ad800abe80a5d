/* The ranks of a run, and their teams. join.h makes a world, and collectives.h has its ranks talk. */
#pragma once

#include "runtime/ranks/mesh.h"
#include "runtime/ranks/position.h"
#include "runtime/status.h"

#include <stdbool.h>
#include <stddef.h>

/* A run is to be over within the timeout of a fault. So every wait gives up early, and leaves the rest for
 * reporting and for ending the ranks. */
typedef struct {
    double waiting_seconds, ending_seconds;
} moe_timeout;

moe_timeout moe_split_timeout(double timeout_seconds);

typedef struct moe_world {
    int rank, ranks;
    int host_rank, host_ranks; /* among the ranks on this host */
    moe_mesh mesh;             /* one stage, and one group, until moe_world_arrange */
    int stage, expert_rank;    /* this rank's */
    moe_timeout timeout;
    /* Its communicator is another program's, whose MPI, environment and choice of GPU are to be left as they
     * are. */
    bool is_borrowed;

    int64_t step; /* that the host is queueing; 0 outside training */
    /* The transfer or phase that this rank last began or waited for. It may be pointed at shared memory. */
    moe_position *position;
    /* If not NULL, it is called again and again, in any thread, once a wait has gone half a second in vain.
     */
    void (*note_stall)(const struct moe_world *world);

    struct moe_world_state *state;
} moe_world;

typedef struct {
    char text[24 + 8 * MOE_MAX_RANKS];
} moe_ranks_name;

/* "rank 2" or "ranks 0, 1, 3", from a bit for each. */
moe_ranks_name moe_name_ranks(uint64_t ranks);

/* The same, and where there are stages, "rank 2 in stage 1" or "ranks 0, 1, 3 in stages 0, 1". */
moe_ranks_name moe_name_ranks_in(const moe_mesh *mesh, uint64_t ranks);
moe_ranks_name moe_name_own_rank(const moe_world *world);

/* Sets the step and the position. */
void moe_world_reach(moe_world *world, int64_t step, const char *phase);

/* Gives each rank its stage and its group. Collective; may be repeated while no exchange is open. */
moe_status moe_world_arrange(moe_world *world, const moe_mesh *mesh);

int moe_team_size(const moe_world *world, moe_team team);

/* The rank of a team's member `index`. */
int moe_team_rank(const moe_world *world, moe_team team, int index);

/* This rank's index in a team. */
int moe_team_index(const moe_world *world, moe_team team);

/* The rank at the other end of a channel between stages, or -1. */
int moe_neighbour(const moe_world *world, moe_channel channel);

#include "runtime/ranks/join.h"

#include "runtime/ranks/communicator.h"
#include "runtime/ranks/watchdog.h"

#include <stdio.h>
#include <stdlib.h>

/* 0 outside srun, and in the ranks of an mpirun, which may use srun to reach other hosts. */
static long srun_tasks(void)
{
    const char *tasks = getenv("SLURM_STEP_NUM_TASKS");
    return tasks && !getenv("OMPI_COMM_WORLD_SIZE") ? strtol(tasks, NULL, 10) : 0;
}

bool moe_world_was_launched(void)
{
    if (srun_tasks() > 0)
        return srun_tasks() > 1; /* one task is also what an interactive shell gets */
    return getenv("OMPI_COMM_WORLD_SIZE") || getenv("PMIX_RANK") || getenv("PMI_RANK");
}

static moe_status join(moe_world *world, const void *communicator)
{
    MOE_TRY(communicator ? moe_mpi_borrow(world, communicator) : moe_mpi_start(world));
    world->state->uses_mpi = true;
    if (world->ranks > MOE_MAX_RANKS)
        return MOE_REFUSE("%d ranks were started, but the most is %d", world->ranks, MOE_MAX_RANKS);
    if (!world->is_borrowed && world->ranks < srun_tasks())
        return MOE_REFUSE("srun started %ld tasks, but MPI sees %d; use srun --mpi=pmix", srun_tasks(),
                          world->ranks);
    return MOE_OK;
}

static void release(moe_world *world)
{
    moe_watchdog_stop(world);
    if (world->state->uses_mpi && !moe_world_is_broken(world))
        moe_mpi_stop(world);
    free(world->state);
    free(world);
}

static moe_status open_world(const void *communicator, bool is_alone, double timeout_seconds,
                             moe_world **world)
{
    *world = NULL;
    moe_world *opened = malloc(sizeof *opened);
    struct moe_world_state *state = calloc(1, sizeof *state);
    if (!opened || !state) {
        free(opened);
        free(state);
        return MOE_FAIL("out of host memory");
    }
    *opened = (moe_world){
        .ranks = 1, .host_ranks = 1, .timeout = moe_split_timeout(timeout_seconds), .state = state};
    opened->is_borrowed = communicator || is_alone;
    opened->position = &state->position;
    moe_world_reach(opened, 0, "start-up");
    moe_status status =
        communicator || (!is_alone && moe_world_was_launched()) ? join(opened, communicator) : MOE_OK;
    if (status == MOE_OK)
        opened->mesh = moe_mesh_in_order(opened->ranks, 1, opened->ranks);
    opened->expert_rank = opened->rank;
    if (status == MOE_OK)
        *world = opened;
    else
        release(opened);
    return status;
}

moe_status moe_world_open(double timeout_seconds, moe_world **world)
{
    /* CUDA deals streams out over 8 hardware queues, in each of which work starts in order. We and NCCL have
     * up to 25, and compute must not share a queue with one that waits for a receive. CUDA reads this as it
     * starts. */
    if (moe_world_was_launched())
        setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
    return open_world(NULL, false, timeout_seconds, world);
}

moe_status moe_world_borrow(const void *communicator, double timeout_seconds, moe_world **world)
{
    return open_world(communicator, false, timeout_seconds, world);
}

moe_status moe_world_open_alone(double timeout_seconds, moe_world **world)
{
    return open_world(NULL, true, timeout_seconds, world);
}

void moe_world_close(moe_world *world)
{
    if (!world)
        return;
    /* A rank that exits with an error ends the others, so none leaves before all have had their say. */
    if (!world->is_borrowed) {
        fflush(NULL);
        if (!moe_world_is_broken(world))
            moe_world_meet_to_close(world);
    }
    release(world);
}

void moe_world_abort(moe_world *world, int exit_status)
{
    fflush(NULL);
    if (world && world->state->uses_mpi)
        moe_mpi_abort(exit_status);
    _Exit(exit_status);
}

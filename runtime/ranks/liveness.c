#include "runtime/ranks/liveness.h"

#include "runtime/clock.h"
#include "runtime/ranks/communicator.h"

#include <math.h>
#include <stdio.h>

/* Parts of the longest wait. A word left over from an earlier wait is read as the call begins, and so has
 * been forgotten by its end. */
static const double BEGIN_AFTER = 0.25, SPEAK_EVERY = 0.0625, FORGET_AFTER = 0.5;

static const double STALL_SECONDS = 0.5;

bool moe_world_is_broken(const moe_world *world)
{
    return world->state->is_broken;
}

uint64_t moe_world_blamed_ranks(const moe_world *world)
{
    return world->state->blamed;
}

/* Called with the lock held, so that no thread is in MPI as the world breaks. */
static void note_breakage(moe_world *world, const char *why)
{
    if (world->state->is_broken)
        return;
    snprintf(world->state->breakage, sizeof world->state->breakage, "%s", why);
    world->state->is_broken = true;
}

void moe_break_world(moe_world *world, const char *why)
{
    moe_mpi_lock();
    note_breakage(world, why);
    moe_mpi_unlock();
}

/* Errors are ignored, as a rank that cannot be reached is what is being looked for. */
static void speak(const moe_world *world, moe_team team, moe_topic topic)
{
    for (int member = 0; member < moe_team_size(world, team); member++) {
        const int rank = moe_team_rank(world, team, member);
        MPI_Request request = MPI_REQUEST_NULL;
        if (rank != world->rank && MPI_Isend(NULL, 0, MPI_BYTE, rank, (int)topic, world->state->communicator,
                                             &request) == MPI_SUCCESS)
            MPI_Request_free(&request);
    }
}

/* Takes a word that has come, and gives its speaker; -1 if there is none. */
static int hear(const moe_world *world, moe_topic topic)
{
    MPI_Comm all = world->state->communicator;
    MPI_Status word;
    int has_word = 0;
    const bool is_heard = MPI_Iprobe(MPI_ANY_SOURCE, (int)topic, all, &has_word, &word) == MPI_SUCCESS &&
                          has_word &&
                          MPI_Recv(NULL, 0, MPI_BYTE, word.MPI_SOURCE, (int)topic, all, &word) == MPI_SUCCESS;
    return is_heard ? word.MPI_SOURCE : -1;
}

/* For how long this rank has listened in vain for another stage's progress. */
static double listen_for_progress(moe_world *world)
{
    if (world->mesh.stages <= 1 || moe_world_is_broken(world))
        return INFINITY;
    moe_count_idle_time(&world->state->still_seconds, &world->state->listened);
    while (hear(world, MOE_TOPIC_PROGRESS) >= 0)
        world->state->still_seconds = 0;
    return world->state->still_seconds;
}

void moe_tell_progress(moe_world *world)
{
    const double now = moe_seconds();
    if (now - world->state->told_seconds < SPEAK_EVERY * world->timeout.waiting_seconds)
        return;
    world->state->told_seconds = now;
    moe_mpi_lock();
    if (!moe_world_is_broken(world))
        speak(world, MOE_TEAM_PIPELINE, MOE_TOPIC_PROGRESS);
    listen_for_progress(world); /* or words would pile up at a rank that never waits */
    moe_mpi_unlock();
}

/* A borrowed world holds no roll call. */
static void attend_roll_call(moe_world *world, double idle_seconds, bool is_device_late)
{
    if (!is_device_late)
        world->state->has_sign_of_life = true;
    if (idle_seconds > STALL_SECONDS && !is_device_late && world->note_stall)
        world->note_stall(world);
    const bool is_held = world->ranks > 1 && !world->is_borrowed && !moe_world_is_broken(world);
    if (!is_held || idle_seconds < BEGIN_AFTER * world->timeout.waiting_seconds)
        return;
    const double now = moe_seconds();
    if (!is_device_late && now - world->state->spoke_seconds > SPEAK_EVERY * world->timeout.waiting_seconds) {
        world->state->spoke_seconds = now;
        speak(world, MOE_TEAM_ALL, MOE_TOPIC_ROLL_CALL);
    }
    for (int speaker; (speaker = hear(world, MOE_TOPIC_ROLL_CALL)) >= 0;)
        world->state->heard_seconds[speaker] = now;
}

static uint64_t silent_ranks(const moe_world *world)
{
    const double forgotten = moe_seconds() - FORGET_AFTER * world->timeout.waiting_seconds;
    uint64_t missing = 0;
    for (int rank = 0; rank < world->ranks && !world->is_borrowed; rank++)
        if (rank != world->rank && world->state->heard_seconds[rank] < forgotten)
            missing |= (uint64_t)1 << rank;
    return missing;
}

static moe_status blame(moe_world *world, uint64_t missing, bool is_device_late)
{
    const moe_ranks_name others = moe_name_ranks_in(&world->mesh, missing);
    world->state->blamed |= is_device_late ? (uint64_t)1 << world->rank : missing;
    moe_set_error("%s " MOE_TIMED_OUT " after %g s", moe_name_own_rank(world).text,
                  world->timeout.waiting_seconds);
    if (is_device_late) /* the watchdog cannot tell if that is waiting in turn */
        return MOE_FAIL(
            "%s of waiting for its own GPU%s%s; look for Xid errors in dmesg, or if the GPU is only "
            "slow, raise --timeout",
            moe_error_message(), missing ? ", with no word from " : "", missing ? others.text : "");
    if (missing)
        return MOE_FAIL("%s of waiting for %s; if a rank is only slow, raise --timeout", moe_error_message(),
                        others.text);
    return MOE_FAIL(
        "%s%s; if a rank is only slow, raise --timeout, and if NCCL hangs, set NCCL_P2P_DISABLE=1 or "
        "use --transport mpi",
        moe_error_message(), world->is_borrowed ? "" : ", and every other rank is waiting too");
}

moe_status moe_keep_waiting(moe_world *world, moe_wait wait)
{
    moe_mpi_lock();
    attend_roll_call(world, wait.idle_seconds, wait.is_device_late);
    moe_status status = MOE_OK;
    if (fmin(wait.idle_seconds, listen_for_progress(world)) > world->timeout.waiting_seconds) {
        const uint64_t silent = silent_ranks(world);
        status = blame(world, silent ? silent : wait.peers, wait.is_device_late);
        note_breakage(world, moe_error_message());
    }
    moe_mpi_unlock();
    return status;
}

#include "experiments/launch/failure.h"

#include "experiments/launch/last_words.h"
#include "experiments/launch/rank.h"
#include "experiments/support/memory.h"
#include "runtime/clock.h"
#include "runtime/ranks/join.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

int moe_report_failure(moe_status status)
{
    fprintf(stderr, MOE_COMPLAINT "%s\n", moe_error_message());
    moe_tell_launcher((int)status);
    return (int)status;
}

/* An error of the exchange's has both already. */
static void name_rank_and_position(const moe_world *world)
{
    const moe_ranks_name name = moe_name_own_rank(world);
    const char *speaker = name.text;
    const char *mention = strstr(moe_error_message(), speaker);
    const bool has_position = strncmp(moe_error_message(), "step ", strlen("step ")) == 0;
    if (!mention || mention[strlen(speaker)] != ' ')
        moe_set_error("%s: %s", speaker, moe_error_message());
    if (!has_position && world->position->step > 0)
        moe_set_error("%s: %s", moe_name_position(world->position).text, moe_error_message());
}

/* Without a launcher to speak for them, ranks take turns, and the first to speak ends the rest. The lowest of
 * those that have found another to blame goes at once. Any other error may only follow from another rank's
 * end, and so waits: rank 0's for one turn, and the rest for over two. Gives false if mpirun has sent its
 * SIGTERM meanwhile. */
static bool await_turn(const moe_world *world)
{
    const uint64_t blamed = moe_world_blamed_ranks(world), own = (uint64_t)1 << world->rank;
    if (blamed && !(blamed & own) && (blamed & (own - 1)) == own - 1)
        return true;
    /* mpirun sends it a second after an abort. */
    const double turn_seconds = MIN(1.5, 0.375 * world->timeout.ending_seconds);
    const double turns = world->rank == 0 ? 1 : 2 + (double)world->rank / world->ranks;
    const double end_seconds = moe_seconds() + (world->ranks > 1 ? turns * turn_seconds : 0);
    const int earlier_sigterms = moe_sigterm_count(); /* a user's or a scheduler's */
    moe_catch_stop_signals();
    while (moe_seconds() < end_seconds && moe_sigterm_count() == earlier_sigterms)
        moe_nap(0.01);
    return moe_sigterm_count() == earlier_sigterms;
}

void moe_fail_alone(moe_world *world, moe_status status)
{
    static atomic_flag is_taken = ATOMIC_FLAG_INIT;
    while (atomic_flag_test_and_set(&is_taken))
        pause();
    name_rank_and_position(world);
    moe_fail_to_launcher(status);
    if (await_turn(world))
        moe_world_abort(world, moe_report_failure(status));
    if (!moe_world_blamed_ranks(world)) /* it may be all that tells where a dead rank was missed */
        fprintf(stderr, "Note: %s\n", moe_error_message());
    _Exit((int)status);
}

void moe_give_up(moe_world *world)
{
    moe_fail_alone(world, MOE_FAILED);
}

static const moe_world *own_world;

/* MPI_Abort needs memory itself. An mpirun ends the other ranks over this one's status. */
static void fail_for_memory(void)
{
    if (own_world)
        name_rank_and_position(own_world);
    moe_fail_to_launcher(MOE_FAILED);
    _Exit(moe_report_failure(MOE_FAILED));
}

void moe_fail_when_out_of_memory(const moe_world *world)
{
    own_world = world;
    moe_when_out_of_memory(fail_for_memory);
}

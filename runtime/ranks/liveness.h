/* The timeout of every wait, and who is to blame for it.
 *
 * A rank's own wait does not tell who is missing: NCCL names no peer, and under MPI the peer may only be
 * waiting for a third. So there is a roll call: ranks that have waited long keep telling all the others so,
 * and at the timeout the silent ones are to blame.
 *
 * A stage may rightly wait while its micro-batch passes through all the others. So the ranks of a pipeline
 * tell each other of their progress, and a wait times out only once all of them have stood still. */
#pragma once

#include "runtime/ranks/world.h"

/* Whether a message between ranks failed, or a wait timed out. Every collective then fails at once, and
 * closing waits for no one. The other ranks may never learn why, so this one should report the error,
 * whatever its number. */
bool moe_world_is_broken(const moe_world *world);

/* A bit for each rank that a timeout has blamed: this one's own, if its device held it up. */
uint64_t moe_world_blamed_ranks(const moe_world *world);

/* Breaks the world, if it is whole. A call that is moving messages in another thread then fails. */
void moe_break_world(moe_world *world, const char *why);

/* For when a transfer between stages has ended. It seldom costs more than a look at the clock. */
void moe_tell_progress(moe_world *world);

/* Shorter waits are not worth a look at the device or the transport. */
static const double MOE_WATCH_AFTER_SECONDS = 0.01;

typedef struct {
    double idle_seconds; /* since anything last moved, as moe_count_idle_time counts them */
    bool is_device_late; /* its own device holds this rank up, which stays silent so that others name it */
    uint64_t peers;      /* a bit for each rank that is blamed if none is silent; may be 0 */
} moe_wait;

/* For each poll of a wait, in any thread. At the timeout it fails, naming what is missing, and breaks the
 * world. */
moe_status moe_keep_waiting(moe_world *world, moe_wait wait);

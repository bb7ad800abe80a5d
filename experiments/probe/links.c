/* A message grows until it lasts long enough for the link's latency and burst to vanish beside it. So a slow
 * link gets small messages, not a long wait. */
#include "experiments/probe/links.h"

#include "experiments/probe/probe.h"

#include <math.h>
#include <string.h>
#include <sys/param.h>

enum { TINY_BYTES = 16, FIRST_BYTES = 1 << 12, MOST_BYTES = 1 << 24, TINY_REPEATS = 9, ALL = -1 };

static const double LONG_SECONDS = 0.08, SHORT_SECONDS = 0.002, ALL_PAIRS_SECONDS = 0.8;

/* Either may be ALL. */
typedef struct {
    int source, destination;
} route;

static moe_status time_once(moe_probe *probe, route way, int64_t bytes, double *seconds)
{
    const int ranks = probe->rank->world->ranks;
    moe_pair_bytes pairs = {0};
    for (int source = 0; source < ranks; source++)
        for (int destination = 0; destination < ranks; destination++)
            if (way.source == ALL || (source == way.source && destination == way.destination))
                pairs.bytes[source][destination] = bytes;
    return moe_probe_all_to_all(probe, &pairs, seconds);
}

/* Other jobs only add to a time, so the least counts. */
static moe_status lower_time(moe_probe *probe, route way, int64_t bytes, double *least)
{
    double seconds = 0;
    MOE_TRY(time_once(probe, way, bytes, &seconds));
    *least = fmin(*least, seconds);
    return MOE_OK;
}

/* What each sender sends. A time is believed only if it repeats. */
static moe_status time_rate(moe_probe *probe, route way, double enough_seconds, double *gb_per_s)
{
    const int peers = way.source == ALL ? probe->rank->world->ranks - 1 : 1;
    const int64_t most = (int64_t)MOST_BYTES / peers / TINY_BYTES * TINY_BYTES;
    for (int64_t bytes = FIRST_BYTES;;) {
        double seconds = 0;
        MOE_TRY(time_once(probe, way, bytes, &seconds));
        if (seconds >= enough_seconds || bytes == most)
            MOE_TRY(lower_time(probe, way, bytes, &seconds));
        *gb_per_s = (double)bytes * peers / seconds / 1e9;
        if (seconds >= enough_seconds || bytes == most)
            return MOE_OK;
        bytes = MIN(most, bytes * (int64_t)fmin(8, ceil(1.1 * enough_seconds / seconds)));
    }
}

static moe_status time_all(moe_probe *probe, moe_link_timings *timings)
{
    const int ranks = timings->ranks;
    const double pair_seconds =
        fmin(LONG_SECONDS, fmax(SHORT_SECONDS, ALL_PAIRS_SECONDS / ranks / (ranks - 1)));
    timings->latency_seconds = INFINITY;
    for (int repeat = 0; repeat < TINY_REPEATS; repeat++)
        MOE_TRY(lower_time(probe, (route){ALL, ALL}, TINY_BYTES, &timings->latency_seconds));
    for (int source = 0; source < ranks; source++)
        for (int destination = 0; destination < ranks; destination++)
            if (source != destination)
                MOE_TRY(time_rate(probe, (route){source, destination}, pair_seconds,
                                  &timings->pair_gb_per_s[source][destination]));
    return time_rate(probe, (route){ALL, ALL}, 2 * LONG_SECONDS, &timings->even_gb_per_s);
}

void moe_describe_links(const moe_rank *rank, moe_link_timings *timings)
{
    *timings = (moe_link_timings){.ranks = rank->world->ranks,
                                  .is_on_gpus = rank->device->kind != MOE_DEVICE_CPU,
                                  .is_mpi = strcmp(moe_exchange_transport_name(rank->exchange), "mpi") == 0,
                                  .is_network = rank->world->host_ranks < rank->world->ranks};
}

moe_status moe_time_links(moe_rank *rank, moe_link_timings *timings)
{
    moe_describe_links(rank, timings);
    moe_probe probe;
    moe_status status = moe_probe_open(&probe, rank, MOST_BYTES, MOST_BYTES);
    if (status == MOE_OK)
        status = time_all(&probe, timings);
    if (!moe_world_is_broken(rank->world)) /* or a transfer may still use its memory */
        moe_probe_close(&probe);
    return status;
}

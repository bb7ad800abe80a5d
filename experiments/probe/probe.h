/* Single transfers through the exchange that training uses, each timed and then checked value by value.
 * Every call is collective over all ranks, and gives them the slowest rank's time. Messages stay in a group.
 */
#pragma once

#include "experts/rank.h"

/* [source][destination], each a multiple of 4; the diagonal is not sent. */
typedef struct {
    int64_t bytes[MOE_MAX_RANKS][MOE_MAX_RANKS];
} moe_pair_bytes;

typedef struct {
    moe_rank *rank;
    float *sent, *received; /* on the device */
    float *stage;           /* on the host */
    moe_event *begun, *ended;
    int transfers;
    void (*on_progress)(void); /* called after every transfer; may be NULL */
} moe_probe;

enum { MOE_PROBE_MOST_TRIPS = 32 };

/* With room for this rank to send and to receive so many bytes. moe_probe_close may follow a failure. */
moe_status moe_probe_open(moe_probe *probe, moe_rank *rank, size_t send_bytes, size_t receive_bytes);
void moe_probe_close(moe_probe *probe);

moe_status moe_probe_all_to_all(moe_probe *probe, const moe_pair_bytes *pairs, double *seconds);

/* The time that the busiest core loses to other work: by itself, and beside an all-to-all. */
typedef struct {
    double alone_seconds, beside_seconds;
} moe_lost_time;

/* The cores compute for `busy_seconds`, twice. */
moe_status moe_probe_overlap_cost(moe_probe *probe, const moe_pair_bytes *pairs, double busy_seconds,
                                  moe_lost_time *lost);

/* `bytes` must fit both kinds of room. */
moe_status moe_probe_all_reduce(moe_probe *probe, size_t bytes, double *seconds);

/* Sends a small message from `first` to `second` and one back, `trips` times, and gives the time of one way.
 */
moe_status moe_probe_round_trips(moe_probe *probe, int first, int second, int trips, double *seconds);

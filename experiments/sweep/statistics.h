/* A sweep's figures over seeds, from which its table, its JSON and its report are all told. */
#pragma once

#include "experiments/sweep/file.h"

/* The runs of a point, which differ only in their seed. */
typedef struct {
    const moe_sweep_run *runs;
    int count, finished;
} moe_seeds;

/* Over the runs that finished; NaN if none did. The deviation is a sample's. All but the mean need two. */
typedef struct {
    double mean, deviation, low, high;
} moe_spread;

/* The number of runs with a status. */
int moe_sweep_tally(const moe_sweep *sweep, moe_sweep_status status);

/* Moves on from a zeroed `at` to each point in turn. */
bool moe_sweep_next_point(const moe_sweep *sweep, moe_seeds *at);

/* `name` is a field of `train --json`. Runs that did not record the weights of --init are left out if others
 * did. */
moe_spread moe_seeds_spread(moe_seeds seeds, const char *name);

/* Why the finished runs' losses cannot be ranked, as a clause; or NULL. */
const char *moe_sweep_unlikeness(const moe_sweep *sweep);

/* Whether runs of one batch took their balance loss over different numbers of sequences; and that in words.
 */
bool moe_sweep_balances_unalike(const moe_sweep *sweep);
#define MOE_UNLIKE_BALANCE                                                                                 \
    "The balance loss is taken over micro-batches of different sizes, which changes the losses a little; " \
    "--balance-scope step does not."

#include "experiments/sweep/statistics.h"

#include "experts/trace/identity.h"

#include <math.h>
#include <string.h>

int moe_sweep_tally(const moe_sweep *sweep, moe_sweep_status status)
{
    int count = 0;
    for (int index = 0; index < sweep->run_count; index++)
        count += sweep->runs[index].status == status;
    return count;
}

/* Every point begins with the same seed. */
bool moe_sweep_next_point(const moe_sweep *sweep, moe_seeds *at)
{
    *at = (moe_seeds){.runs = at->runs ? at->runs + at->count : sweep->runs};
    for (const moe_sweep_run *run = at->runs; run < sweep->runs + sweep->run_count; run++, at->count++) {
        if (at->count > 0 && run->seed == at->runs->seed)
            break;
        at->finished += run->status == MOE_SWEEP_FINISHED;
    }
    return at->count > 0;
}

/* A cell that is missing from the file reads as empty. */
static const char *fingerprint_of(const moe_sweep_run *run, moe_input_kind input)
{
    const char *digits = moe_json_as_string(json_object_object_get(run->results, moe_input_keys[input]));
    return digits && digits[0] ? digits : NULL;
}

moe_spread moe_seeds_spread(moe_seeds seeds, const char *name)
{
    bool has_known_init = false;
    for (const moe_sweep_run *run = seeds.runs; run < seeds.runs + seeds.count; run++)
        has_known_init = has_known_init || fingerprint_of(run, MOE_INPUT_INIT);
    double count = 0, mean = 0, squares = 0, low = NAN, high = NAN;
    for (const moe_sweep_run *run = seeds.runs; run < seeds.runs + seeds.count; run++) {
        const double value = moe_sweep_number(run->results, name), before = value - mean;
        if (run->status != MOE_SWEEP_FINISHED || !isfinite(value) ||
            (has_known_init && !fingerprint_of(run, MOE_INPUT_INIT)))
            continue;
        mean += before / ++count;
        squares += before * (value - mean);
        low = fmin(low, value);
        high = fmax(high, value);
    }
    return count > 1 ? (moe_spread){mean, sqrt(squares / (count - 1)), low, high}
                     : (moe_spread){count > 0 ? mean : NAN, NAN, NAN, NAN};
}

const char *moe_sweep_unlikeness(const moe_sweep *sweep)
{
    const char *first_held_out = NULL;
    bool has_known_init = false, has_unknown_init = false;
    for (const moe_sweep_run *run = sweep->runs; run < sweep->runs + sweep->run_count; run++) {
        if (run->status != MOE_SWEEP_FINISHED)
            continue;
        const char *held_out = fingerprint_of(run, MOE_INPUT_HELD_OUT);
        if (held_out && first_held_out && strcmp(held_out, first_held_out) != 0)
            return "they were validated on different tokens";
        first_held_out = first_held_out ? first_held_out : held_out;
        if (fingerprint_of(run, MOE_INPUT_INIT))
            has_known_init = true;
        else if (json_object_get_string_len(json_object_object_get(run->options, "init")) > 0)
            has_unknown_init = true;
    }
    return has_known_init && has_unknown_init
               ? "the older ones did not record the weights of --init, which may have changed since, so they "
                 "are also not averaged with newer seeds"
               : NULL;
}

/* NaN if the run's loss does not depend on them. */
static double balanced_sequences(const moe_sweep_run *run)
{
    const json_object *results = run->results;
    const char *scope = moe_json_as_string(json_object_object_get(results, "balance_scope"));
    if (!scope || strcmp(scope, "micro-batch") != 0 ||
        !(moe_sweep_number(run->options, "balance-loss") > 0) ||
        !(moe_sweep_number(run->options, "experts") > 1))
        return NAN;
    const double stage_ranks = moe_sweep_number(results, "ranks") / moe_sweep_number(results, "stages");
    return fmin(moe_sweep_number(results, "micro_batch") * stage_ranks, moe_sweep_number(results, "batch"));
}

bool moe_sweep_balances_unalike(const moe_sweep *sweep)
{
    const moe_sweep_run *first = NULL;
    for (const moe_sweep_run *run = sweep->runs; run < sweep->runs + sweep->run_count; run++) {
        if (isnan(balanced_sequences(run)))
            continue;
        first = first ? first : run;
        if (moe_sweep_number(run->results, "batch") == moe_sweep_number(first->results, "batch") &&
            balanced_sequences(run) != balanced_sequences(first))
            return true;
    }
    return false;
}

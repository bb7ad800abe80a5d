#include "experiments/report/sweep_statistics.h"

#include <math.h>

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

moe_spread moe_seeds_spread(moe_seeds seeds, const char *name)
{
    double count = 0, mean = 0, squares = 0, low = NAN, high = NAN;
    for (const moe_sweep_run *run = seeds.runs; run < seeds.runs + seeds.count; run++) {
        const double value = moe_sweep_number(run->results, name), before = value - mean;
        if (run->status != MOE_SWEEP_FINISHED || !isfinite(value))
            continue;
        mean += before / ++count;
        squares += before * (value - mean);
        low = fmin(low, value);
        high = fmax(high, value);
    }
    return count > 1 ? (moe_spread){mean, sqrt(squares / (count - 1)), low, high}
                     : (moe_spread){count > 0 ? mean : NAN, NAN, NAN, NAN};
}

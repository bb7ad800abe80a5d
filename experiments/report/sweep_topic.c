/* A sweep's part of a report. */
#include "experiments/report/sweep_points.h"
#include "experiments/report/topics.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_LISTED = 6, MOST_OVERLAID_RUNS = 200 };

static const char *point_name(const moe_sweep_point *point)
{
    return point->name[0] ? point->name : "the only point";
}

/* The point, other than `except`, at which `sign` times a measure is lowest. NULL if none has it. */
static const moe_sweep_point *lowest(moe_sweep_points points, moe_measure measure, double sign,
                                     const moe_sweep_point *except)
{
    const moe_sweep_point *found = NULL;
    for (const moe_sweep_point *point = points.items; point < points.items + points.count; point++)
        if (point != except && isfinite(point->measures[measure].y) &&
            (!found || sign * point->measures[measure].y < sign * found->measures[measure].y))
            found = point;
    return found;
}

static const char *judge_lead(moe_contents *contents, moe_sweep_points points, const moe_sweep_point *best,
                              const moe_sweep_point *next)
{
    const double worst_seed = best->measures[MOE_MEASURE_LOSS].high;
    if (isnan(worst_seed) || isnan(next->measures[MOE_MEASURE_LOSS].low))
        return "With one seed, that cannot be told from chance.";
    int rivals = 0;
    for (const moe_sweep_point *point = points.items; point < points.items + points.count; point++)
        rivals += point != best && fmin(point->measures[MOE_MEASURE_LOSS].low,
                                        point->measures[MOE_MEASURE_LOSS].y) <= worst_seed;
    if (rivals == 0)
        return "Each seed of the best beats every other run.";
    return moe_contents_text(
        contents, "The seeds of the best overlap those of %d other point%s, so the lead may be chance.",
        rivals, moe_plural(rivals));
}

static void find_best(moe_contents *contents, moe_sweep_points points, const char *name)
{
    const moe_sweep_point *best = lowest(points, MOE_MEASURE_LOSS, 1, NULL);
    const moe_sweep_point *next = lowest(points, MOE_MEASURE_LOSS, 1, best);
    if (!best)
        return;
    const moe_point own = best->measures[MOE_MEASURE_LOSS];
    const int seeds = best->statuses[MOE_SWEEP_FINISHED];
    const char *rival = next ? moe_contents_text(contents, " Next is %s, %.4f higher. %s", next->name,
                                                 next->measures[MOE_MEASURE_LOSS].y - own.y,
                                                 judge_lead(contents, points, best, next))
                             : "";
    moe_note(contents, "best_point", name, "The lowest validation loss is %.4f, at %s%s.%s", own.y,
             point_name(best),
             seeds > 1 ? moe_contents_text(contents, " (the mean of %d seeds, from %.4f to %.4f)", seeds,
                                           own.low, own.high)
                       : "",
             rival);
}

static void find_speeds(moe_contents *contents, moe_sweep_points points, const char *name)
{
    const moe_sweep_point *fastest = lowest(points, MOE_MEASURE_SPEED, -1, NULL);
    const moe_sweep_point *slowest = lowest(points, MOE_MEASURE_SPEED, 1, fastest);
    if (fastest && slowest)
        moe_note(contents, "fastest_point", name,
                 "The fastest is %s, at %s tokens/s, and the slowest is %s, at %s tokens/s.", fastest->name,
                 moe_count_words(fastest->measures[MOE_MEASURE_SPEED].y).text, slowest->name,
                 moe_count_words(slowest->measures[MOE_MEASURE_SPEED].y).text);
    if (points.sweep->jobs > 1)
        moe_warn(
            contents, "jobs", name,
            "Up to %d runs went side by side (--jobs), which disturbs their timings but not their losses.",
            points.sweep->jobs);
    int shared = 0;
    for (int index = 0; index < points.count; index++)
        shared += points.items[index].shared_gpu;
    if (shared > 0)
        moe_warn(contents, "shared_gpu", name,
                 "At %d point%s, ranks shared a GPU. Such times say nothing about speed or links, so they "
                 "are left out.",
                 shared, moe_plural(shared));
}

static void find_status(moe_contents *contents, moe_sweep_points points, moe_sweep_status status,
                        const char *name)
{
    const char *word = moe_sweep_status_names[status];
    int listed = 0;
    for (const moe_sweep_point *point = points.items; point < points.items + points.count; point++) {
        if (point->statuses[status] == 0 || listed++ >= MOST_LISTED)
            continue;
        const moe_sweep_run *run = point->runs;
        while (run->status != status)
            run++;
        if (status == MOE_SWEEP_SKIPPED)
            moe_note(contents, word, name, "%s was skipped: %s.", point_name(point), run->reason);
        else
            moe_warn(contents, word, name, "At %s, %d of %d run%s %s: %s.", point_name(point),
                     point->statuses[status], point->run_count, moe_plural(point->run_count), word,
                     run->reason);
    }
    if (listed > MOST_LISTED)
        moe_note(contents, word, name, "The table has %d more with the status %s.", listed - MOST_LISTED,
                 word);
}

static void find_progress(moe_contents *contents, moe_sweep_points points, const char *name)
{
    const moe_sweep *sweep = points.sweep;
    int statuses[MOE_SWEEP_STATUSES] = {0};
    for (int index = 0; index < sweep->run_count; index++)
        statuses[sweep->runs[index].status]++;
    const int pending = statuses[MOE_SWEEP_PENDING],
              possible = sweep->run_count - statuses[MOE_SWEEP_SKIPPED];
    (pending > 0 ? moe_warn : moe_note)(
        contents, "sweep", name, "%d of the sweep's %d run%s finished%s.%s", statuses[MOE_SWEEP_FINISHED],
        possible, moe_plural(possible),
        pending > 0 ? moe_contents_text(contents, ", with %d still to end", pending) : "",
        strcmp(sweep->match, "none") == 0
            ? ""
            : moe_contents_text(contents, " Expert widths were scaled to hold the %s parameters equal.",
                                sweep->match));
}

static void add_measure(moe_contents *contents, moe_table *table, moe_point value, int decimals)
{
    moe_words words[3];
    for (int index = 0; index < 3; index++) {
        const double number = (double[]){value.y, value.low, value.high}[index];
        words[index] = decimals > 0 ? moe_decimal_words(number, decimals) : moe_count_words(number);
    }
    if (value.low < value.high)
        moe_add_cell(contents, table, "%s (%s–%s)", words[0].text, words[1].text, words[2].text);
    else
        moe_add_cell(contents, table, "%s", words[0].text);
}

static void add_table(moe_contents *contents, moe_sweep_points points)
{
    static const int decimals[MOE_MEASURES] = {[MOE_MEASURE_LOSS] = 4, [MOE_MEASURE_IMBALANCE] = 2};
    moe_table *table =
        moe_add_table(contents, points.count,
                      (const char *const[]){"point", "runs", "validation loss (range)", "tokens/s",
                                            "imbalance", "parameters", "active", NULL});
    for (const moe_sweep_point *point = points.items; point < points.items + points.count; point++) {
        const char *runs = "";
        for (moe_sweep_status status = 0; status < MOE_SWEEP_STATUSES; status++)
            if (point->statuses[status] > 0)
                runs = moe_contents_text(contents, "%s%s%d %s", runs, runs[0] ? ", " : "",
                                         point->statuses[status], moe_sweep_status_names[status]);
        moe_add_cell(contents, table, "%s", point_name(point));
        moe_add_cell(contents, table, "%s", runs);
        for (moe_measure measure = 0; measure < MOE_MEASURES; measure++)
            if (measure == MOE_MEASURE_SPEED && point->shared_gpu)
                moe_add_cell(contents, table, "shared GPU");
            else
                add_measure(contents, table, point->measures[measure], decimals[measure]);
    }
}

/* A failed run's trace may be anything, and a diverged one would flatten the others' curves. */
static int list_runs(moe_contents *contents, moe_sweep_points points, const char *path, const char *name,
                     moe_reported_run *runs)
{
    const char *slash = strrchr(path, '/');
    int count = 0, left_out = 0;
    for (const moe_sweep_point *point = points.items; point < points.items + points.count; point++)
        for (const moe_sweep_run *run = point->runs; run < point->runs + point->run_count; run++) {
            const char *trace = moe_contents_text(contents, "%.*s%s/trace.h5",
                                                  slash ? (int)(slash + 1 - path) : 0, path, run->folder);
            const bool exists = access(trace, R_OK) == 0;
            if (run->status != MOE_SWEEP_FINISHED && (run->status != MOE_SWEEP_PENDING || !exists))
                continue;
            if (!exists || count == MOST_OVERLAID_RUNS) {
                left_out++;
                continue;
            }
            runs[count++] = (moe_reported_run){
                .name = point->run_count == 1
                            ? point->name
                            : moe_contents_text(contents, "%s seed=%lld", point->name, (long long)run->seed),
                .path = trace,
                .point = point->name};
        }
    if (left_out > 0)
        moe_note(contents, "curves_left_out", name, "The curves leave out %d run%s, %s.", left_out,
                 moe_plural(left_out),
                 count == MOST_OVERLAID_RUNS ? "as there are too many" : "for want of a trace");
    return count;
}

static moe_status add_curves(moe_contents *contents, const moe_report_request *request,
                             moe_sweep_points points, const char *path, const char *name, const char *suffix)
{
    moe_reported_run *runs = calloc(MOST_OVERLAID_RUNS, sizeof *runs);
    if (!runs)
        return MOE_FAIL("out of memory for the report");
    const int count = list_runs(contents, points, path, name, runs);
    const moe_status status = moe_runs_read(request, runs, count);
    if (status == MOE_OK)
        moe_add_run_curves(contents, runs, count, MOE_ALL_CURVES, suffix);
    if (status == MOE_BAD_INPUT)
        moe_warn(contents, "curves_left_out", name, "The curves are left out: %s.", moe_error_message());
    moe_runs_free(runs, count);
    free(runs);
    return status == MOE_BAD_INPUT ? MOE_OK : status;
}

moe_status moe_add_sweep(moe_contents *contents, const moe_report_request *request, const char *path,
                         const char *name, const char *suffix)
{
    moe_sweep sweep = {0};
    moe_status status = moe_sweep_read(path, &sweep);
    const moe_sweep_points points =
        status == MOE_OK ? moe_gather_points(contents, &sweep) : (moe_sweep_points){0};
    if (points.items) {
        find_best(contents, points, name);
        find_speeds(contents, points, name);
        find_progress(contents, points, name);
        for (moe_sweep_status kind = MOE_SWEEP_DIVERGED; kind < MOE_SWEEP_STATUSES; kind++)
            find_status(contents, points, kind, name);
        moe_section *section = moe_add_section(contents, moe_contents_text(contents, "Sweep%s", suffix));
        if (section) {
            section->details_title = "The options that all runs start from";
            section->details = moe_contents_text(contents, "%s", sweep.base);
        }
        add_table(contents, points);
        moe_add_sweep_figures(contents, points);
        status = add_curves(contents, request, points, path, name, suffix);
    }
    moe_sweep_destroy(&sweep);
    return status;
}

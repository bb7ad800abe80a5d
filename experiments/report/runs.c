#include "experiments/report/runs.h"
#include "experiments/model/tuning.h"

#include "experiments/checkpoint/file.h"
#include "experiments/model/config.h"
#include "experiments/options/likeness.h"
#include "experiments/support/folders.h"
#include "experiments/support/median.h"
#include "experiments/sweep/record.h"
#include "experts/trace/trace.h"

#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/param.h>
#include <unistd.h>

/* Shared among the runs, so that neither the page's size nor its time grows much with their number. */
enum { ALL_STRETCHES = 2400, MOST_STRETCHES = 400, FEWEST_STRETCHES = 24 };
enum { ALL_LOAD_CELLS = 300000, ALL_LOAD_READS = 12000 };

static bool is_locked(const char *trace)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s", trace);
    const int folder = open(dirname(path), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0)
        return false;
    const bool is_held = flock(folder, LOCK_SH | LOCK_NB) != 0;
    close(folder);
    return is_held;
}

bool moe_run_is_of_library(const moe_reported_run *run)
{
    return run->trace.options.data.count == 0;
}

const char *moe_run_part_name(const moe_reported_run *run, int part)
{
    return part == MOE_PART_ATTENTION && moe_run_is_of_library(run) ? "caller's own work"
                                                                    : moe_part_names[part];
}

bool moe_run_is_finished(const moe_reported_run *run)
{
    return run->trace.diverged_step == 0 && run->trace.last_step >= run->trace.options.steps &&
           (run->trace.val_step == run->trace.last_step || moe_run_is_of_library(run));
}

/* Whether two runs' curves can be averaged point by point. */
static bool are_alike(const moe_reported_run *a, const moe_reported_run *b)
{
    if (!moe_run_is_finished(a) || !moe_run_is_finished(b) || a->trace.shared_gpu != b->trace.shared_gpu)
        return false;
    for (moe_curve_kind kind = 0; kind < MOE_TRACE_CURVES; kind++) {
        const moe_trace_curve *first = &a->trace.curves[kind], *second = &b->trace.curves[kind];
        if (first->count != second->count || first->rows_each != second->rows_each ||
            (first->count > 0 && first->stretches[0].step != second->stretches[0].step))
            return false;
    }
    return true;
}

static bool has_seed(const moe_reported_run *runs, int count, int leader, int64_t seed)
{
    for (int index = leader; index < count; index++)
        if (runs[index].leader == leader && runs[index].trace.options.seed == seed)
            return true;
    return false;
}

/* Equal options in the end do not say that a resume never changed them. */
static bool have_same_rates(const moe_reported_run *a, const moe_reported_run *b)
{
    const moe_trace_curve *first = &a->trace.curves[MOE_CURVE_LEARNING_RATE];
    const moe_trace_curve *second = &b->trace.curves[MOE_CURVE_LEARNING_RATE];
    for (int index = 0; index < first->count; index++)
        if (first->stretches[index].mean != second->stretches[index].mean)
            return false;
    return true;
}

/* A sweep has checked its own runs' options and data, and may give them different cards. */
static bool are_seeds(const moe_reported_run *a, const moe_reported_run *b)
{
    if (!are_alike(a, b) || !have_same_rates(a, b) ||
        moe_inputs_difference(&a->trace.inputs, &b->trace.inputs) != MOE_INPUTS)
        return false;
    if (a->point)
        return strcmp(a->point, b->point) == 0 &&
               a->trace.inputs.fingerprints[MOE_INPUT_INIT] == b->trace.inputs.fingerprints[MOE_INPUT_INIT];
    return a->options_fingerprint == b->options_fingerprint &&
           a->trace.settings_fingerprint == b->trace.settings_fingerprint &&
           a->trace.times.other_settings_until == b->trace.times.other_settings_until &&
           moe_inputs_are_known(&a->trace.inputs, &a->trace.options) &&
           moe_inputs_are_known(&b->trace.inputs, &b->trace.options) &&
           !a->trace.options.init == !b->trace.options.init;
}

static void find_leaders(moe_reported_run *runs, int count)
{
    for (int index = 0; index < count; index++) {
        moe_reported_run *run = &runs[index];
        run->leader = index;
        run->namesake = -1;
        for (int other = 0; other < index && run->leader == index; other++) {
            if (runs[other].leader != other || has_seed(runs, index, other, run->trace.options.seed))
                continue;
            if (are_seeds(run, &runs[other]))
                run->leader = other;
            else if (run->options_fingerprint == runs[other].options_fingerprint)
                run->namesake = other;
        }
        runs[run->leader].seeds++;
    }
}

/* A trace that lacks its data's fingerprint may have it in the checkpoint beside it. */
static void consult_checkpoint(moe_reported_run *run)
{
    char folder[PATH_MAX], path[PATH_MAX], *config = NULL;
    snprintf(folder, sizeof folder, "%s", run->path);
    moe_run_state state;
    moe_options options;
    moe_options_init(&options);
    if (moe_join_path(dirname(folder), "checkpoint.h5", path) == MOE_OK &&
        moe_checkpoint_file_peek(path, &state, &config) == MOE_OK &&
        moe_options_read_text(&options, config, path, MOE_SOURCE_STORED) == MOE_OK &&
        options.seed == run->trace.options.seed &&
        moe_options_fingerprint(&options, MOE_CHANGES_SOURCES) ==
            moe_options_fingerprint(&run->trace.options, MOE_CHANGES_SOURCES))
        run->trace.inputs.fingerprints[MOE_INPUT_DATA] = state.data_fingerprint;
    moe_options_destroy(&options);
    free(config);
}

/* Or in the record of its sweep, if that is of the run that the trace is of. */
static void consult_record(moe_reported_run *run)
{
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s", run->path);
    moe_sweep_record record;
    if (moe_sweep_record_read(dirname(folder), &record) == MOE_OK &&
        moe_sweep_number(record.results, "val_loss") == run->trace.val_loss)
        run->trace.inputs = record.inputs;
    moe_sweep_record_free(&record);
}

static moe_status count_flops(const moe_options *run, double *flops)
{
    moe_model_config config;
    MOE_TRY(moe_model_config_from_options(run, &config));
    *flops = moe_count_trained(&config, run->tuning).flops;
    return MOE_OK;
}

moe_status moe_runs_read(moe_reported_run *runs, int count, int x_axis, bool have_ended)
{
    for (moe_reported_run *run = runs; run < runs + count; run++) {
        const moe_trace_budget budget = {MIN(MOST_STRETCHES, MAX(FEWEST_STRETCHES, ALL_STRETCHES / count)),
                                         ALL_LOAD_CELLS / count, ALL_LOAD_READS / count};
        run->is_live = !have_ended && (is_locked(run->path) || moe_trace_has_writer(run->path));
        run->x_axis = x_axis;
        MOE_TRY(moe_trace_curves_read(run->path, budget, &run->trace));
        run->options_fingerprint = moe_options_fingerprint(&run->trace.options, MOE_CHANGES_LOSSES);
        if (count > 1 && run->trace.inputs.fingerprints[MOE_INPUT_DATA] == 0)
            consult_checkpoint(run);
        if (count > 1 && run->trace.inputs.fingerprints[MOE_INPUT_DATA] == 0)
            consult_record(run);
        if (run->x_axis == MOE_X_HOURS && run->trace.shared_gpu)
            return MOE_REFUSE(
                "the ranks of %s shared a GPU, so its hours say nothing; choose another --x-axis", run->name);
        if (run->x_axis == MOE_X_FLOPS)
            MOE_TRY(count_flops(&run->trace.options, &run->token_flops));
    }
    find_leaders(runs, count);
    return MOE_OK;
}

void moe_runs_free(moe_reported_run *runs, int count)
{
    for (int index = 0; index < count; index++)
        moe_trace_curves_free(&runs[index].trace);
}

double moe_run_step_tokens(const moe_reported_run *run)
{
    return (double)run->trace.options.batch * run->trace.options.model.context;
}

const char *moe_run_row_name(const moe_reported_run *run)
{
    return run->trace.server_config ? "span" : "traced step";
}

double moe_run_step_seconds(const moe_reported_run *run)
{
    const moe_trace_curve *curve = &run->trace.curves[MOE_CURVE_STEP_SECONDS];
    const double first_step = (double)run->trace.times.other_settings_until + 1;
    double seconds[MOST_STRETCHES];
    int count = 0;
    for (const moe_stretch *stretch = curve->stretches; stretch < curve->stretches + curve->count; stretch++)
        if (stretch->mean > 0 && stretch->first_step >= first_step)
            seconds[count++] = stretch->mean;
    return count > 0 && !run->trace.shared_gpu ? moe_median(seconds, count) : NAN;
}

double moe_run_imbalance(const moe_reported_run *run)
{
    const int layers = run->trace.options.model.layers, experts = run->trace.options.model.experts;
    if (!run->trace.load.recent)
        return NAN;
    double sum = 0;
    for (int layer = 0; layer < layers; layer++) {
        if (moe_is_dense_layer(run->trace.shape.dense, layer))
            continue;
        double total = 0, most = 0;
        for (int expert = 0; expert < experts; expert++) {
            total += run->trace.load.recent[layer * experts + expert];
            most = fmax(most, run->trace.load.recent[layer * experts + expert]);
        }
        sum += most * experts / total - 1;
    }
    return sum / moe_count_sparse_layers(run->trace.shape.dense, 0, layers);
}

double moe_run_x(const moe_reported_run *run, double step)
{
    if (run->x_axis == MOE_X_HOURS)
        return moe_trace_seconds_at(&run->trace, step) / 3600;
    if (run->x_axis == MOE_X_STEPS)
        return step;
    return step * moe_run_step_tokens(run) * (run->x_axis == MOE_X_FLOPS ? run->token_flops : 1);
}

moe_figure_axis moe_run_axis(const moe_reported_run *run)
{
    static const char *const labels[] = {[MOE_X_TOKENS] = "training data (tokens)",
                                         [MOE_X_FLOPS] = "training compute (FLOPs)",
                                         [MOE_X_HOURS] = "training time (hours)",
                                         [MOE_X_STEPS] = "training length (steps)"};
    return (moe_figure_axis){.label = run->trace.server_config ? "served (passes)" : labels[run->x_axis],
                             .is_from_zero = true,
                             .is_whole = run->x_axis != MOE_X_HOURS};
}

/* What several runs show side by side, in words and as a table. */
#include "experiments/options/likeness.h"
#include "experiments/report/parts.h"
#include "experiments/support/units.h"
#include "router/policy.h"

#include <math.h>
#include <string.h>

/* Over the seeds that a run leads. NaN if it leads none, or has diverged. */
static double mean_val_loss(const moe_reported_run *runs, int count, int leader)
{
    double sum = 0;
    for (int index = leader; index < count; index++)
        sum += runs[index].leader == leader ? runs[index].trace.val_loss : 0;
    return runs[leader].seeds > 0 && runs[leader].trace.diverged_step == 0 ? sum / runs[leader].seeds : NAN;
}

static bool are_same_paths(const moe_strings *a, const moe_strings *b)
{
    bool are_same = a->count == b->count;
    for (int index = 0; are_same && index < a->count; index++)
        are_same = strcmp(a->items[index], b->items[index]) == 0;
    return are_same;
}

static const char *difference_in_options(const moe_options *a, const moe_options *b)
{
    if (a->model.vocab != b->model.vocab ||
        strcmp(a->tokenizer ? a->tokenizer : "", b->tokenizer ? b->tokenizer : "") != 0)
        return "tokenizer or vocabulary";
    if (!are_same_paths(&a->val_data, &b->val_data))
        return "--val-data";
    if (a->val_data.count == 0 && !are_same_paths(&a->data, &b->data))
        return "--data, of which each holds out a part";
    return a->eval_tokens != b->eval_tokens ? "--eval-tokens" : NULL;
}

/* Of what a validation loss is measured on, the first in which two runs differ, or NULL. Options are the
 * judge only where a fingerprint is missing. */
static const char *validation_difference(const moe_trace_curves *a, const moe_trace_curves *b)
{
    const uint64_t *ours = a->inputs.fingerprints, *theirs = b->inputs.fingerprints;
    const char *named = difference_in_options(&a->options, &b->options);
    if (ours[MOE_INPUT_HELD_OUT] && theirs[MOE_INPUT_HELD_OUT])
        return ours[MOE_INPUT_HELD_OUT] == theirs[MOE_INPUT_HELD_OUT] ? NULL
               : named                                                ? named
                                                                      : "held-out data";
    if (!ours[MOE_INPUT_DATA] || !theirs[MOE_INPUT_DATA])
        return named;
    if (ours[MOE_INPUT_DATA] == theirs[MOE_INPUT_DATA])
        return NULL;
    return named || a->options.val_data.count > 0 ? named : "data, of which each holds out a part";
}

/* The first pair of runs whose losses do not compare, and why; or NULL. */
static const char *find_unlike_losses(const moe_reported_run *runs, int count,
                                      const moe_reported_run *pair[2])
{
    for (pair[1] = runs; pair[1] < runs + count; pair[1]++)
        for (pair[0] = runs; pair[0] < pair[1]; pair[0]++) {
            const char *difference = validation_difference(&pair[0]->trace, &pair[1]->trace);
            if (difference)
                return difference;
        }
    return NULL;
}

static bool have_same(const moe_reported_run *a, const moe_reported_run *b, moe_input_kind input)
{
    const uint64_t fingerprint = a->trace.inputs.fingerprints[input];
    return fingerprint != 0 && fingerprint == b->trace.inputs.fingerprints[input];
}

/* The same names of files prove nothing. The data's fingerprint covers the held-out part. */
static bool find_unproven_losses(const moe_reported_run *runs, int count, const moe_reported_run *pair[2])
{
    for (pair[1] = runs; pair[1] < runs + count; pair[1]++)
        for (pair[0] = runs; pair[0] < pair[1]; pair[0]++)
            if (pair[0]->trace.val_step > 0 && pair[1]->trace.val_step > 0 &&
                !have_same(pair[0], pair[1], MOE_INPUT_HELD_OUT) &&
                !have_same(pair[0], pair[1], MOE_INPUT_DATA))
                return true;
    return false;
}

static void find_false_seeds(moe_contents *contents, const moe_reported_run *runs, int count)
{
    for (const moe_reported_run *run = runs; run < runs + count; run++) {
        if (run->namesake < 0 || run != &runs[run->leader])
            continue;
        const moe_reported_run *other = &runs[run->namesake];
        if (!moe_run_is_finished(run) || !moe_run_is_finished(other))
            continue;
        const moe_input_kind input = moe_inputs_difference(&run->trace.inputs, &other->trace.inputs);
        const bool are_known = moe_inputs_are_known(&run->trace.inputs, &run->trace.options) &&
                               moe_inputs_are_known(&other->trace.inputs, &other->trace.options);
        moe_note(contents, "not_seeds", NULL, "%s and %s are not averaged as seeds: %s.", other->name,
                 run->name,
                 input != MOE_INPUTS
                     ? moe_contents_text(contents, "they differ in their %s", moe_input_noun(input))
                 : are_known ? "they did not start, run or record alike"
                             : "they have not both recorded what they read, so it may differ");
    }
}

void moe_add_run_comparison(moe_contents *contents, const moe_reported_run *runs, int count)
{
    const moe_reported_run *pair[2];
    find_false_seeds(contents, runs, count);
    if (find_unlike_losses(runs, count, pair))
        return;
    if (find_unproven_losses(runs, count, pair)) {
        moe_warn(
            contents, "unranked", NULL,
            "The runs' losses are not ranked: %s and %s have not both recorded what they were validated on.",
            pair[0]->name, pair[1]->name);
        return;
    }
    struct {
        const moe_reported_run *run;
        double loss;
    } best = {NULL, INFINITY}, next = best, own;
    for (int index = 0; index < count; index++) {
        own.run = &runs[index];
        own.loss = mean_val_loss(runs, count, index);
        next = own.loss < best.loss ? best : own.loss < next.loss ? own : next;
        best = own.loss < best.loss ? own : best;
    }
    if (!best.run || !next.run)
        return;
    const double tokens = (double)best.run->trace.val_step * moe_run_step_tokens(best.run);
    const double next_tokens = (double)next.run->trace.val_step * moe_run_step_tokens(next.run);
    moe_note(contents, "best_run", NULL,
             "%s has the lowest validation loss, %.4f%s. Next is %s, with %.4f.%s", best.run->name, best.loss,
             best.run->seeds > 1 ? moe_contents_text(contents, " as the mean of %d seeds", best.run->seeds)
                                 : "",
             next.run->name, next.loss,
             tokens == next_tokens
                 ? ""
                 : moe_contents_text(contents, " They saw different numbers of tokens: %s and %s.",
                                     moe_count_words(tokens).text, moe_count_words(next_tokens).text));
}

static bool sees_later_tokens(const moe_options *options)
{
    const moe_routing_policy policy = {.gate = options->model.routing.gate};
    return moe_routing_selection(policy, options->model.experts, true) !=
           moe_routing_selection(policy, options->model.experts, false);
}

void moe_add_run_caveats(moe_contents *contents, const moe_reported_run *runs, int count, const char *subject)
{
    const moe_reported_run *pair[2], *peeker = NULL;
    const char *difference = find_unlike_losses(runs, count, pair);
    if (difference)
        moe_warn(contents, "unlike_losses", subject,
                 "The losses do not compare: %s and %s differ in their %s.", pair[0]->name, pair[1]->name,
                 difference);
    for (const moe_reported_run *run = runs; run < runs + count; run++)
        peeker = !peeker && sees_later_tokens(&run->trace.options) ? run : peeker;
    if (peeker)
        moe_note(
            contents, "later_tokens", subject,
            "In training, the router of %s sees later tokens, which can flatter the training loss and the "
            "load. Validation routes each token alone, so compare by its loss.",
            peeker->name);
}

/* A number is written into `room`. */
static const char *value_of(const moe_reported_run *run, const moe_option *option,
                            char room[MOE_OPTION_TEXT_BYTES])
{
    if (option->type == MOE_OPTION_TEXT) {
        const char *text = *(char *const *)((const char *)&run->trace.options + option->offset);
        return text ? text : "auto";
    }
    moe_option_format(&run->trace.options, option, room);
    return room;
}

/* A run's values of the options in which the runs differ. */
static const char *differences(moe_contents *contents, const moe_reported_run *runs, int count,
                               const moe_reported_run *run)
{
    const char *text = "";
    for (const moe_option *option = moe_option_table; option < moe_option_table + moe_option_count;
         option++) {
        if (option->life == MOE_OPTION_UNSAVED || option->type > MOE_OPTION_TEXT)
            continue;
        char own_room[MOE_OPTION_TEXT_BYTES], other_room[MOE_OPTION_TEXT_BYTES];
        const char *own = value_of(run, option, own_room);
        bool differs = false;
        for (int index = 0; index < count && !differs; index++)
            differs = strcmp(own, value_of(&runs[index], option, other_room)) != 0;
        if (differs)
            text = moe_contents_text(contents, "%s%s%s=%s", text, text[0] ? " " : "", option->name, own);
    }
    return text;
}

void moe_add_run_table(moe_contents *contents, const moe_reported_run *runs, int count)
{
    moe_add_section(contents, "Runs", "");
    moe_add_table(contents, (const char *const[]){"run", "state", "steps", "validation loss", "tokens/s",
                                                  "imbalance", "options that differ", NULL});
    for (const moe_reported_run *run = runs; run < runs + count; run++) {
        moe_add_cell(contents, "%s", run->name);
        moe_add_cell(contents, "%s",
                     run->trace.diverged_step > 0 ? "diverged"
                     : moe_run_is_finished(run)   ? "finished"
                     : run->is_live               ? "live"
                                                  : "stopped");
        moe_add_cell(contents, "%lld", (long long)run->trace.last_step);
        moe_add_cell(contents, "%s", moe_decimal_words(run->trace.val_loss, 4).text);
        moe_add_cell(contents, "%s",
                     run->trace.shared_gpu
                         ? "shared GPU"
                         : moe_count_words(moe_run_step_tokens(run) / moe_run_step_seconds(run)).text);
        moe_add_cell(contents, "%s", moe_decimal_words(moe_run_imbalance(run), 2).text);
        moe_add_cell(contents, "%s", differences(contents, runs, count, run));
    }
}

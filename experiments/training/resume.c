#include "experiments/training/resume.h"

#include "experiments/checkpoint/stored_model.h"
#include "experiments/options/options.h"
#include "experiments/trace/description.h"
#include "experiments/trace/steady.h"
#include "experiments/training/learning_rate.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static moe_status read_config(const char *path, char **text)
{
    moe_options stored;
    moe_options_init(&stored);
    const moe_status status = moe_options_read_file(&stored, path);
    if (status == MOE_OK)
        *text = moe_options_write_text(&stored);
    moe_options_destroy(&stored);
    return status;
}

/* config.ini comes first, as it is newer than the checkpoint after a resumed run was killed early. */
moe_status moe_resume_options(moe_options *options, const moe_run_folder *folder)
{
    const bool has_config = moe_file_exists(folder->config);
    if (!has_config && !moe_file_exists(folder->checkpoint)) {
        if (options->data.count > 0) /* the run was killed before it wrote anything */
            return MOE_OK;
        return MOE_REFUSE("%s holds no run to resume; check --out", folder->path);
    }
    const char *path = has_config ? folder->config : folder->checkpoint;
    char *text = NULL;
    moe_run_state state;
    moe_status status = has_config ? read_config(path, &text) : moe_checkpoint_file_peek(path, &state, &text);
    if (status == MOE_OK)
        status = moe_options_resume(options, text, path);
    else if (has_config && moe_file_exists(folder->checkpoint))
        moe_checkpoint_file_peek(folder->checkpoint, &state,
                                 &text); /* its refusal of a newer format says more */
    free(text);
    return status;
}

/* Catches a config.ini that was edited, or that is another run's. */
static moe_status check_options(const moe_options *options, const char *stored_text,
                                const moe_run_folder *folder)
{
    char *text = moe_options_write_text(options);
    moe_options planned;
    moe_options_init(&planned);
    moe_status status = moe_options_read_text(&planned, text, folder->config, MOE_SOURCE_CONFIG);
    if (status == MOE_OK)
        status = moe_options_resume(&planned, stored_text, folder->checkpoint);
    moe_options_destroy(&planned);
    free(text);
    return status;
}

void moe_resume_note_data(moe_run_state *state, const moe_dataset *dataset)
{
    state->data_fingerprint = dataset->fingerprint;
    state->data_tokens = dataset->training.corpus->tokens;
    state->data_contents = dataset->training.corpus->fingerprint;
}

static moe_status check_data(const moe_run_state *stored, const moe_dataset *dataset, const char *path)
{
    const char *fix = dataset->reading_advice
                          ? dataset->reading_advice
                          : "give the original files, or start a new run in another folder";
    moe_run_state now = {0};
    moe_resume_note_data(&now, dataset);
    if (now.data_fingerprint == stored->data_fingerprint)
        return MOE_OK;
    if (now.data_tokens == stored->data_tokens && now.data_contents == stored->data_contents)
        return MOE_REFUSE("the held-out data (from %s) is not the data that %s was evaluated on; %s",
                          moe_corpus_name(dataset->held_out.corpus), path, fix);
    char difference[96] = "its length or its contents differ";
    if (now.data_tokens == stored->data_tokens)
        snprintf(difference, sizeof difference, "it has the same length, but other contents");
    else if (stored->data_tokens > 0)
        snprintf(difference, sizeof difference, "it has %lld tokens, not %lld", (long long)now.data_tokens,
                 (long long)stored->data_tokens);
    return MOE_REFUSE("the data (from %s) is not the data that %s was trained on: %s; %s",
                      moe_corpus_name(dataset->training.corpus), path, difference, fix);
}

/* A killed run's trace opens only as a live one, and a damaged one not at all. */
static bool has_finished(const char *path)
{
    moe_hdf5_format closed = moe_trace_format;
    closed.is_live = false;
    moe_hdf5_file *file = NULL;
    if (moe_hdf5_open(path, &closed, &file) != MOE_OK || moe_hdf5_close(file, MOE_OK) != MOE_OK)
        return false;
    moe_options options;
    moe_options_init(&options);
    moe_trace_description run;
    moe_trace_history trace;
    int64_t step = 0;
    double loss = NAN;
    if (moe_trace_open_described(path, &options, &run, &trace) == MOE_OK &&
        trace.rows[MOE_EACH_EVALUATION] > 0) {
        moe_read_row(&trace, MOE_SERIES_EVAL_STEP, trace.rows[MOE_EACH_EVALUATION] - 1, &step);
        moe_read_row(&trace, MOE_SERIES_EVAL_LOSS, trace.rows[MOE_EACH_EVALUATION] - 1, &loss);
    }
    const bool is_finished = step == options.steps && isfinite(loss);
    moe_trace_history_close(&trace);
    moe_options_destroy(&options);
    return is_finished;
}

moe_status moe_resume_check_unfinished(const moe_run_folder *folder)
{
    if (!has_finished(folder->trace))
        return MOE_OK;
    return MOE_REFUSE(
        "the run in %s has finished, and has no checkpoint to go on from; repeat it with --config %s, "
        "and either another --out or --force",
        folder->path, folder->config);
}

moe_status moe_resume_plan(const moe_checkpoint *checkpoint, const moe_run_folder *folder,
                           const moe_options *options, const moe_model_config *config,
                           const moe_dataset *dataset, moe_resumption *resumption)
{
    const moe_run_state *state = &checkpoint->state;
    if (!checkpoint->has_moments)
        return MOE_REFUSE("%s holds weights alone, as best.h5 does; start a new run from them with --init",
                          folder->checkpoint);
    MOE_TRY(check_options(options, state->options, folder));
    MOE_TRY(moe_stored_model_compare(&checkpoint->config, config));
    MOE_TRY(check_data(state, dataset, folder->checkpoint));
    if (state->step < 1 || state->step > options->steps)
        return MOE_REFUSE("%s is at step %lld, outside the run's %lld steps; give more --steps",
                          folder->checkpoint, (long long)state->step, (long long)options->steps);

    moe_options before;
    moe_options_init(&before);
    const moe_status status =
        moe_options_read_text(&before, state->options, folder->checkpoint, MOE_SOURCE_STORED);
    resumption->state = *state;
    resumption->state.options = NULL;
    resumption->state.ramp = moe_ramp_after(&before, state->ramp, options, state->step);
    resumption->owes_evaluation = moe_evaluates_after(&before, state->step) && state->val_step < state->step;
    resumption->is_finished = state->step == options->steps && !resumption->owes_evaluation;
    moe_options_destroy(&before);
    return status;
}

/* It may be of a step that the resume takes back. No worse one replaces it, even so. */
static moe_status read_best(const char *path, moe_tally *tally)
{
    moe_run_state state;
    moe_status status = moe_checkpoint_file_peek(path, &state, NULL);
    if (status == MOE_OK &&
        (state.data_fingerprint != tally->state.data_fingerprint || state.val_step != state.step))
        status = MOE_REFUSE("%s is not of an evaluation of this run", path);
    if (status != MOE_OK)
        return MOE_REFUSE("%s; move that file away to resume without it", moe_error_message());
    tally->best = (moe_best_model){.step = state.step, .val_loss = state.val_loss};
    return MOE_OK;
}

static moe_status read_recent_load(const char *path, moe_tally *tally)
{
    moe_run_state state;
    moe_hdf5_file *file = NULL;
    moe_status status = moe_checkpoint_file_open(path, &state, NULL, &file);
    if (status == MOE_OK)
        status = moe_checkpoint_advise(moe_recent_load_read(file, path, &tally->recent));
    if (status == MOE_OK)
        moe_tally_take_up_load(tally);
    return moe_hdf5_close(file, status);
}

moe_status moe_resume_tally(const moe_run_folder *folder, moe_tally *tally)
{
    if (tally->first_step > 0)
        MOE_TRY(read_recent_load(folder->checkpoint, tally));
    return moe_file_exists(folder->best) ? read_best(folder->best, tally) : MOE_OK;
}

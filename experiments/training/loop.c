#include "experiments/training/loop.h"

#include "experiments/training/agreement.h"
#include "experiments/training/checkpoint.h"
#include "experiments/training/evaluation.h"
#include "experiments/training/recorder.h"
#include "experiments/training/resume.h"
#include "experiments/training/schedule.h"
#include "experiments/training/timeline_log.h"
#include "experts/trace_costs.h"

#include <math.h>
#include <stdio.h>

typedef struct {
    const moe_training *training;
    const moe_options *options;
    moe_training_outcome *outcome;
    moe_tally *tally;
    moe_world *world;
    moe_trainer *trainer;
    moe_recorder recorder;
    moe_timeline_log timeline;
} loop;

/* For a status that every rank holds, unless one has been lost. */
static moe_status shared(loop *run, moe_status status)
{
    run->outcome->failure_is_shared = status != MOE_OK && !moe_world_is_broken(run->world);
    return status;
}

/* The same for the status of a write, whose failure then says what is safe. */
static moe_status after_writing(loop *run, moe_status status)
{
    if (status != MOE_OK && run->tally->saved_step > 0)
        moe_set_error("%s; the checkpoint of step %lld is untouched", moe_error_message(),
                      (long long)run->tally->saved_step);
    return shared(run, status);
}

static void notify(const loop *run, moe_training_event event)
{
    if (run->world->rank == 0)
        run->training->notify(run->training->listener, event, run->tally);
}

static bool divides(int64_t every, int64_t step)
{
    return every > 0 && step % every == 0;
}

static bool wants_evaluation(const loop *run, int64_t step)
{
    return step == run->options->steps || divides(run->options->eval_every, step);
}

static bool wants_checkpoint(const loop *run, int64_t step)
{
    return step == run->options->steps || run->outcome->signal != 0 ||
           divides(run->options->checkpoint_every, step) || divides(run->options->keep_every, step);
}

/* Every rank learns of any rank's signal, of rank 0's failure to write the trace, and that health is due. */
static moe_status confer(loop *run)
{
    double news[] = {run->training->stop_signal(), run->recorder.status,
                     moe_recorder_wants_health(&run->recorder)};
    MOE_TRY(moe_world_max(run->world, MOE_TEAM_ALL, news, 3));
    if (news[2] > 0)
        MOE_TRY(moe_recorder_add_health(&run->recorder));
    if (run->outcome->signal == 0)
        run->outcome->signal = (int)news[0];
    return news[1] == MOE_OK ? MOE_OK : after_writing(run, moe_world_agree(run->world, run->recorder.status));
}

static moe_status report_divergence(loop *run, const char *what)
{
    char rescue[96] = "no checkpoint was written; try";
    if (run->tally->saved_step > 0)
        snprintf(rescue, sizeof rescue, "the checkpoint of step %lld is untouched; try --resume with",
                 (long long)run->tally->saved_step);
    return shared(run, MOE_FAIL(MOE_DIVERGED "the %s is not finite at step %lld; %s a lower --lr", what,
                                (long long)run->tally->state.step, rescue));
}

static moe_status queue_step(loop *run, int64_t step)
{
    moe_world_reach(run->world, step, "beginning");
    const bool keeps_spans = moe_timeline_log_wants(&run->timeline, step);
    moe_timeline_keep_spans(moe_model_rank(run->training->model)->timeline,
                            keeps_spans ? moe_part_names : NULL);
    return moe_trainer_queue_step(run->trainer, step, (float)moe_learning_rate(run->options, step),
                                  keeps_spans || moe_recorder_traces(&run->recorder, step));
}

static moe_status write_timeline(loop *run)
{
    MOE_TRY(shared(run, moe_timeline_log_write(&run->timeline, run->training->folder->path)));
    snprintf(run->outcome->timeline, sizeof run->outcome->timeline, "%s", run->timeline.path);
    return MOE_OK;
}

/* Runs steps until one calls for an evaluation or a checkpoint, and leaves none queued. The device runs
 * each step while the host records the one before. */
static moe_status run_steps(loop *run)
{
    moe_tally *tally = run->tally;
    const double origin_seconds = moe_seconds() - tally->training_seconds;
    int64_t queued = tally->state.step + 1;
    MOE_TRY(queue_step(run, queued));
    while (tally->state.step < queued) {
        if (!wants_evaluation(run, queued) && !wants_checkpoint(run, queued))
            MOE_TRY(queue_step(run, ++queued));
        moe_step_result result;
        moe_world_reach(run->world, tally->state.step + 1, "results");
        MOE_TRY(moe_trainer_read_step(run->trainer, &result));
        moe_world_reach(run->world, result.step, "results"); /* the wait may have moved the position */
        MOE_TRY(moe_recorder_add_step(&run->recorder, &result));
        MOE_TRY(moe_timeline_log_add(&run->timeline, result.step, &result.times));
        if (result.step == run->timeline.last_step || !result.is_finite)
            MOE_TRY(write_timeline(run));
        MOE_TRY(confer(run));
        if (!result.is_finite)
            return report_divergence(run, isfinite(result.loss) ? "gradient" : "loss");
        tally->training_seconds = moe_seconds() - origin_seconds;
        notify(run, MOE_TRAINING_STEPPED);
    }
    return MOE_OK;
}

static moe_status evaluate(loop *run)
{
    const moe_evaluation evaluation = {.span = run->training->dataset->held_out,
                                       .sample = run->recorder.sample,
                                       .sample_tokens = run->recorder.shape.sample_tokens};
    const double start_seconds = moe_seconds();
    moe_evaluation_result result;
    moe_world_reach(run->world, run->tally->state.step, "evaluation");
    moe_recorder_flush(&run->recorder); /* or rows would wait as long as this takes */
    MOE_TRY(moe_evaluate(run->training->model, &evaluation, &result));
    moe_recorder_add_evaluation(&run->recorder, result.loss);
    MOE_TRY(confer(run));
    if (!isfinite(result.loss))
        return report_divergence(run, "validation loss");
    run->tally->evaluation_seconds += moe_seconds() - start_seconds;
    notify(run, MOE_TRAINING_EVALUATED);
    return MOE_OK;
}

static moe_status save_to(loop *run, const char *path)
{
    const moe_tally *tally = run->tally;
    moe_status status =
        tally->saved_step < tally->state.step ? moe_check_copies_agree(run->training->model) : MOE_OK;
    if (status == MOE_OK)
        status = moe_checkpoint_save(path, run->training->model, &tally->state);
    if (status != MOE_OK)
        moe_set_error("no %s of step %lld: %s",
                      tally->saved_step == tally->state.step ? "kept copy" : "checkpoint",
                      (long long)tally->state.step, moe_error_message());
    return after_writing(run, status);
}

/* Saves the step under its own name too, if --keep-every asks for it. */
static moe_status keep(loop *run, bool replaces)
{
    if (!divides(run->options->keep_every, run->tally->state.step))
        return MOE_OK;
    char path[PATH_MAX];
    moe_run_folder_name_kept(run->training->folder, run->tally->state.step, path);
    bool is_wanted = replaces || !moe_file_exists(path);
    MOE_TRY(moe_world_broadcast(run->world, MOE_TEAM_ALL, 0, &is_wanted, sizeof is_wanted));
    run->tally->kept_checkpoints += is_wanted;
    return is_wanted ? save_to(run, path) : MOE_OK;
}

/* The trace reaches the disk first, so that it never ends before the checkpoint does. */
static moe_status save(loop *run)
{
    moe_tally *tally = run->tally;
    const double start_seconds = moe_seconds();
    moe_world_reach(run->world, tally->state.step, "checkpoint");
    moe_recorder_sync(&run->recorder);
    MOE_TRY(confer(run));
    tally->state.data_position = tally->state.step * run->options->batch;
    MOE_TRY(save_to(run, run->training->folder->checkpoint));
    tally->saved_step = tally->state.step;
    MOE_TRY(keep(run, true));
    tally->checkpoint_seconds += moe_seconds() - start_seconds;
    return MOE_OK;
}

static moe_status run_to_end(loop *run)
{
    const moe_run_state *state = &run->tally->state;
    if (run->training->resumed)
        MOE_TRY(keep(run, false)); /* a kill or a full disk may have come between the step's two files */
    while (state->step < run->options->steps && run->outcome->signal == 0) {
        MOE_TRY(run_steps(run));
        if (wants_evaluation(run, state->step))
            MOE_TRY(evaluate(run));
        if (state->step == run->options->steps && run->options->no_last_checkpoint)
            break;
        if (wants_checkpoint(run, state->step) && !run->options->no_checkpoint)
            MOE_TRY(save(run));
    }
    MOE_TRY(write_timeline(run)); /* if a signal came among its steps */
    double peak_bytes = (double)moe_model_rank(run->training->model)->device->peak_bytes;
    MOE_TRY(moe_world_max(run->world, MOE_TEAM_ALL, &peak_bytes, 1));
    run->outcome->peak_bytes = (size_t)peak_bytes;
    return MOE_OK;
}

static moe_status allocate(loop *run)
{
    const moe_training *training = run->training;
    const moe_options *options = run->options;
    const moe_run_state fresh = {.loss = NAN, .val_loss = NAN, .best_val_loss = NAN};
    const moe_run_state *start = training->resumed ? training->resumed : &fresh;
    *run->tally = (moe_tally){.layers = options->layers,
                              .experts = options->experts,
                              .first_step = start->step,
                              .last_step = options->steps,
                              .step_tokens = (int64_t)options->batch * options->context,
                              .state = *start,
                              .saved_step = start->step};
    run->tally->state.options = training->config_text;
    moe_resume_note_data(&run->tally->state, training->dataset);
    MOE_TRY(moe_tally_allocate(run->tally));
    if (options->timeline)
        run->timeline = moe_timeline_log_begin(moe_model_rank(training->model), start->step, options->steps);

    const moe_trainer_options step = {.batch = options->batch,
                                      .seed = (uint64_t)options->seed,
                                      .dropout = (float)options->dropout,
                                      .balance_loss = (float)options->balance_loss,
                                      .z_loss = (float)options->z_loss,
                                      .beta2 = (float)options->beta2,
                                      .weight_decay = (float)options->weight_decay,
                                      .clip = (float)options->clip,
                                      .read_sequence = moe_dataset_read_sequence,
                                      .source = training->dataset};
    return moe_trainer_create(training->model, &step, &run->trainer);
}

static moe_status begin_folder(const loop *run)
{
    const moe_training *training = run->training;
    moe_status status = MOE_OK;
    if (run->world->rank == 0)
        status = moe_run_folder_begin(training->folder, training->folder_use, training->config_text);
    if (run->world->rank == 0 && status == MOE_OK) /* from here on, a restart resumes */
        moe_world_reach(run->world, run->tally->state.step + 1, "beginning");
    if (run->world->rank == 0 && status == MOE_OK && training->dataset->tokenizer)
        status = moe_tokenizer_save(training->dataset->tokenizer, training->folder->path);
    if (run->world->rank == 0 && status == MOE_OK && training->add_files)
        status = training->add_files(training->files, training->folder->path);
    return moe_world_agree(run->world, status);
}

/* The folder is first touched here, once nothing else can be refused. A resumed run's trace can still be, so
 * it goes before the config. */
static moe_status begin(loop *run)
{
    const moe_training *training = run->training;
    MOE_TRY(moe_world_agree(run->world, allocate(run)));
    if (!training->resumed)
        MOE_TRY(begin_folder(run));
    MOE_TRY(moe_recorder_open(&run->recorder, training->model, run->options, training->folder->trace,
                              training->dataset->held_out.tokens, run->tally));
    return training->resumed ? begin_folder(run) : MOE_OK;
}

moe_status moe_train(const moe_training *training, moe_training_outcome *outcome)
{
    *outcome = (moe_training_outcome){0};
    loop run = {.training = training,
                .options = training->options,
                .outcome = outcome,
                .tally = &outcome->tally,
                .world = moe_model_rank(training->model)->world};
    moe_status status = shared(&run, begin(&run));
    if (status == MOE_OK)
        status = run_to_end(&run);
    moe_timeline_log_destroy(&run.timeline);
    const moe_status closed = moe_recorder_close(&run.recorder, status);
    if (status == MOE_OK)
        status = shared(&run, moe_world_agree(run.world, closed));

    /* A step may still be queued. After a failure that is this rank's alone, it may never end. */
    if (status == MOE_OK || outcome->failure_is_shared) {
        if (status != MOE_OK && run.trainer)
            MOE_TRY(moe_device_finish(moe_model_rank(training->model)->device));
        moe_trainer_destroy(run.trainer);
    }
    return status;
}

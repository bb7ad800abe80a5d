/* From a training run's options to its data, its model and each rank's part. */
#pragma once

#include "experiments/data/dataset.h"
#include "experiments/launch/session.h"
#include "experiments/model/model.h"

/* What follows from a training run's options, its data and its number of ranks. */
typedef struct {
    moe_dataset dataset;
    moe_model_options model; /* as moe_plan_model gives it */
} moe_training_plan;

/* Opens the data, chooses the "planned" options, makes the data's paths absolute, and checks the whole. The
 * options are then fit to be saved. Writes nothing. Collective; its failure is agreed. moe_dataset_close on
 * the plan's dataset follows it, even after a failure. */
moe_status moe_plan_training(moe_session *session, moe_training_plan *plan);

/* The same plan for --dry-run, which reads the data or the tokenizer only if the vocabulary is not given, or
 * to turn an --epochs that was given into steps. Otherwise it leaves `epochs` as they are. */
moe_status moe_plan_dry_run(moe_session *session, moe_training_plan *plan);

/* Chooses the "planned" fields of the options' model, but for its vocabulary. */
void moe_choose_shape(moe_options *options);

/* After that, the checked model of their steps. What they leave open of its layout is as in
 * moe_layout_from_options, until moe_settle_layout. */
moe_status moe_plan_model(const moe_options *options, moe_model_options *model);

/* The options with none of the layout's, but for the micro-batch. It borrows their strings. */
moe_options moe_without_layout(const moe_options *options);

/* The same, but that --layout auto is to choose all of it, and the micro-batch too. */
moe_options moe_with_open_layout(const moe_options *options);

/* As moe_usual_micro_batch, but that an auto one leaves at least --in-flight micro-batches, where the batch
 * allows. */
int moe_planned_micro_batch(const moe_options *options, int stage_ranks);

#include "experiments/rig/predict/table.h"

#include "experiments/options/chosen.h"
#include "experiments/support/memory.h"
#include "experiments/training/layout/choice.h"
#include "experiments/training/plan.h"

/* A run's layout options hold for its own number of stages, and a micro-batch for any, unless the run
 * chose them itself. The copy owns nothing. */
static moe_options options_on(const moe_question *question, moe_mesh mesh, int batch)
{
    const moe_options *run = question->subject.run;
    const bool is_own = mesh.stages == run->stages && !run->chosen_for;
    moe_options options = is_own ? *run : moe_without_layout(run);
    const int own_micro_batch =
        moe_option_was_chosen(run, moe_option_find("micro-batch")) ? 0 : run->micro_batch;
    options.layout = MOE_LAYOUT_MANUAL;
    options.ranks = mesh.ranks;
    options.stages = mesh.stages;
    options.expert_ranks = mesh.expert_ranks;
    options.rank_order = mesh.ranks == question->subject.ranks ? options.rank_order : NULL;
    options.batch = batch;
    options.micro_batch = question->micro_batch > 0 ? question->micro_batch : own_micro_batch;
    options.in_flight = question->in_flight > 0 ? question->in_flight : options.in_flight;
    options.slack = question->slack >= 0 ? question->slack : options.slack;
    return options;
}

moe_status moe_model_on(const moe_question *question, moe_mesh mesh, int batch, moe_model_options *model)
{
    const moe_options options = options_on(question, mesh, batch);
    return moe_plan_model(&options, model);
}

/* Tokens travel within groups and between stages, but only the first go in chunks. */
bool moe_set_wire(moe_model_options *model, const moe_number_list *wires, const moe_number_list *overlaps,
                  int index)
{
    const moe_mesh *mesh = &model->layout.mesh;
    const bool has_groups = mesh->expert_ranks > 1, sends = has_groups || mesh->stages > 1;
    const int overlap_count = has_groups ? overlaps->count : 1;
    if (index >= (sends ? wires->count : 1) * overlap_count)
        return false;
    model->wire = sends ? wires->values[index / overlap_count] : MOE_WIRE_NATIVE;
    model->overlap = has_groups ? overlaps->values[index % overlap_count] : 1;
    return true;
}

/* Where `train` would refuse the micro-batch and name the largest that fits, this takes that one. */
static moe_status settle(const moe_workload *work, const moe_options *options, moe_row *row)
{
    moe_model_options *model = &row->step.model;
    const size_t room = moe_rank_room(work, options->ranks);
    MOE_TRY(moe_choose_layout(options, work->device, room, model));
    const int fitting = room < SIZE_MAX ? moe_model_most_sequences(model, work->device, room) : 0;
    row->was_lowered = fitting > 0 && fitting < model->sequences;
    model->sequences = row->was_lowered ? fitting : model->sequences;
    return MOE_OK;
}

static moe_status add_links(const moe_question *question, const moe_row *start, moe_table *table)
{
    const moe_links *links = &question->links;
    table->rows = moe_resize(table->rows, (size_t)table->count + links->count, sizeof *table->rows);
    for (const moe_link *link = links->items; link < links->items + links->count; link++) {
        moe_wiring wiring;
        moe_wire_question(question, link, moe_step_ranks(&start->step), &wiring);
        const moe_setup setup = {&question->subject.work, link, &wiring};
        moe_row *row = &table->rows[table->count++];
        *row = *start;
        MOE_TRY(moe_predict_likely(setup, &start->step.model, &row->step));
        MOE_TRY(moe_predict_range(setup, &row->step));
    }
    return MOE_OK;
}

static moe_status add_mesh(const moe_question *question, moe_mesh mesh, int batch, moe_table *table)
{
    const moe_options options = options_on(question, mesh, batch);
    const moe_number_list own_wire = {{options.wire}, 1}, own_overlap = {{options.overlap}, 1};
    const moe_number_list *wires = question->wires.count > 0 ? &question->wires : &own_wire;
    const moe_number_list *overlaps = question->overlaps.count > 0 ? &question->overlaps : &own_overlap;
    moe_model_options model;
    MOE_TRY(moe_plan_model(&options, &model));
    for (int index = 0; moe_set_wire(&model, wires, overlaps, index); index++) {
        moe_row start = {.step.model = model};
        MOE_TRY(settle(&question->subject.work, &options, &start));
        MOE_TRY(add_links(question, &start, table));
    }
    return MOE_OK;
}

moe_status moe_fill_table(const moe_question *question, moe_table *table)
{
    *table = (moe_table){0};
    for (int batch = 0; batch < question->batches.count; batch++)
        for (int ranks = 0; ranks < question->ranks.count; ranks++) {
            moe_mesh meshes[MOE_MOST_MESHES];
            const int count = moe_list_meshes(question, question->ranks.values[ranks], meshes);
            for (int mesh = 0; mesh < count; mesh++)
                MOE_TRY(add_mesh(question, meshes[mesh], question->batches.values[batch], table));
        }
    for (moe_row *row = table->rows; row < table->rows + table->count; row++)
        row->is_best =
            row == moe_fastest_row(table, row->step.model.batch, row->step.link, moe_step_ranks(&row->step));
    return MOE_OK;
}

const moe_row *moe_fastest_row(const moe_table *table, int batch, const moe_link *link, int ranks)
{
    const moe_row *fastest = NULL;
    for (const moe_row *row = table->rows; row < table->rows + table->count; row++) {
        const moe_prediction *step = &row->step;
        if (step->fits && step->model.batch == batch && (!link || step->link == link) &&
            (ranks == 0 || moe_step_ranks(step) == ranks) &&
            (!fastest || step->price.seconds < fastest->step.price.seconds))
            fastest = row;
    }
    return fastest;
}

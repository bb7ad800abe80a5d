#include "experiments/rig/predict/baseline.h"

#include "experiments/model/planning.h"

#include <math.h>

static moe_status plain_model(const moe_question *question, int ranks, int batch, moe_model_options *model)
{
    MOE_TRY(moe_model_on(question, moe_mesh_in_order(ranks, 1, 1), batch, model));
    model->layout = moe_layout_of(model->layout.mesh, model->config.layers);
    model->wire = MOE_WIRE_NATIVE;
    model->overlap = 1;
    model->gradient_wire = MOE_GRADIENT_WIRE_NATIVE;
    model->recompute = false;
    return MOE_OK;
}

static moe_status fits_on(const moe_question *question, int ranks, bool *fits)
{
    moe_model_options least;
    moe_prediction step;
    MOE_TRY(plain_model(question, ranks, question->batches.values[0], &least));
    least.sequences = 1;
    MOE_TRY(moe_predict_best((moe_setup){.work = &question->subject.work}, &least,
                             MOE_FREE_STAGES | MOE_FREE_EXPERT_RANKS | MOE_FREE_SPLIT | MOE_FREE_RECOMPUTE,
                             &step));
    *fits = step.fits;
    return MOE_OK;
}

/* Ranks together hold at least the parameters that one would, so the count starts from those. */
static moe_status find_fewest_ranks(const moe_question *question, int *fewest)
{
    const moe_workload *work = &question->subject.work;
    moe_model_options alone;
    moe_model_memory memory;
    MOE_TRY(plain_model(question, 1, 1, &alone));
    MOE_TRY(moe_model_plan(&alone, work->device, &memory));
    const double least = ceil((double)memory.parameter_bytes / (double)moe_rank_room(work, 1));
    bool fits = false;
    for (int ranks = (int)fmin(least, MOE_MAX_RANKS + 1); !fits && ranks <= MOE_MAX_RANKS; ranks++) {
        MOE_TRY(fits_on(question, ranks, &fits));
        *fewest = fits ? ranks : 0;
    }
    return MOE_OK;
}

moe_status moe_find_baseline(const moe_question *question, moe_baseline *baseline)
{
    *baseline = (moe_baseline){0};
    MOE_TRY(find_fewest_ranks(question, &baseline->fewest_ranks));
    moe_workload work = question->subject.work;
    if (baseline->fewest_ranks != 1)
        work.memory_bytes = INFINITY;
    const moe_setup setup = {.work = &work};
    for (int index = 0; index < question->batches.count; index++) {
        moe_model_options start;
        MOE_TRY(plain_model(question, 1, question->batches.values[index], &start));
        MOE_TRY(moe_predict_best(setup, &start, MOE_FREE_MICRO_BATCH | MOE_FREE_RECOMPUTE,
                                 &baseline->alone[index]));
        MOE_TRY(moe_predict_range(setup, &baseline->alone[index]));
    }
    return MOE_OK;
}

const moe_prediction *moe_alone_at(const moe_baseline *baseline, int batch)
{
    const moe_prediction *alone = baseline->alone;
    while (alone->model.batch != batch)
        alone++;
    return alone;
}

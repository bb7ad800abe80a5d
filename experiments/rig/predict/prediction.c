#include "experiments/rig/predict/prediction.h"

#include "experiments/pricing/sources.h"
#include "experiments/training/footprint.h"

#include <math.h>
#include <stdlib.h>
#include <sys/param.h>

size_t moe_rank_room(const moe_workload *work, int ranks)
{
    const bool is_bound = work->memory_bytes > 0 && isfinite(work->memory_bytes);
    return is_bound ? MAX(1, moe_card_room(work->device, ranks, (size_t)work->memory_bytes)) : SIZE_MAX;
}

moe_status moe_predict_likely(moe_setup setup, const moe_model_options *model, moe_prediction *step)
{
    const moe_workload *work = setup.work;
    moe_footprint footprint;
    MOE_TRY(moe_footprint_of(model, work->device, &footprint));
    *step = (moe_prediction){.link = setup.link,
                             .model = *model,
                             .memory_bytes = (double)footprint.peak_bytes,
                             .fits = work->memory_bytes == 0 ||
                                     (double)footprint.needed_bytes <= work->memory_bytes};
    const moe_pricing by = moe_likely_pricing(work, setup.wiring);
    return moe_price_step(&by, model, &step->price);
}

moe_status moe_predict_range(moe_setup setup, moe_prediction *step)
{
    moe_pricing by = moe_likely_pricing(setup.work, NULL);
    moe_price price;
    MOE_TRY(moe_price_step(&by, &step->model, &price));
    const double likely = step->price.seconds;
    step->link_share = fmax(0, 1 - price.seconds / likely);
    step->comm_share = step->price.exposed_seconds / likely;
    step->bubble_share = step->price.bubble_seconds / likely;
    step->hours_per_billion_tokens = likely / 3600 * 1e9 / step->model.batch / step->model.config.context;

    by.wiring = setup.wiring;
    for (by.compute = 0; by.compute < MOE_OUTLOOKS; by.compute++)
        for (by.link = 0; by.link < MOE_OUTLOOKS; by.link++) {
            MOE_TRY(moe_price_step(&by, &step->model, &price));
            step->seconds[by.compute][by.link] = price.seconds;
        }
    step->step_seconds =
        (moe_range){likely, step->seconds[MOE_FAST][MOE_FAST], step->seconds[MOE_SLOW][MOE_SLOW]};
    return MOE_OK;
}

moe_status moe_predict_best(moe_setup setup, const moe_model_options *start, unsigned freedom,
                            moe_prediction *step)
{
    const moe_workload *work = setup.work;
    moe_search search = {.model = *start, .free = freedom, .work = work, .wiring = setup.wiring};
    search.bytes = moe_rank_room(work, start->layout.mesh.ranks);
    if (work->memory_bytes == 0) /* a micro-batch must not grow where nothing is known to bound it */
        search.most_sequences = moe_usual_micro_batch(
            0, start->batch, moe_mesh_stage_ranks(&start->layout.mesh), work->config.context);
    moe_priced_layouts found;
    moe_status status = moe_search_layouts(&search, &found);
    if (status == MOE_OK)
        status = moe_predict_likely(setup, found.count > 0 ? &found.items[0].model : start, step);
    free(found.items);
    return status;
}

moe_range moe_time_ratio(const moe_prediction *step, const moe_prediction *base)
{
    const double likely = step->step_seconds.likely / base->step_seconds.likely;
    moe_range ratio = {likely, likely, likely};
    for (moe_outlook compute = 0; compute < MOE_OUTLOOKS; compute++)
        for (moe_outlook link = 0; link < MOE_OUTLOOKS; link++) {
            const double here = step->seconds[compute][link] / base->seconds[compute][link];
            ratio.low = fmin(ratio.low, here);
            ratio.high = fmax(ratio.high, here);
        }
    return ratio;
}

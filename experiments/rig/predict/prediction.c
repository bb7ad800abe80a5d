#include "experiments/rig/predict/prediction.h"

#include "experiments/support/memory.h"

#include <math.h>
#include <stdlib.h>
#include <sys/param.h>

bool moe_next_used_link(const moe_answer *answer, moe_used_link *used)
{
    for (used->most_ranks = 0; used->most_ranks == 0;) {
        used->index += used->link && !used->link->alternative;
        if (used->index == answer->links.count)
            return false;
        const moe_link *first = &answer->links.items[used->index];
        used->link = used->link && used->link->alternative ? used->link->alternative : first;
        for (int index = 0; index < answer->setting_count; index++)
            if (moe_link_on(first, answer->settings[index].ranks) == used->link)
                used->most_ranks = MAX(used->most_ranks, answer->settings[index].ranks);
    }
    return true;
}

moe_model_options moe_setting_shape(const moe_workload *work, moe_setting setting)
{
    const moe_mesh mesh = moe_mesh_in_order(setting.ranks, 1, setting.expert_ranks);
    return (moe_model_options){.config = work->config,
                               .use = MOE_USE_TRAINING,
                               .layout = moe_layout_of(mesh, work->config.layers),
                               .batch = setting.batch,
                               .sequences = setting.micro_batch,
                               .spare_bytes = MOE_SPARE_BYTES,
                               .recompute = setting.recompute,
                               .gradient_wire = setting.gradient_wire,
                               .wire = setting.wire,
                               .overlap = setting.overlap};
}

int moe_fitting_micro_batch(const moe_workload *work, moe_setting setting)
{
    const moe_model_options run = moe_setting_shape(work, setting);
    return work->memory_bytes > 0 ? moe_model_most_sequences(&run, work->device,
                                                             moe_card_room(work->device, setting.ranks,
                                                                           (size_t)work->memory_bytes))
                                  : setting.micro_batch;
}

/* Lowers the micro-batch to the largest that the card holds. If it holds none, leaves it as it was asked. */
static moe_status fit_card(const moe_workload *work, moe_prediction *row)
{
    moe_model_options run = moe_setting_shape(work, row->setting);
    const int asked = run.sequences;
    const int fitting = moe_fitting_micro_batch(work, row->setting);
    row->fits = fitting > 0;
    row->was_lowered = row->fits && fitting < asked;
    if (row->was_lowered)
        run.sequences = row->setting.micro_batch = fitting;
    moe_footprint footprint;
    MOE_TRY(moe_footprint_of(&run, work->device, &footprint));
    row->memory_bytes = (double)footprint.peak_bytes;
    return MOE_OK;
}

moe_status moe_price_setting(const moe_pricing *by, moe_setting setting, moe_price *price)
{
    moe_model_options model = moe_setting_shape(by->work, setting);
    return moe_price_step(by, &model, price);
}

static moe_status predict_row(const moe_answer *answer, moe_prediction *row)
{
    const moe_workload *work = answer->work;
    moe_wiring wiring;
    moe_wiring_make(&wiring, row->link, answer->topology, row->setting.ranks);
    moe_pricing by = moe_likely_pricing(work, &wiring);
    moe_price price, likely = {0};
    for (by.compute = 0; by.compute < MOE_OUTLOOKS; by.compute++)
        for (by.link = 0; by.link < MOE_OUTLOOKS; by.link++) {
            MOE_TRY(moe_price_setting(&by, row->setting, &price));
            row->seconds[by.compute][by.link] = price.seconds;
            if (by.compute == MOE_LIKELY && by.link == MOE_LIKELY)
                likely = price;
        }
    by = moe_likely_pricing(work, NULL);
    MOE_TRY(moe_price_setting(&by, row->setting, &price));

    row->step_seconds =
        (moe_range){likely.seconds, row->seconds[MOE_FAST][MOE_FAST], row->seconds[MOE_SLOW][MOE_SLOW]};
    row->comm_share = row->setting.ranks > 1 ? likely.exposed_seconds / likely.seconds : 0;
    row->link_share = 1 - price.seconds / likely.seconds;
    row->hours_per_billion_tokens = likely.seconds / 3600 * 1e9 / row->setting.batch / work->config.context;
    row->exchange_bytes = likely.bytes[MOE_BYTES_TOKENS];
    row->sum_bytes = likely.bytes[MOE_BYTES_GRADIENTS] + likely.bytes[MOE_BYTES_WEIGHTS];
    return MOE_OK;
}

moe_status moe_predict(moe_answer *answer)
{
    answer->rows = moe_allocate((size_t)answer->setting_count * answer->links.count, sizeof *answer->rows);
    for (int index = 0; index < answer->setting_count; index++) {
        moe_prediction start = {.setting = answer->settings[index]};
        MOE_TRY(fit_card(answer->work, &start));
        for (int link = 0; link < answer->links.count; link++) {
            moe_prediction *row = &answer->rows[answer->count++];
            *row = start;
            row->link = &answer->links.items[link];
            MOE_TRY(predict_row(answer, row));
        }
    }
    for (moe_prediction *row = answer->rows; row < answer->rows + answer->count; row++)
        row->is_best = row == moe_fastest(answer, row->setting.batch, row->link, row->setting.ranks);
    return MOE_OK;
}

moe_range moe_time_ratio(const moe_prediction *row, const moe_prediction *base)
{
    moe_range ratio = {.likely = row->step_seconds.likely / base->step_seconds.likely, .low = INFINITY};
    for (moe_outlook compute = 0; compute < MOE_OUTLOOKS; compute++)
        for (moe_outlook link = 0; link < MOE_OUTLOOKS; link++) {
            const double here = row->seconds[compute][link] / base->seconds[compute][link];
            ratio.low = fmin(ratio.low, here);
            ratio.high = fmax(ratio.high, here);
        }
    return ratio;
}

const moe_prediction *moe_fastest(const moe_answer *answer, int batch, const moe_link *link, int ranks)
{
    const moe_prediction *fastest = NULL;
    for (const moe_prediction *row = answer->rows; row < answer->rows + answer->count; row++)
        if (row->fits && row->setting.batch == batch && (!link || row->link == link) &&
            (ranks == 0 || row->setting.ranks == ranks) &&
            (!fastest || row->step_seconds.likely < fastest->step_seconds.likely))
            fastest = row;
    return fastest;
}

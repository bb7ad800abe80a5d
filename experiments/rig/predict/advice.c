#include "experiments/rig/predict/advice.h"

#include "experiments/support/memory.h"
#include "experts/journey.h"
#include "router/placement.h"

#include <math.h>
#include <stdlib.h>
#include <sys/param.h>

/* Settings within this of the fastest are tied, as the model cannot tell them apart. */
static const double near_tie = 1.02;

/* Of one rank count and batch. */
typedef struct {
    const moe_answer *answer;
    const moe_variations *given;
    moe_number_list wires, overlaps;
    moe_wiring *wirings;   /* [links] */
    moe_ranking *rankings; /* [links] */
    int usual_micro_batch, largest_group;
} search;

static bool is_narrow(const moe_workload *work, moe_wire_format wire)
{
    return moe_wire_is_narrow(wire, moe_real_bytes(work->device));
}

/* The balance loss is taken over a micro-batch, so one that is larger than it need be changes it. */
static bool keeps_loss(const search *by, moe_setting setting)
{
    const moe_workload *work = by->answer->work;
    return !is_narrow(work, setting.wire) && setting.gradient_wire == MOE_GRADIENT_WIRE_NATIVE &&
           (setting.micro_batch <= by->usual_micro_batch || work->trace->options.balance_loss == 0);
}

/* Any rounding outweighs all that does not round. */
static int complexity(const search *by, moe_setting setting)
{
    const int rounding = (int)setting.wire + (setting.gradient_wire != MOE_GRADIENT_WIRE_NATIVE);
    return 64 * rounding + 32 * setting.recompute + (setting.overlap - 1) +
           (setting.expert_ranks != by->largest_group) + (setting.micro_batch != by->usual_micro_batch);
}

static moe_status add_choice(const search *by, moe_setting setting)
{
    const moe_answer *answer = by->answer;
    const moe_model_options run = moe_setting_shape(answer->work, setting);
    moe_footprint footprint;
    MOE_TRY(moe_footprint_of(&run, answer->work->device, &footprint));
    for (int link = 0; link < answer->links.count; link++) {
        const moe_pricing terms = moe_likely_pricing(answer->work, &by->wirings[link]);
        moe_price estimate;
        MOE_TRY(moe_price_setting(&terms, setting, &estimate));
        moe_ranking *ranking = &by->rankings[link];
        ranking->choices = moe_resize(ranking->choices, ranking->count + 1, sizeof *ranking->choices);
        ranking->choices[ranking->count++] = (moe_candidate){.setting = setting,
                                                             .step_seconds = estimate.seconds,
                                                             .memory_bytes = (double)footprint.peak_bytes,
                                                             .keeps_loss = keeps_loss(by, setting),
                                                             .complexity = complexity(by, setting)};
    }
    return MOE_OK;
}

static moe_status note_misfit(const search *by, moe_setting setting)
{
    const moe_answer *answer = by->answer;
    setting.micro_batch = 1;
    for (int recompute = 0; recompute <= 1; recompute++) {
        setting.recompute = recompute;
        const moe_model_options run = moe_setting_shape(answer->work, setting);
        moe_footprint footprint;
        MOE_TRY(moe_footprint_of(&run, answer->work->device, &footprint));
        for (moe_ranking *ranking = by->rankings; ranking < by->rankings + answer->links.count; ranking++)
            ranking->least_bytes = fmin(ranking->least_bytes, (double)footprint.needed_bytes);
    }
    return MOE_OK;
}

/* Adds the usual micro-batch if it fits, and the size of the fewest micro-batches that do. Recomputing is the
 * last resort. */
static moe_status add_micro_batches(const search *by, moe_setting setting)
{
    const moe_workload *work = by->answer->work;
    const int share = (setting.batch - 1) / setting.ranks + 1, usual = by->usual_micro_batch;
    setting.micro_batch = by->given->micro_batch == 0 && work->memory_bytes > 0 ? share : usual;
    int most = moe_fitting_micro_batch(work, setting);
    if (most == 0) {
        setting.recompute = true;
        most = moe_fitting_micro_batch(work, setting);
    }
    if (most == 0)
        return note_misfit(by, setting);
    const int micro_batches = (share - 1) / most + 1, even = (share - 1) / micro_batches + 1;
    setting.micro_batch = usual;
    if (usual <= most)
        MOE_TRY(add_choice(by, setting));
    setting.micro_batch = even;
    return usual > most || even > usual ? add_choice(by, setting) : MOE_OK;
}

/* No token travels in a group of one, and no gradient on one rank. */
static moe_status add_wires(const search *by, moe_setting setting)
{
    const bool sends = setting.expert_ranks > 1;
    for (int index = 0; index < (sends ? by->wires.count * by->overlaps.count : 1); index++) {
        setting.wire = sends ? by->wires.values[index / by->overlaps.count] : MOE_WIRE_NATIVE;
        setting.overlap = sends ? by->overlaps.values[index % by->overlaps.count] : 1;
        setting.gradient_wire = MOE_GRADIENT_WIRE_NATIVE;
        MOE_TRY(add_micro_batches(by, setting));
        setting.gradient_wire = MOE_GRADIENT_WIRE_BF16;
        if (setting.ranks > 1)
            MOE_TRY(add_micro_batches(by, setting));
    }
    return MOE_OK;
}

/* The simplest of those that are tied with the fastest; NULL if there is none. */
static moe_candidate *pick(moe_candidate *choices, int count, bool must_keep_loss)
{
    double fastest = INFINITY;
    for (const moe_candidate *choice = choices; choice < choices + count; choice++)
        if (choice->keeps_loss || !must_keep_loss)
            fastest = fmin(fastest, choice->step_seconds);
    moe_candidate *picked = NULL;
    for (moe_candidate *choice = choices; choice < choices + count; choice++) {
        if ((must_keep_loss && !choice->keeps_loss) || choice->step_seconds > near_tie * fastest)
            continue;
        if (!picked || choice->complexity < picked->complexity ||
            (choice->complexity == picked->complexity && choice->step_seconds < picked->step_seconds))
            picked = choice;
    }
    return picked;
}

static void put_in_order(moe_ranking *ranking)
{
    if (ranking->count == 0)
        return;
    for (int index = 0; index < ranking->count; index++) {
        moe_candidate *next = pick(ranking->choices + index, ranking->count - index, false);
        const moe_candidate displaced = ranking->choices[index];
        ranking->choices[index] = *next;
        *next = displaced;
    }
    ranking->best = ranking->choices;
    ranking->same_loss =
        ranking->best->keeps_loss ? ranking->best : pick(ranking->choices, ranking->count, true);
}

/* `usual` is a setting of the answer, of which only the ranks, the batch and the micro-batch count. */
static moe_status rank_settings(search by, moe_setting usual)
{
    const moe_answer *answer = by.answer;
    const int ranks = usual.ranks;
    by.usual_micro_batch = usual.micro_batch;
    MOE_TRY(moe_choose_expert_ranks(ranks, answer->work->config.experts, 0, &by.largest_group));
    for (int link = 0; link < answer->links.count; link++) {
        by.rankings[link] =
            (moe_ranking){.link = &answer->links.items[link],
                          .ranks = ranks,
                          .batch = usual.batch,
                          .least_bytes = INFINITY,
                          .has_larger_group = !moe_list_allows(&by.given->groups, by.largest_group)};
        moe_wiring_make(&by.wirings[link], by.rankings[link].link, answer->topology, ranks);
    }
    for (int expert_ranks = 1; expert_ranks <= by.largest_group; expert_ranks++)
        if (ranks % expert_ranks == 0 && moe_list_allows(&by.given->groups, expert_ranks)) {
            MOE_TRY(add_wires(
                &by, (moe_setting){.ranks = ranks, .expert_ranks = expert_ranks, .batch = usual.batch}));
        }
    for (int link = 0; link < answer->links.count; link++)
        put_in_order(&by.rankings[link]);
    return MOE_OK;
}

static moe_number_list distinct_wires(const moe_workload *work)
{
    moe_number_list wires = {0};
    for (moe_wire_format wire = 0; wire < MOE_WIRE_FORMATS; wire++)
        if (wire == MOE_WIRE_NATIVE || is_narrow(work, wire))
            wires.values[wires.count++] = (int)wire;
    return wires;
}

moe_status moe_advise(const moe_answer *answer, const moe_variations *given, moe_advice *advice)
{
    const moe_workload *work = answer->work;
    *advice =
        (moe_advice){.answer = answer, .rankings = moe_allocate(answer->count, sizeof *advice->rankings)};
    search by = {.answer = answer,
                 .given = given,
                 .wires = given->wires.count > 0 ? given->wires : distinct_wires(work),
                 .overlaps = given->overlaps.count > 0 ? given->overlaps : (moe_number_list){{1, 2, 4, 8}, 4},
                 .wirings = moe_allocate(answer->links.count, sizeof *by.wirings)};
    moe_status status = MOE_OK;
    for (int index = 0; status == MOE_OK && index < answer->setting_count; index++) {
        const moe_setting *setting = &answer->settings[index];
        if (index > 0 && setting->ranks == setting[-1].ranks && setting->batch == setting[-1].batch)
            continue;
        by.rankings = advice->rankings + advice->count;
        advice->count += answer->links.count;
        status = rank_settings(by, *setting);
    }
    free(by.wirings);
    return status;
}

void moe_advice_free(moe_advice *advice)
{
    for (int index = 0; index < advice->count; index++)
        free(advice->rankings[index].choices);
    free(advice->rankings);
}

#include "experiments/training/layout/settle.h"

#include "experiments/model/model.h"
#include "experiments/options/chosen.h"
#include "experiments/probe/links.h"
#include "experiments/training/layout/choice.h"
#include "experiments/training/layout/compute.h"
#include "experiments/training/layout/words.h"

#include <math.h>

/* The choice is made on one mesh, and another's communicators may take more of a GPU. */
static const double OTHER_MESH_BYTES = 256 << 20;

/* What is free may fall a little before the model is made. */
static const double SURE_SHARE = 0.99;

static moe_status find_room(moe_session *session, bool may_change_mesh, size_t *bytes)
{
    MOE_TRY(moe_session_agree(session, moe_model_usable_bytes(&session->rank, bytes)));
    const bool needs_margin = may_change_mesh && session->rank.device->kind != MOE_DEVICE_CPU;
    double lack = -SURE_SHARE * (double)*bytes + (needs_margin ? OTHER_MESH_BYTES : 0);
    MOE_TRY(moe_world_max(session->world, MOE_TEAM_ALL, &lack, 1));
    *bytes = (size_t)fmax(0, -lack);
    return MOE_OK;
}

static moe_status choose_by_timings(moe_session *session, const moe_options *options, size_t *bytes,
                                    moe_model_options *model)
{
    moe_world *world = session->world;
    moe_link_timings timings = {0};
    moe_link link;
    moe_wiring wiring;
    moe_workload work;
    moe_say(session, "Timing the links and the compute, to choose a layout");
    moe_world_reach(world, 0, "choosing a layout");
    if (world->ranks > 1) {
        MOE_TRY(moe_session_agree(session, moe_time_links(&session->rank, &timings)));
        moe_link_of_timings(&link, &timings);
        moe_wiring_make(&wiring, &link, NULL, world->ranks);
    }
    MOE_TRY(moe_time_compute(session, model, *bytes, &work));
    MOE_TRY(find_room(session, true, bytes)); /* libraries keep what they took on first use */
    const moe_rig_figures rig = {.work = &work, .wiring = world->ranks > 1 ? &wiring : NULL, .bytes = *bytes};
    moe_layout_ranking ranking = {0};
    MOE_TRY(moe_session_agree(session,
                              world->rank == 0 ? moe_rank_layouts(options, model, rig, &ranking) : MOE_OK));
    if (world->rank == 0 && !session->is_quiet)
        moe_print_ranking(stderr, &ranking, &timings, moe_layout_freedom(options, model));
    *model = ranking.best.model;
    moe_world_reach(world, 0, "start-up");
    return MOE_OK;
}

/* Rank 0 chooses, as hosts may round a price differently. */
moe_status moe_settle_layout(moe_session *session, const moe_options *options, moe_model_options *model,
                             moe_settlement *settled)
{
    moe_world *world = session->world;
    *settled = (moe_settlement){.freedom = moe_layout_freedom(options, model)};
    const bool measures = options->layout == MOE_LAYOUT_AUTO && settled->freedom != 0;
    const moe_mesh first = measures ? moe_mesh_in_order(world->ranks, 1, world->ranks) : model->layout.mesh;
    MOE_TRY(moe_session_open_rank(session, &first));
    MOE_TRY(find_room(session, measures, &settled->bytes));
    if (measures)
        MOE_TRY(choose_by_timings(session, options, &settled->bytes, model));
    else
        MOE_TRY(moe_session_agree(
            session, world->rank == 0
                         ? moe_choose_layout(options, session->rank.device->kind, settled->bytes, model)
                         : MOE_OK));
    MOE_TRY(moe_world_broadcast(world, MOE_TEAM_ALL, 0, model, sizeof *model));
    /* Opening it anew also starts its peak of memory afresh. */
    return measures ? moe_session_open_rank(session, &model->layout.mesh) : MOE_OK;
}

moe_status moe_keep_layout(moe_options *options, const moe_model_options *model, moe_settlement settled)
{
    moe_layout_setting settings[MOE_LAYOUT_SETTINGS];
    moe_list_layout(model, settings);
    for (const moe_layout_setting *setting = settings; setting < settings + MOE_LAYOUT_SETTINGS; setting++)
        if (settled.freedom & setting->freedom)
            MOE_TRY(moe_options_choose(options, setting->name, setting->value.text));
    if (settled.freedom != 0)
        moe_options_seal_choices(options);
    return MOE_OK;
}

#include "experiments/rig/profile/ranks.h"

#include "experiments/rig/profile/copies.h"
#include "experiments/rig/profile/measure.h"

void moe_note_absence(moe_path path, moe_path_outcome *outcome)
{
    outcome->asked = path;
    outcome->verdict = MOE_PATH_ABSENT;
    snprintf(outcome->reason, sizeof outcome->reason, "%.*s", MOE_REASON_BYTES - 1, moe_error_message());
}

static moe_status open_rank(moe_session *session, moe_path path, int group_ranks)
{
    const moe_rank_options choices = {.device = (moe_device_kind)session->options.device,
                                      .transport = MOE_TRANSPORT_AUTO,
                                      .path = path,
                                      .mesh = moe_mesh_in_order(session->world->ranks, 1, group_ranks)};
    moe_rank_close(&session->rank);
    return moe_session_agree(session, moe_rank_open(&session->rank, session->world, choices));
}

moe_status moe_open_path(moe_session *session, moe_path_outcome *outcome)
{
    const moe_path path = (moe_path)session->options.path;
    MOE_TRY(open_rank(session, path, session->world->ranks));
    *outcome = (moe_path_outcome){.asked = path, .routes = *moe_exchange_routes(session->rank.exchange)};
    if (moe_path_check_taken(path, &outcome->routes) != MOE_OK)
        moe_note_absence(path, outcome);
    return MOE_OK;
}

static moe_status open_replay(const moe_options *options, moe_replay *replay)
{
    MOE_TRY(moe_replay_read(options->replay, replay));
    if (replay->ranks != options->ranks)
        return MOE_REFUSE("%s had %d ranks, so its replay needs as many, not %d", options->replay,
                          replay->ranks, options->ranks);
    return MOE_OK;
}

static moe_status measure(moe_session *session, const moe_measure_options *what, moe_path_profile *profile)
{
    MOE_TRY(moe_measure_path(&session->rank, what, profile));
    if (!moe_has_bridged_groups(&profile->outcome.routes))
        return MOE_OK;
    MOE_TRY(open_rank(session, profile->outcome.asked, 2));
    return moe_measure_bridged_groups(&session->rank, what, profile);
}

moe_status moe_profile_path_here(moe_session *session, void (*on_progress)(void), moe_path_profile *profile)
{
    const moe_options *options = &session->options;
    moe_replay replay = {0};
    const moe_measure_options what = {options->min_bytes, options->max_bytes,
                                      options->replay ? &replay : NULL, on_progress};
    moe_status status = options->replay ? moe_session_agree(session, open_replay(options, &replay)) : MOE_OK;
    if (status == MOE_OK)
        status = moe_open_path(session, &profile->outcome);
    if (status == MOE_OK && profile->outcome.verdict == MOE_PATH_RIGHT)
        status = measure(session, &what, profile);
    moe_replay_free(&replay);
    return status;
}

moe_status moe_profile_copies_here(moe_session *session, void (*on_progress)(void), moe_host_copies *copies)
{
    /* The quickest to open, and it leaves NCCL's settings unread. */
    MOE_TRY(open_rank(session, MOE_PATH_MPI, session->world->ranks));
    return moe_measure_copies(&session->rank, session->options.max_bytes, on_progress, copies);
}

#include "experiments/trace/stage_times.h"

#include "experiments/trace/steady.h"

double moe_stage_compute_seconds(const moe_stage_time *stage)
{
    double seconds = 0;
    for (int part = 0; part < MOE_PARTS; part++)
        seconds += stage->part_seconds[part];
    return seconds;
}

void moe_stage_times_add(moe_stage_time *stages, const moe_mesh *mesh, int rank, const moe_rank_cost *cost,
                         double weight)
{
    const double share = weight / moe_mesh_stage_ranks(mesh);
    moe_stage_time *own = &stages[moe_mesh_team_index(mesh, rank, MOE_TEAM_PIPELINE)];
    for (int part = 0; part < MOE_PARTS; part++)
        own->part_seconds[part] += share * cost->part_seconds[part];
    own->exposed_seconds += share * cost->exposed_seconds;
    own->stage_exposed_seconds += share * cost->stage_exposed_seconds;
    own->bubble_seconds += share * cost->bubble_seconds;
    own->to_next.bytes += weight * (double)cost->sent_bytes[MOE_TO_NEXT];
    own->from_next.seconds += share * cost->channel_seconds[MOE_FROM_NEXT];
    if (own == stages)
        return;
    own[-1].to_next.seconds += share * cost->channel_seconds[MOE_FROM_PREVIOUS];
    own[-1].from_next.bytes += weight * (double)cost->sent_bytes[MOE_TO_PREVIOUS];
}

moe_status moe_stage_times_add_row(moe_stage_time *stages, const moe_mesh *mesh, moe_trace_history *trace,
                                   int64_t row, double weight)
{
    enum { RANKS = MOE_MAX_RANKS };
    double parts[MOE_PARTS * RANKS], exposed[RANKS], between[RANKS] = {0}, bubbles[RANKS] = {0};
    double seconds[RANKS * RANKS];
    int64_t bytes[RANKS * RANKS];
    MOE_TRY(moe_read_row(trace, MOE_SERIES_PART_SECONDS, row, parts));
    MOE_TRY(moe_read_row(trace, MOE_SERIES_EXPOSED_SECONDS, row, exposed));
    if (mesh->stages > 1) {
        MOE_TRY(moe_read_row(trace, MOE_SERIES_STAGE_EXPOSED_SECONDS, row, between));
        MOE_TRY(moe_read_row(trace, MOE_SERIES_BUBBLE_SECONDS, row, bubbles));
        MOE_TRY(moe_read_row(trace, MOE_SERIES_STAGE_BYTES, row, bytes));
        MOE_TRY(moe_read_row(trace, MOE_SERIES_STAGE_SECONDS, row, seconds));
    }
    for (int rank = 0; rank < mesh->ranks; rank++) {
        moe_rank_cost cost = {.exposed_seconds = exposed[rank],
                              .stage_exposed_seconds = between[rank],
                              .bubble_seconds = bubbles[rank]};
        for (int part = 0; part < MOE_PARTS; part++)
            cost.part_seconds[part] = parts[part * trace->ranks + rank];
        for (moe_channel channel = MOE_FROM_PREVIOUS; mesh->stages > 1 && channel < MOE_CHANNELS; channel++) {
            const int other = moe_mesh_neighbour(mesh, rank, channel);
            if (other >= 0 && moe_channel_sends(channel))
                cost.sent_bytes[channel] = bytes[rank * trace->ranks + other];
            else if (other >= 0)
                cost.channel_seconds[channel] = seconds[other * trace->ranks + rank];
        }
        moe_stage_times_add(stages, mesh, rank, &cost, weight);
    }
    return MOE_OK;
}

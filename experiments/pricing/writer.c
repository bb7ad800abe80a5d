#include "experiments/pricing/writer.h"

#include "experiments/support/memory.h"

void moe_writer_free(moe_writer *writer)
{
    for (int index = 0; index < writer->burden_count; index++)
        free(writer->burdens[index]);
    free((void *)writer->burdens);
    free(writer->script.actions);
}

void moe_write_compute(moe_writer *writer, moe_cost_kind kind, double experts, double rows)
{
    const moe_cost *cost = &writer->costs->of[kind];
    const double seconds = writer->stretch * moe_cost_seconds(*cost, experts, rows);
    writer->unwritten_seconds += seconds;
    writer->sums->part_seconds[cost->part] += seconds;
}

static moe_passage passage_among(const moe_writer *writer, const moe_flow *flow, moe_bytes_kind counted_as)
{
    moe_passage passage = {.leads = flow->members > 1 &&
                                    (writer->by->only_rank >= 0 || flow->ranks[0] == writer->rank),
                           .counted_as = counted_as};
    for (int member = 0; flow->members > 1 && member < flow->members; member++)
        passage.members |= UINT64_C(1) << (writer->by->only_rank >= 0 ? writer->rank : flow->ranks[member]);
    return passage;
}

moe_passage moe_team_passage(const moe_writer *writer, moe_team team, moe_bytes_kind counted_as,
                             moe_flow *flow)
{
    flow->is_sum = false;
    flow->members = moe_mesh_team_size(writer->mesh, writer->rank, team);
    for (int member = 0; member < flow->members; member++)
        flow->ranks[member] = moe_mesh_team_rank(writer->mesh, writer->rank, team, member);
    moe_passage passage = passage_among(writer, flow, counted_as);
    passage.joins_stages = moe_mesh_team_spans_stages(writer->mesh, team);
    return passage;
}

void moe_weigh_passage(moe_writer *writer, moe_passage *passage, const moe_flow *flow)
{
    passage->burden = moe_burden_of(flow, writer->by->wiring, writer->by->link);
    writer->burdens =
        (moe_burden **)moe_resize((void *)writer->burdens, writer->burden_count + 1, sizeof(void *));
    writer->burdens[writer->burden_count++] = passage->burden;
}

moe_passage moe_boundary_passage(moe_writer *writer, moe_channel channel)
{
    const int receives = !moe_channel_sends(channel);
    moe_flow flow;
    flow.members = 2;
    flow.is_sum = false;
    flow.ranks[receives] = writer->rank;
    flow.ranks[!receives] = moe_mesh_neighbour(writer->mesh, writer->rank, channel);
    flow.bytes[0][1] = 1;
    flow.bytes[1][0] = 0;
    moe_passage passage = passage_among(writer, &flow, receives ? MOE_BYTES_KINDS : MOE_BYTES_STAGES);
    passage.channel = channel;
    passage.joins_stages = true;
    if (passage.leads)
        moe_weigh_passage(writer, &passage, &flow);
    return passage;
}

moe_passage moe_even_passage(moe_writer *writer, moe_team team, moe_bytes_kind counted_as, double bytes,
                             bool is_sum)
{
    moe_flow flow;
    moe_passage passage = moe_team_passage(writer, team, counted_as, &flow);
    if (!passage.leads)
        return passage;
    flow.is_sum = is_sum;
    for (int from = 0; from < flow.members; from++)
        for (int to = 0; to < flow.members; to++)
            flow.bytes[from][to] = bytes;
    moe_weigh_passage(writer, &passage, &flow);
    return passage;
}

static void append(moe_writer *writer, moe_action action)
{
    moe_script *script = &writer->script;
    if (script->count == writer->capacity) {
        writer->capacity = 2 * writer->capacity + 256;
        script->actions = moe_resize(script->actions, writer->capacity, sizeof action);
    }
    action.seconds = writer->unwritten_seconds;
    writer->unwritten_seconds = 0;
    script->actions[script->count++] = action;
}

int moe_write_start(moe_writer *writer, const moe_passage *passage, double scale)
{
    if (!passage->members)
        return 0;
    append(writer, (moe_action){.channel = passage->channel,
                                .members = passage->members,
                                .joins_stages = passage->joins_stages,
                                .burden = passage->burden,
                                .scale = scale});
    if (passage->burden && passage->counted_as != MOE_BYTES_KINDS)
        writer->sums->bytes[passage->counted_as] += scale * passage->burden->bytes;
    return ++writer->script.starts[passage->channel];
}

void moe_write_finish(moe_writer *writer, int channel, int ticket)
{
    if (ticket > 0)
        append(writer, (moe_action){.channel = channel, .ticket = ticket});
}

void moe_write_end(moe_writer *writer)
{
    append(writer, (moe_action){0});
}

#include "runtime/exchange/transfers.h"

#include "runtime/exchange/state.h"

/* A transfer that moves nothing has the ticket of the one before it. */
static moe_status start(moe_exchange *exchange, moe_label label, const transfer_order *order, bool is_empty,
                        moe_ticket *ticket)
{
    *ticket = exchange->queue.channels[order->channel].started;
    MOE_TRY(moe_queue_check_health(&exchange->queue));
    if (order->team == MOE_TEAM_PIPELINE && order->kind != BETWEEN_STAGES) {
        moe_set_error("a pipeline's devices are joined only by the channels between its stages");
        return moe_queue_fail(&exchange->queue, label);
    }
    if (is_empty || moe_team_size(exchange->queue.transport.world, order->team) == 1)
        return MOE_OK;
    return exchange->verifier.queue ? moe_verifier_run(&exchange->verifier, label, order, ticket)
                                    : moe_queue_start(&exchange->queue, label, order, ticket);
}

static moe_status check_peers(const moe_world *world, moe_team team, const moe_message *messages, int count)
{
    const int members = moe_team_size(world, team), me = moe_team_index(world, team);
    for (int i = 0; i < count; i++)
        if (messages[i].member < 0 || messages[i].member >= members || messages[i].member == me)
            return MOE_FAIL("member %d of a team of %d has no peer %d", me, members, messages[i].member);
    return MOE_OK;
}

moe_status moe_exchange_start_in(moe_exchange *exchange, moe_team team, const moe_all_to_all *transfer,
                                 moe_ticket *ticket)
{
    const moe_world *world = exchange->queue.transport.world;
    if (check_peers(world, team, transfer->sends, transfer->send_count) != MOE_OK ||
        check_peers(world, team, transfer->receives, transfer->receive_count) != MOE_OK)
        return moe_queue_fail(&exchange->queue, transfer->label);
    const transfer_order order = {.kind = ALL_TO_ALL, .team = team, .lists = *transfer};
    return start(exchange, transfer->label, &order, false, ticket);
}

moe_status moe_exchange_start(moe_exchange *exchange, const moe_all_to_all *transfer, moe_ticket *ticket)
{
    return moe_exchange_start_in(exchange, MOE_TEAM_GROUP, transfer, ticket);
}

moe_status moe_exchange_start_sum(moe_exchange *exchange, moe_label label, moe_team team, float *values,
                                  size_t count, moe_ticket *ticket)
{
    const transfer_order order = {.kind = SUM, .team = team, .values = values, .count = count};
    return start(exchange, label, &order, count == 0, ticket);
}

static moe_status check_shards(moe_exchange *exchange, moe_label label, int members, const size_t *starts)
{
    for (int member = 0; member < members; member++) {
        if (starts[member + 1] < starts[member]) {
            moe_set_error("the shard of member %d ends before it starts", member);
            return moe_queue_fail(&exchange->queue, label);
        }
    }
    return MOE_OK;
}

moe_status moe_exchange_start_reduce_scatter(moe_exchange *exchange, moe_label label, moe_team team,
                                             float *values, const size_t *starts, moe_ticket *ticket)
{
    const int members = moe_team_size(exchange->queue.transport.world, team);
    MOE_TRY(check_shards(exchange, label, members, starts));
    const transfer_order order = {.kind = REDUCE_SCATTER, .team = team, .values = values, .starts = starts};
    return start(exchange, label, &order, starts[members] == starts[0], ticket);
}

/* An all-to-all in which a member sends every other the same bytes: as many as a ring would send. */
moe_status moe_exchange_start_all_gather(moe_exchange *exchange, moe_label label, moe_team team, void *items,
                                         size_t item_bytes, const size_t *starts, moe_ticket *ticket)
{
    const moe_world *world = exchange->queue.transport.world;
    const int members = moe_team_size(world, team), me = moe_team_index(world, team), peers = members - 1;
    MOE_TRY(check_shards(exchange, label, members, starts));
    moe_message sends[MOE_MAX_RANKS] = {0}, receives[MOE_MAX_RANKS] = {0};
    for (int i = 0; i < peers; i++) {
        const int peer = (me + 1 + i) % members;
        sends[i] = (moe_message){peer, (char *)items + starts[me] * item_bytes,
                                 (starts[me + 1] - starts[me]) * item_bytes};
        receives[i] = (moe_message){peer, (char *)items + starts[peer] * item_bytes,
                                    (starts[peer + 1] - starts[peer]) * item_bytes};
    }
    const transfer_order order = {
        .kind = ALL_TO_ALL, .team = team, .lists = {label, sends, receives, peers, peers}};
    return start(exchange, label, &order, starts[members] == starts[0], ticket);
}

moe_status moe_exchange_finish(moe_exchange *exchange, moe_ticket ticket)
{
    return moe_queue_finish(&exchange->queue, MOE_CHANNEL_TEAMS, ticket);
}

moe_status moe_exchange_start_between_stages(moe_exchange *exchange, moe_channel channel, moe_label label,
                                             void *data, size_t bytes, moe_ticket *ticket)
{
    const moe_world *world = exchange->queue.transport.world;
    const int neighbour = channel == MOE_CHANNEL_TEAMS ? -1 : moe_neighbour(world, channel);
    if (neighbour < 0) {
        moe_set_error("stage %d of %d has no neighbour in channel %d", world->stage, world->mesh.stages,
                      channel);
        return moe_queue_fail(&exchange->queue, label);
    }
    const bool is_send = moe_channel_sends(channel);
    const moe_message message = {moe_mesh_team_index(&world->mesh, neighbour, MOE_TEAM_PIPELINE), data,
                                 bytes};
    const transfer_order order = {.kind = BETWEEN_STAGES,
                                  .channel = channel,
                                  .team = MOE_TEAM_PIPELINE,
                                  .lists = {label, &message, &message, is_send, !is_send}};
    return start(exchange, label, &order, bytes == 0, ticket);
}

moe_status moe_exchange_finish_between_stages(moe_exchange *exchange, moe_channel channel, moe_ticket ticket)
{
    return moe_queue_finish(&exchange->queue, channel, ticket);
}

/* The counts are wanted on the host, so they go from host to host whatever the transport. */
moe_status moe_exchange_swap_counts(moe_exchange *exchange, moe_label label, const void *mine, size_t bytes,
                                    void *all)
{
    moe_world *world = exchange->queue.transport.world;
    moe_device *device = exchange->queue.transport.device;
    char *own = (char *)all + world->expert_rank * bytes;
    MOE_TRY(moe_queue_check_health(&exchange->queue));
    MOE_TRY(moe_device_copy(device, MOE_STREAM_COMPUTE, own, mine, bytes));
    if (world->mesh.expert_ranks == 1)
        return moe_device_finish_stream(device, MOE_STREAM_COMPUTE);

    moe_transfer_facts facts = {.label = label, .team = MOE_TEAM_GROUP, .stream = MOE_STREAM_COMPUTE};
    for (int expert_rank = 0; expert_rank < world->mesh.expert_ranks; expert_rank++)
        if (expert_rank != world->expert_rank)
            facts.bytes_to[moe_team_rank(world, MOE_TEAM_GROUP, expert_rank)] = (int64_t)bytes;
    moe_stopwatch stopwatch;
    MOE_TRY(moe_timeline_begin_stall(exchange->queue.timeline, label, MOE_CHANNEL_TEAMS));
    MOE_TRY(moe_timeline_add_transfer(exchange->queue.timeline, &facts, &stopwatch));
    MOE_TRY(moe_stopwatch_start(&stopwatch, device));
    MOE_TRY(moe_device_finish_stream(device, MOE_STREAM_COMPUTE));
    const double start_seconds = moe_seconds();
    moe_queue_reach(&exchange->queue, label);
    if (moe_world_all_gather(world, MOE_TEAM_GROUP, own, bytes, all) != MOE_OK)
        return moe_queue_fail(&exchange->queue, label);
    MOE_TRY(moe_timeline_add_wait(exchange->queue.timeline, label, start_seconds));
    MOE_TRY(moe_stopwatch_stop(&stopwatch, device));
    return moe_timeline_end_stall(exchange->queue.timeline);
}

#include "runtime/exchange/verifier.h"

#include "runtime/device/checksum.h"
#include "runtime/ranks/link_check.h"

#include <stdio.h>
#include <sys/param.h>

enum { STAGE_VALUES = MOE_CHECKSUM_STAGE_BYTES / sizeof(float) };

static moe_status allocate(moe_verifier *verifier)
{
    moe_device *device = verifier->queue->transport.device;
    MOE_TRY(moe_device_allocate_host(device, MOE_CHECKSUM_STAGE_BYTES, (void **)&verifier->stage));
    return moe_device_allocate(device, MOE_CHECKSUM_STAGE_BYTES, (void **)&verifier->summands);
}

moe_status moe_verifier_open(moe_verifier *verifier, moe_queue *queue)
{
    moe_world *world = queue->transport.world;
    const char *bus_id = queue->transport.device->bus_id;
    verifier->queue = queue;
    char card[sizeof *world->state->cards] = "";
    if (*bus_id)
        snprintf(card, sizeof card, " (GPU %s)", bus_id);
    MOE_TRY(moe_world_all_gather(world, MOE_TEAM_ALL, card, sizeof card, world->state->cards));
    MOE_TRY(moe_world_agree(world, allocate(verifier)));
    world->state->checks_messages = true;
    return MOE_OK;
}

void moe_verifier_close(moe_verifier *verifier)
{
    if (!verifier->queue)
        return;
    moe_device_free(verifier->queue->transport.device, verifier->summands);
    moe_device_free_host(verifier->queue->transport.device, verifier->stage);
}

static moe_status add_checksums(moe_verifier *verifier, moe_team team, const moe_message *messages, int count,
                                moe_link_tally *by_rank)
{
    for (int i = 0; i < count; i++) {
        moe_link_tally *link =
            &by_rank[moe_team_rank(verifier->queue->transport.world, team, messages[i].member)];
        link->bytes += messages[i].bytes;
        MOE_TRY(moe_checksum_add_device(&link->checksum, verifier->queue->transport.device, verifier->stage,
                                        messages[i].data, messages[i].bytes));
    }
    return MOE_OK;
}

static moe_status run_messages(moe_verifier *verifier, const transfer_order *order, moe_ticket *ticket)
{
    moe_queue *queue = verifier->queue;
    const moe_all_to_all *lists = &order->lists;
    const moe_team team = order->team;
    moe_link_checksums checksums = {0};
    MOE_TRY(moe_timeline_begin_stall(queue->timeline, lists->label, order->channel));
    MOE_TRY(add_checksums(verifier, team, lists->sends, lists->send_count, checksums.sent));
    MOE_TRY(moe_queue_start(queue, lists->label, order, ticket));
    MOE_TRY(moe_queue_finish(queue, order->channel, *ticket));
    MOE_TRY(moe_timeline_begin_stall(queue->timeline, lists->label, order->channel));
    MOE_TRY(moe_device_finish(queue->transport.device));
    MOE_TRY(add_checksums(verifier, team, lists->receives, lists->receive_count, checksums.received));
    if (moe_compare_checksums(queue->transport.world, &checksums) != MOE_OK)
        return moe_queue_fail(queue, lists->label);
    return moe_timeline_end_stall(queue->timeline);
}

/* own[count] = the sum of the members' rows of `summands`, of which this member's is still in `own`. */
static moe_status add_summands(moe_verifier *verifier, int members, int me, float *own, size_t count)
{
    moe_device *device = verifier->queue->transport.device;
    float *rows = verifier->stage;
    const size_t bytes = count * sizeof(float);
    MOE_TRY(moe_device_copy(device, MOE_STREAM_COMPUTE, rows, verifier->summands, members * bytes));
    MOE_TRY(moe_device_copy(device, MOE_STREAM_COMPUTE, rows + me * count, own, bytes));
    MOE_TRY(moe_device_finish(device));
    for (int member = 1; member < members; member++)
        for (size_t i = 0; i < count; i++)
            rows[i] += rows[member * count + i];
    MOE_TRY(moe_device_copy(device, MOE_STREAM_COMPUTE, own, rows, bytes));
    return moe_device_finish(device);
}

/* The values that a member sums in one round: a run of its shard, or of them all in a whole sum. */
static moe_message cut_run(const transfer_order *order, int member, size_t done, size_t most)
{
    const size_t end = order->kind == SUM ? order->count : order->starts[member + 1];
    const size_t first = MIN((order->kind == SUM ? 0 : order->starts[member]) + done, end);
    return (moe_message){member, order->values + first, MIN(end - first, most) * sizeof(float)};
}

static moe_status run_sum(moe_verifier *verifier, moe_label label, const transfer_order *order,
                          moe_ticket *ticket)
{
    const moe_world *world = verifier->queue->transport.world;
    const int members = moe_team_size(world, order->team), me = moe_team_index(world, order->team);
    const size_t most = STAGE_VALUES / members;
    for (size_t done = 0;; done += most) {
        const moe_message own = cut_run(order, me, done, most);
        const size_t count = own.bytes / sizeof(float);
        moe_message sends[MOE_MAX_RANKS] = {0}, receives[MOE_MAX_RANKS] = {0};
        bool has_any = count > 0;
        for (int i = 0; i < members - 1; i++) {
            const int peer = i + (i >= me);
            sends[i] = cut_run(order, peer, done, most);
            receives[i] = (moe_message){peer, verifier->summands + peer * count, own.bytes};
            has_any = has_any || sends[i].bytes > 0;
        }
        if (!has_any)
            return MOE_OK;
        const transfer_order round = {.kind = ALL_TO_ALL,
                                      .team = order->team,
                                      .lists = {label, sends, receives, members - 1, members - 1}};
        MOE_TRY(run_messages(verifier, &round, ticket));
        MOE_TRY(moe_timeline_begin_stall(verifier->queue->timeline, label, order->channel));
        MOE_TRY(add_summands(verifier, members, me, own.data, count));
        MOE_TRY(moe_timeline_end_stall(verifier->queue->timeline));
    }
}

moe_status moe_verifier_run(moe_verifier *verifier, moe_label label, const transfer_order *order,
                            moe_ticket *ticket)
{
    const bool is_sum = order->kind == SUM || order->kind == REDUCE_SCATTER;
    return is_sum ? run_sum(verifier, label, order, ticket) : run_messages(verifier, order, ticket);
}

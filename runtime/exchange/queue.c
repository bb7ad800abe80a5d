#include "runtime/exchange/queue.h"

#include "runtime/ranks/state.h"
#include "runtime/ranks/watchdog.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

static queued_transfer *queued(channel_queue *channel, moe_ticket ticket)
{
    return &channel->ring[ticket % MAX_QUEUED];
}

moe_status moe_queue_check_health(const moe_queue *queue)
{
    return queue->failure[0] ? MOE_FAIL("%s", queue->failure) : MOE_OK;
}

static moe_status name_in_error(const moe_position *position)
{
    return MOE_FAIL("%s: %s", moe_name_position(position).text, moe_error_message());
}

const moe_position *moe_queue_reach(moe_queue *queue, moe_label label)
{
    moe_world *world = queue->transport.world;
    *world->position = moe_position_at(world->step, label.name, label.layer);
    return world->position;
}

static moe_status fail(moe_queue *queue)
{
    if (!queue->failure[0]) {
        snprintf(queue->failure, sizeof queue->failure, "%s", moe_error_message());
        if (queue->ops->abort)
            queue->ops->abort(&queue->transport);
    }
    return MOE_FAIL("%s", queue->failure);
}

static moe_status fail_at(moe_queue *queue, const moe_position *position)
{
    name_in_error(position);
    return fail(queue);
}

moe_status moe_queue_fail(moe_queue *queue, moe_label label)
{
    return fail_at(queue, moe_queue_reach(queue, label));
}

static moe_status carry_out(moe_queue *queue, const transfer_order *order)
{
    moe_transport *transport = &queue->transport;
    if (order->kind == ALL_TO_ALL)
        return queue->ops->all_to_all(transport, order->team, &order->lists);
    if (order->kind == BETWEEN_STAGES) {
        const moe_message *message = order->lists.send_count ? order->lists.sends : order->lists.receives;
        return queue->ops->between_stages(transport, order->channel, message->data, message->bytes);
    }
    if (order->kind == SUM)
        return queue->ops->sum(transport, order->team, order->values, order->count);
    return queue->ops->reduce_scatter(transport, order->team, order->values, order->starts);
}

/* Takes the channel's stream to where the compute stream was at the start, and starts the clock there. */
static moe_status run_between_events(moe_queue *queue, const queued_transfer *transfer)
{
    moe_device *device = queue->transport.device;
    const moe_stream stream = moe_channel_stream(transfer->order.channel);
    MOE_TRY(moe_event_hold(device, transfer->ready, stream));
    MOE_TRY(moe_stopwatch_start(&transfer->stopwatch, device));
    MOE_TRY(carry_out(queue, &transfer->order));
    MOE_TRY(moe_stopwatch_stop(&transfer->stopwatch, device));
    return moe_event_set(device, transfer->done, stream);
}

static moe_status run(void *context, moe_ticket ticket)
{
    channel_queue *channel = context;
    const queued_transfer *transfer = queued(channel, ticket);
    return run_between_events(channel->queue, transfer) == MOE_OK ? MOE_OK
                                                                  : name_in_error(&transfer->position);
}

static moe_status wait_for_end(channel_queue *channel, moe_ticket ticket)
{
    moe_queue *queue = channel->queue;
    const queued_transfer *transfer = queued(channel, ticket);
    if (!channel->progress)
        return moe_event_wait(queue->transport.device, transfer->done);
    const double start_seconds = moe_seconds();
    bool has_waited = false;
    if (moe_progress_thread_wait(channel->progress, ticket, &has_waited) != MOE_OK)
        return fail(queue);
    return has_waited ? moe_timeline_add_wait(queue->timeline, transfer->label, start_seconds) : MOE_OK;
}

static moe_status catch_up(void *context, moe_stream stream, moe_ticket ticket)
{
    moe_queue *queue = context;
    moe_world *world = queue->transport.world;
    channel_queue *channel = &queue->channels[stream - MOE_STREAM_EXCHANGE];
    MOE_TRY(moe_queue_check_health(queue));
    ticket = MIN(ticket, channel->started);
    if (ticket <= channel->ended)
        return MOE_OK;
    const queued_transfer *transfer = queued(channel, ticket);
    const bool is_between_stages = transfer->order.kind == BETWEEN_STAGES;
    if (is_between_stages) {
        MOE_TRY(moe_event_set(queue->transport.device, queue->computed, MOE_STREAM_COMPUTE));
        queue->awaited = transfer;
    }
    if (is_between_stages || channel->progress) /* or else the watch finds it */
        *world->position = transfer->position;
    const moe_status status = wait_for_end(channel, ticket);
    queue->awaited = NULL;
    MOE_TRY(status);
    channel->ended = MAX(ticket, channel->ended); /* the watch moves it too */
    if (is_between_stages)
        moe_tell_progress(world);
    return MOE_OK;
}

static moe_status copy_lists(queued_transfer *transfer, int members)
{
    transfer_order *order = &transfer->order;
    moe_all_to_all *lists = &order->lists;
    if (order->starts)
        order->starts = memcpy(transfer->starts, order->starts, (members + 1) * sizeof *order->starts);
    const int count = lists->send_count + lists->receive_count;
    if (count > transfer->message_capacity) {
        moe_message *grown = realloc(transfer->messages, count * sizeof *grown);
        if (!grown)
            return MOE_FAIL("out of host memory");
        transfer->messages = grown;
        transfer->message_capacity = count;
    }
    if (lists->send_count > 0)
        lists->sends = memcpy(transfer->messages, lists->sends, lists->send_count * sizeof(moe_message));
    if (lists->receive_count > 0)
        lists->receives = memcpy(transfer->messages + lists->send_count, lists->receives,
                                 lists->receive_count * sizeof(moe_message));
    return MOE_OK;
}

static void count_bytes(const moe_world *world, const transfer_order *order, int64_t *bytes_to)
{
    const moe_team team = order->team;
    const int members = moe_team_size(world, team), me = moe_team_index(world, team);
    for (int i = 0; i < order->lists.send_count; i++) {
        const moe_message *message = &order->lists.sends[i];
        bytes_to[moe_team_rank(world, team, message->member)] += (int64_t)message->bytes;
    }
    if (order->kind == SUM)
        bytes_to[moe_team_rank(world, team, (me + 1) % members)] =
            (int64_t)(order->count * sizeof(float) * 2 * (members - 1) / members);
    for (int member = 0; order->kind == REDUCE_SCATTER && member < members; member++)
        if (member != me)
            bytes_to[moe_team_rank(world, team, member)] =
                (int64_t)((order->starts[member + 1] - order->starts[member]) * sizeof(float));
}

moe_status moe_queue_start(moe_queue *queue, moe_label label, const transfer_order *order, moe_ticket *ticket)
{
    const moe_world *world = queue->transport.world;
    channel_queue *channel = &queue->channels[order->channel];
    const moe_ticket next = channel->started + 1;
    queued_transfer *transfer = queued(channel, next);
    moe_transfer_facts facts = {.label = label,
                                .team = order->team,
                                .channel = order->channel,
                                .stream = moe_channel_stream(order->channel),
                                .ticket = next};
    count_bytes(world, order, facts.bytes_to);

    /* If the compute stream runs dry while the host is in here, that is exposed time too. */
    MOE_TRY(moe_timeline_begin_stall(queue->timeline, label, order->channel));
    MOE_TRY(catch_up(queue, facts.stream, next - MAX_QUEUED)); /* which frees its slot of the ring */
    transfer->label = label;
    transfer->position = *moe_queue_reach(queue, label);
    transfer->order = *order;
    if (channel->progress)
        MOE_TRY(copy_lists(transfer, moe_team_size(world, order->team)));
    MOE_TRY(moe_event_set(queue->transport.device, transfer->ready, MOE_STREAM_COMPUTE));
    MOE_TRY(moe_timeline_add_transfer(queue->timeline, &facts, &transfer->stopwatch));
    const moe_status status = channel->progress ? moe_progress_thread_post(channel->progress, next,
                                                                           moe_channel_sends(order->channel))
                                                : run(channel, next);
    if (status != MOE_OK)
        return fail(queue);
    *ticket = channel->started = next;
    return moe_timeline_end_stall(queue->timeline);
}

/* Between stages the host waits even for a transfer that runs on by itself. What it could queue meanwhile
 * would wait too, and one pass is enough to fill the driver's queue (see MAX_QUEUED). */
moe_status moe_queue_finish(moe_queue *queue, moe_channel kind, moe_ticket ticket)
{
    channel_queue *channel = &queue->channels[kind];
    MOE_TRY(moe_queue_check_health(queue));
    if (ticket > channel->started)
        return MOE_FAIL("a transfer was finished that was never started");
    if (ticket <= channel->finished)
        return MOE_OK;
    channel->finished = ticket;
    if (ticket <= channel->ended)
        return MOE_OK;
    const queued_transfer *transfer = queued(channel, ticket);
    MOE_TRY(moe_timeline_begin_stall(queue->timeline, transfer->label, kind));
    if (channel->progress || kind != MOE_CHANNEL_TEAMS)
        MOE_TRY(catch_up(queue, moe_channel_stream(kind), ticket));
    else
        MOE_TRY(moe_event_hold(queue->transport.device, transfer->done, MOE_STREAM_COMPUTE));
    return moe_timeline_end_stall(queue->timeline);
}

/* The host may be a step ahead of the device, so what is stuck is the teams' oldest transfer that is not
 * over, if there is one. It waits for other ranks, or else `*is_late`: this rank's compute has yet to reach
 * it. */
static moe_status find_stuck_in_teams(moe_queue *queue, const queued_transfer **stuck, bool *is_late)
{
    moe_device *device = queue->transport.device;
    channel_queue *channel = &queue->channels[MOE_CHANNEL_TEAMS];
    for (; channel->ended < channel->started; channel->ended++) {
        const queued_transfer *oldest = queued(channel, channel->ended + 1);
        bool is_over = false, is_ready = false;
        MOE_TRY(moe_event_test(device, oldest->done, &is_over));
        if (is_over) {
            queue->idle_seconds = 0;
            continue;
        }
        MOE_TRY(moe_event_test(device, oldest->ready, &is_ready));
        *stuck = oldest;
        *is_late = !is_ready;
        break;
    }
    return MOE_OK;
}

/* A transfer between stages holds nothing up until it is awaited, and compute has run dry. */
static moe_status find_stuck(moe_queue *queue, const queued_transfer **stuck, bool *is_late)
{
    bool has_run_dry = false;
    *stuck = queue->awaited;
    if (*stuck) {
        MOE_TRY(moe_event_test(queue->transport.device, queue->computed, &has_run_dry));
        *is_late = !has_run_dry;
    }
    if (queue->ops->blocks_host) /* this may be a progress thread */
        return MOE_OK;
    if (!has_run_dry)
        MOE_TRY(find_stuck_in_teams(queue, stuck, is_late));
    if (*stuck)
        *queue->transport.world->position = (*stuck)->position;
    return MOE_OK;
}

/* While the host waits for another host. An error of the device's shows again at its next use. */
static bool is_device_late(void *queue)
{
    const queued_transfer *stuck = NULL;
    bool is_late = false;
    return find_stuck(queue, &stuck, &is_late) == MOE_OK && is_late;
}

/* While the host waits for the device. Only a transfer that runs on by itself makes that wait for others. */
static moe_status watch(void *watcher, double waited_seconds)
{
    moe_queue *queue = watcher;
    moe_transport *transport = &queue->transport;
    MOE_TRY(moe_queue_check_health(queue));
    moe_count_idle_time(&queue->idle_seconds, &queue->watched);
    if (waited_seconds < MOE_WATCH_AFTER_SECONDS) {
        queue->idle_seconds = 0;
        return MOE_OK;
    }
    const queued_transfer *stuck = NULL;
    bool is_late = true;
    if (!queue->ops->blocks_host)
        MOE_TRY(find_stuck(queue, &stuck, &is_late));
    if (stuck && queue->ops->check(transport) != MOE_OK)
        return fail_at(queue, &stuck->position);
    if (moe_keep_waiting(transport->world, (moe_wait){.idle_seconds = queue->idle_seconds,
                                                      .is_device_late = is_late}) == MOE_OK)
        return MOE_OK;
    if (is_late)
        transport->device->has_hung = true;
    return fail_at(queue, transport->world->position);
}

static moe_status open_channel(channel_queue *channel, moe_queue *queue)
{
    moe_device *device = queue->transport.device;
    channel->queue = queue;
    for (int i = 0; i < MAX_QUEUED; i++) {
        MOE_TRY(moe_event_create(device, &channel->ring[i].ready));
        MOE_TRY(moe_event_create(device, &channel->ring[i].done));
    }
    if (!queue->ops->blocks_host)
        return MOE_OK;
    const bool has_thread = !queue->transport.world->state->is_single_threaded;
    return moe_progress_thread_create(device, has_thread, run, channel, &channel->progress);
}

static moe_status open_channels(moe_queue *queue)
{
    for (moe_channel channel = 0; channel < MOE_CHANNELS; channel++)
        if (channel == MOE_CHANNEL_TEAMS || moe_neighbour(queue->transport.world, channel) >= 0)
            MOE_TRY(open_channel(&queue->channels[channel], queue));
    return moe_event_create(queue->transport.device, &queue->computed);
}

moe_status moe_queue_open(moe_queue *queue)
{
    moe_world *world = queue->transport.world;
    moe_device *device = queue->transport.device;
    device->watch = watch;
    device->catch_up = catch_up;
    device->watcher = queue;
    MOE_TRY(moe_world_agree(world, moe_watchdog_watch_device(world, device)));
    if (world->ranks == 1)
        return MOE_OK;
    MOE_TRY(moe_world_agree(world, open_channels(queue)));
    MOE_TRY(moe_world_agree(world, queue->ops->open(&queue->transport)));
    world->state->is_device_late = is_device_late;
    world->state->queue = queue;
    return MOE_OK;
}

static void close_channel(channel_queue *channel, moe_world *world, moe_device *device)
{
    if (channel->progress && moe_progress_thread_cancel(channel->progress))
        moe_break_world(world, moe_error_message()); /* which ends a running transfer */
    moe_progress_thread_destroy(channel->progress);
    for (queued_transfer *transfer = channel->ring; transfer < channel->ring + MAX_QUEUED; transfer++) {
        moe_event_destroy(device, transfer->ready);
        moe_event_destroy(device, transfer->done);
        free(transfer->messages);
    }
}

void moe_queue_close(moe_queue *queue)
{
    moe_world *world = queue->transport.world;
    moe_device *device = queue->transport.device;
    const bool is_drained =
        !queue->failure[0] && !moe_world_is_broken(world) && moe_device_finish(device) == MOE_OK;
    if (!is_drained && queue->ops->abort)
        queue->ops->abort(&queue->transport);
    for (moe_channel channel = 0; channel < MOE_CHANNELS; channel++)
        close_channel(&queue->channels[channel], world, device);
    queue->ops->close(&queue->transport);
    moe_event_destroy(device, queue->computed);
    if (world->state->queue == queue)
        world->state->queue = NULL;
    if (device->watcher == queue) {
        device->watch = NULL;
        device->catch_up = NULL;
        device->watcher = NULL;
    }
}

/* What all transports have in common: the order between the streams, the tickets, the timeline's records,
 * and the watch for transfers that never end. */
#include "runtime/backends.h"
#include "runtime/pause.h"
#include "runtime/rank_links.h"
#include "runtime/recording.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The host gets at most this many transfers ahead of the device. It then waits for a mark, under watch.
 * Were it to run on, it would block in a launch once the driver's queue filled, where no timeout reaches. */
enum { MAX_QUEUED = 16 };

/* Shorter waits for the device are not worth a look at the transport. */
static const double WATCH_AFTER_SECONDS = 0.01;

typedef struct {
    moe_label label;
    moe_mark *done;
} queued_transfer;

struct moe_exchange {
    const moe_transport_ops *ops;
    moe_transport transport;
    moe_routes routes;
    moe_timeline *timeline;
    moe_mark *ready;
    queued_transfer queue[MAX_QUEUED]; /* by ticket, in a ring */

    /* Tickets count from 1. These are the latest that was started, finished, and seen to be over. */
    moe_ticket started, finished, ended;
    double idle_seconds, watched; /* since a transfer last ended, as in moe_count_idle_time */
    char failure[MOE_MESSAGE_BYTES];
};

/* Names the transfer in the latest error, and makes that the answer to every later call. */
static moe_status fail(moe_exchange *exchange, moe_label label)
{
    if (!exchange->failure[0]) {
        if (label.layer >= 0)
            moe_set_error("%s of layer %d: %s", label.name, label.layer, moe_error_message());
        else
            moe_set_error("%s: %s", label.name, moe_error_message());
        snprintf(exchange->failure, sizeof exchange->failure, "%s", moe_error_message());
        if (exchange->ops->abort)
            exchange->ops->abort(&exchange->transport);
    }
    return MOE_FAIL("%s", exchange->failure);
}

static moe_status check_health(const moe_exchange *exchange)
{
    return exchange->failure[0] ? MOE_FAIL("%s", exchange->failure) : MOE_OK;
}

static queued_transfer *queued(moe_exchange *exchange, moe_ticket ticket)
{
    return &exchange->queue[ticket % MAX_QUEUED];
}

static moe_status watch(void *watcher, double waited_seconds)
{
    moe_exchange *exchange = watcher;
    const moe_world *world = exchange->transport.world;
    MOE_TRY(check_health(exchange));
    moe_count_idle_time(&exchange->idle_seconds, &exchange->watched);
    if (waited_seconds < WATCH_AFTER_SECONDS) {
        exchange->idle_seconds = 0;
        return MOE_OK;
    }
    for (; exchange->ended < exchange->started; exchange->ended++) {
        const queued_transfer *oldest = queued(exchange, exchange->ended + 1);
        bool is_over = false;
        MOE_TRY(moe_mark_test(exchange->transport.device, oldest->done, &is_over));
        if (is_over) {
            exchange->idle_seconds = 0;
            continue;
        }
        if (exchange->ops->check(&exchange->transport) != MOE_OK)
            return fail(exchange, oldest->label);
        if (exchange->idle_seconds <= world->timeout_seconds)
            break;
        moe_set_error("rank %d " MOE_TIMED_OUT
                      " after %g s; if a rank is only slow, raise --timeout, and if NCCL "
                      "hangs, set NCCL_P2P_DISABLE=1 or use --transport mpi",
                      world->rank, world->timeout_seconds);
        return fail(exchange, oldest->label);
    }
    return MOE_OK;
}

static moe_status find_shared_gpu(moe_transport *transport)
{
    const moe_device *device = transport->device;
    char ids[MOE_MAX_RANKS][sizeof device->id];
    MOE_TRY(moe_world_all_gather(transport->world, MOE_TEAM_ALL, device->id, sizeof device->id, ids));
    for (int rank = 0; device->kind != MOE_DEVICE_CPU && rank < transport->world->ranks; rank++)
        for (int other = 0; other < rank; other++)
            transport->shares_gpu |= strcmp(ids[rank], ids[other]) == 0;
    return MOE_OK;
}

static moe_status create_marks(moe_exchange *exchange)
{
    moe_device *device = exchange->transport.device;
    for (int i = 0; i < MAX_QUEUED; i++)
        MOE_TRY(moe_mark_create(device, &exchange->queue[i].done));
    return moe_mark_create(device, &exchange->ready);
}

static moe_status gather_routes(moe_exchange *exchange)
{
    moe_transport *transport = &exchange->transport;
    moe_routes *routes = &exchange->routes;
    transport->is_warm = true;
    routes->shares_gpu = transport->shares_gpu;
    MOE_TRY(moe_world_all_gather(transport->world, MOE_TEAM_ALL, transport->routes_to,
                                 sizeof transport->routes_to, routes->between));
    if (!memchr(routes->between, MOE_ROUTE_P2P, sizeof routes->between))
        return MOE_OK;
    moe_rank_links links;
    MOE_TRY(moe_rank_links_gather(transport->world, transport->device, &links));
    moe_routes_settle_p2p(routes, links.links[0]);
    return MOE_OK;
}

static moe_status connect_ranks(moe_exchange *exchange)
{
    moe_transport *transport = &exchange->transport;
    MOE_TRY(find_shared_gpu(transport));
    MOE_TRY(moe_world_agree(transport->world, create_marks(exchange)));
    MOE_TRY(moe_world_agree(transport->world, exchange->ops->open(transport)));
    if (!exchange->ops->blocks_host) {
        transport->device->watch = watch;
        transport->device->watcher = exchange;
    }
    MOE_TRY(moe_exchange_warm_up(exchange, transport->world, transport->device));
    return gather_routes(exchange);
}

moe_status moe_exchange_open_transport(moe_world *world, moe_device *device, moe_timeline *timeline,
                                       const moe_transport_ops *ops, moe_exchange **exchange)
{
    *exchange = NULL;
    moe_exchange *opened = calloc(1, sizeof *opened);
    if (!opened)
        return MOE_FAIL("out of host memory");
    opened->ops = ops;
    opened->transport = (moe_transport){.world = world, .device = device};
    opened->routes.ranks = world->ranks;
    moe_status status = world->ranks > 1 ? connect_ranks(opened) : MOE_OK;
    if (status != MOE_OK) {
        if (ops->abort)
            ops->abort(&opened->transport);
        moe_exchange_close(opened);
        return status;
    }
    opened->timeline = timeline;
    *exchange = opened;
    return MOE_OK;
}

moe_status moe_exchange_open(moe_world *world, moe_device *device, moe_timeline *timeline,
                             moe_transport_kind transport, moe_exchange **exchange)
{
    *exchange = NULL;
    const moe_transport_ops *ops = moe_find_transport(transport, device->kind);
    if (!ops)
        return MOE_REFUSE("--transport nccl joins GPUs, but this run is on the CPU; use --transport mpi, or "
                          "leave the option out");
    return moe_exchange_open_transport(world, device, timeline, ops, exchange);
}

void moe_exchange_close(moe_exchange *exchange)
{
    if (!exchange)
        return;
    /* Closing often follows a failure that is yet to be reported. */
    char message[MOE_MESSAGE_BYTES];
    snprintf(message, sizeof message, "%s", moe_error_message());

    moe_device *device = exchange->transport.device;
    const bool can_drain = !exchange->failure[0] && !moe_world_is_broken(exchange->transport.world);
    if (exchange->ops->abort &&
        (!can_drain || moe_device_finish_stream(device, MOE_STREAM_EXCHANGE) != MOE_OK))
        exchange->ops->abort(&exchange->transport);
    exchange->ops->close(&exchange->transport);
    if (device->watcher == exchange) {
        device->watch = NULL;
        device->watcher = NULL;
    }
    for (int i = 0; i < MAX_QUEUED; i++)
        moe_mark_destroy(device, exchange->queue[i].done);
    moe_mark_destroy(device, exchange->ready);
    free(exchange);
    moe_set_error("%s", message);
}

const char *moe_exchange_transport_name(const moe_exchange *exchange)
{
    return exchange->ops->name;
}

bool moe_exchange_shares_gpu(const moe_exchange *exchange)
{
    return exchange->transport.shares_gpu;
}

const moe_routes *moe_exchange_routes(const moe_exchange *exchange)
{
    return &exchange->routes;
}

/* Takes the exchange stream to where the compute stream is now, and starts the transfer's clock there. */
static moe_status begin_transfer(moe_exchange *exchange, moe_label label, moe_team team,
                                 const int64_t *bytes_to)
{
    moe_device *device = exchange->transport.device;
    const moe_ticket displaced = exchange->started + 1 - MAX_QUEUED;
    if (displaced > exchange->ended) {
        MOE_TRY(moe_mark_wait(device, queued(exchange, displaced)->done));
        exchange->ended =
            displaced > exchange->ended ? displaced : exchange->ended; /* the watch moves it too */
    }
    /* If the compute stream runs dry while the host is in the transport, that is exposed time too. */
    MOE_TRY(moe_timeline_begin_stall(exchange->timeline));
    MOE_TRY(moe_mark_set(device, exchange->ready, MOE_STREAM_COMPUTE));
    MOE_TRY(moe_mark_hold(device, exchange->ready, MOE_STREAM_EXCHANGE));
    return moe_timeline_begin_transfer(exchange->timeline, MOE_STREAM_EXCHANGE, label, team, bytes_to);
}

static moe_status end_transfer(moe_exchange *exchange, moe_label label, moe_ticket *ticket)
{
    queued_transfer *transfer = queued(exchange, exchange->started + 1);
    transfer->label = label;
    MOE_TRY(moe_timeline_end_transfer(exchange->timeline, MOE_STREAM_EXCHANGE));
    MOE_TRY(moe_mark_set(exchange->transport.device, transfer->done, MOE_STREAM_EXCHANGE));
    *ticket = ++exchange->started;
    if (exchange->ops->blocks_host)
        exchange->ended = exchange->started;
    return moe_timeline_end_stall(exchange->timeline);
}

static moe_status check_places(const moe_world *world, const moe_message *messages, int count)
{
    for (int i = 0; i < count; i++) {
        const int place = messages[i].place;
        if (place < 0 || place >= world->group_ranks || place == world->place)
            return MOE_FAIL("place %d in a group of %d has no peer at place %d", world->place,
                            world->group_ranks, place);
    }
    return MOE_OK;
}

moe_status moe_exchange_start(moe_exchange *exchange, const moe_all_to_all *transfer, moe_ticket *ticket)
{
    const moe_world *world = exchange->transport.world;
    *ticket = exchange->started;
    MOE_TRY(check_health(exchange));
    if (check_places(world, transfer->sends, transfer->send_count) != MOE_OK ||
        check_places(world, transfer->receives, transfer->receive_count) != MOE_OK)
        return fail(exchange, transfer->label);
    if (world->group_ranks == 1)
        return MOE_OK;

    int64_t bytes_to[MOE_MAX_RANKS] = {0};
    for (int i = 0; i < transfer->send_count; i++) {
        const moe_message *message = &transfer->sends[i];
        bytes_to[moe_team_rank(world, MOE_TEAM_GROUP, message->place)] += (int64_t)message->bytes;
    }
    MOE_TRY(begin_transfer(exchange, transfer->label, MOE_TEAM_GROUP, bytes_to));
    if (exchange->ops->all_to_all(&exchange->transport, transfer) != MOE_OK)
        return fail(exchange, transfer->label);
    return end_transfer(exchange, transfer->label, ticket);
}

moe_status moe_exchange_start_sum(moe_exchange *exchange, moe_label label, moe_team team, float *values,
                                  size_t count, moe_ticket *ticket)
{
    const moe_world *world = exchange->transport.world;
    const int members = moe_team_size(world, team);
    *ticket = exchange->started;
    MOE_TRY(check_health(exchange));
    if (members == 1 || count == 0)
        return MOE_OK;

    int64_t bytes_to[MOE_MAX_RANKS] = {0};
    const int next = moe_team_rank(world, team, (moe_team_index(world, team) + 1) % members);
    bytes_to[next] = (int64_t)(count * sizeof *values * 2 * (members - 1) / members);
    MOE_TRY(begin_transfer(exchange, label, team, bytes_to));
    if (exchange->ops->sum(&exchange->transport, team, values, count) != MOE_OK)
        return fail(exchange, label);
    return end_transfer(exchange, label, ticket);
}

moe_status moe_exchange_finish(moe_exchange *exchange, moe_ticket ticket)
{
    MOE_TRY(check_health(exchange));
    if (ticket > exchange->started)
        return MOE_FAIL("a transfer was finished that was never started");
    if (ticket <= exchange->finished)
        return MOE_OK;
    exchange->finished = ticket;
    if (ticket <= exchange->ended)
        return MOE_OK;
    MOE_TRY(moe_timeline_begin_stall(exchange->timeline));
    MOE_TRY(moe_mark_hold(exchange->transport.device, queued(exchange, ticket)->done, MOE_STREAM_COMPUTE));
    return moe_timeline_end_stall(exchange->timeline);
}

/* The counts are wanted on the host, so they go from host to host whatever the transport. */
moe_status moe_exchange_swap_counts(moe_exchange *exchange, moe_label label, const void *mine, size_t bytes,
                                    void *all)
{
    moe_world *world = exchange->transport.world;
    moe_device *device = exchange->transport.device;
    char *own = (char *)all + world->place * bytes;
    MOE_TRY(check_health(exchange));
    MOE_TRY(moe_device_copy(device, MOE_STREAM_COMPUTE, own, mine, bytes));
    if (world->group_ranks == 1)
        return moe_device_finish_stream(device, MOE_STREAM_COMPUTE);

    int64_t bytes_to[MOE_MAX_RANKS] = {0};
    for (int place = 0; place < world->group_ranks; place++)
        bytes_to[moe_team_rank(world, MOE_TEAM_GROUP, place)] = place == world->place ? 0 : (int64_t)bytes;
    MOE_TRY(moe_timeline_begin_stall(exchange->timeline));
    MOE_TRY(
        moe_timeline_begin_transfer(exchange->timeline, MOE_STREAM_COMPUTE, label, MOE_TEAM_GROUP, bytes_to));
    MOE_TRY(moe_device_finish_stream(device, MOE_STREAM_COMPUTE));
    if (moe_world_all_gather(world, MOE_TEAM_GROUP, own, bytes, all) != MOE_OK)
        return fail(exchange, label);
    MOE_TRY(moe_timeline_end_transfer(exchange->timeline, MOE_STREAM_COMPUTE));
    return moe_timeline_end_stall(exchange->timeline);
}

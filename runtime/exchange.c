/* Opening and closing an exchange, and the watch for transfers that never end. transfers.c has the rest. */
#include "runtime/backends.h"
#include "runtime/exchange_state.h"
#include "runtime/messages.h"
#include "runtime/pause.h"
#include "runtime/rank_links.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Shorter waits for the device are not worth a look at the transport. */
static const double WATCH_AFTER_SECONDS = 0.01;

/* A transfer that is not over is held up by other ranks, or by this rank's own compute before it. A rank of
 * the second kind keeps out of the roll call, so that the others name it. */
static moe_status check_stalled(moe_exchange *exchange, const queued_transfer *transfer)
{
    moe_world *world = exchange->transport.world;
    bool is_ready = false;
    MOE_TRY(exchange->ops->check(&exchange->transport));
    MOE_TRY(moe_mark_test(exchange->transport.device, transfer->ready, &is_ready));
    if (is_ready)
        return moe_keep_waiting(world, exchange->idle_seconds);
    if (exchange->idle_seconds <= world->timeout_seconds)
        return MOE_OK;
    return MOE_FAIL(
        "rank %d " MOE_TIMED_OUT " after %g s of waiting for its own GPU, which has not finished "
        "the work before this transfer; look for Xid errors in dmesg, or if it is only slow, raise "
        "--timeout",
        world->rank, world->timeout_seconds);
}

/* The host may be a step ahead of the device, so what is stuck is the oldest transfer that is not over. */
static moe_status watch(void *watcher, double waited_seconds)
{
    moe_exchange *exchange = watcher;
    MOE_TRY(moe_exchange_check_health(exchange));
    moe_count_idle_time(&exchange->idle_seconds, &exchange->watched);
    if (waited_seconds < WATCH_AFTER_SECONDS) {
        exchange->idle_seconds = 0;
        return MOE_OK;
    }
    for (; exchange->ended < exchange->started; exchange->ended++) {
        const queued_transfer *oldest = moe_exchange_queued(exchange, exchange->ended + 1);
        bool is_over = false;
        MOE_TRY(moe_mark_test(exchange->transport.device, oldest->done, &is_over));
        if (is_over) {
            exchange->idle_seconds = 0;
            continue;
        }
        *exchange->transport.world->position = oldest->position;
        return check_stalled(exchange, oldest) == MOE_OK ? MOE_OK
                                                         : moe_exchange_fail_at(exchange, &oldest->position);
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
    for (int i = 0; i < MAX_QUEUED; i++) {
        MOE_TRY(moe_mark_create(device, &exchange->queue[i].ready));
        MOE_TRY(moe_mark_create(device, &exchange->queue[i].done));
    }
    return MOE_OK;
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
    const bool has_thread = !transport->world->state->is_single_threaded;
    if (exchange->ops->blocks_host)
        MOE_TRY(moe_world_agree(transport->world,
                                moe_courier_create(transport->device, has_thread, moe_exchange_run, exchange,
                                                   &exchange->courier)));
    transport->device->watch = exchange->courier ? NULL : watch;
    transport->device->catch_up = exchange->courier ? moe_exchange_catch_up : NULL;
    transport->device->watcher = exchange;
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
    const bool is_drained = can_drain && moe_device_finish_stream(device, MOE_STREAM_EXCHANGE) == MOE_OK;
    if (!is_drained && exchange->ops->abort)
        exchange->ops->abort(&exchange->transport);
    if (exchange->courier && moe_courier_cancel(exchange->courier))
        moe_break_world(exchange->transport.world, message); /* which ends a running transfer */
    moe_courier_destroy(exchange->courier);
    exchange->ops->close(&exchange->transport);
    if (device->watcher == exchange) {
        device->watch = NULL;
        device->catch_up = NULL;
        device->watcher = NULL;
    }
    for (int i = 0; i < MAX_QUEUED; i++) {
        moe_mark_destroy(device, exchange->queue[i].ready);
        moe_mark_destroy(device, exchange->queue[i].done);
        free(exchange->queue[i].messages);
    }
    moe_device_free(device, exchange->summands);
    moe_device_free_host(device, exchange->stage);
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

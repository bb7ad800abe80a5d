/* Transfers over NCCL. The communicators are blocking, as a non-blocking one starts a thread for every call.
 * To keep the timeout, they are made and closed in a thread that can be left behind, and the watchdog aborts
 * them under a transfer that stays in NCCL, as one may that needs a new connection to a stuck peer.
 *
 * The teams' communicators share a stream, and so take turns. A communicator runs its own calls in order, so
 * each channel between stages has one. For those that run at once, NCCL asks one global order of calls (see
 * transfers.h), and room on the GPU for all their kernels. */
#include "runtime/exchange/route_log.h"
#include "runtime/exchange/transport.h"
#include "runtime/pause.h"
#include "runtime/ranks/watchdog.h"
#include "runtime/thread.h"

#include <cuda_runtime_api.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

_Static_assert(NCCL_VERSION_CODE >= NCCL_VERSION(2, 18, 0), "NCCL 2.18 or later is needed");

enum {
    DRAIN_EVERY_SECONDS = 10,
    MOST_COMMUNICATORS = MOE_TEAMS + MOE_CHANNEL_TURNS,
    /* Between stages. A receive spins on its blocks while it waits, and each block's connections may pin
     * megabytes of host memory. */
    CROSSING_BLOCKS = 1,
    USUAL_BLOCKS = 8, /* within a stage, where NCCL chooses, if its log is not ours to read */
};

typedef struct {
    ncclComm_t handle; /* NULL once it is closed or aborted */
    moe_members members;
    bool spans_stages;
} communicator;

/* A team of one has none, and teams with the same members share one. */
typedef struct {
    communicator made[MOST_COMMUNICATORS]; /* in an order that all ranks share */
    int count;
    const communicator *of_team[MOE_TEAMS], *of_channel[MOE_CHANNELS];
    int logged_blocks;      /* the most that a communicator within the stage has */
    double drained_seconds; /* when NCCL's log last was */
} communicators;

/* The making or closing of a communicator. It holds all that its thread needs, which may outlive the rest. */
typedef struct {
    int gpu, members, index;
    ncclUniqueId id;
    ncclConfig_t config;
    ncclComm_t handle;
    ncclResult_t result;
} communicator_task;

/* NCCL refuses two ranks on one GPU unless it takes them for two hosts. These keep it to plain sockets. */
static const char *const SHARED_GPU_SETTINGS[][2] = {
    {"NCCL_NET", "Socket"},      {"NCCL_NET_PLUGIN", "none"},     {"NCCL_IB_DISABLE", "1"},
    {"NCCL_CUMEM_ENABLE", "0"},  {"NCCL_CUMEM_HOST_ENABLE", "0"}, {"NCCL_RAS_ENABLE", "0"},
    {"NCCL_MAX_NCHANNELS", "2"}, {"NCCL_NVLS_ENABLE", "0"},
};

static void allow_shared_gpu(const moe_world *world)
{
    char host[32];
    snprintf(host, sizeof host, "moerig-rank-%d", world->rank);
    setenv("NCCL_HOSTID", host, 1);
    for (size_t i = 0; i < sizeof SHARED_GPU_SETTINGS / sizeof *SHARED_GPU_SETTINGS; i++)
        setenv(SHARED_GPU_SETTINGS[i][0], SHARED_GPU_SETTINGS[i][1], 1);
}

void moe_nccl_version(char *text, size_t capacity)
{
    int version = 0;
    if (ncclGetVersion(&version) == ncclSuccess)
        snprintf(text, capacity, "%d.%d.%d", version / 10000, version / 100 % 100, version % 100);
}

static moe_status check_result(ncclResult_t result)
{
    if (result == ncclSuccess)
        return MOE_OK;
    const char *detail = ncclGetLastError(NULL);
    return MOE_FAIL("NCCL failed: %s%s%s; NCCL_DEBUG=WARN says more, a container needs a large /dev/shm, and "
                    "--transport mpi does without NCCL",
                    ncclGetErrorString(result), detail && *detail ? ": " : "", detail ? detail : "");
}

static void *make_communicator(void *argument)
{
    communicator_task *task = argument;
    task->result =
        cudaSetDevice(task->gpu) == cudaSuccess
            ? ncclCommInitRankConfig(&task->handle, task->members, task->id, task->index, &task->config)
            : ncclUnhandledCudaError;
    return NULL;
}

static void *close_communicator(void *argument)
{
    communicator_task *task = argument;
    cudaSetDevice(task->gpu);
    task->result = ncclCommFinalize(task->handle);
    if (task->result == ncclSuccess)
        ncclCommDestroy(task->handle);
    else
        ncclCommAbort(task->handle);
    return NULL;
}

/* Runs `work` in a thread, on a copy of `task`. At the timeout the thread is left behind, and keeps the copy
 * and the communicator: an abort would free that while NCCL is still building it or taking it apart. */
static moe_status run_task(moe_world *world, void *(*work)(void *), communicator_task *task)
{
    communicator_task *copy = malloc(sizeof *copy);
    if (!copy)
        return MOE_FAIL("out of host memory");
    *copy = *task;
    pthread_t thread;
    const int error = pthread_create(&thread, NULL, work, copy);
    if (error) {
        free(copy);
        return MOE_FAIL("cannot start a thread for NCCL: %s", strerror(error));
    }
    for (double idle_seconds = 0, polled = moe_seconds(); pthread_tryjoin_np(thread, NULL) != 0;
         moe_pause(idle_seconds)) {
        moe_count_idle_time(&idle_seconds, &polled);
        if (moe_keep_waiting(world, (moe_wait){.idle_seconds = idle_seconds}) != MOE_OK) {
            pthread_detach(thread);
            return MOE_FAILED;
        }
    }
    *task = *copy;
    free(copy);
    return check_result(task->result);
}

static void count_blocks(moe_transport *transport)
{
    const communicators *all = transport->state;
    const bool has_teams = moe_team_size(transport->world, MOE_TEAM_STAGE) > 1;
    int blocks = !has_teams ? 0 : all->logged_blocks > 0 ? all->logged_blocks : USUAL_BLOCKS;
    for (moe_channel channel = 0; channel < MOE_CHANNELS; channel++)
        blocks += all->of_channel[channel] ? CROSSING_BLOCKS : 0;
    transport->device->transfer_blocks = blocks;
}

/* NCCL connects a pair when a communicator is made, or at their first message. */
static void note_routes(moe_transport *transport, const communicator *used)
{
    communicators *all = transport->state;
    if (!transport->is_warm) {
        const int blocks = moe_route_log_read(&used->members, transport->routes_to);
        if (!used->spans_stages)
            all->logged_blocks = MAX(all->logged_blocks, blocks);
        count_blocks(transport);
    } else if (moe_seconds() > all->drained_seconds + DRAIN_EVERY_SECONDS) {
        moe_route_log_drain(false);
        all->drained_seconds = moe_seconds();
    }
}

static moe_status share_id(moe_world *world, const moe_members *members, ncclUniqueId *id)
{
    if (members->own > 0)
        return moe_world_receive(world, members->ranks[0], id, sizeof *id);
    for (int index = 1; index < members->count; index++)
        MOE_TRY(moe_world_send(world, members->ranks[index], id, sizeof *id));
    return MOE_OK;
}

/* All ranks call it at once, each for its own communicator, or with no members for none. */
static moe_status connect_members(moe_transport *transport, communicator wanted, const communicator **made)
{
    moe_world *world = transport->world;
    communicators *all = transport->state;
    communicator_task task = {.gpu = transport->device->index,
                              .members = wanted.members.count,
                              .index = wanted.members.own,
                              .config = NCCL_CONFIG_INITIALIZER};
    if (wanted.spans_stages)
        task.config.minCTAs = task.config.maxCTAs = CROSSING_BLOCKS;
    const bool is_first = task.members > 0 && task.index == 0;
    MOE_TRY(moe_world_agree(world, is_first ? check_result(ncclGetUniqueId(&task.id)) : MOE_OK));
    if (task.members == 0)
        return moe_world_agree(world, MOE_OK);
    MOE_TRY(share_id(world, &wanted.members, &task.id));

    const int output = moe_route_log_mute_output();
    const moe_status status = run_task(world, make_communicator, &task);
    moe_route_log_restore_output(output);
    if (status == MOE_OK) { /* otherwise the abort that follows passes the log's warnings on */
        wanted.handle = task.handle;
        all->made[all->count] = wanted;
        *made = &all->made[all->count++];
        note_routes(transport, *made);
    }
    return moe_world_agree(world, status);
}

static moe_status connect_team(moe_transport *transport, moe_team team)
{
    const moe_world *world = transport->world;
    communicators *all = transport->state;
    communicator wanted = {.spans_stages = moe_mesh_team_spans_stages(&world->mesh, team)};
    all->of_team[team] = all->of_team[moe_mesh_first_alike(&world->mesh, world->rank, team)];
    if (!all->of_team[team] && moe_team_size(world, team) > 1)
        wanted.members =
            (moe_members){.count = moe_team_size(world, team), .own = moe_team_index(world, team)};
    for (int index = 0; index < wanted.members.count; index++)
        wanted.members.ranks[index] = moe_team_rank(world, team, index);
    return connect_members(transport, wanted, &all->of_team[team]);
}

/* The sender is the first member. */
static moe_status connect_channel(moe_transport *transport, moe_channel channel)
{
    communicators *all = transport->state;
    const int neighbour = moe_neighbour(transport->world, channel), own = !moe_channel_sends(channel);
    communicator wanted = {.spans_stages = true};
    if (neighbour >= 0) {
        wanted.members = (moe_members){.count = 2, .own = own, .ranks = {neighbour, neighbour}};
        wanted.members.ranks[own] = transport->world->rank;
    }
    return connect_members(transport, wanted, &all->of_channel[channel]);
}

static void *abort_communicator(void *handle)
{
    int gpu = 0;
    if (ncclCommCuDevice(handle, &gpu) == ncclSuccess)
        cudaSetDevice(gpu);
    ncclCommAbort(handle);
    return NULL;
}

/* An abort frees memory, which waits for every kernel on the GPU, another communicator's stuck one included.
 * So all are aborted at once, each by a thread; and one that hangs all the same is left behind.
 * A process that is about to exit does without: its peers would report the abort in place of the cause. */
static void abort_nccl(moe_transport *transport)
{
    communicators *all = transport->state;
    pthread_t threads[MOST_COMMUNICATORS];
    int count = 0;
    moe_route_log_drain(true);
    for (int i = 0; all && i < all->count; i++) {
        if (all->made[i].handle && !moe_world_is_ending(transport->world) &&
            pthread_create(&threads[count], NULL, abort_communicator, all->made[i].handle) == 0)
            count++;
        all->made[i].handle = NULL;
    }
    const double deadline = moe_seconds() + transport->world->timeout.ending_seconds;
    for (int i = 0; i < count; i++) {
        if (!moe_thread_join(threads[i], deadline - moe_seconds())) {
            transport->device->has_hung = true;
            moe_break_world(transport->world, moe_error_message());
        }
    }
}

/* The rank's thread is in NCCL meanwhile, and waits for this to end before it looks at the state again. */
static void interrupt_nccl(void *transport)
{
    abort_nccl(transport);
}

static void set_environment(const moe_transport *transport)
{
    moe_keep_nccl_on_host(transport->world);
    if (transport->shares_gpu)
        allow_shared_gpu(transport->world);
    unsetenv("NCCL_COMM_BLOCKING"); /* it could make the communicators non-blocking */
    moe_route_log_capture();
}

/* For a borrowed world, which may not set it. */
static moe_status check_environment(const moe_transport *transport)
{
    const char *blocking = getenv("NCCL_COMM_BLOCKING");
    if (blocking && strcmp(blocking, "0") == 0)
        return MOE_REFUSE("NCCL_COMM_BLOCKING is 0, but moerig needs blocking communicators; unset it");
    if (transport->shares_gpu && !getenv("NCCL_HOSTID"))
        return MOE_REFUSE("two ranks use one GPU, which NCCL refuses; make another GPU current on each rank "
                          "first, or use --transport mpi");
    return MOE_OK;
}

static moe_status open_nccl(moe_transport *transport)
{
    moe_world *world = transport->world;
    communicators *all = transport->state = calloc(1, sizeof *all);
    if (!all)
        return MOE_FAIL("out of host memory");
    if (world->is_borrowed)
        MOE_TRY(moe_world_agree(world, check_environment(transport)));
    else
        set_environment(transport);
    for (moe_team team = 0; team < MOE_TEAMS; team++)
        if (team != MOE_TEAM_PIPELINE)
            MOE_TRY(connect_team(transport, team));
    for (int turn = 0; world->mesh.stages > 1 && turn < MOE_CHANNEL_TURNS; turn++)
        MOE_TRY(connect_channel(transport, moe_channel_in_turn(world->stage, turn)));
    return moe_watchdog_start(world, NULL);
}

static void close_nccl(moe_transport *transport)
{
    communicators *all = transport->state;
    for (int i = 0; all && i < all->count; i++) {
        communicator_task task = {.gpu = transport->device->index, .handle = all->made[i].handle};
        all->made[i].handle = NULL;
        if (task.handle && run_task(transport->world, close_communicator, &task) != MOE_OK)
            break;
    }
    moe_route_log_drain(false);
    abort_nccl(transport); /* those after one that did not close in good order */
    transport->device->transfer_blocks = 0;
    free(all);
}

static moe_status check_nccl(moe_transport *transport)
{
    const communicators *all = transport->state;
    for (int i = 0; i < all->count; i++) {
        ncclResult_t result = ncclSuccess;
        if (all->made[i].handle)
            MOE_TRY(check_result(ncclCommGetAsyncError(all->made[i].handle, &result)));
        MOE_TRY(check_result(result));
    }
    return MOE_OK;
}

/* A call into NCCL, under the watchdog. That may clear the communicator's handle, so this has a copy. */
typedef struct {
    moe_transport *transport;
    const communicator *used;
    ncclComm_t handle;
    cudaStream_t stream;
} nccl_call;

static nccl_call enter_nccl(moe_transport *transport, moe_channel channel, moe_team team)
{
    const communicators *all = transport->state;
    const communicator *used = channel == MOE_CHANNEL_TEAMS ? all->of_team[team] : all->of_channel[channel];
    const nccl_call call = {transport, used, used->handle,
                            transport->device->streams[moe_channel_stream(channel)]};
    moe_watchdog_enter_call(transport->world, interrupt_nccl, transport);
    return call;
}

static moe_status leave_nccl(const nccl_call *call, ncclResult_t result)
{
    MOE_TRY(moe_watchdog_leave_call(call->transport->world));
    MOE_TRY(check_result(result));
    note_routes(call->transport, call->used);
    return MOE_OK;
}

/* A team may share the communicator of one that has its members in another order. */
static int index_of(const nccl_call *call, moe_team team, int member)
{
    const int rank = moe_team_rank(call->transport->world, team, member);
    int index = 0;
    while (call->used->members.ranks[index] != rank)
        index++;
    return index;
}

/* Once the watchdog has fired the communicator is gone, and even the end of the group would touch it. */
static ncclResult_t send_and_receive(const nccl_call *call, moe_team team, const moe_all_to_all *transfer)
{
    const moe_world *world = call->transport->world;
    ncclResult_t result = ncclGroupStart();
    if (result != ncclSuccess)
        return result;
    for (int i = 0; result == ncclSuccess && i < transfer->receive_count; i++) {
        const moe_message *in = &transfer->receives[i];
        if (in->bytes > 0 && !moe_watchdog_has_fired(world))
            result = ncclRecv(in->data, in->bytes, ncclUint8, index_of(call, team, in->member), call->handle,
                              call->stream);
    }
    for (int i = 0; result == ncclSuccess && i < transfer->send_count; i++) {
        const moe_message *out = &transfer->sends[i];
        if (out->bytes > 0 && !moe_watchdog_has_fired(world))
            result = ncclSend(out->data, out->bytes, ncclUint8, index_of(call, team, out->member),
                              call->handle, call->stream);
    }
    const ncclResult_t ended = moe_watchdog_has_fired(world) ? ncclInternalError : ncclGroupEnd();
    return result != ncclSuccess ? result : ended;
}

static moe_status all_to_all(moe_transport *transport, moe_team team, const moe_all_to_all *transfer)
{
    const nccl_call call = enter_nccl(transport, MOE_CHANNEL_TEAMS, team);
    return leave_nccl(&call, send_and_receive(&call, team, transfer));
}

static moe_status between_stages(moe_transport *transport, moe_channel channel, void *data, size_t bytes)
{
    const nccl_call call = enter_nccl(transport, channel, MOE_TEAM_PIPELINE);
    return leave_nccl(&call, moe_channel_sends(channel)
                                 ? ncclSend(data, bytes, ncclUint8, 1, call.handle, call.stream)
                                 : ncclRecv(data, bytes, ncclUint8, 0, call.handle, call.stream));
}

static moe_status sum(moe_transport *transport, moe_team team, float *values, size_t count)
{
    const nccl_call call = enter_nccl(transport, MOE_CHANNEL_TEAMS, team);
    return leave_nccl(&call,
                      ncclAllReduce(values, values, count, ncclFloat, ncclSum, call.handle, call.stream));
}

/* NCCL's own reduce-scatter takes only equal shards, in its own order, so others are a reduction to each
 * member. */
static ncclResult_t reduce_each_shard(const nccl_call *call, moe_team team, float *values,
                                      const size_t *starts)
{
    const moe_world *world = call->transport->world;
    ncclResult_t result = ncclGroupStart();
    if (result != ncclSuccess)
        return result;
    for (int member = 0; result == ncclSuccess && member < call->used->members.count; member++) {
        float *shard = values + starts[member];
        const size_t count = starts[member + 1] - starts[member];
        if (count > 0 && !moe_watchdog_has_fired(world))
            result = ncclReduce(shard, shard, count, ncclFloat, ncclSum, index_of(call, team, member),
                                call->handle, call->stream);
    }
    const ncclResult_t ended = moe_watchdog_has_fired(world) ? ncclInternalError : ncclGroupEnd();
    return result != ncclSuccess ? result : ended;
}

static moe_status reduce_scatter(moe_transport *transport, moe_team team, float *values, const size_t *starts)
{
    const nccl_call call = enter_nccl(transport, MOE_CHANNEL_TEAMS, team);
    const moe_members *members = &call.used->members;
    const size_t count = starts[1] - starts[0];
    bool is_even = true;
    for (int member = 0; member < members->count; member++)
        is_even = is_even && starts[member + 1] - starts[member] == count &&
                  index_of(&call, team, member) == member;
    return leave_nccl(&call, is_even ? ncclReduceScatter(values + starts[0], values + starts[members->own],
                                                         count, ncclFloat, ncclSum, call.handle, call.stream)
                                     : reduce_each_shard(&call, team, values, starts));
}

const moe_transport_ops moe_nccl_transport = {
    .name = "nccl",
    .open = open_nccl,
    .close = close_nccl,
    .all_to_all = all_to_all,
    .sum = sum,
    .reduce_scatter = reduce_scatter,
    .between_stages = between_stages,
    .check = check_nccl,
    .abort = abort_nccl,
};

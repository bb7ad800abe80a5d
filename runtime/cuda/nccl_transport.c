/* Transfers over NCCL. The communicators are non-blocking, so that no call into NCCL can outlast the timeout.
 * All of them use the exchange stream, which gives their kernels the one order that NCCL demands. */
#include "runtime/cuda/cuda.h"
#include "runtime/pause.h"
#include "runtime/route_log.h"

#include <cuda_runtime_api.h>
#include <nccl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

_Static_assert(NCCL_VERSION_CODE >= NCCL_VERSION(2, 18, 0), "NCCL 2.18 or later is needed");

enum { ABORT_PATIENCE_SECONDS = 10, DRAIN_EVERY_SECONDS = 10 };

/* A team of one has none, and a team of all ranks uses that of MOE_TEAM_ALL. */
typedef struct {
    ncclComm_t of_team[MOE_TEAMS];
    double drained_seconds; /* when NCCL's log last was */
} communicators;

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
    if (world->host_ranks == world->ranks)
        setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    for (size_t i = 0; i < sizeof SHARED_GPU_SETTINGS / sizeof *SHARED_GPU_SETTINGS; i++)
        setenv(SHARED_GPU_SETTINGS[i][0], SHARED_GPU_SETTINGS[i][1], 1);
}

static moe_status check_result(ncclResult_t result)
{
    if (result == ncclSuccess || result == ncclInProgress)
        return MOE_OK;
    const char *detail = ncclGetLastError(NULL);
    return MOE_FAIL("NCCL failed: %s%s%s; NCCL_DEBUG=WARN says more, a container needs a large /dev/shm, and "
                    "--transport mpi does without NCCL",
                    ncclGetErrorString(result), detail && *detail ? ": " : "", detail ? detail : "");
}

/* Waits for the call that gave `result` to do its work on the host. Only then is its kernel in the stream. */
static moe_status complete(const moe_world *world, ncclComm_t communicator, ncclResult_t result)
{
    MOE_TRY(check_result(result));
    for (double idle_seconds = 0, polled = moe_seconds();; moe_pause(idle_seconds)) {
        MOE_TRY(check_result(ncclCommGetAsyncError(communicator, &result)));
        if (result != ncclInProgress)
            return check_result(result);
        sched_yield(); /* NCCL starts a thread for the call, which may be waiting for this very core */
        moe_count_idle_time(&idle_seconds, &polled);
        if (idle_seconds > world->timeout_seconds)
            return MOE_FAIL("rank %d " MOE_TIMED_OUT
                            " after %g s in NCCL; if a rank is only slow, raise --timeout, "
                            "and if NCCL hangs, set NCCL_P2P_DISABLE=1 or use --transport mpi",
                            world->rank, world->timeout_seconds);
    }
}

/* NCCL connects a pair when a communicator is made, or at their first message. */
static moe_status note_routes(moe_transport *transport, moe_team team, moe_status status)
{
    communicators *all = transport->state;
    if (status != MOE_OK)
        return status; /* the abort that follows passes the log's warnings on */
    if (!transport->is_warm) {
        moe_route_log_read(transport->world, team, transport->routes_to);
    } else if (moe_seconds() > all->drained_seconds + DRAIN_EVERY_SECONDS) {
        moe_route_log_drain(false);
        all->drained_seconds = moe_seconds();
    }
    return status;
}

static moe_status connect_team(moe_world *world, moe_team team, ncclComm_t *communicator)
{
    const int index = moe_team_index(world, team);
    ncclUniqueId id = {0};
    MOE_TRY(moe_world_agree(world, index == 0 ? check_result(ncclGetUniqueId(&id)) : MOE_OK));
    MOE_TRY(moe_world_broadcast(world, team, 0, &id, sizeof id));

    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    const int output = moe_route_log_mute_output();
    ncclResult_t result =
        ncclCommInitRankConfig(communicator, moe_team_size(world, team), id, index, &config);
    moe_route_log_restore_output(output);
    return moe_world_agree(world, complete(world, *communicator, result));
}

static moe_status open_nccl(moe_transport *transport)
{
    moe_world *world = transport->world;
    communicators *all = transport->state = calloc(1, sizeof *all);
    if (!all)
        return MOE_FAIL("out of host memory");
    if (transport->shares_gpu)
        allow_shared_gpu(world);
    moe_route_log_capture();
    for (moe_team team = 0; team < MOE_TEAMS; team++) {
        const int members = moe_team_size(world, team);
        if (team == MOE_TEAM_ALL || (members > 1 && members < world->ranks))
            MOE_TRY(note_routes(transport, team, connect_team(world, team, &all->of_team[team])));
    }
    return MOE_OK;
}

static void *abort_communicator(void *communicator)
{
    int gpu = 0;
    if (ncclCommCuDevice(communicator, &gpu) == ncclSuccess)
        cudaSetDevice(gpu);
    ncclCommAbort(communicator);
    return NULL;
}

/* An abort frees memory, which waits for every kernel on the GPU, another communicator's stuck one included.
 * So all are aborted at once, each by a thread; and one that hangs all the same is left behind. */
static void abort_nccl(moe_transport *transport)
{
    communicators *all = transport->state;
    pthread_t threads[MOE_TEAMS];
    int count = 0;
    moe_route_log_drain(true);
    for (int team = 0; all && team < MOE_TEAMS; team++) {
        if (all->of_team[team] &&
            pthread_create(&threads[count], NULL, abort_communicator, all->of_team[team]) == 0)
            count++;
        all->of_team[team] = NULL;
    }
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += ABORT_PATIENCE_SECONDS;
    for (int i = 0; i < count; i++)
        if (pthread_timedjoin_np(threads[i], NULL, &deadline) != 0)
            pthread_detach(threads[i]);
}

static void close_nccl(moe_transport *transport)
{
    communicators *all = transport->state;
    for (int team = 0; all && team < MOE_TEAMS; team++) {
        ncclComm_t communicator = all->of_team[team];
        if (!communicator)
            continue;
        if (complete(transport->world, communicator, ncclCommFinalize(communicator)) != MOE_OK)
            break;
        ncclCommDestroy(communicator);
        all->of_team[team] = NULL;
    }
    moe_route_log_drain(false);
    abort_nccl(transport); /* whichever did not close in good order */
    free(all);
}

static moe_status check_nccl(moe_transport *transport)
{
    const communicators *all = transport->state;
    for (int team = 0; team < MOE_TEAMS; team++) {
        ncclResult_t result = ncclSuccess;
        if (all->of_team[team])
            MOE_TRY(check_result(ncclCommGetAsyncError(all->of_team[team], &result)));
        MOE_TRY(check_result(result));
    }
    return MOE_OK;
}

static ncclComm_t communicator_of(const moe_transport *transport, moe_team team)
{
    const communicators *all = transport->state;
    return all
        ->of_team[moe_team_size(transport->world, team) == transport->world->ranks ? MOE_TEAM_ALL : team];
}

static moe_status add_messages(const moe_all_to_all *transfer, ncclComm_t communicator, cudaStream_t stream)
{
    for (int i = 0; i < transfer->receive_count; i++) {
        const moe_message *in = &transfer->receives[i];
        if (in->bytes > 0)
            MOE_TRY(check_result(ncclRecv(in->data, in->bytes, ncclUint8, in->place, communicator, stream)));
    }
    for (int i = 0; i < transfer->send_count; i++) {
        const moe_message *out = &transfer->sends[i];
        if (out->bytes > 0)
            MOE_TRY(
                check_result(ncclSend(out->data, out->bytes, ncclUint8, out->place, communicator, stream)));
    }
    return MOE_OK;
}

static moe_status all_to_all(moe_transport *transport, const moe_all_to_all *transfer)
{
    ncclComm_t communicator = communicator_of(transport, MOE_TEAM_GROUP);
    MOE_TRY(check_result(ncclGroupStart()));
    moe_status added = add_messages(transfer, communicator, transport->device->streams[MOE_STREAM_EXCHANGE]);
    ncclResult_t result = ncclGroupEnd();
    MOE_TRY(added);
    return note_routes(transport, MOE_TEAM_GROUP, complete(transport->world, communicator, result));
}

static moe_status sum(moe_transport *transport, moe_team team, float *values, size_t count)
{
    ncclComm_t communicator = communicator_of(transport, team);
    cudaStream_t stream = transport->device->streams[MOE_STREAM_EXCHANGE];
    const ncclResult_t result =
        ncclAllReduce(values, values, count, ncclFloat, ncclSum, communicator, stream);
    return note_routes(transport, team, complete(transport->world, communicator, result));
}

const moe_transport_ops moe_nccl_transport = {
    .name = "nccl",
    .open = open_nccl,
    .close = close_nccl,
    .all_to_all = all_to_all,
    .sum = sum,
    .check = check_nccl,
    .abort = abort_nccl,
};

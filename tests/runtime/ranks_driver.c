/* `ranks_driver TRANSPORT TASK...`, under mpirun, for test_ranks.py. A task is a group size, on which to run
 * the cases of the world, the exchange and the timeline; or STAGESxSIZE, which has the channels' cases in
 * place of the last, and its ranks out of order; or "huge" or "overlap"; or a fault: "stuck", "stuck-behind"
 * (compute), "stuck-ahead" (the host goes on to wait for a message), "stuck-device", "stuck-in-call" (which
 * blocks, as one to NCCL may), "abandoned" (and closed while it runs) or "mismatch". In "stages-patient",
 * "stages-stuck" and "stages-stuck-device", each rank is a stage. Rank 0 prints a line for each case.
 *
 * Beside nccl and mpi, some transports take the CPU down the paths that otherwise only GPUs take: "staged"
 * goes through the stage in host memory, "queued" claims to run on by itself, and "corrupt" delivers nothing.
 * The transport "scripted" has the one task "times". */
#include "runtime/ranks/watchdog.h"
#include "tests/runtime/rig.h"

#include <ctype.h>
#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* What each of the CPU's streams is. An event that is set in a stalled one is never reached. */
static bool is_stalled[MOE_STREAMS];

static moe_status set_stalling_event(moe_event *event, void *stream)
{
    *(double *)event = *(bool *)stream ? INFINITY : moe_seconds();
    return MOE_OK;
}

static moe_status hold_for_stalling_event(moe_event *event, void *stream)
{
    *(bool *)stream |= isinf(*(double *)event) != 0;
    return MOE_OK;
}

static moe_status test_stalling_event(moe_event *event, bool *reached)
{
    *reached = isfinite(*(double *)event);
    return MOE_OK;
}

static moe_status find_no_fault(moe_transport *transport)
{
    (void)transport;
    return MOE_OK;
}

static void end_stall(moe_transport *transport)
{
    (void)transport;
    memset(is_stalled, 0, sizeof is_stalled);
}

static moe_status deliver_nothing(moe_transport *transport, moe_team team, const moe_all_to_all *transfer)
{
    (void)transport, (void)team, (void)transfer;
    return MOE_OK;
}

static moe_status pass_nothing(moe_transport *transport, moe_channel channel, void *data, size_t bytes)
{
    (void)transport, (void)channel, (void)data, (void)bytes;
    return MOE_OK;
}

/* As with NCCL, a transfer whose peer never comes starts well, and the stream then stands still. */
static moe_status queue_transfer(moe_transport *transport, moe_team team, const moe_all_to_all *transfer)
{
    is_stalled[MOE_STREAM_EXCHANGE] = transfer->label.layer == 3;
    return is_stalled[MOE_STREAM_EXCHANGE] ? MOE_OK : moe_mpi_transport.all_to_all(transport, team, transfer);
}

static moe_status queue_between_stages(moe_transport *transport, moe_channel channel, void *data,
                                       size_t bytes)
{
    is_stalled[moe_channel_stream(channel)] = transport->is_warm;
    return transport->is_warm ? MOE_OK : moe_mpi_transport.between_stages(transport, channel, data, bytes);
}

static moe_status open_exchange(test_rig *rig, const char *name)
{
    if (strcmp(name, "nccl") == 0 || strcmp(name, "mpi") == 0)
        return moe_exchange_open(rig->world, rig->device, rig->timeline,
                                 name[0] == 'n' ? MOE_TRANSPORT_NCCL : MOE_TRANSPORT_MPI, &rig->exchange);
    static moe_transport_ops transport;
    static moe_device_ops device;
    transport = strcmp(name, "staged") == 0 ? moe_staged_transport : moe_mpi_transport;
    if (strcmp(name, "corrupt") == 0) {
        transport.all_to_all = deliver_nothing;
        transport.between_stages = pass_nothing;
    }
    if (strcmp(name, "queued") == 0) {
        transport.blocks_host = false;
        transport.all_to_all = queue_transfer;
        transport.between_stages = queue_between_stages;
        transport.check = find_no_fault;
        transport.abort = end_stall;
    }
    if (rig->device->kind == MOE_DEVICE_CPU) {
        device = moe_cpu_device;
        device.test_event = test_stalling_event;
        device.set_event = set_stalling_event;
        device.hold_for_event = hold_for_stalling_event;
        rig->device->ops = &device;
        for (moe_stream stream = 0; stream < MOE_STREAMS; stream++)
            rig->device->streams[stream] = &is_stalled[stream];
    }
    return moe_exchange_open_transport(rig->world, rig->device, rig->timeline, &transport, &rig->exchange);
}

static moe_status run_cases(test_rig *rig, const char *task, const rig_case *cases)
{
    for (; cases->name; cases++) {
        if (cases->run(rig) != MOE_OK)
            return MOE_FAIL("%s: %s", cases->name, moe_error_message());
        moe_status verdict = rig_verdict();
        if (verdict != MOE_OK)
            moe_set_error("on rank %d, %s", rig->world->rank, moe_error_message());
        verdict = moe_world_agree(rig->world, verdict);
        if (rig->world->rank == 0)
            printf("%s/%s: %s\n", task, cases->name, verdict == MOE_OK ? "ok" : moe_error_message());
        fflush(stdout);
    }
    return MOE_OK;
}

/* Rank 0 expects a message that rank 1 does not send, or sends too short. */
static moe_status provoke(test_rig *rig, const char *fault)
{
    const bool is_stuck = strcmp(fault, "mismatch") != 0, is_abandoned = strcmp(fault, "abandoned") == 0;
    const bool receives = rig->world->rank == 0;
    if (receives && is_stuck && !is_abandoned) /* only now, so that nothing but the fault can time out */
        rig->world->timeout.waiting_seconds = rig->device->kind == MOE_DEVICE_CPU ? 0.2 : 2;
    else
        rig->world->timeout.waiting_seconds = 600;
    const moe_message message = {receives, rig->memory, receives ? 64 : 32};
    const moe_all_to_all transfer = {{"dispatch", 0, 3}, &message, &message, !receives, receives};
    moe_ticket ticket = 0;
    if (receives || !is_stuck) {
        is_stalled[MOE_STREAM_COMPUTE] = strcmp(fault, "stuck-device") == 0;
        moe_world_reach(rig->world, 7, "beginning");
        MOE_TRY(moe_exchange_start(rig->exchange, &transfer, &ticket));
        moe_world_reach(rig->world, 8, "beginning");
        if (strcmp(fault, "stuck-ahead") == 0 && moe_world_receive(rig->world, 1, &ticket, 1) != MOE_OK)
            return MOE_FAIL("%s: %s", moe_name_position(rig->world->position).text, moe_error_message());
        if (is_abandoned || strcmp(fault, "stuck-behind") == 0)
            moe_nap(0.05);
        if (is_abandoned) /* an error of this rank's own */
            return moe_exchange_start(
                rig->exchange, &(moe_all_to_all){{"combine", 0, 3}, &(moe_message){0}, NULL, 1, 0}, &ticket);
        MOE_TRY(moe_exchange_finish(rig->exchange, ticket));
        MOE_TRY(moe_device_finish(rig->device));
    }
    return moe_world_barrier(rig->world);
}

/* The last stage hangs, and the others wait for gradients. With `has_hung_device`, the first one's device
 * hangs once it has posted its receive. It gives up a little before the rest. */
static moe_status provoke_in_stages(test_rig *rig, bool has_hung_device)
{
    moe_world *world = rig->world;
    MOE_TRY(moe_world_barrier(world));
    while (world->stage == world->mesh.stages - 1)
        pause();
    world->timeout.waiting_seconds =
        (rig->device->kind == MOE_DEVICE_CPU ? 0.6 : 4) * (world->rank ? 1.5 : 1);
    moe_world_reach(world, 7, "beginning");
    moe_ticket ticket = 0;
    MOE_TRY(moe_exchange_start_between_stages(rig->exchange, MOE_FROM_NEXT, (moe_label){"gradients", 0, 3},
                                              rig->memory, 64, &ticket));
    is_stalled[MOE_STREAM_COMPUTE] = has_hung_device && world->rank == 0;
    moe_world_reach(world, 8, "beginning");
    return moe_exchange_finish_between_stages(rig->exchange, MOE_FROM_NEXT, ticket);
}

static void end_call(void *is_over)
{
    *(atomic_bool *)is_over = true;
}

/* All ranks but the last are held in a call that only an interruption ends. */
static moe_status block_in_call(moe_world *world)
{
    while (world->rank == world->ranks - 1)
        pause();
    atomic_bool is_over = false;
    world->timeout.waiting_seconds = 1.5;
    MOE_TRY(moe_watchdog_start(world, NULL));
    moe_watchdog_enter_call(world, end_call, &is_over);
    while (!is_over)
        usleep(1000);
    return moe_watchdog_leave_call(world);
}

static moe_status run_scripted_cases(test_rig *rig)
{
    static moe_transport_ops transport;
    rig_script_clocks(rig->device);
    const moe_mesh pairs = moe_mesh_in_order(rig->world->ranks, 1, 2);
    MOE_TRY(moe_world_arrange(rig->world, &pairs));
    for (int blocks_host = 0; blocks_host < 2; blocks_host++) {
        moe_exchange_close(rig->exchange);
        transport = rig_scripted_transport(blocks_host);
        MOE_TRY(
            moe_exchange_open_transport(rig->world, rig->device, rig->timeline, &transport, &rig->exchange));
        MOE_TRY(run_cases(rig, "times", blocks_host ? thread_cases : stream_cases));
    }
    return MOE_OK;
}

static moe_mesh mesh_of(const char *task, int ranks)
{
    if (strncmp(task, "stages-", strlen("stages-")) == 0)
        return moe_mesh_in_order(ranks, ranks, 1);
    char *rest = NULL;
    const int first = (int)strtol(task, &rest, 10);
    if (*rest != 'x')
        return moe_mesh_in_order(ranks, 1, first > 0 ? first : ranks);
    moe_mesh mesh = moe_mesh_in_order(ranks, first, (int)strtol(rest + 1, NULL, 10));
    for (int at = 1; at < ranks; at++)
        mesh.order[at] = (uint8_t)(ranks - at);
    return mesh;
}

static moe_status run_task(test_rig *rig, const char *transport, const char *task)
{
    if (strcmp(transport, "scripted") == 0)
        return run_scripted_cases(rig);
    const moe_mesh mesh = mesh_of(task, rig->world->ranks);
    MOE_TRY(moe_world_arrange(rig->world, &mesh));
    MOE_TRY(open_exchange(rig, transport));
    if (strcmp(task, "huge") == 0)
        return run_cases(rig, task, huge_cases);
    if (strcmp(task, "overlap") == 0)
        return run_cases(rig, task, overlap_cases);
    if (strcmp(task, "stuck-in-call") == 0)
        return block_in_call(rig->world);
    if (strcmp(task, "stages-patient") == 0)
        return run_cases(rig, task, patience_cases);
    if (strncmp(task, "stages-stuck", strlen("stages-stuck")) == 0)
        return provoke_in_stages(rig, strstr(task, "device") != NULL);
    if (!isdigit(*task))
        return provoke(rig, task);

    const bool should_share = rig->device->kind == MOE_DEVICE_CUDA && rig->world->ranks > moe_gpu_count(NULL);
    if (moe_exchange_shares_gpu(rig->exchange) != should_share)
        return MOE_FAIL("the exchange is wrong about whether ranks share a GPU");
    MOE_TRY(run_cases(rig, task, world_cases));
    MOE_TRY(run_cases(rig, task, exchange_cases));
    MOE_TRY(run_cases(rig, task, shard_cases));
    return run_cases(rig, task, mesh.stages > 1 ? channel_cases : timeline_cases);
}

static moe_status run_tasks(test_rig *rig, char **words)
{
    MOE_TRY(moe_world_open(120, &rig->world));
    MOE_TRY(rig_open_device(rig->world->host_rank, &rig->device));
    MOE_TRY(moe_timeline_create(rig->world, rig->device, &rig->timeline));
    MOE_TRY(moe_device_allocate(rig->device, RIG_BYTES, (void **)&rig->memory));
    MOE_TRY(moe_device_allocate_host(rig->device, RIG_BYTES, (void **)&rig->host));
    for (char **task = words + 1; *task; task++) {
        moe_status status = run_task(rig, words[0], *task);
        if (status != MOE_OK) {
            printf("rank %d failed: %s\n", rig->world->rank, moe_error_message());
            fflush(stdout);
        }
        moe_exchange_close(rig->exchange);
        rig->exchange = NULL;
        MOE_TRY(status);
    }
    return MOE_OK;
}

int main(int argc, char **argv)
{
    test_rig rig = {0};
    moe_status status =
        argc > 2 ? run_tasks(&rig, argv + 1) : MOE_REFUSE("usage: ranks_driver TRANSPORT TASK...");
    moe_timeline_destroy(rig.timeline);
    moe_device_free_host(rig.device, rig.host);
    moe_device_close(rig.device);
    if (status != MOE_OK) {
        printf("closed after: %s\n", moe_error_message());
        moe_world_abort(rig.world, status);
    }
    moe_world_close(rig.world);
    return 0;
}

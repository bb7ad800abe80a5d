#include "tests/speed/links/peers.h"

#include "experiments/support/memory.h"
#include "kernels/random.h"
#include "runtime/exchange/backends.h"
#include "runtime/pause.h"
#include "runtime/ranks/messages.h"
#include "runtime/thread.h"
#include "tests/speed/links/ports.h"

#include <dlfcn.h>
#include <sched.h>
#include <string.h>
#include <sys/param.h>

#pragma GCC diagnostic ignored "-Wmissing-prototypes"

enum { STAGE_BYTES = 1 << 24, RING = 64 /* above what the exchange queues in a channel */ };

typedef struct {
    size_t sent, received;
    size_t choices; /* that are to be mirrored */
} passage;

/* In host memory that a GPU reaches. Both count a channel's transfers. */
typedef struct {
    _Atomic uint32_t reached, released;
} gate;

typedef struct {
    char *stage;
    gate *gate;
    moe_event *event;
    passage ring[RING];
    _Atomic uint32_t queued;
    uint32_t begun;
    peers_bytes bytes;
} peer_channel;

/* The driver's cuStreamWriteValue32 and cuStreamWaitValue32, which occupy no multiprocessor. */
typedef int (*stream_value_call)(void *stream, _Atomic uint32_t *counter, uint32_t value, unsigned flags);

static struct {
    peers_shape shape;
    moe_device *device;
    slow_ports *ports;
    peer_channel channels[MOE_CHANNELS];
    moe_choice *choices; /* on the host */
    char *dropped;       /* on the device */
    stream_value_call write_value, wait_value;
    pthread_t pacer;
    atomic_bool is_pacing;
} peers;

/* The link. */

static port_lane lane_of(moe_channel channel, bool is_send)
{
    return (port_lane){!is_send, is_send, (int)channel};
}

static void begin_passage(moe_channel which)
{
    peer_channel *channel = &peers.channels[which];
    const passage *next = &channel->ring[channel->begun++ % RING];
    const double now = moe_seconds();
    for (int is_send = 0; is_send < 2; is_send++) {
        ports_receive(peers.ports, lane_of(which, is_send), now);
        ports_send(peers.ports, lane_of(which, is_send), (double)(is_send ? next->sent : next->received),
                   now);
    }
    for (moe_choice *choice = peers.choices; choice < peers.choices + next->choices; choice++)
        if (choice->expert >= 0)
            choice->expert = (choice->expert + peers.shape.experts / 2) % peers.shape.experts;
}

static bool has_passed(moe_channel which)
{
    const int64_t message = (int64_t)peers.channels[which].begun - 1;
    const double now = moe_seconds();
    return ports_has_left(peers.ports, lane_of(which, true), message, now) &&
           ports_has_arrived(peers.ports, lane_of(which, false), message, now);
}

/* It never calls CUDA, so nothing that waits for a held stream can keep it from releasing that. */
static void *pace_streams(void *unused)
{
    while (peers.is_pacing) {
        for (moe_channel which = 0; which < MOE_CHANNELS; which++) {
            peer_channel *channel = &peers.channels[which];
            if (channel->gate->released < channel->begun && has_passed(which))
                channel->gate->released = channel->begun;
            else if (channel->begun < MIN(channel->gate->reached, channel->queued))
                begin_passage(which);
        }
        sched_yield();
    }
    return unused;
}

static moe_status queue_at_gate(stream_value_call call, moe_channel which, _Atomic uint32_t *counter)
{
    const int error =
        call(peers.device->streams[moe_channel_stream(which)], counter, peers.channels[which].queued, 0);
    return error ? MOE_FAIL("CUDA's driver gave error %d for a stream's write or wait", error) : MOE_OK;
}

static moe_status await_stream(moe_channel which)
{
    moe_event *event = peers.channels[which].event;
    MOE_TRY(moe_event_set(peers.device, event, moe_channel_stream(which)));
    for (bool reached = false;; sched_yield()) {
        MOE_TRY(moe_event_test(peers.device, event, &reached));
        if (reached)
            return MOE_OK;
    }
}

/* The link's time starts when the channel's stream gets here. */
static moe_status enter_link(moe_channel which, passage next)
{
    peer_channel *channel = &peers.channels[which];
    channel->ring[channel->queued % RING] = next;
    channel->queued++;
    channel->bytes.sent += (double)next.sent;
    channel->bytes.received += (double)next.received;
    if (!peers.shape.blocks_host)
        return queue_at_gate(peers.write_value, which, &channel->gate->reached);
    MOE_TRY(await_stream(which));
    begin_passage(which);
    return MOE_OK;
}

static moe_status leave_link(moe_channel which)
{
    if (!peers.shape.blocks_host)
        return queue_at_gate(peers.wait_value, which, &peers.channels[which].gate->released);
    while (!has_passed(which))
        moe_pause(0);
    return await_stream(which);
}

/* The transport. */

static moe_status copy(moe_channel which, void *to, const void *from, size_t bytes)
{
    return moe_device_copy(peers.device, moe_channel_stream(which), to, from, bytes);
}

/* Out to the channel's stage on the host, and in from there. Either end may be NULL. */
static moe_status pass_through_host(moe_channel which, const char *from, char *to, size_t bytes)
{
    char *stage = peers.channels[which].stage;
    for (size_t done = 0; done < bytes; done += STAGE_BYTES) {
        const size_t part = MIN(bytes - done, STAGE_BYTES);
        if (from)
            MOE_TRY(copy(which, stage, from + done, part));
        if (to)
            MOE_TRY(copy(which, to == peers.dropped ? to : to + done, stage, part));
    }
    return MOE_OK;
}

static size_t count_bytes(const moe_message *messages, int count)
{
    size_t bytes = 0;
    for (int i = 0; i < count; i++)
        bytes += messages[i].bytes;
    return bytes;
}

static moe_status send_and_drop(const void *from, size_t sent, size_t received)
{
    MOE_TRY(enter_link(MOE_CHANNEL_TEAMS, (passage){sent, received, 0}));
    MOE_TRY(pass_through_host(MOE_CHANNEL_TEAMS, from, NULL, sent));
    MOE_TRY(pass_through_host(MOE_CHANNEL_TEAMS, NULL, peers.dropped, received));
    return leave_link(MOE_CHANNEL_TEAMS);
}

/* A dispatch's last message is the choices. They reach the host before the link's time starts, are mirrored
 * there, and return after its end. */
static moe_status mirror_tokens(const moe_all_to_all *transfer)
{
    const moe_channel teams = MOE_CHANNEL_TEAMS;
    const size_t bytes = count_bytes(transfer->sends, transfer->send_count);
    const bool has_choices = transfer->label.kind == MOE_PHASE_DISPATCH && bytes > 0;
    const int plain = transfer->send_count - has_choices;
    const size_t choice_bytes = has_choices ? transfer->sends[plain].bytes : 0;
    if (transfer->receive_count != transfer->send_count ||
        count_bytes(transfer->receives, transfer->receive_count) != bytes || choice_bytes > STAGE_BYTES)
        return MOE_FAIL("the %s cannot be mirrored", transfer->label.name);
    if (has_choices)
        MOE_TRY(copy(teams, peers.choices, transfer->sends[plain].data, choice_bytes));
    MOE_TRY(enter_link(teams, (passage){bytes, bytes, choice_bytes / sizeof(moe_choice)}));
    for (int i = 0; i < plain; i++)
        MOE_TRY(pass_through_host(teams, transfer->sends[i].data, transfer->receives[i].data,
                                  transfer->sends[i].bytes));
    MOE_TRY(leave_link(teams));
    peers.channels[teams].bytes.tokens += (double)bytes;
    if (!has_choices)
        return MOE_OK;
    MOE_TRY(copy(teams, transfer->receives[plain].data, peers.choices, choice_bytes));
    return peers.shape.blocks_host ? await_stream(teams) : MOE_OK;
}

static moe_status all_to_all(moe_transport *transport, moe_team team, const moe_all_to_all *transfer)
{
    (void)transport, (void)team;
    if (transfer->label.kind < MOE_PHASES)
        return mirror_tokens(transfer);
    if (transfer->send_count != 1)
        return MOE_FAIL("the %s is not in a pair", transfer->label.name);
    return send_and_drop(transfer->sends->data, transfer->sends->bytes,
                         count_bytes(transfer->receives, transfer->receive_count));
}

static moe_status sum(moe_transport *transport, moe_team team, float *values, size_t count)
{
    (void)transport, (void)team;
    return send_and_drop(values, count * sizeof(float), count * sizeof(float));
}

static moe_status reduce_scatter(moe_transport *transport, moe_team team, float *values, const size_t *starts)
{
    if (moe_team_size(transport->world, team) != 2)
        return MOE_FAIL("gradients are summed outside a pair");
    const int me = moe_team_index(transport->world, team), peer = 1 - me;
    return send_and_drop(values + starts[peer], (starts[peer + 1] - starts[peer]) * sizeof(float),
                         (starts[me + 1] - starts[me]) * sizeof(float));
}

static moe_status between_stages(moe_transport *transport, moe_channel channel, void *data, size_t bytes)
{
    (void)transport;
    const bool is_send = moe_channel_sends(channel);
    MOE_TRY(enter_link(channel, (passage){is_send ? bytes : 0, is_send ? 0 : bytes, 0}));
    MOE_TRY(pass_through_host(channel, is_send ? data : NULL, is_send ? NULL : data, bytes));
    return leave_link(channel);
}

/* A GPU's reals are the upper halves of floats. */
static void fill_with_noise(char *stage, float scale)
{
    const size_t real_bytes = peers.device->kind == MOE_DEVICE_CPU ? sizeof(float) : sizeof(uint16_t);
    for (size_t at = 0; at < STAGE_BYTES; at += real_bytes) {
        const float value = scale * ((float)(moe_random(0, at) % 2001) / 1000 - 1);
        memcpy(stage + at, (const char *)&value + sizeof value - real_bytes, real_bytes);
    }
}

/* The CPU's streams run at once. So these hide nothing, and only let the pacer be tried without a GPU. */
static int write_now(void *stream, _Atomic uint32_t *counter, uint32_t value, unsigned flags)
{
    (void)stream, (void)flags;
    *counter = value;
    return 0;
}

static int wait_now(void *stream, _Atomic uint32_t *counter, uint32_t value, unsigned flags)
{
    (void)stream, (void)flags;
    while (*counter < value)
        sched_yield();
    return 0;
}

static moe_status start_pacer(void)
{
    peers.write_value = write_now;
    peers.wait_value = wait_now;
    if (peers.device->kind != MOE_DEVICE_CPU) {
        void *driver = dlopen("libcuda.so.1", RTLD_NOW);
        peers.write_value = driver ? (stream_value_call)dlsym(driver, "cuStreamWriteValue32_v2") : NULL;
        peers.wait_value = driver ? (stream_value_call)dlsym(driver, "cuStreamWaitValue32_v2") : NULL;
    }
    if (!peers.write_value || !peers.wait_value)
        return MOE_FAIL("CUDA's driver cannot hold a stream; that needs CUDA 11.7");
    peers.is_pacing = true;
    if (moe_thread_start(&peers.pacer, pace_streams, NULL) == 0)
        return MOE_OK;
    peers.is_pacing = false;
    return MOE_FAIL("cannot start the thread that paces the streams");
}

static moe_status open_transport(moe_transport *transport)
{
    moe_device *device = peers.device = transport->device;
    for (peer_channel *channel = peers.channels; channel < peers.channels + MOE_CHANNELS; channel++) {
        MOE_TRY(moe_device_allocate_host(device, STAGE_BYTES, (void **)&channel->stage));
        MOE_TRY(moe_device_allocate_host(device, sizeof(gate), (void **)&channel->gate));
        MOE_TRY(moe_event_create(device, &channel->event));
        channel->gate->reached = channel->gate->released = 0;
    }
    fill_with_noise(peers.channels[MOE_FROM_PREVIOUS].stage, 1);
    fill_with_noise(peers.channels[MOE_FROM_NEXT].stage, 1e-6F);
    MOE_TRY(moe_device_allocate_host(device, STAGE_BYTES, (void **)&peers.choices));
    MOE_TRY(moe_device_allocate(device, STAGE_BYTES, (void **)&peers.dropped));
    return peers.shape.blocks_host ? MOE_OK : start_pacer();
}

/* The memory goes with the process. */
static void close_transport(moe_transport *transport)
{
    (void)transport;
    if (atomic_exchange(&peers.is_pacing, false))
        pthread_join(peers.pacer, NULL);
}

static moe_status check(moe_transport *transport)
{
    (void)transport;
    return MOE_OK;
}

const moe_transport_ops *__wrap_moe_find_transport(moe_transport_kind kind, moe_device_kind device)
{
    (void)kind, (void)device;
    static moe_transport_ops ops = {.name = "stand-in",
                                    .open = open_transport,
                                    .close = close_transport,
                                    .all_to_all = all_to_all,
                                    .sum = sum,
                                    .reduce_scatter = reduce_scatter,
                                    .between_stages = between_stages,
                                    .check = check};
    ops.blocks_host = peers.shape.blocks_host;
    return &ops;
}

/* The world. */

/* [piece, destination] in a pair. */
static void mirror_counts(moe_traffic *counts, size_t bytes)
{
    for (moe_traffic *pair = counts; pair < counts + bytes / sizeof *counts; pair += 2) {
        const moe_traffic first = pair[0];
        pair[0] = pair[1];
        pair[1] = first;
    }
}

/* A peer answers with what it is told, or else with zeros. */
moe_status __wrap_moe_move_messages(moe_world *world, moe_topic topic, const moe_host_message *messages,
                                    int count)
{
    const bool is_plan = topic == MOE_TOPIC_GATHER &&
                         strcmp(world->position->phase, moe_transfer_label(MOE_PHASE_PLAN, -1).name) == 0;
    for (const moe_host_message *in = messages; in < messages + count; in++) {
        if (in->is_send)
            continue;
        memset(in->data, 0, in->bytes);
        for (const moe_host_message *out = messages; out < messages + count; out++)
            if (out->is_send && out->rank == in->rank && out->bytes == in->bytes)
                memcpy(in->data, out->data, in->bytes);
        if (is_plan)
            mirror_counts(in->data, in->bytes);
    }
    return MOE_OK;
}

/* Nobody would send the sums that this checks, or hear the words of liveness.c. */
moe_status __wrap_moe_exchange_warm_up(void)
{
    return MOE_OK;
}

int __wrap_MPI_Isend(void)
{
    return MPI_ERR_OTHER;
}

int __wrap_MPI_Iprobe(void)
{
    return MPI_ERR_OTHER;
}

moe_status peers_open_world(const peers_shape *shape, moe_world **world)
{
    static const double TIMEOUT_SECONDS = 30;
    peers.shape = *shape;
    peers.ports = moe_allocate(1, sizeof *peers.ports);
    ports_open(peers.ports, 1, 0);
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0); /* as in a rank that was launched */
    MOE_TRY(moe_world_open(TIMEOUT_SECONDS, world));
    (*world)->rank = (*world)->host_rank = shape->rank;
    (*world)->ranks = (*world)->host_ranks = shape->mesh.ranks;
    return moe_world_arrange(*world, &shape->mesh);
}

void peers_set_link(double bytes_per_second, double latency_seconds)
{
    peers.ports->bytes_per_second = bytes_per_second;
    peers.ports->latency_seconds = latency_seconds;
}

peers_bytes peers_take_bytes(void)
{
    peers_bytes all = {0};
    for (peer_channel *channel = peers.channels; channel < peers.channels + MOE_CHANNELS; channel++) {
        all.sent += channel->bytes.sent;
        all.received += channel->bytes.received;
        all.tokens += channel->bytes.tokens;
        channel->bytes = (peers_bytes){0};
    }
    return all;
}

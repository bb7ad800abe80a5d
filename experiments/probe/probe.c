/* Each rank's send buffer holds a pattern that any other can work out. Receivers are poisoned before every
 * transfer, and each sends from a new offset, so neither a missing message nor a stale one can pass. */
#include "experiments/probe/probe.h"

#include <string.h>
#include <sys/param.h>

enum {
    STAGE_VALUES = 1 << 20,
    SLOT_VALUES = 64, /* messages start 256 bytes apart, as NCCL is slower on unaligned ones */
    SHIFTS = 16,
    SMALL_VALUES = 4,
    SPARE_VALUES = (MOE_MAX_RANKS + SHIFTS + MOE_PROBE_MOST_TRIPS) * SLOT_VALUES,
    RANK_STEP = 1031,
};

static const moe_label ALL_TO_ALL = {.name = "all-to-all", .kind = -1, .layer = -1};
static const moe_label ALL_REDUCE = {.name = "all-reduce", .kind = -1, .layer = -1};

/* The sum of the patterns of `ranks` ranks, whose numbers add up to `rank_sum`, from index `first` on. */
typedef struct {
    size_t first;
    int ranks, rank_sum;
} pattern;

/* Whole numbers under 2^18 for one rank, so that floats hold the sum of 64 exactly. */
static inline float pattern_value(pattern of, size_t index)
{
    const int32_t scrambled = (int32_t)((uint32_t)(of.first + index) * 2654435761U >> 15);
    return (float)(of.ranks * scrambled + of.rank_sum * RANK_STEP);
}

static moe_status write_pattern(moe_probe *probe, size_t values)
{
    moe_device *device = probe->rank->device;
    for (size_t first = 0; first < values; first += STAGE_VALUES) {
        const size_t count = MIN(values - first, STAGE_VALUES);
        const pattern own = {first, 1, probe->rank->world->rank};
#pragma omp simd
        for (size_t i = 0; i < count; i++)
            probe->stage[i] = pattern_value(own, i);
        MOE_TRY(moe_device_copy(device, MOE_STREAM_COMPUTE, probe->sent + first, probe->stage,
                                count * sizeof(float)));
        MOE_TRY(moe_device_finish(device));
    }
    return MOE_OK;
}

/* `source` is a rank, or -1 for a sum. */
static moe_status check_values(moe_probe *probe, const float *received, size_t values, pattern expected,
                               int source)
{
    moe_device *device = probe->rank->device;
    int64_t wrong = 0;
    for (size_t first = 0; first < values; first += STAGE_VALUES) {
        const size_t count = MIN(values - first, STAGE_VALUES);
        MOE_TRY(moe_device_copy(device, MOE_STREAM_COMPUTE, probe->stage, received + first,
                                count * sizeof(float)));
        MOE_TRY(moe_device_finish_stream(device, MOE_STREAM_COMPUTE));
        const float *stage = probe->stage;
        int wrong_here = 0;
#pragma omp simd reduction(+ : wrong_here)
        for (size_t i = 0; i < count; i++)
            wrong_here += stage[i] != pattern_value(expected, first + i);
        wrong += wrong_here;
    }
    const int rank = probe->rank->world->rank;
    if (wrong > 0 && source < 0)
        return MOE_FAIL("a sum reached rank %d with " MOE_WRONG_BYTES ", in %lld of %zu values", rank,
                        (long long)wrong, values);
    if (wrong > 0)
        return MOE_FAIL("a message from rank %d reached rank %d with " MOE_WRONG_BYTES
                        ", in %lld of %zu values",
                        source, rank, (long long)wrong, values);
    return MOE_OK;
}

static moe_status check_room(moe_rank *rank, size_t bytes)
{
    size_t free_bytes = 0;
    MOE_TRY(moe_device_free_bytes(rank->device, &free_bytes));
    if (rank->device->kind == MOE_DEVICE_CPU || moe_exchange_shares_gpu(rank->exchange))
        free_bytes /= rank->world->host_ranks;
    if (bytes > free_bytes)
        return MOE_REFUSE("rank %d needs %.0f MB for its messages, but has %.0f MB; lower --max-bytes",
                          rank->world->rank, (double)bytes / 1e6, (double)free_bytes / 1e6);
    return MOE_OK;
}

static moe_status allocate(moe_probe *probe, size_t sent_values, size_t received_values)
{
    moe_device *device = probe->rank->device;
    MOE_TRY(moe_event_create(device, &probe->begun));
    MOE_TRY(moe_event_create(device, &probe->ended));
    MOE_TRY(moe_device_allocate_host(device, STAGE_VALUES * sizeof(float), (void **)&probe->stage));
    MOE_TRY(moe_device_allocate(device, sent_values * sizeof(float), (void **)&probe->sent));
    MOE_TRY(moe_device_allocate(device, received_values * sizeof(float), (void **)&probe->received));
    return write_pattern(probe, sent_values);
}

moe_status moe_probe_open(moe_probe *probe, moe_rank *rank, size_t send_bytes, size_t receive_bytes)
{
    *probe = (moe_probe){.rank = rank};
    const size_t sent_values = send_bytes / sizeof(float) + SPARE_VALUES;
    const size_t received_values = receive_bytes / sizeof(float) + SPARE_VALUES;
    MOE_TRY(moe_world_agree(rank->world, check_room(rank, (sent_values + received_values) * sizeof(float))));
    return moe_world_agree(rank->world, allocate(probe, sent_values, received_values));
}

void moe_probe_close(moe_probe *probe)
{
    moe_device *device = probe->rank->device;
    moe_device_free(device, probe->sent);
    moe_device_free(device, probe->received);
    moe_device_free_host(device, probe->stage);
    moe_event_destroy(device, probe->begun);
    moe_event_destroy(device, probe->ended);
}

static size_t shift_of(const moe_probe *probe)
{
    return (size_t)(probe->transfers % SHIFTS) * SLOT_VALUES;
}

static moe_status start_clock(moe_probe *probe)
{
    MOE_TRY(moe_device_finish(probe->rank->device));
    MOE_TRY(moe_world_barrier(probe->rank->world));
    return moe_event_set(probe->rank->device, probe->begun, MOE_STREAM_COMPUTE);
}

/* It ends in a meeting of all ranks, so that none checks its data while another's transfer is timed. */
static moe_status stop_clock(moe_probe *probe, moe_ticket ticket, double *seconds)
{
    moe_device *device = probe->rank->device;
    double begun = 0, ended = 0;
    MOE_TRY(moe_exchange_finish(probe->rank->exchange, ticket));
    MOE_TRY(moe_event_set(device, probe->ended, MOE_STREAM_COMPUTE));
    MOE_TRY(moe_event_wait(device, probe->ended));
    MOE_TRY(moe_event_seconds(device, probe->begun, &begun));
    MOE_TRY(moe_event_seconds(device, probe->ended, &ended));
    *seconds = ended - begun;
    return moe_world_max(probe->rank->world, MOE_TEAM_ALL, seconds, 1);
}

static moe_status conclude(moe_probe *probe, moe_status checked)
{
    probe->transfers++;
    if (probe->on_progress)
        probe->on_progress();
    return moe_world_agree(probe->rank->world, checked);
}

static size_t slot_values(int64_t bytes)
{
    return roundup((size_t)bytes / sizeof(float), (size_t)SLOT_VALUES);
}

/* Where in the source's buffer its message to `destination` starts. */
static size_t send_offset(const moe_probe *probe, const moe_pair_bytes *pairs, int source, int destination)
{
    size_t offset = shift_of(probe);
    for (int earlier = 0; earlier < destination; earlier++)
        offset += earlier == source ? 0 : slot_values(pairs->bytes[source][earlier]);
    return offset;
}

/* Keeps the rank's threads busy, and gives the most time that one lost. Counting the gaps in its clock, and
 * not its work, makes that independent of a core's speed. */
static double spin(double seconds)
{
    static const double GAP_SECONDS = 1e-6;
    const double end = moe_seconds() + seconds;
    double lost = 0;
#pragma omp parallel reduction(max : lost)
    {
        lost = 0;
        for (double last = moe_seconds(); last < end;) {
            const double now = moe_seconds();
            lost += now - last > GAP_SECONDS ? now - last : 0;
            last = now;
        }
    }
    return lost;
}

/* `*lost_seconds` is this rank's alone. */
static moe_status all_to_all(moe_probe *probe, const moe_pair_bytes *pairs, double busy_seconds,
                             double *seconds, double *lost_seconds)
{
    const moe_world *world = probe->rank->world;
    const int me = world->rank;
    moe_message sends[MOE_MAX_RANKS], receives[MOE_MAX_RANKS];
    int count = 0;
    size_t received_values = 0;
    for (int expert_rank = 0; expert_rank < world->mesh.expert_ranks; expert_rank++) {
        const int peer = moe_team_rank(world, MOE_TEAM_GROUP, expert_rank);
        if (peer == me)
            continue;
        sends[count] = (moe_message){expert_rank, probe->sent + send_offset(probe, pairs, me, peer),
                                     pairs->bytes[me][peer]};
        receives[count++] =
            (moe_message){expert_rank, probe->received + received_values, pairs->bytes[peer][me]};
        received_values += slot_values(pairs->bytes[peer][me]);
    }
    moe_ticket ticket = 0;
    MOE_TRY(moe_device_fill(probe->rank->device, probe->received, 0xff, received_values * sizeof(float)));
    MOE_TRY(start_clock(probe));
    MOE_TRY(moe_exchange_start(probe->rank->exchange,
                               &(moe_all_to_all){ALL_TO_ALL, sends, receives, count, count}, &ticket));
    *lost_seconds = busy_seconds > 0 ? spin(busy_seconds) : 0;
    MOE_TRY(stop_clock(probe, ticket, seconds));

    moe_status checked = MOE_OK;
    for (const moe_message *in = receives; in < receives + count && checked == MOE_OK; in++) {
        const int source = moe_team_rank(world, MOE_TEAM_GROUP, in->member);
        const pattern expected = {send_offset(probe, pairs, source, me), 1, source};
        checked = check_values(probe, in->data, in->bytes / sizeof(float), expected, source);
    }
    return conclude(probe, checked);
}

moe_status moe_probe_all_to_all(moe_probe *probe, const moe_pair_bytes *pairs, double *seconds)
{
    double lost_seconds = 0;
    return all_to_all(probe, pairs, 0, seconds, &lost_seconds);
}

moe_status moe_probe_overlap_cost(moe_probe *probe, const moe_pair_bytes *pairs, double busy_seconds,
                                  moe_lost_time *lost)
{
    double seconds = 0, lost_seconds[2] = {spin(busy_seconds)};
    MOE_TRY(all_to_all(probe, pairs, busy_seconds, &seconds, &lost_seconds[1]));
    MOE_TRY(moe_world_max(probe->rank->world, MOE_TEAM_ALL, lost_seconds, 2));
    *lost = (moe_lost_time){.alone_seconds = lost_seconds[0], .beside_seconds = lost_seconds[1]};
    return MOE_OK;
}

moe_status moe_probe_all_reduce(moe_probe *probe, size_t bytes, double *seconds)
{
    const int ranks = probe->rank->world->ranks;
    const size_t values = bytes / sizeof(float);
    const pattern sum = {shift_of(probe), ranks, ranks * (ranks - 1) / 2};
    moe_ticket ticket = 0;
    MOE_TRY(moe_device_copy(probe->rank->device, MOE_STREAM_COMPUTE, probe->received, probe->sent + sum.first,
                            bytes));
    MOE_TRY(start_clock(probe));
    MOE_TRY(moe_exchange_start_sum(probe->rank->exchange, ALL_REDUCE, MOE_TEAM_ALL, probe->received, values,
                                   &ticket));
    MOE_TRY(stop_clock(probe, ticket, seconds));
    return conclude(probe, check_values(probe, probe->received, values, sum, -1));
}

moe_status moe_probe_round_trips(moe_probe *probe, int first, int second, int trips, double *seconds)
{
    const int me = probe->rank->world->rank, peer = me == first ? second : first;
    const int expert_rank = moe_mesh_team_index(&probe->rank->world->mesh, peer, MOE_TEAM_GROUP);
    const bool takes_part = me == first || me == second;
    const bool is_on_host = strcmp(moe_exchange_transport_name(probe->rank->exchange), "mpi") == 0;
    const size_t bytes = SMALL_VALUES * sizeof(float), shift = shift_of(probe);
    moe_ticket ticket = 0;
    MOE_TRY(moe_device_fill(probe->rank->device, probe->received, 0xff, sizeof(float) * SLOT_VALUES * trips));
    MOE_TRY(start_clock(probe));
    for (int leg = 0; leg < 2 * trips; leg++) {
        const size_t slot = (size_t)(leg / 2) * SLOT_VALUES;
        const bool sends = me == (leg % 2 == 0 ? first : second);
        const moe_message out = {expert_rank, probe->sent + shift + slot, bytes},
                          in = {expert_rank, probe->received + slot, bytes};
        const moe_all_to_all transfer = {ALL_TO_ALL, &out, &in, sends, takes_part && !sends};
        MOE_TRY(moe_exchange_start(probe->rank->exchange, &transfer, &ticket));
        if (is_on_host) /* or a change of threads would count as latency */
            MOE_TRY(moe_exchange_finish(probe->rank->exchange, ticket));
    }
    MOE_TRY(stop_clock(probe, ticket, seconds));
    *seconds /= 2 * trips;

    moe_status checked = MOE_OK;
    for (size_t slot = 0; takes_part && slot < (size_t)trips * SLOT_VALUES && checked == MOE_OK;
         slot += SLOT_VALUES)
        checked =
            check_values(probe, probe->received + slot, SMALL_VALUES, (pattern){shift + slot, 1, peer}, peer);
    return conclude(probe, checked);
}

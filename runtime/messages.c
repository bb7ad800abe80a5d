/* Messages travel in small pieces, interleaved over the peers, with the receives posted first. Over TCP that
 * keeps every link busy, where whole messages take turns; and through shared memory, it lets the two copies
 * overlap. Pieces are large only where a system call for each would be the limit: where MPI copies straight
 * from a peer's memory, and on a network that keeps up with the cores.
 */
#include "runtime/messages.h"

#include "runtime/device.h"
#include "runtime/pause.h"

#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    PIECE_BYTES = 32 * 1024,
    LARGE_PIECE_BYTES = 1 << 26,
    WINDOW = 8, /* pieces under way in one lane */
    MAX_LANES = 2 * MOE_MAX_RANKS,
};

/* All that goes to one peer, or comes from one. */
typedef struct {
    int rank;
    bool is_send;
    int message;   /* the one being posted; the list's length after the last */
    size_t posted; /* bytes of it */
} message_lane;

typedef struct {
    const moe_host_message *messages;
    int count;
    moe_topic topic;
    uint64_t fast_peers;
    message_lane lanes[MAX_LANES];
    int lane_count;
    MPI_Request requests[MAX_LANES * WINDOW]; /* [lane, WINDOW] */
    int piece_bytes[MAX_LANES * WINDOW];
} message_traffic;

/* The rank's thread and the exchange's courier take turns in MPI, a poll at a time. */
static pthread_mutex_t mpi_lock = PTHREAD_MUTEX_INITIALIZER;

static moe_status check(int error)
{
    if (error == MPI_SUCCESS)
        return MOE_OK;
    char text[MPI_MAX_ERROR_STRING] = "";
    int length = 0;
    MPI_Error_string(error, text, &length);
    return MOE_FAIL("MPI failed: %s", text);
}

/* Open MPI copies directly between the ranks of a host, unless told not to, as our launcher tells it. */
static moe_status find_direct_peers(moe_world *world, MPI_Comm host)
{
    const char *mechanism = getenv("OMPI_MCA_btl_vader_single_copy_mechanism");
    const bool is_direct = !mechanism || strcmp(mechanism, "none") != 0;
    const uint64_t own = world->rank < MOE_MAX_RANKS ? (uint64_t)1 << world->rank : 0;
    MOE_TRY(check(MPI_Allreduce(&own, &world->state->host_peers, 1, MPI_UINT64_T, MPI_BOR, host)));
    world->state->fast_peers = is_direct ? world->state->host_peers : 0;
    return MOE_OK;
}

moe_status moe_mpi_start(moe_world *world)
{
    int provided = 0;
    MOE_TRY(check(MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &provided)));
    if (provided < MPI_THREAD_SERIALIZED)
        return MOE_FAIL("this MPI lacks MPI_THREAD_SERIALIZED; install one that was built with threads");
    MOE_TRY(check(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN)));
    MOE_TRY(check(MPI_Comm_rank(MPI_COMM_WORLD, &world->rank)));
    MOE_TRY(check(MPI_Comm_size(MPI_COMM_WORLD, &world->ranks)));
    MPI_Comm host = MPI_COMM_NULL;
    MOE_TRY(check(MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host)));
    MOE_TRY(check(MPI_Comm_rank(host, &world->host_rank)));
    MOE_TRY(check(MPI_Comm_size(host, &world->host_ranks)));
    MOE_TRY(find_direct_peers(world, host));
    return check(MPI_Comm_free(&host));
}

void moe_mpi_stop(void)
{
    MPI_Finalize();
}

void moe_mpi_abort(int exit_status)
{
    pthread_mutex_lock(&mpi_lock);
    MPI_Abort(MPI_COMM_WORLD, exit_status);
}

void moe_mpi_version(char *text, size_t capacity)
{
    char version[MPI_MAX_LIBRARY_VERSION_STRING] = "";
    int length = 0;
    MPI_Get_library_version(version, &length);
    snprintf(text, capacity, "%.*s", (int)strcspn(version, ",\n"), version);
}

static void add_lanes(message_traffic *traffic, bool is_send)
{
    bool has_lane[MOE_MAX_RANKS] = {false};
    for (int i = 0; i < traffic->count; i++) {
        const moe_host_message *message = &traffic->messages[i];
        if (message->is_send != is_send || message->bytes == 0 || has_lane[message->rank])
            continue;
        has_lane[message->rank] = true;
        for (int slot = 0; slot < WINDOW; slot++)
            traffic->requests[traffic->lane_count * WINDOW + slot] = MPI_REQUEST_NULL;
        traffic->lanes[traffic->lane_count++] =
            (message_lane){.rank = message->rank, .is_send = is_send, .message = i};
    }
}

static bool belongs(const moe_host_message *message, const message_lane *lane)
{
    return message->rank == lane->rank && message->is_send == lane->is_send && message->bytes > 0;
}

static moe_status post_piece(message_traffic *traffic, message_lane *lane, int request)
{
    const moe_host_message *message = &traffic->messages[lane->message];
    char *data = (char *)message->data + lane->posted;
    size_t left = message->bytes - lane->posted;
    const size_t most = traffic->fast_peers >> lane->rank & 1 ? LARGE_PIECE_BYTES : PIECE_BYTES;
    int bytes = traffic->piece_bytes[request] = (int)(left < most ? left : most);

    lane->posted += bytes;
    if (lane->posted == message->bytes) {
        lane->posted = 0;
        do
            lane->message++;
        while (lane->message < traffic->count && !belongs(&traffic->messages[lane->message], lane));
    }
    int tag = (int)traffic->topic;
    MPI_Request *posted = &traffic->requests[request];
    return check(lane->is_send ? MPI_Isend(data, bytes, MPI_BYTE, lane->rank, tag, MPI_COMM_WORLD, posted)
                               : MPI_Irecv(data, bytes, MPI_BYTE, lane->rank, tag, MPI_COMM_WORLD, posted));
}

static moe_status fill_windows(message_traffic *traffic)
{
    for (int slot = 0; slot < WINDOW; slot++) {
        for (int i = 0; i < traffic->lane_count; i++) {
            int request = i * WINDOW + slot;
            if (traffic->requests[request] == MPI_REQUEST_NULL && traffic->lanes[i].message < traffic->count)
                MOE_TRY(post_piece(traffic, &traffic->lanes[i], request));
        }
    }
    return MOE_OK;
}

/* `*ended` is the number of pieces that ended, or MPI_UNDEFINED if none was under way. */
static moe_status collect_pieces(message_traffic *traffic, int *ended)
{
    int indices[MAX_LANES * WINDOW];
    MPI_Status statuses[MAX_LANES * WINDOW];
    int error = MPI_Testsome(traffic->lane_count * WINDOW, traffic->requests, ended, indices, statuses);
    if (error != MPI_ERR_IN_STATUS)
        MOE_TRY(check(error));
    for (int i = 0; *ended != MPI_UNDEFINED && i < *ended; i++) {
        const message_lane *lane = &traffic->lanes[indices[i] / WINDOW];
        int piece_error = error == MPI_SUCCESS ? MPI_SUCCESS : statuses[i].MPI_ERROR;
        int bytes = traffic->piece_bytes[indices[i]];
        if (piece_error == MPI_SUCCESS && !lane->is_send)
            piece_error = MPI_Get_count(&statuses[i], MPI_BYTE, &bytes);
        if (piece_error == MPI_ERR_TRUNCATE || bytes != traffic->piece_bytes[indices[i]])
            return MOE_FAIL("rank %d sent a message of another size than expected", lane->rank);
        MOE_TRY(check(piece_error));
    }
    return MOE_OK;
}

static moe_status time_out(const moe_world *world, const message_traffic *traffic)
{
    int request = 0;
    while (request + 1 < traffic->lane_count * WINDOW && traffic->requests[request] == MPI_REQUEST_NULL)
        request++;
    return MOE_FAIL("rank %d " MOE_TIMED_OUT
                    " after %g s of waiting for rank %d; if that rank is only slow, raise "
                    "--timeout",
                    world->rank, world->timeout_seconds, traffic->lanes[request / WINDOW].rank);
}

/* Called with the lock held. */
static void note_breakage(moe_world *world, const char *why)
{
    if (world->state->is_broken)
        return;
    snprintf(world->state->breakage, sizeof world->state->breakage, "%s", why);
    world->state->is_broken = true;
}

void moe_break_world(moe_world *world, const char *why)
{
    pthread_mutex_lock(&mpi_lock);
    note_breakage(world, why);
    pthread_mutex_unlock(&mpi_lock);
}

/* Abandoned requests point into memory that is gone, so MPI is never called again. */
static moe_status check_whole(const moe_world *world)
{
    return moe_world_is_broken(world) ? MOE_FAIL("%s", world->state->breakage) : MOE_OK;
}

/* Posts pieces in place of those that ended in the last poll, and counts those that have ended since. */
static moe_status poll_traffic(const moe_world *world, message_traffic *traffic, double idle_seconds,
                               int *ended)
{
    MOE_TRY(check_whole(world));
    if (*ended > 0)
        MOE_TRY(fill_windows(traffic));
    MOE_TRY(collect_pieces(traffic, ended));
    return *ended == 0 && idle_seconds > world->timeout_seconds ? time_out(world, traffic) : MOE_OK;
}

static moe_status run_traffic(moe_world *world, message_traffic *traffic)
{
    int ended = 1; /* so that the first poll fills the windows */
    for (double idle_seconds = 0, polled = moe_seconds();;) {
        pthread_mutex_lock(&mpi_lock);
        const moe_status status = poll_traffic(world, traffic, idle_seconds, &ended);
        if (status != MOE_OK)
            note_breakage(world, moe_error_message());
        pthread_mutex_unlock(&mpi_lock);
        if (status != MOE_OK || ended == MPI_UNDEFINED)
            return status;
        moe_count_idle_time(&idle_seconds, &polled);
        if (ended > 0)
            idle_seconds = 0;
        else
            moe_pause(idle_seconds);
    }
}

moe_status moe_move_messages(moe_world *world, moe_topic topic, const moe_host_message *messages, int count)
{
    MOE_TRY(check_whole(world));
    for (int i = 0; i < count; i++)
        if (messages[i].rank < 0 || messages[i].rank >= world->ranks || messages[i].rank == world->rank)
            return MOE_FAIL("rank %d of %d has no peer %d", world->rank, world->ranks, messages[i].rank);

    message_traffic traffic; /* not cleared: it is large, and this is on the path of every layer */
    traffic.messages = messages;
    traffic.count = count;
    traffic.topic = topic;
    traffic.fast_peers = world->state->fast_peers;
    traffic.lane_count = 0;
    add_lanes(&traffic, false);
    add_lanes(&traffic, true);
    return traffic.lane_count > 0 ? run_traffic(world, &traffic) : MOE_OK;
}

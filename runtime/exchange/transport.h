/* What a way of moving device memory between ranks provides. The exchange orders the
 * streams, keeps the time and checks the messages; a transport only moves bytes, on their channel's stream.
 */
#pragma once

#include "runtime/timeline/timeline.h"

typedef enum { MOE_TRANSPORT_NCCL, MOE_TRANSPORT_MPI, MOE_TRANSPORT_AUTO } moe_transport_kind;

/* Messages between two ranks pair up in the order listed, and their sizes match. Empty ones are skipped. */
typedef struct {
    int member; /* the peer's index in the team; never this rank's own */
    void *data;
    size_t bytes;
} moe_message;

typedef struct {
    moe_label label;
    const moe_message *sends, *receives; /* the lists are read during the start only */
    int send_count, receive_count;
} moe_all_to_all;

/* Stands for a started transfer. Any number may be under way. */
typedef int64_t moe_ticket;

static inline moe_stream moe_channel_stream(moe_channel channel)
{
    _Static_assert(MOE_STREAM_EXCHANGE + MOE_CHANNELS == MOE_STREAMS, "each channel has a stream");
    return (moe_stream)(MOE_STREAM_EXCHANGE + channel);
}

typedef struct {
    moe_world *world;
    moe_device *device;
    bool shares_gpu;
    bool is_warm;                     /* every pair that will ever talk has done so */
    uint8_t routes_to[MOE_MAX_RANKS]; /* each a moe_route_kind, filled in until it is warm */
    void *state;
} moe_transport;

typedef struct {
    const char *name;
    bool blocks_host; /* a transfer is over when its call returns, so each channel has a thread for them */

    /* Collective, and called only with several ranks. Close may follow a failure. */
    moe_status (*open)(moe_transport *transport);
    void (*close)(moe_transport *transport);

    /* Called only for teams of several ranks. */
    moe_status (*all_to_all)(moe_transport *transport, moe_team team, const moe_all_to_all *transfer);
    moe_status (*sum)(moe_transport *transport, moe_team team, float *values, size_t count);
    moe_status (*reduce_scatter)(moe_transport *transport, moe_team team, float *values,
                                 const size_t *starts);

    /* Called only for a channel that has a neighbour, and never for no bytes. */
    moe_status (*between_stages)(moe_transport *transport, moe_channel channel, void *data, size_t bytes);

    /* Where transfers run on by themselves: whether any has failed; and the ending of all that are queued. */
    moe_status (*check)(moe_transport *transport);
    void (*abort)(moe_transport *transport);
} moe_transport_ops;

/* MPI, on memory that the host can read; and on any device's, through a bounded stage in host memory. */
extern const moe_transport_ops moe_mpi_transport, moe_staged_transport;

/* Only in a build with CUDA. The version is like "2.28.3". */
extern const moe_transport_ops moe_nccl_transport;
void moe_nccl_version(char *text, size_t capacity);

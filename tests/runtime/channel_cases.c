/* Transfers between stages. Each channel has a place in memory, which its messages fill end to end. */
#include "tests/runtime/rig.h"

#include <string.h>

enum { PLACE_BYTES = RIG_BYTES / MOE_CHANNELS / 256 * 256, POISON = 0xee };

static char pattern(int source, int destination, size_t at)
{
    return (char)((at * 2654435761U >> 11) + 17U * (size_t)source + 59U * (size_t)destination);
}

/* Gives each channel `bytes` to send, or poison, and poison after that. */
static moe_status fill_places(test_rig *rig, size_t bytes)
{
    for (moe_channel channel = MOE_CHANNEL_TEAMS + 1; channel < MOE_CHANNELS; channel++) {
        const size_t first = (size_t)channel * PLACE_BYTES;
        const int peer = moe_neighbour(rig->world, channel);
        memset(rig->host + first, POISON, bytes + 1);
        for (size_t at = 0; moe_channel_sends(channel) && at < bytes; at++)
            rig->host[first + at] = pattern(rig->world->rank, peer, at);
        MOE_TRY(moe_device_copy(rig->device, MOE_STREAM_COMPUTE, rig->memory + first, rig->host + first,
                                bytes + 1));
    }
    return MOE_OK;
}

static moe_status check_place(test_rig *rig, moe_channel channel, size_t bytes)
{
    const size_t first = (size_t)channel * PLACE_BYTES;
    const int peer = moe_neighbour(rig->world, channel);
    MOE_TRY(rig_finish_and_download(rig, 0, first, bytes + 1));
    size_t wrong = 0;
    for (size_t at = 0; peer >= 0 && at < bytes; at++)
        wrong += rig->host[first + at] != pattern(peer, rig->world->rank, at);
    rig_expect(wrong == 0, "%zu of %zu bytes from rank %d are wrong", wrong, bytes, peer);
    rig_expect(rig->host[first + bytes] == (char)POISON, "a message from rank %d overran", peer);
    return MOE_OK;
}

static moe_status check_places(test_rig *rig, size_t bytes)
{
    MOE_TRY(check_place(rig, MOE_FROM_PREVIOUS, bytes));
    return check_place(rig, MOE_FROM_NEXT, bytes);
}

/* Message `index` of a channel, if it has a neighbour. */
static moe_status start(test_rig *rig, moe_channel channel, size_t index, size_t bytes, moe_ticket *tickets)
{
    char *data = rig->memory + (size_t)channel * PLACE_BYTES + index * bytes;
    if (moe_neighbour(rig->world, channel) < 0)
        return MOE_OK;
    return moe_exchange_start_between_stages(rig->exchange, channel, RIG_LABEL, data, bytes,
                                             &tickets[channel]);
}

static moe_status finish(test_rig *rig, moe_channel channel, const moe_ticket *tickets)
{
    return moe_exchange_finish_between_stages(rig->exchange, channel, tickets[channel]);
}

/* Each step would wait for ever behind the one before it, were they in one queue. The sum has the warm-up's
 * size, so that NCCL has nothing to load or connect for it. Sends are left to run by themselves. */
static moe_status channels_run_side_by_side(test_rig *rig)
{
    enum { BYTES = 5000011, SUM_VALUES = 1024 };
    moe_ticket tickets[MOE_CHANNELS] = {0};
    MOE_TRY(rig_upload_values(rig, SUM_VALUES));
    MOE_TRY(fill_places(rig, BYTES));
    MOE_TRY(start(rig, MOE_FROM_NEXT, 0, BYTES, tickets));
    MOE_TRY(start(rig, MOE_FROM_PREVIOUS, 0, BYTES, tickets));
    MOE_TRY(moe_exchange_start_sum(rig->exchange, RIG_LABEL, MOE_TEAM_ALL, (float *)rig->memory, SUM_VALUES,
                                   tickets));
    MOE_TRY(rig_finish_and_download(rig, tickets[MOE_CHANNEL_TEAMS], 0, SUM_VALUES * sizeof(float)));
    MOE_TRY(start(rig, MOE_TO_NEXT, 0, BYTES, tickets));
    MOE_TRY(finish(rig, MOE_FROM_PREVIOUS, tickets));
    MOE_TRY(moe_world_barrier(rig->world));
    MOE_TRY(start(rig, MOE_TO_PREVIOUS, 0, BYTES, tickets));
    MOE_TRY(finish(rig, MOE_FROM_NEXT, tickets));
    MOE_TRY(check_places(rig, BYTES));
    MOE_TRY(moe_world_barrier(rig->world));
    MOE_TRY(finish(rig, MOE_TO_NEXT, tickets));
    return finish(rig, MOE_TO_PREVIOUS, tickets);
}

static moe_status pass_in_turns(test_rig *rig, size_t messages)
{
    enum { BYTES = 40009 };
    moe_ticket tickets[MOE_CHANNELS] = {0};
    MOE_TRY(fill_places(rig, messages * BYTES));
    for (size_t index = 0; index < messages; index++)
        for (int turn = 0; turn < MOE_CHANNEL_TURNS; turn++)
            MOE_TRY(start(rig, moe_channel_in_turn(rig->world->stage, turn), index, BYTES, tickets));
    MOE_TRY(moe_device_finish(rig->device));
    return check_places(rig, messages * BYTES);
}

/* More than a channel keeps events for. */
static moe_status finishing_the_device_ends_all(test_rig *rig)
{
    return pass_in_turns(rig, 18);
}

/* Verifying cannot be undone, so this comes last. */
static moe_status verified_messages(test_rig *rig)
{
    MOE_TRY(moe_exchange_verify(rig->exchange));
    return pass_in_turns(rig, 2);
}

const rig_case channel_cases[] = {
    {"channels_run_side_by_side", channels_run_side_by_side},
    {"finishing_the_device_ends_all", finishing_the_device_ends_all},
    {"verified_messages", verified_messages},
    {NULL, NULL},
};

/* The first of three stages posts a receive. For longer than the timeout, all three then compute. For as long
 * again it waits, while the other two pass messages. */
static moe_status early_receive(test_rig *rig)
{
    enum { MESSAGES = 16 };
    moe_world *world = rig->world;
    const double usual_seconds = world->timeout.waiting_seconds;
    const double brief_seconds = rig->device->kind == MOE_DEVICE_CPU ? 0.6 : 3,
                 busy_seconds = 1.25 * brief_seconds;
    moe_ticket tickets[MOE_CHANNELS] = {0};
    MOE_TRY(moe_world_barrier(world));
    if (world->stage == 0) {
        world->timeout.waiting_seconds = brief_seconds;
        MOE_TRY(start(rig, MOE_FROM_NEXT, 0, 1, tickets));
    }
    moe_nap(busy_seconds);
    world->timeout.waiting_seconds = brief_seconds;
    const moe_channel channel = world->stage == 1 ? MOE_TO_NEXT : MOE_FROM_PREVIOUS;
    for (int index = 0; world->stage > 0 && index < MESSAGES; index++) {
        MOE_TRY(start(rig, channel, 0, 1, tickets));
        MOE_TRY(finish(rig, channel, tickets));
        moe_nap(busy_seconds / MESSAGES);
    }
    if (world->stage == 1)
        MOE_TRY(start(rig, MOE_TO_PREVIOUS, 0, 1, tickets));
    MOE_TRY(moe_device_finish(rig->device));
    world->timeout.waiting_seconds = usual_seconds;
    return MOE_OK;
}

const rig_case patience_cases[] = {{"early_receive", early_receive}, {NULL, NULL}};

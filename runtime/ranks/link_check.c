#include "runtime/ranks/link_check.h"

#include "runtime/device/checksum.h"
#include "runtime/ranks/liveness.h"

static moe_status blame_link(moe_world *world, int source, size_t bytes, uint32_t sent, uint32_t received)
{
    moe_set_error("the link from %s%s to %s%s delivered " MOE_WRONG_BYTES
                  ": %zu bytes left with checksum %08x, and arrived with %08x; check both cards' risers and "
                  "bridges, and run 'moerig doctor'",
                  moe_name_ranks_in(&world->mesh, (uint64_t)1 << source).text, world->state->cards[source],
                  moe_name_own_rank(world).text, world->state->cards[world->rank], bytes, sent, received);
    moe_break_world(world, moe_error_message());
    return MOE_FAILED;
}

moe_status moe_compare_checksums(moe_world *world, moe_link_checksums *checksums)
{
    uint32_t told[MOE_MAX_RANKS] = {0};
    moe_host_message messages[2 * MOE_MAX_RANKS] = {0};
    int count = 0;
    for (int rank = 0; rank < world->ranks; rank++) {
        if (checksums->sent[rank].bytes > 0)
            messages[count++] = (moe_host_message){rank, true, &checksums->sent[rank].checksum, sizeof *told};
        if (checksums->received[rank].bytes > 0)
            messages[count++] = (moe_host_message){rank, false, &told[rank], sizeof *told};
    }
    MOE_TRY(moe_move_messages(world, MOE_TOPIC_CHECKSUM, messages, count));
    for (int rank = 0; rank < world->ranks; rank++)
        if (told[rank] != checksums->received[rank].checksum)
            return blame_link(world, rank, checksums->received[rank].bytes, told[rank],
                              checksums->received[rank].checksum);
    return MOE_OK;
}

moe_status moe_check_messages(moe_world *world, const moe_host_message *messages, int count)
{
    moe_link_checksums checksums = {0};
    for (const moe_host_message *message = messages; message < messages + count; message++) {
        moe_link_tally *link = &(message->is_send ? checksums.sent : checksums.received)[message->rank];
        link->checksum = moe_checksum_add(link->checksum, message->data, message->bytes);
        link->bytes += message->bytes;
    }
    return moe_compare_checksums(world, &checksums);
}

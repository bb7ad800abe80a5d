/* NCCL connects a pair at its first message, which would spoil the first step's times. And with ACS or an
 * IOMMU on, peer-to-peer can hang or deliver wrong bytes, which is better learnt before a run than after. */
#include "runtime/exchange/warm_up.h"

enum { VALUES = 1024, BLOCK_BYTES = VALUES * sizeof(float) };

static const moe_label LABEL = {.name = "warm-up", .kind = -1, .layer = -1};
static const char ADVICE[] = "turn off ACS and the IOMMU, set NCCL_P2P_DISABLE=1, or use --transport mpi";

/* Blocks of VALUES: one for each team's sum, one for each team's sum by shards, one for each channel, then
 * one to each expert rank, then one from each expert rank. */
enum { FIRST_CHANNEL = 2 * MOE_TEAMS, FIRST_SENT = FIRST_CHANNEL + MOE_CHANNELS };

static bool is_summed(const moe_world *world, moe_team team)
{
    return team != MOE_TEAM_PIPELINE && moe_mesh_first_alike(&world->mesh, world->rank, team) == team;
}

/* Shards connect every pair of a team, for which NCCL may pin megabytes each. Across stages, few runs need
 * that. */
static bool is_summed_by_shards(const moe_world *world, moe_team team)
{
    return is_summed(world, team) && !moe_mesh_team_spans_stages(&world->mesh, team);
}

/* Whole numbers, small enough that floats hold them and their sums exactly. */
static float message_value(int source, int destination, int i)
{
    return (float)((source * MOE_MAX_RANKS + destination) * VALUES + i);
}

static float summand(int rank, int i)
{
    return (float)(rank * VALUES + i);
}

static float *block(float *blocks, int index)
{
    return blocks + (size_t)index * VALUES;
}

static void fill_blocks(const moe_world *world, float *blocks)
{
    for (int i = 0; i < VALUES; i++) {
        for (int team = 0; team < MOE_TEAMS; team++)
            block(blocks, team)[i] = block(blocks, MOE_TEAMS + team)[i] = summand(world->rank, i);
        for (moe_channel channel = 0; channel < MOE_CHANNELS; channel++)
            block(blocks, FIRST_CHANNEL + (int)channel)[i] =
                moe_channel_sends(channel) ? message_value(world->rank, moe_neighbour(world, channel), i)
                                           : -1;
        for (int expert_rank = 0; expert_rank < world->mesh.expert_ranks; expert_rank++) {
            const int peer = moe_team_rank(world, MOE_TEAM_GROUP, expert_rank);
            block(blocks, FIRST_SENT + expert_rank)[i] = message_value(world->rank, peer, i);
            block(blocks, FIRST_SENT + world->mesh.expert_ranks + expert_rank)[i] = -1;
        }
    }
}

static moe_status sum_by_shards(moe_exchange *exchange, const moe_world *world, moe_team team, float *values,
                                moe_ticket *ticket)
{
    const int members = moe_team_size(world, team);
    size_t starts[MOE_MAX_RANKS + 1];
    for (int member = 0; member <= members; member++)
        starts[member] = (size_t)VALUES * member / members;
    MOE_TRY(moe_exchange_start_reduce_scatter(exchange, LABEL, team, values, starts, ticket));
    return moe_exchange_start_all_gather(exchange, LABEL, team, values, sizeof *values, starts, ticket);
}

static moe_status cross_stages(moe_exchange *exchange, const moe_world *world, float *blocks)
{
    for (int turn = 0; turn < MOE_CHANNEL_TURNS; turn++) {
        const moe_channel channel = moe_channel_in_turn(world->stage, turn);
        moe_ticket ticket = 0;
        if (moe_neighbour(world, channel) >= 0)
            MOE_TRY(moe_exchange_start_between_stages(
                exchange, channel, LABEL, block(blocks, FIRST_CHANNEL + (int)channel), BLOCK_BYTES, &ticket));
        MOE_TRY(moe_exchange_finish_between_stages(exchange, channel, ticket));
    }
    return MOE_OK;
}

static moe_status transfer_blocks(moe_exchange *exchange, const moe_world *world, float *blocks)
{
    moe_message sends[MOE_MAX_RANKS] = {0}, receives[MOE_MAX_RANKS] = {0};
    int count = 0;
    for (int expert_rank = 0; expert_rank < world->mesh.expert_ranks; expert_rank++) {
        if (expert_rank == world->expert_rank)
            continue;
        sends[count] = (moe_message){expert_rank, block(blocks, FIRST_SENT + expert_rank), BLOCK_BYTES};
        receives[count++] = (moe_message){
            expert_rank, block(blocks, FIRST_SENT + world->mesh.expert_ranks + expert_rank), BLOCK_BYTES};
    }
    moe_ticket ticket = 0;
    MOE_TRY(moe_exchange_start(exchange, &(moe_all_to_all){LABEL, sends, receives, count, count}, &ticket));
    for (moe_team team = 0; team < MOE_TEAMS; team++)
        if (is_summed(world, team))
            MOE_TRY(moe_exchange_start_sum(exchange, LABEL, team, block(blocks, (int)team), VALUES, &ticket));
    for (moe_team team = 0; team < MOE_TEAMS; team++)
        if (is_summed_by_shards(world, team))
            MOE_TRY(sum_by_shards(exchange, world, team, block(blocks, MOE_TEAMS + (int)team), &ticket));
    return moe_exchange_finish(exchange, ticket);
}

static moe_status check_message(const moe_world *world, int source, const float *values)
{
    for (int i = 0; source >= 0 && source != world->rank && i < VALUES; i++)
        if (values[i] != message_value(source, world->rank, i))
            return MOE_FAIL("a test message from rank %d reached rank %d with " MOE_WRONG_BYTES "; %s",
                            source, world->rank, ADVICE);
    return MOE_OK;
}

static moe_status check_sum(const moe_world *world, moe_team team, const float *values)
{
    float first = 0;
    const int members = moe_team_size(world, team);
    for (int member = 0; member < members; member++)
        first += summand(moe_team_rank(world, team, member), 0);
    for (int i = 0; i < VALUES; i++)
        if (values[i] != first + (float)(members * i))
            return MOE_FAIL("a test sum reached rank %d with " MOE_WRONG_BYTES "; %s", world->rank, ADVICE);
    return MOE_OK;
}

static moe_status check_blocks(const moe_world *world, float *blocks)
{
    for (int expert_rank = 0; expert_rank < world->mesh.expert_ranks; expert_rank++)
        MOE_TRY(check_message(world, moe_team_rank(world, MOE_TEAM_GROUP, expert_rank),
                              block(blocks, FIRST_SENT + world->mesh.expert_ranks + expert_rank)));
    MOE_TRY(check_message(world, moe_neighbour(world, MOE_FROM_PREVIOUS),
                          block(blocks, FIRST_CHANNEL + MOE_FROM_PREVIOUS)));
    MOE_TRY(check_message(world, moe_neighbour(world, MOE_FROM_NEXT),
                          block(blocks, FIRST_CHANNEL + MOE_FROM_NEXT)));
    for (moe_team team = 0; team < MOE_TEAMS; team++) {
        if (is_summed(world, team))
            MOE_TRY(check_sum(world, team, block(blocks, (int)team)));
        if (is_summed_by_shards(world, team))
            MOE_TRY(check_sum(world, team, block(blocks, MOE_TEAMS + (int)team)));
    }
    return MOE_OK;
}

static moe_status run_blocks(moe_exchange *exchange, moe_world *world, moe_device *device, float *host,
                             float *blocks, size_t bytes)
{
    fill_blocks(world, host);
    MOE_TRY(moe_device_copy(device, MOE_STREAM_COMPUTE, blocks, host, bytes));
    MOE_TRY(transfer_blocks(exchange, world, blocks));
    MOE_TRY(cross_stages(exchange, world, blocks));
    MOE_TRY(moe_device_copy(device, MOE_STREAM_COMPUTE, host, blocks, bytes));
    MOE_TRY(moe_device_finish(device));
    return check_blocks(world, host);
}

moe_status moe_exchange_warm_up(moe_exchange *exchange, moe_world *world, moe_device *device)
{
    const size_t bytes = (FIRST_SENT + 2 * (size_t)world->mesh.expert_ranks) * BLOCK_BYTES;
    void *host = NULL, *blocks = NULL;
    moe_status status = moe_device_allocate_host(device, bytes, &host);
    if (status == MOE_OK)
        status = moe_device_allocate(device, bytes, &blocks);
    status = moe_world_agree(world, status);
    if (status == MOE_OK)
        status = moe_world_agree(world, run_blocks(exchange, world, device, host, blocks, bytes));
    moe_device_free(device, blocks);
    moe_device_free_host(device, host);
    return status;
}

/* `channel_driver BYTES`, under mpirun on two CPU ranks, each a stage. The second prints as JSON:
 *
 *   idle_share     of a core, that a receive takes while nothing is sent
 *   notice         the seconds to finish such a receive once its one byte has been sent
 *   alone          the seconds that BYTES take, one message each way
 *   exposed        what is left of them after both ranks have kept their cores busy for that long */
#include "tests/runtime/rig.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static double other_threads_seconds(void)
{
    struct timespec all, own;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &all);
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &own);
    return (double)(all.tv_sec - own.tv_sec) + 1e-9 * (double)(all.tv_nsec - own.tv_nsec);
}

static void keep_busy(double seconds)
{
    for (const double end = moe_seconds() + seconds; moe_seconds() < end;)
        continue;
}

/* Posts a receive, is busy, sends, is busy again, and gives the seconds that it then waits. */
static moe_status swap(test_rig *rig, size_t bytes, double early_seconds, double busy_seconds, double *waited)
{
    const bool is_first = rig->world->stage == 0;
    moe_ticket ticket = 0;
    MOE_TRY(moe_world_barrier(rig->world));
    MOE_TRY(moe_exchange_start_between_stages(rig->exchange, is_first ? MOE_FROM_NEXT : MOE_FROM_PREVIOUS,
                                              RIG_LABEL, rig->memory, bytes, &ticket));
    keep_busy(early_seconds);
    MOE_TRY(moe_world_barrier(rig->world));
    MOE_TRY(moe_exchange_start_between_stages(rig->exchange, is_first ? MOE_TO_NEXT : MOE_TO_PREVIOUS,
                                              RIG_LABEL, rig->memory + bytes, bytes, &ticket));
    keep_busy(busy_seconds);
    const double start = moe_seconds();
    MOE_TRY(moe_device_finish(rig->device));
    *waited = moe_seconds() - start;
    return MOE_OK;
}

static moe_status run(test_rig *rig, size_t bytes)
{
    static const double IDLE_SECONDS = 1, EARLY_SECONDS = 0.02;
    const moe_mesh mesh = moe_mesh_in_order(2, 2, 1);
    MOE_TRY(moe_world_open(60, &rig->world));
    MOE_TRY(moe_world_arrange(rig->world, &mesh));
    MOE_TRY(moe_device_open(MOE_DEVICE_CPU, 0, &rig->device));
    MOE_TRY(moe_exchange_open(rig->world, rig->device, NULL, MOE_TRANSPORT_MPI, &rig->exchange));
    MOE_TRY(moe_device_allocate(rig->device, 2 * bytes, (void **)&rig->memory));
    MOE_TRY(moe_device_fill(rig->device, rig->memory, 0, 2 * bytes));
    const double before = other_threads_seconds();
    double notice = 0, alone = 0, exposed = 0;
    MOE_TRY(swap(rig, 1, IDLE_SECONDS, 0, &notice));
    const double idle_share = (other_threads_seconds() - before) / IDLE_SECONDS;
    for (int attempt = 0; attempt < 2; attempt++) /* the first lets the sockets grow */
        MOE_TRY(swap(rig, bytes, 0, 0, &alone));
    MOE_TRY(moe_world_max(rig->world, MOE_TEAM_ALL, &alone, 1));
    MOE_TRY(swap(rig, bytes, EARLY_SECONDS, alone, &exposed));
    if (rig->world->rank == 1)
        printf("{\"idle_share\": %.4f, \"notice\": %.5f, \"alone\": %.4f, \"exposed\": %.4f}\n", idle_share,
               notice, alone, exposed);
    return MOE_OK;
}

int main(int argc, char **argv)
{
    test_rig rig = {0};
    const size_t bytes = argc == 2 ? strtoul(argv[1], NULL, 10) : 0;
    const moe_status status = bytes > 0 ? run(&rig, bytes) : MOE_REFUSE("usage: channel_driver BYTES");
    if (status != MOE_OK) {
        fprintf(stderr, "%s\n", moe_error_message());
        moe_world_abort(rig.world, status);
    }
    moe_exchange_close(rig.exchange);
    moe_device_close(rig.device);
    moe_world_close(rig.world);
    return 0;
}

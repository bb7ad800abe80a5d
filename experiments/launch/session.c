#include "experiments/launch/session.h"

#include "experiments/launch/rank.h"

#include <errno.h>
#include <stdarg.h>
#include <string.h>

moe_status moe_session_agree(moe_session *session, moe_status status)
{
    return moe_session_share(session, moe_world_agree(session->world, status));
}

/* A world that has lost a rank cannot agree, so its failure stays this rank's own. */
moe_status moe_session_share(moe_session *session, moe_status status)
{
    session->failure_is_shared = status != MOE_OK && !moe_world_is_broken(session->world);
    return status;
}

bool moe_session_can_free(const moe_session *session, moe_status status)
{
    return status == MOE_OK || session->failure_is_shared;
}

int moe_usable_gpus(const moe_options *options)
{
    return options->device == MOE_DEVICE_CPU ? 0 : moe_gpu_count(NULL);
}

void moe_say_no_gpu(const moe_session *session)
{
    const char *why_none = NULL;
    const bool has_gpu = moe_gpu_count(&why_none) > 0;
    moe_say(session, "Note: running on the CPU, as there is no GPU to use (%s)",
            has_gpu ? "another rank's host has none" : why_none);
}

static void describe_rank(const moe_session *session)
{
    if (session->options.device == MOE_DEVICE_AUTO && session->rank.device->kind == MOE_DEVICE_CPU)
        moe_say_no_gpu(session);
    if (moe_exchange_shares_gpu(session->rank.exchange))
        moe_say(session, "Warning: ranks share a GPU and take turns on it; results hold, but timings say "
                         "nothing about a real rig");
}

static moe_status check_path(const moe_session *session)
{
    const moe_path path = (moe_path)session->options.path;
    const moe_routes *routes = moe_exchange_routes(session->rank.exchange);
    const bool is_on_gpus = session->rank.device->kind != MOE_DEVICE_CPU;
    if (path == MOE_PATH_AUTO)
        return MOE_OK;
    if (moe_path_check_possible(path, routes->ranks, is_on_gpus ? routes->ranks : 0) != MOE_OK ||
        moe_path_check_taken(path, routes) != MOE_OK)
        return MOE_REFUSE("path %s is absent: %s; give --path auto, or one that 'moerig profile' finds",
                          moe_path_name(path), moe_error_message());
    if (moe_path_is_mixed(path, routes))
        moe_say(session, "Note: not every pair of ranks has path %s, so this run takes %s",
                moe_path_name(path), moe_name_routes(routes).text);
    return MOE_OK;
}

moe_status moe_check_transport(const moe_options *options)
{
    if (options->path != MOE_PATH_AUTO && options->transport != MOE_TRANSPORT_AUTO &&
        (options->path == MOE_PATH_MPI) != (options->transport == MOE_TRANSPORT_MPI))
        return MOE_REFUSE("path %s does not go with transport %s; give --transport auto",
                          moe_path_name((moe_path)options->path),
                          options->transport == MOE_TRANSPORT_MPI ? "mpi" : "nccl");
    return MOE_OK;
}

moe_status moe_session_open_rank(moe_session *session, const moe_mesh *mesh)
{
    const moe_options *options = &session->options;
    const moe_rank_options choices = {.device = (moe_device_kind)options->device,
                                      .transport = (moe_transport_kind)options->transport,
                                      .path = (moe_path)options->path,
                                      .kernel_class = (moe_kernel_class)options->kernels,
                                      .mesh = *mesh};
    MOE_TRY(moe_session_agree(session, moe_options_locate(options, moe_check_transport(options))));
    moe_rank_close(&session->rank);
    const moe_status status = moe_rank_open(&session->rank, session->world, choices);
    moe_show_stage(session->world);
    MOE_TRY(moe_session_agree(session, moe_options_locate(options, status)));
    MOE_TRY(moe_session_agree(session, moe_options_locate(options, check_path(session))));
    if (options->verify_exchange)
        MOE_TRY(moe_session_agree(session, moe_exchange_verify(session->rank.exchange)));
    if (!session->has_described_rank)
        describe_rank(session);
    session->has_described_rank = true;
    return MOE_OK;
}

moe_status moe_session_peak_bytes(const moe_session *session, size_t *bytes)
{
    double most = (double)session->rank.device->peak_bytes;
    MOE_TRY(moe_world_max(session->world, MOE_TEAM_ALL, &most, 1));
    *bytes = (size_t)most;
    return MOE_OK;
}

void moe_say(const moe_session *session, const char *format, ...)
{
    if (session->world->rank != 0 || session->is_quiet)
        return;
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
}

moe_status moe_flush_output(void)
{
    if (fflush(stdout) != 0 || ferror(stdout))
        return MOE_FAIL("cannot write to standard output: %s", strerror(errno));
    return MOE_OK;
}

moe_status moe_print_json(const moe_session *session, json_object *object)
{
    if (session->world->rank == 0)
        puts(moe_json_print(object, MOE_JSON_LINE));
    json_object_put(object);
    return moe_flush_output();
}

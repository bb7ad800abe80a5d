/* moerig doctor: the rig's topology and health, with advice. */
#include "experiments/commands/command.h"
#include "experiments/commands/path_trial.h"
#include "experiments/report/checkup_text.h"

#include <string.h>
#include <sys/param.h>

enum { DEFAULT_TIMEOUT_SECONDS = 60, FEWEST_RANKS = 2 };

static moe_status prepare(moe_options *options)
{
    if (moe_world_was_launched())
        return MOE_REFUSE("doctor checks one host and starts its own ranks; run it without mpirun or srun");
    if (!moe_options_given(options, "timeout"))
        options->timeout = DEFAULT_TIMEOUT_SECONDS;
    if (options->topology) {
        options->ranks = 1;
        return MOE_OK;
    }
    const char *why_none = NULL;
    if (options->device == MOE_DEVICE_CUDA && moe_gpu_count(&why_none) == 0)
        return MOE_REFUSE("device is cuda, but there is no GPU (%s); leave out --device to check the rest",
                          why_none);
    if (options->ranks == 0)
        options->ranks = MIN(MAX(moe_usable_gpus(options), FEWEST_RANKS), MOE_MAX_RANKS);
    return MOE_OK;
}

static void try_exchange(const moe_session *session, moe_checkup *checkup, moe_path path)
{
    const moe_options *options = &session->options;
    moe_path_outcome *outcome = &checkup->exchanges[checkup->exchange_count++];
    moe_say(session, "Trying an exchange on %d ranks%s, with a timeout of %g s", options->ranks,
            path == MOE_PATH_AUTO ? "" : " through host memory", options->timeout);
    if (moe_try_path(options, path, outcome) != MOE_OK) {
        *outcome = (moe_path_outcome){.asked = path, .verdict = MOE_PATH_FAILED};
        snprintf(outcome->reason, sizeof outcome->reason, "%s", moe_error_message());
    }
}

static moe_status examine_host(moe_session *session, moe_checkup **result)
{
    const moe_options *options = &session->options;
    MOE_TRY(moe_checkup_of_host(options->device != MOE_DEVICE_CPU, result));
    moe_checkup *checkup = *result;
    if (checkup->usable_gpus > 0)
        moe_say(session, "Reading each GPU's link under load");
    for (int gpu = 0; gpu < checkup->topology.gpus; gpu++)
        moe_checkup_load_gpu(&checkup->gpus[gpu], options->timeout);
    checkup->exchange_ranks = options->ranks;
    if (options->ranks < FEWEST_RANKS)
        return MOE_OK;
    try_exchange(session, checkup, MOE_PATH_AUTO);
    if (checkup->exchanges[0].verdict == MOE_PATH_RIGHT)
        return MOE_OK;
    if (moe_path_check_possible(MOE_PATH_PCIE_HOST, options->ranks, checkup->usable_gpus) == MOE_OK)
        try_exchange(session, checkup, MOE_PATH_PCIE_HOST);
    return MOE_OK;
}

static json_t *text_or_null(const char *text)
{
    return text && *text ? moe_json_text(text, strlen(text)) : json_null();
}

static json_t *count_or_null(double count)
{
    return count >= 0 ? json_integer((json_int_t)count) : json_null();
}

static json_t *pcie_json(double generation, double width)
{
    return json_pack("{so so}", "generation", count_or_null(generation), "width", count_or_null(width));
}

static json_t *health_json(const moe_gpu_checkup *gpu)
{
    const moe_gpu_facts *facts = &gpu->facts;
    const moe_gpu_reading *seen = moe_checkup_reading(gpu);
    const struct {
        const char *key;
        json_t *value;
    } fields[] = {
        {"name", text_or_null(facts->name)},
        {"bus_id", text_or_null(facts->bus_id)},
        {"cuda_index", count_or_null(gpu->cuda_index)},
        {"memory_bytes", count_or_null(facts->memory_bytes)},
        {"pcie_under_load", gpu->was_loaded ? pcie_json(seen->generation, seen->width) : json_null()},
        {"pcie_idle", pcie_json(gpu->idle.generation, gpu->idle.width)},
        {"pcie_best", pcie_json(facts->best_generation, facts->best_width)},
        {"card_pcie_generation", count_or_null(facts->card_generation)},
        {"copy_gb_per_s", moe_json_number(gpu->copy_gb_per_s)},
        {"replays", count_or_null(gpu->last_replays)},
        {"new_replays", count_or_null(gpu->last_replays - gpu->idle.replays)},
        {"nvlinks", count_or_null(gpu->nvml_index < 0 ? -1 : facts->nvlinks)},
        {"active_nvlinks", count_or_null(gpu->nvml_index < 0 ? -1 : facts->active_nvlinks)},
        {"watts", moe_json_number(seen->watts)},
        {"power_limit_watts", moe_json_number(facts->power_limit_watts)},
        {"default_power_limit_watts", moe_json_number(facts->default_power_limit_watts)},
        {"celsius", count_or_null(seen->celsius)},
        {"sm_megahertz", count_or_null(seen->sm_megahertz)},
        {"throttle", count_or_null(seen->throttle)},
    };
    json_t *object = json_object();
    for (size_t field = 0; field < sizeof fields / sizeof *fields; field++)
        json_object_set_new(object, fields[field].key, fields[field].value);
    return object;
}

static json_t *gpu_json(const moe_checkup *checkup, int index)
{
    json_t *links = json_array(), *peers = json_array();
    for (int other = 0; other < checkup->topology.gpus; other++) {
        char cell[MOE_LINK_CELL_BYTES];
        moe_topology_cell(&checkup->topology, index, other, cell);
        json_array_append_new(links, json_string(cell));
        const moe_peer_access access = checkup->peer_access[index][other];
        json_array_append_new(peers, access == MOE_PEER_UNKNOWN ? json_null()
                                                                : json_boolean(access == MOE_PEER_ALLOWED));
    }
    json_t *gpu = json_pack("{si so so}", "index", index, "links", links, "peer_access", peers);
    json_t *health = checkup->file ? json_object() : health_json(&checkup->gpus[index]);
    json_object_update(gpu, health);
    json_decref(health);
    return gpu;
}

static json_t *host_json(const moe_checkup *checkup)
{
    if (checkup->file)
        return json_null();
    return json_pack("{so so so so}", "driver", text_or_null(checkup->driver_version), "free_bytes",
                     count_or_null(checkup->free_bytes), "shm_bytes",
                     count_or_null(checkup->shared_memory_bytes), "shm_free_bytes",
                     count_or_null(checkup->shared_memory_free_bytes));
}

static json_t *exchange_json(const moe_checkup *checkup, const moe_path_outcome *outcome)
{
    return json_pack("{ss so si ss sb ss so}", "asked", moe_path_name(outcome->asked), "path",
                     text_or_null(outcome->routes.ranks > 0 ? moe_name_routes(&outcome->routes).text : NULL),
                     "ranks", checkup->exchange_ranks, "device", checkup->usable_gpus > 0 ? "cuda" : "cpu",
                     "shared_gpu", outcome->routes.shares_gpu, "verdict",
                     moe_path_verdict_names[outcome->verdict], "reason", text_or_null(outcome->reason));
}

static json_t *finding_json(const moe_finding *finding)
{
    return json_pack("{ss ss so so ss}", "severity", moe_severity_names[finding->severity], "code",
                     finding->code, "gpu", count_or_null(finding->gpu), "message",
                     text_or_null(finding->what), "advice", finding->advice);
}

static json_t *checkup_json(const moe_checkup *checkup)
{
    json_t *gpus = json_array(), *nvlink_pairs = json_array(), *findings = json_array(),
           *exchanges = json_array();
    for (int index = 0; index < checkup->topology.gpus; index++)
        json_array_append_new(gpus, gpu_json(checkup, index));
    int pairs[MOE_MAX_GPU_PAIRS][2];
    const int pair_count = moe_topology_nvlink_pairs(&checkup->topology, pairs);
    for (int pair = 0; pair < pair_count; pair++)
        json_array_append_new(nvlink_pairs, json_pack("[ii]", pairs[pair][0], pairs[pair][1]));
    for (int index = 0; index < checkup->finding_count; index++)
        json_array_append_new(findings, finding_json(&checkup->findings[index]));
    for (int index = 0; index < checkup->exchange_count; index++)
        json_array_append_new(exchanges, exchange_json(checkup, &checkup->exchanges[index]));
    return json_pack("{so so so so so}", "gpus", gpus, "nvlink_pairs", nvlink_pairs, "findings", findings,
                     "host", host_json(checkup), "exchanges", exchanges);
}

static moe_status print(const moe_session *session, const moe_checkup *checkup)
{
    if (session->options.json)
        return moe_print_json(session, checkup_json(checkup));
    MOE_TRY(moe_checkup_print(stdout, checkup));
    return moe_flush_output();
}

static moe_status run(moe_session *session)
{
    const char *file = session->options.topology;
    moe_checkup *checkup = NULL;
    moe_status status = file ? moe_checkup_of_file(file, &checkup) : examine_host(session, &checkup);
    if (status == MOE_OK)
        status = moe_checkup_conclude(checkup);
    if (status == MOE_OK)
        status = print(session, checkup);
    if (status == MOE_OK && moe_checkup_count(checkup, MOE_FAULT) > 0)
        session->exit_status = MOE_FAILED;
    moe_checkup_destroy(checkup);
    return status;
}

const moe_command moe_doctor_command = {
    .name = "doctor",
    .usage = "[--topology FILE] [OPTION...]",
    .summary = "check the rig's links and health, and say what to do",
    .bit = MOE_FOR_DOCTOR,
    .starts_own_ranks = true,
    .prepare = prepare,
    .run = run,
};

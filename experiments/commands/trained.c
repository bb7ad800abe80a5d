#include "experiments/commands/trained.h"

#include "experiments/training/run_folder.h"
#include "router/placement.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

enum { USUAL_FOLDER_CONTEXT = 2048 };

/* CUDA, cuBLAS and NCCL take their share of a card after the device is opened. */
static const size_t gpu_margin_bytes = (size_t)1 << 30;

static moe_status read_kind(moe_trained *trained, const char *name)
{
    moe_options stored;
    moe_options_init(&stored);
    const moe_status status = moe_options_read_text(
        &stored, moe_checkpoint_state(trained->checkpoint)->options, name, MOE_SOURCE_STORED);
    trained->reads_text = stored.trained_on == MOE_TRAINED_ON_TEXT;
    moe_options_destroy(&stored);
    return status;
}

/* A name such as allenai/OLMoE-1B-7B-0924 is not looked up on the hub. */
static moe_status check_exists(const char *name)
{
    const char *slash = strchr(name, '/');
    if (moe_file_exists(name) || !slash || slash == name || strchr(slash + 1, '/') || name[0] == '.')
        return MOE_OK;
    return MOE_REFUSE(
        "cannot open the run %s: %s; give the folder that train's --out named, or for a model on "
        "the Hugging Face hub, the folder that 'hf download %s' fills",
        name, strerror(errno), name);
}

/* Rank 0 says what kind of model it is, as a run's folder need be only on its host. */
moe_status moe_trained_open(moe_session *session, const char *name, moe_trained *trained)
{
    moe_world *world = session->world;
    *trained = (moe_trained){.name = name};
    bool is_folder = moe_is_hf_folder(name);
    MOE_TRY(moe_session_agree(session, world->rank == 0 ? check_exists(name) : MOE_OK));
    MOE_TRY(moe_world_broadcast(world, MOE_TEAM_ALL, 0, &is_folder, sizeof is_folder));
    if (is_folder) {
        MOE_TRY(moe_session_agree(session, moe_hf_folder_open(name, &trained->folder)));
        trained->config = trained->folder.config.model;
        return MOE_OK;
    }
    MOE_TRY(moe_session_agree(session, moe_checkpoint_open(world, name, &trained->checkpoint)));
    trained->config = *moe_checkpoint_config(trained->checkpoint);
    return moe_session_agree(session, read_kind(trained, name));
}

moe_status moe_trained_fill(moe_session *session, const moe_trained *trained, moe_model *model)
{
    return moe_session_agree(
        session, trained->checkpoint
                     ? moe_checkpoint_load_weights(trained->checkpoint, model)
                     : moe_hf_folder_load(&trained->folder, model, (uint64_t)session->options.seed));
}

moe_status moe_trained_load(moe_session *session, moe_trained *trained, moe_model_use use, int sequences)
{
    const moe_model_options options = {
        .config = trained->config, .use = use, .sequences = sequences, .is_lean = true};
    int expert_ranks = 0;
    MOE_TRY(
        moe_session_agree(session, moe_choose_expert_ranks(session->world->ranks, trained->config.experts,
                                                           session->options.expert_ranks, &expert_ranks)));
    MOE_TRY(moe_session_open_rank(session, expert_ranks));
    MOE_TRY(moe_session_agree(session, moe_model_create(&session->rank, &options, &trained->model)));
    return moe_trained_fill(session, trained, trained->model);
}

void moe_trained_close(const moe_session *session, moe_trained *trained, moe_status status)
{
    /* After a failure that is this rank's alone, freeing device memory could wait for ever on a transfer. */
    if (status == MOE_OK || session->failure_is_shared || session->world->ranks == 1)
        moe_model_destroy(trained->model);
    moe_checkpoint_close(trained->checkpoint);
    moe_hf_folder_close(&trained->folder);
    *trained = (moe_trained){0};
}

int moe_trained_usual_context(const moe_model_config *config, bool is_folder)
{
    return is_folder ? MIN(config->context, USUAL_FOLDER_CONTEXT) : config->context;
}

static moe_status peek_run(const char *name, moe_trained_facts *facts)
{
    char path[PATH_MAX];
    MOE_TRY(check_exists(name));
    MOE_TRY(moe_find_checkpoint(name, path));
    moe_run_state state;
    moe_hdf5_file *file = NULL;
    char *text = NULL;
    moe_status status = moe_checkpoint_file_open(path, &state, &text, &file);
    if (status == MOE_OK)
        status = moe_options_read_text(&facts->options, text, path, MOE_SOURCE_STORED);
    if (status == MOE_OK)
        status = moe_model_config_from_options(&facts->options, &facts->config);
    free(text);
    return moe_hdf5_close(file, status);
}

moe_status moe_trained_peek(const char *name, moe_trained_facts *facts)
{
    *facts = (moe_trained_facts){.is_folder = moe_is_hf_folder(name)};
    moe_options_init(&facts->options);
    if (!facts->is_folder)
        return peek_run(name, facts);
    moe_hf_config config;
    MOE_TRY(moe_hf_config_read(name, &config));
    facts->config = config.model;
    facts->is_dense = !config.family->experts_key;
    return MOE_OK;
}

/* A prompt has no more tokens than bytes. */
static moe_status peek_for_generation(const moe_options *options, moe_model_config *config)
{
    moe_trained_facts facts;
    const moe_status status = moe_trained_peek(options->arguments.items[0], &facts);
    const size_t tokens = (options->prompt ? strlen(options->prompt) : 0) + 1 + options->tokens;
    *config = facts.config;
    if (facts.is_folder)
        config->context = (int)MIN((size_t)config->context, tokens);
    moe_options_destroy(&facts.options);
    return status;
}

static moe_status find_free_gpu_bytes(size_t *bytes)
{
    moe_device *device = NULL;
    MOE_TRY(moe_device_open(MOE_DEVICE_CUDA, 0, &device));
    const moe_status status = moe_device_free_bytes(device, bytes);
    moe_device_close(device);
    return status;
}

/* What goes wrong here goes wrong again when the model is loaded, and is reported there. */
int moe_trained_fewest_ranks(const moe_options *options)
{
    const int gpus = moe_usable_gpus(options);
    moe_model_options model = {.use = MOE_USE_GENERATION, .sequences = 1, .is_lean = true};
    size_t free_bytes = 0;
    if (gpus < 2 || peek_for_generation(options, &model.config) != MOE_OK ||
        find_free_gpu_bytes(&free_bytes) != MOE_OK)
        return 1;
    const int most = MIN(MIN(gpus, MOE_MAX_RANKS), model.config.experts);
    for (int ranks = 1; ranks < most; ranks++) {
        moe_model_memory memory = {0};
        if (moe_model_plan(&model, MOE_DEVICE_CUDA, ranks, &memory) != MOE_OK ||
            memory.parameter_bytes + memory.activation_bytes + gpu_margin_bytes <= free_bytes)
            return ranks;
    }
    return most;
}

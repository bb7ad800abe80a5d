#include "experiments/commands/trained.h"

#include "experiments/commands/tokenizing.h"
#include "experiments/training/run_folder.h"
#include "router/placement.h"

#include <libgen.h>
#include <stdlib.h>
#include <sys/param.h>

/* CUDA, cuBLAS and NCCL take their share of a card after the device is opened. */
static const size_t gpu_margin_bytes = (size_t)1 << 30;

static moe_status read_kind(moe_trained *trained, const char *name, bool *has_tokenizer)
{
    moe_options stored;
    moe_options_init(&stored);
    const moe_status status = moe_options_read_text(
        &stored, moe_checkpoint_state(trained->checkpoint)->options, name, MOE_SOURCE_STORED);
    trained->reads_text = stored.trained_on == MOE_TRAINED_ON_TEXT;
    *has_tokenizer = stored.tokenizer != NULL;
    moe_options_destroy(&stored);
    return status;
}

/* A run's tokenizer lies beside its checkpoints. */
static moe_status open_tokenizer(moe_session *session, moe_trained *trained, const char *name, bool has_own)
{
    if (trained->reads_text && session->options.tokenizer)
        return moe_session_agree(
            session,
            MOE_REFUSE("%s was trained on bytes, not on a tokenizer's ids; leave out --tokenizer", name));
    char checkpoint[PATH_MAX];
    const bool is_found = has_own && moe_find_checkpoint(name, checkpoint) == MOE_OK;
    return moe_session_open_tokenizer(session, is_found ? dirname(checkpoint) : NULL,
                                      "the model was trained with that one, so leave out --tokenizer",
                                      &trained->tokenizer);
}

moe_status moe_trained_open(moe_session *session, moe_trained *trained)
{
    const char *name = session->options.arguments.items[0];
    *trained = (moe_trained){0};
    MOE_TRY(moe_session_agree(session, moe_checkpoint_open(session->world, name, &trained->checkpoint)));
    trained->config = *moe_checkpoint_config(trained->checkpoint);
    bool has_tokenizer = false;
    MOE_TRY(moe_session_agree(session, read_kind(trained, name, &has_tokenizer)));
    return open_tokenizer(session, trained, name, has_tokenizer);
}

moe_status moe_trained_load(moe_session *session, moe_trained *trained, moe_model_use use, int sequences)
{
    const moe_model_options options = {.config = trained->config, .use = use, .sequences = sequences};
    int expert_ranks = 0;
    MOE_TRY(
        moe_session_agree(session, moe_choose_expert_ranks(session->world->ranks, trained->config.experts,
                                                           session->options.expert_ranks, &expert_ranks)));
    MOE_TRY(moe_session_open_rank(session, expert_ranks));
    MOE_TRY(moe_session_agree(session, moe_model_create(&session->rank, &options, &trained->model)));
    return moe_session_agree(session, moe_checkpoint_load(trained->checkpoint, trained->model));
}

void moe_trained_close(const moe_session *session, moe_trained *trained, moe_status status)
{
    /* After a failure that is this rank's alone, freeing device memory could wait for ever on a transfer. */
    if (status == MOE_OK || session->failure_is_shared || session->world->ranks == 1)
        moe_model_destroy(trained->model);
    moe_checkpoint_close(trained->checkpoint);
    moe_tokenizer_close(trained->tokenizer);
    *trained = (moe_trained){0};
}

static moe_status peek_config(const char *name, moe_model_config *config)
{
    moe_run_folder folder;
    MOE_TRY(moe_run_folder_name(&folder, name));
    moe_run_state state;
    moe_options stored;
    moe_hdf5_file *file = NULL;
    char *text = NULL;
    moe_options_init(&stored);
    const char *path = moe_file_exists(folder.checkpoint) ? folder.checkpoint : name;
    moe_status status = moe_checkpoint_file_open(path, &state, &text, &file);
    if (status == MOE_OK)
        status = moe_options_read_text(&stored, text, path, MOE_SOURCE_STORED);
    if (status == MOE_OK)
        status = moe_model_config_from_options(&stored, config);
    status = moe_hdf5_close(file, status);
    moe_options_destroy(&stored);
    free(text);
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
    moe_model_options model = {.use = MOE_USE_GENERATION, .sequences = 1};
    size_t free_bytes = 0;
    if (gpus < 2 || peek_config(options->arguments.items[0], &model.config) != MOE_OK ||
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

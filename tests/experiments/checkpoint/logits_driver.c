/* The logits of Hugging Face models, which no command prints.
 *
 *     logits_driver DEVICE FOLDER...
 *
 * A folder's file `tokens` holds int32 ids. Its file `logits` gets the logits after the first three of them,
 * which go in as one pass, and after each later one, which goes in by itself. */
#include "experiments/checkpoint/hugging_face/folder.h"
#include "tests/experiments/model/poison.h"

#include <stdlib.h>
#include <string.h>

enum { PREFILL = 3, MOST_TOKENS = 64, TIMEOUT_SECONDS = 60 };

static FILE *open_in(const char *folder, const char *name, const char *mode)
{
    char path[PATH_MAX];
    return moe_join_path(folder, name, path) == MOE_OK ? fopen(path, mode) : NULL;
}

static moe_status write_logits(const char *folder, moe_model *model, float *logits, FILE *out)
{
    const size_t vocab = moe_model_options_of(model)->config.vocab;
    int32_t tokens[MOST_TOKENS];
    FILE *file = open_in(folder, "tokens", "rb");
    if (!file)
        return MOE_FAIL("cannot open its tokens");
    const int count = (int)fread(tokens, sizeof *tokens, MOST_TOKENS, file);
    fclose(file);
    for (int cached = 0, end = PREFILL; end <= count; cached = end++) {
        MOE_TRY(moe_model_extend(model, tokens + cached, out ? cached : 0, out ? end - cached : 0, logits));
        if (out && fwrite(logits, sizeof *logits, vocab, out) != vocab)
            return MOE_FAIL("cannot write its logits");
    }
    return MOE_OK;
}

static moe_status run_model(const moe_hf_folder *folder, moe_model *model)
{
    const bool leads = moe_model_rank(model)->world->rank == 0;
    MOE_TRY(moe_hf_folder_load(folder, model, 0));
    MOE_TRY(poison_model(model));
    float *logits = calloc(folder->config.model.vocab, sizeof *logits);
    FILE *out = leads ? open_in(folder->path, "logits", "wb") : NULL;
    const moe_status status = logits && (out || !leads) ? write_logits(folder->path, model, logits, out)
                                                        : MOE_FAIL("cannot begin its logits");
    if (out)
        fclose(out);
    free(logits);
    return status;
}

static moe_status run_folder(moe_rank *rank, moe_world *world, moe_device_kind device, const char *path)
{
    moe_hf_folder folder;
    moe_model *model = NULL;
    MOE_TRY(moe_hf_folder_open(path, &folder));
    const int expert_ranks = folder.config.model.experts < world->ranks ? 1 : world->ranks;
    if (!rank->exchange || expert_ranks != world->mesh.expert_ranks) {
        const moe_rank_options choices = {.device = device,
                                          .transport = MOE_TRANSPORT_AUTO,
                                          .mesh = moe_mesh_in_order(world->ranks, 1, expert_ranks)};
        moe_rank_close(rank);
        MOE_TRY(moe_rank_open(rank, world, choices));
    }
    const moe_model_options options = {.config = folder.config.model,
                                       .use = MOE_USE_GENERATION,
                                       .layout = moe_layout_of(world->mesh, folder.config.model.layers),
                                       .sequences = 1};
    MOE_TRY(moe_model_create(rank, &options, &model));
    MOE_TRY(run_model(&folder, model));
    moe_model_destroy(model);
    moe_hf_folder_close(&folder);
    return MOE_OK;
}

int main(int argc, char **argv)
{
    moe_world *world = NULL;
    if (argc < 3 || moe_world_open(TIMEOUT_SECONDS, &world) != MOE_OK) {
        fprintf(stderr, "usage: logits_driver DEVICE FOLDER...\n%s\n", moe_error_message());
        return MOE_BAD_INPUT;
    }
    const moe_device_kind device = strcmp(argv[1], "cuda") == 0 ? MOE_DEVICE_CUDA : MOE_DEVICE_CPU;
    moe_rank rank = {0};
    for (int index = 2; index < argc; index++)
        if (run_folder(&rank, world, device, argv[index]) != MOE_OK) {
            fprintf(stderr, "%s, rank %d: %s\n", argv[index], world->rank, moe_error_message());
            moe_world_abort(world, MOE_FAILED);
        }
    moe_rank_close(&rank);
    moe_world_close(world);
    return MOE_OK;
}

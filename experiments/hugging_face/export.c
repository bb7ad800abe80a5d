#include "experiments/hugging_face/export.h"

#include "experiments/hugging_face/tokenizer_files.h"
#include "experiments/training/run_folder.h"
#include "runtime/durable.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Where one of their tensors starts in ours. */
typedef struct {
    const moe_tensor *tensor;
    int expert, first_row;
} origin;

typedef struct {
    const moe_hf_export *request;
    moe_parameters table;
    moe_safetensor *tensors;
    origin *origins;
    int count;
    moe_run_folder folder; /* for its lock */
    moe_strings old_names, names;
} exporter;

static moe_status list_tensors(exporter *work)
{
    const moe_hf_config *config = &work->request->config;
    MOE_TRY(moe_parameters_create(&work->table, &config->model, 1, 0));
    const moe_tensor *const end = work->table.tensors + work->table.tensor_count;
    size_t most = 1;
    for (const moe_tensor *tensor = work->table.tensors; tensor < end; tensor++)
        most += (size_t)tensor->held * MOE_HF_MOST_PARTS;
    work->tensors = calloc(most, sizeof *work->tensors);
    work->origins = calloc(most, sizeof *work->origins);
    if (!work->tensors || !work->origins)
        return MOE_FAIL("out of host memory for a list of tensors");
    for (const moe_tensor *tensor = work->table.tensors; tensor < end; tensor++)
        for (int expert = 0; expert < tensor->held; expert++) {
            moe_hf_part parts[MOE_HF_MOST_PARTS];
            const int count = moe_hf_parts(config->family->form, &config->model, tensor, expert, parts);
            for (int part = 0; part < count; part++, work->count++) {
                work->tensors[work->count] = parts[part].theirs;
                work->tensors[work->count].type = work->request->type;
                work->origins[work->count] = (origin){tensor, expert, parts[part].first_row};
            }
        }
    return MOE_OK;
}

static moe_status read_rows(void *source, int index, int first_row, int rows, float *values)
{
    const exporter *work = source;
    const origin *from = &work->origins[index];
    const moe_piece piece = {.expert = from->expert, .first_row = from->first_row + first_row, .rows = rows};
    return work->request->read_piece(work->request->source, from->tensor, piece, values);
}

/* Whether a name is that of a model's file, followed by `suffix`. */
static bool is_model_file(const char *name, const char *suffix)
{
    char pattern[NAME_MAX];
    snprintf(pattern, sizeof pattern, "@(%s|%s|model?(-+([0-9])-of-+([0-9])).safetensors)%s", MOE_HF_CONFIG,
             MOE_SAFETENSORS_INDEX, suffix);
    bool matches = fnmatch(pattern, name, FNM_EXTMATCH) == 0;
    for (const char *const *file = moe_hf_tokenizer_files; *file && !matches; file++)
        matches = strncmp(name, *file, strlen(*file)) == 0 && strcmp(name + strlen(*file), suffix) == 0;
    return matches;
}

static moe_status list_model_files(const char *out, const char *suffix, moe_strings *names)
{
    DIR *listing = opendir(out);
    if (!listing)
        return MOE_REFUSE("cannot list %s: %s; choose another --out", out, strerror(errno));
    moe_status status = MOE_OK;
    for (const struct dirent *entry = readdir(listing); entry && status == MOE_OK; entry = readdir(listing))
        if (is_model_file(entry->d_name, suffix))
            status = moe_strings_add(names, entry->d_name);
    closedir(listing);
    return status;
}

static moe_status claim_folder(exporter *work)
{
    const char *out = work->request->out;
    MOE_TRY(moe_run_folder_name(&work->folder, out));
    if (moe_file_exists(work->folder.checkpoint) || moe_file_exists(work->folder.config))
        return MOE_REFUSE("%s is a run's folder; choose another --out", out);
    MOE_TRY(moe_run_folder_make(&work->folder));
    MOE_TRY(list_model_files(out, "", &work->old_names));
    if (work->old_names.count > 0 && !work->request->replaces)
        return MOE_REFUSE("%s already holds a model (%s); replace it with --force, or choose another --out",
                          out, work->old_names.items[0]);
    return MOE_OK;
}

/* This export's, or those that a killed one left. */
static void remove_drafts(const exporter *work)
{
    moe_strings drafts = {0};
    list_model_files(work->request->out, MOE_DRAFT_SUFFIX, &drafts);
    for (int index = 0; index < drafts.count; index++)
        unlinkat(work->folder.lock, drafts.items[index], 0);
    moe_strings_clear(&drafts);
}

static moe_status write_drafts(exporter *work)
{
    const moe_hf_export *request = work->request;
    const moe_safetensors_content content = {.tensors = work->tensors,
                                             .count = work->count,
                                             .shard_bytes = request->shard_bytes,
                                             .read_rows = read_rows,
                                             .source = work};
    MOE_TRY(request->write_tokenizer(request->source, request->out, &work->names));
    MOE_TRY(moe_safetensors_write(request->out, &content, &work->names));
    char *text = NULL;
    MOE_TRY(moe_hf_config_write(&request->config, request->type, &text));
    const moe_status status = moe_hf_write_text(request->out, MOE_HF_CONFIG, text, &work->names);
    free(text);
    return status;
}

static moe_status remove_old(const exporter *work, const char *name)
{
    if (unlinkat(work->folder.lock, name, 0) != 0 && errno != ENOENT)
        return MOE_FAIL("cannot remove %s from %s: %s", name, work->request->out, strerror(errno));
    return MOE_OK;
}

/* The old model goes only when the new one is on the disk. */
static moe_status publish(const exporter *work)
{
    char path[PATH_MAX], draft[PATH_MAX];
    for (int index = 0; index < work->names.count; index++) {
        MOE_TRY(moe_join_path(work->request->out, work->names.items[index], path));
        MOE_TRY(moe_draft_path(path, draft));
        MOE_TRY(moe_sync_path(draft));
    }
    MOE_TRY(remove_old(work, MOE_HF_CONFIG));
    for (int index = 0; index < work->old_names.count; index++)
        MOE_TRY(remove_old(work, work->old_names.items[index]));
    for (int index = 0; index < work->names.count; index++) {
        MOE_TRY(moe_join_path(work->request->out, work->names.items[index], path));
        MOE_TRY(moe_publish_draft(path));
    }
    return MOE_OK;
}

static moe_status write_folder(exporter *work)
{
    const bool is_new = !moe_file_exists(work->request->out);
    MOE_TRY(list_tensors(work));
    MOE_TRY(claim_folder(work));
    remove_drafts(work);
    moe_status status = write_drafts(work);
    if (status == MOE_OK)
        status = publish(work);
    if (status != MOE_OK)
        remove_drafts(work);
    if (status != MOE_OK && is_new)
        rmdir(work->request->out);
    return status;
}

moe_status moe_hf_export_model(const moe_hf_export *request, moe_hf_export_result *result)
{
    exporter work = {.request = request, .folder.lock = -1};
    const moe_status status = write_folder(&work);
    *result = (moe_hf_export_result){0};
    for (int index = 0; index < work.count; index++) {
        result->weight_bytes += work.tensors[index].bytes;
        result->shards = work.tensors[index].file + 1;
    }
    result->parameters = result->weight_bytes / (int64_t)moe_float_bytes(request->type);
    moe_run_folder_release(&work.folder);
    moe_strings_clear(&work.old_names);
    moe_strings_clear(&work.names);
    moe_parameters_destroy(&work.table);
    free(work.tensors);
    free(work.origins);
    return status;
}

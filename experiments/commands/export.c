/* moerig export: a run, or a Hugging Face folder, as a Hugging Face folder. */
#include "experiments/hugging_face/export.h"
#include "experiments/commands/trained.h"
#include "experiments/hugging_face/tokenizer_files.h"
#include "experiments/report/units.h"
#include "experiments/training/run_folder.h"

#include <string.h>

_Static_assert(MOE_FP32 == 0 && MOE_BF16 == 1 && MOE_FP16 == 2 && MOE_FLOAT_TYPES == 3, "--dtype");

static moe_status prepare(moe_options *options)
{
    options->ranks = 1;
    options->device = MOE_DEVICE_CPU;
    if (!options->out)
        return MOE_REFUSE("export needs a folder for the model; give --out DIR");
    if (moe_same_file(options->out, options->arguments.items[0]))
        return MOE_REFUSE("%s is the model to be exported; choose another --out", options->out);
    return MOE_OK;
}

static moe_status read_piece(void *source, const moe_tensor *tensor, moe_piece piece, float *values)
{
    const moe_trained *trained = source;
    return trained->checkpoint ? moe_checkpoint_read_piece(trained->checkpoint, tensor, piece, values)
                               : moe_hf_folder_read(&trained->folder, tensor, piece, values);
}

/* A Hugging Face model's own files come first, as they hold its chat template too. */
static moe_status write_tokenizer(void *source, const char *out, moe_strings *names)
{
    const moe_trained *trained = source;
    const char *files = trained->texts.hf_files;
    if (files[0] && (!trained->tokenizer || moe_folder_holds(files, MOE_TOKENIZER_NAME)))
        return moe_hf_copy_tokenizer(files, out, names);
    if (trained->tokenizer)
        return moe_hf_write_tokenizer(trained->tokenizer, trained->separator, out, names);
    return trained->reads_text ? moe_hf_write_byte_tokenizer(out, names) : MOE_OK;
}

static moe_status describe(const moe_trained *trained, moe_hf_export *request)
{
    if (trained->tokenizer && !trained->texts.own_tokenizer[0] &&
        moe_tokenizer_vocab(trained->tokenizer) > trained->config.vocab)
        return MOE_REFUSE(
            "the tokenizer has %d ids, but the model only %d; give the one that it was trained with",
            moe_tokenizer_vocab(trained->tokenizer), trained->config.vocab);
    if (trained->checkpoint) {
        request->config = (moe_hf_config){.model = trained->config, .tokens = trained->texts.special};
        moe_hf_special_tokens *tokens = &request->config.tokens;
        if (tokens->end_count == 0)
            tokens->ends[tokens->end_count++] = trained->separator;
        request->type = MOE_FP32;
    } else {
        request->config = trained->folder.config;
        request->type = trained->folder.type;
        if (!request->config.family->experts_key) /* several dense families are alike to us */
            return MOE_OK;
    }
    if (moe_hf_choose_family(&trained->config, &request->config.family) != MOE_OK)
        return MOE_REFUSE("cannot export %s: %s", trained->name, moe_error_message());
    return MOE_OK;
}

static moe_status print_result(const moe_session *session, const moe_hf_export *request,
                               const moe_hf_export_result *result)
{
    const bool has_tokenizer = moe_folder_holds(request->out, "tokenizer.json") ||
                               moe_folder_holds(request->out, "tokenizer_config.json");
    if (!has_tokenizer)
        moe_say(session, "Note: the model has no tokenizer; give the one that made its ids as --tokenizer");
    if (session->options.json)
        return moe_print_json(
            session,
            json_pack("{so ss ss sI sI si sb}", "out", moe_json_string(request->out), "architecture",
                      request->config.family->architecture, "dtype", moe_float_type_name(request->type),
                      "parameters", (json_int_t)result->parameters, "bytes", (json_int_t)result->weight_bytes,
                      "shards", result->shards, "tokenizer", has_tokenizer));
    printf("%s holds a %s of %s parameters: %s of %s in %d file%s\n", request->out,
           request->config.family->architecture, moe_count_words((double)result->parameters).text,
           moe_bytes_words((double)result->weight_bytes).text, moe_float_type_name(request->type),
           result->shards, moe_plural(result->shards));
    return moe_flush_output();
}

static moe_status write_model(const moe_session *session, moe_trained *trained)
{
    const moe_options *options = &session->options;
    moe_hf_export request = {.out = options->out,
                             .replaces = options->force,
                             .shard_bytes = options->shard_bytes,
                             .read_piece = read_piece,
                             .write_tokenizer = write_tokenizer,
                             .source = trained};
    moe_hf_export_result result;
    MOE_TRY(describe(trained, &request));
    if (options->dtype != MOE_FLOAT_TYPES)
        request.type = (moe_float_type)options->dtype;
    MOE_TRY(moe_hf_export_model(&request, &result));
    return print_result(session, &request, &result);
}

static moe_status run(moe_session *session)
{
    if (session->world->ranks > 1)
        return moe_session_agree(session,
                                 MOE_REFUSE("export is one process; start it without mpirun or srun"));
    moe_trained trained = {0};
    moe_status status = moe_trained_open(session, session->options.arguments.items[0], &trained);
    if (status == MOE_OK)
        status = write_model(session, &trained);
    moe_trained_close(session, &trained, status);
    return status;
}

const moe_command moe_export_command = {
    .name = "export",
    .usage = "MODEL --out DIR [OPTION...]",
    .summary = "write a model as a Hugging Face folder",
    .bit = MOE_FOR_EXPORT,
    .min_arguments = 1,
    .max_arguments = 1,
    .prepare = prepare,
    .run = run,
};

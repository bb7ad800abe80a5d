#include "experiments/inference/generation.h"

#include "experiments/inference/spelling.h"
#include "experiments/support/memory.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* CUDA, cuBLAS and NCCL take their share of a card after the device is opened. */
static const size_t gpu_margin_bytes = (size_t)1 << 30;

/* The last new token is never read. */
static int needed_context(const moe_hf_reach *reach, int64_t prompt_tokens, int new_tokens)
{
    return (int)MIN(reach->longest, prompt_tokens + new_tokens - 1);
}

/* A prompt has no more tokens than bytes. */
static moe_status peek(const moe_options *options, moe_model_config *config)
{
    moe_trained_facts facts;
    const moe_status status = moe_trained_peek(options->arguments.items[0], &facts);
    const size_t prompt_tokens = (options->prompt ? strlen(options->prompt) : 0) + 1;
    *config = facts.config;
    config->context = needed_context(&facts.reach, (int64_t)prompt_tokens, options->tokens);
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
int moe_generation_fewest_ranks(const moe_options *options)
{
    const int gpus = moe_usable_gpus(options);
    moe_model_options model = {.use = MOE_USE_GENERATION, .sequences = 1};
    size_t free_bytes = 0;
    if (gpus < 2 || peek(options, &model.config) != MOE_OK || find_free_gpu_bytes(&free_bytes) != MOE_OK)
        return 1;
    const int most = MIN(MIN(gpus, MOE_MAX_RANKS), model.config.experts);
    for (int ranks = 1; ranks < most; ranks++) {
        moe_model_memory memory = {0};
        model.layout = moe_layout_of(moe_mesh_in_order(ranks, 1, ranks), model.config.layers);
        if (moe_model_plan(&model, MOE_DEVICE_CUDA, &memory) != MOE_OK ||
            memory.parameter_bytes + memory.activation_bytes + gpu_margin_bytes <= free_bytes)
            return ranks;
    }
    return most;
}

static moe_status read_prompt(moe_generation *generation)
{
    const moe_options *options = &generation->session->options;
    moe_trained *trained = &generation->trained;
    generation->prompt = options->prompt && *options->prompt ? options->prompt : "\n";
    MOE_TRY(moe_encode_prompt(generation->session, trained, generation->prompt, &generation->tokens));
    generation->prompt_count = (int)generation->tokens.count;
    const int context = needed_context(&trained->texts.reach, generation->prompt_count, options->tokens);
    trained->config.context = context;
    generation->first = MAX(0, generation->prompt_count - context);
    return moe_hf_check_context(&trained->texts.reach, context, trained->name,
                                "shorten the prompt, or lower --tokens");
}

moe_status moe_generation_open(moe_session *session, moe_generation *generation)
{
    *generation = (moe_generation){.session = session};
    MOE_TRY(moe_trained_open(session, session->options.arguments.items[0], &generation->trained));
    MOE_TRY(moe_session_agree(session, read_prompt(generation)));
    generation->sampling = (moe_sampling){.choices = moe_spelt_vocab(&generation->trained),
                                          .temperature = session->options.temperature,
                                          .seed = (uint64_t)session->options.seed};
    generation->logits = moe_allocate((size_t)generation->trained.config.vocab, sizeof *generation->logits);
    MOE_TRY(moe_trained_load(session, &generation->trained, MOE_USE_GENERATION, 1));
    if (generation->first > 0)
        moe_say(session, "Note: the model sees only the last %d of the prompt's %d tokens",
                generation->trained.config.context, generation->prompt_count);
    generation->start_seconds = moe_seconds();
    return MOE_OK;
}

void moe_generation_close(moe_generation *generation, moe_status status)
{
    moe_trained_close(generation->session, &generation->trained, status);
    free(generation->tokens.items);
    free(generation->logits);
}

/* Gives the model the tokens that its cache lacks. A full context starts again from its latest half. */
static moe_status predict(moe_generation *generation)
{
    const int context = generation->trained.config.context;
    const int64_t count = (int64_t)generation->tokens.count;
    if (count - generation->first > context) {
        generation->first = count - (context + 1) / 2;
        generation->cached = 0;
    }
    const int64_t cached = generation->cached, next = generation->first + cached;
    generation->cached = count - generation->first;
    return moe_model_extend(generation->trained.model, generation->tokens.items + next, (int)cached,
                            (int)(count - next), generation->logits);
}

static moe_status add_token(moe_generation *generation, int end_count)
{
    int32_t id = 0;
    MOE_TRY(predict(generation));
    MOE_TRY(moe_sample(&generation->sampling, generation->logits, generation->made, &id));
    for (int i = 0; i < end_count; i++)
        generation->has_ended |= id == generation->trained.texts.special.ends[i];
    return moe_ids_add(&generation->tokens, &id, 1);
}

bool moe_generation_is_over(const moe_generation *generation)
{
    return generation->has_ended || generation->made == generation->session->options.tokens;
}

moe_status moe_generation_advance(moe_generation *generation)
{
    moe_world *world = generation->session->world;
    const int end_count =
        generation->session->options.no_stop ? 0 : generation->trained.texts.special.end_count;
    if (world->rank == 0)
        MOE_TRY(add_token(generation, end_count));
    else
        MOE_TRY(
            moe_model_extend(generation->trained.model, generation->tokens.items, 0, 0, generation->logits));
    if (end_count > 0)
        MOE_TRY(moe_world_broadcast(world, MOE_TEAM_ALL, 0, &generation->has_ended,
                                    sizeof generation->has_ended));
    generation->seconds = moe_seconds() - generation->start_seconds;
    if (++generation->made == 1)
        generation->first_token_seconds = generation->seconds;
    return MOE_OK;
}

void moe_generation_print_latest(const moe_generation *generation)
{
    const moe_ids *tokens = &generation->tokens;
    const size_t first = generation->made == 1 ? 0 : tokens->count - 1;
    if (moe_has_text(&generation->trained))
        moe_write_text(&generation->trained, tokens->items + first,
                       tokens->count - first - generation->has_ended, stdout);
    else
        for (size_t i = first; i < tokens->count; i++)
            printf("%s%d", i > 0 ? " " : "", tokens->items[i]);
    if (moe_generation_is_over(generation))
        putchar('\n');
}

json_object *moe_generation_as_json(const moe_generation *generation)
{
    const moe_trained *trained = &generation->trained;
    const int32_t *made = generation->tokens.items + generation->prompt_count;
    const int count = generation->made;
    json_object *ids = moe_json_array();
    for (int i = 0; i < count; i++)
        moe_json_append(ids, moe_json_integer(made[i]));
    json_object *text =
        moe_has_text(trained) ? moe_text_as_json(trained, made, (size_t)count - generation->has_ended) : NULL;
    return MOE_JSON_OBJECT({"prompt", moe_json_string(generation->prompt)}, {"text", text}, {"ids", ids},
                           {"tokens", moe_json_integer(count)},
                           {"tokens_per_s", moe_json_number(count / generation->seconds)},
                           {"seconds", moe_json_number(generation->seconds)},
                           {"first_token_seconds", moe_json_number(generation->first_token_seconds)});
}

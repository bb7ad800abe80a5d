/* moerig generate: samples a continuation, a token at a time. Rank 0 holds the sequence, and the other ranks
 * only serve their experts. */
#include "experiments/commands/trained.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

static const char ID_SEPARATORS[] = " \t\r\n,[]";

typedef struct {
    moe_session *session;
    moe_trained trained;
    const char *prompt;
    int32_t *tokens; /* the prompt's, then the new ones */
    int prompt_count, count;
    int first, cached; /* the cache holds tokens[first .. first + cached) */
    float *logits;
} generation;

static moe_status prepare(moe_options *options)
{
    if (options->ranks == 0 && !moe_world_was_launched())
        options->ranks =
            options->expert_ranks > 0 ? options->expert_ranks : moe_trained_fewest_ranks(options);
    return MOE_OK;
}

static moe_status read_prompt_ids(generation *work)
{
    const char *at = work->prompt + strspn(work->prompt, ID_SEPARATORS);
    while (isdigit((unsigned char)*at)) {
        char *end = NULL;
        const long id = strtol(at, &end, 10);
        work->tokens[work->count++] = (int32_t)MIN(id, INT32_MAX);
        at = end + strspn(end, ID_SEPARATORS);
    }
    if (*at || work->count == 0)
        return MOE_REFUSE("the model was trained on token files, so it reads and writes ids, not text; give "
                          "ids from its tokenizer, such as --prompt \"464 3290\"");
    return MOE_OK;
}

static moe_status read_prompt(generation *work)
{
    const moe_options *options = &work->session->options;
    const int vocab = work->trained.config.vocab;
    work->prompt = options->prompt && *options->prompt ? options->prompt : "\n";
    work->tokens = calloc(strlen(work->prompt) + (size_t)options->tokens, sizeof *work->tokens);
    work->logits = calloc((size_t)vocab, sizeof *work->logits);
    if (!work->tokens || !work->logits)
        return MOE_FAIL("out of memory for %d tokens; lower --tokens", options->tokens);
    if (work->trained.reads_text)
        for (const char *at = work->prompt; *at; at++)
            work->tokens[work->count++] = (unsigned char)*at;
    else
        MOE_TRY(read_prompt_ids(work));
    work->prompt_count = work->count;
    for (int i = 0; i < work->count; i++)
        if (work->tokens[i] >= vocab)
            return MOE_REFUSE(
                "token %d of the prompt has id %d, but the model's vocabulary is %d; change --prompt", i,
                work->tokens[i], vocab);
    work->first = MAX(0, work->count - work->trained.config.context);
    return MOE_OK;
}

/* Gives rank 0 the logits that follow its tokens. A full context starts again from its latest half. */
static moe_status predict(generation *work)
{
    const int context = work->trained.config.context;
    if (work->session->world->rank != 0)
        return moe_model_extend(work->trained.model, work->tokens, 0, 0, work->logits);
    if (work->count - work->first > context) {
        work->first = work->count - (context + 1) / 2;
        work->cached = 0;
    }
    const int cached = work->cached;
    work->cached = work->count - work->first;
    return moe_model_extend(work->trained.model, work->tokens + work->first + cached, cached,
                            work->cached - cached, work->logits);
}

/* Draws from softmax(logits / temperature), given a uniform value below 1. */
static int32_t sample(const float *logits, int count, double temperature, double uniform)
{
    int32_t best = 0;
    for (int id = 1; id < count; id++)
        if (logits[id] > logits[best])
            best = id;
    if (temperature == 0)
        return best;
    double total = 0;
    for (int id = 0; id < count; id++)
        total += exp((logits[id] - logits[best]) / temperature);
    double left = uniform * total;
    for (int id = 0; id < count; id++) {
        left -= exp((logits[id] - logits[best]) / temperature);
        if (left < 0)
            return id;
    }
    return best;
}

static moe_status add_token(generation *work)
{
    const moe_options *options = &work->session->options;
    const int vocab = work->trained.config.vocab;
    const int choices = work->trained.reads_text ? MIN(vocab, MOE_BYTE_VOCAB) : vocab;
    for (int id = 0; id < choices; id++)
        if (!isfinite(work->logits[id]))
            return MOE_FAIL("the model's logits are not finite, so its training diverged; use an earlier "
                            "checkpoint");
    const uint64_t bits = moe_random(moe_random((uint64_t)options->seed, MOE_KEY_SAMPLING),
                                     (uint64_t)(work->count - work->prompt_count));
    work->tokens[work->count++] =
        sample(work->logits, choices, options->temperature, (double)(bits >> 11) * 0x1p-53);
    return MOE_OK;
}

/* A young model writes any byte, and a terminal would obey the control characters. */
static moe_status print_tokens(const generation *work, int first)
{
    for (int i = first; i < work->count; i++) {
        const int id = work->tokens[i];
        if (!work->trained.reads_text)
            printf("%s%d", i > 0 ? " " : "", id);
        else
            putchar(iscntrl(id) && id != '\n' && id != '\t' && isatty(STDOUT_FILENO) ? '?' : id);
    }
    return moe_flush_output();
}

static moe_status print_json(const generation *work, double seconds)
{
    const int count = work->count - work->prompt_count;
    json_t *ids = json_array();
    char *bytes = calloc((size_t)count + 1, 1);
    for (int i = 0; bytes && i < count; i++) {
        json_array_append_new(ids, json_integer(work->tokens[work->prompt_count + i]));
        bytes[i] = (char)work->tokens[work->prompt_count + i];
    }
    json_t *text = bytes && work->trained.reads_text ? moe_json_text(bytes, (size_t)count) : json_null();
    free(bytes);
    return moe_print_json(work->session,
                          json_pack("{so so so si so}", "prompt",
                                    moe_json_text(work->prompt, strlen(work->prompt)), "text", text, "ids",
                                    ids, "tokens", count, "tokens_per_s", moe_json_number(count / seconds)));
}

static moe_status generate(generation *work)
{
    moe_session *session = work->session;
    MOE_TRY(moe_trained_open(session, session->options.arguments.items[0], &work->trained));
    MOE_TRY(moe_session_agree(session, read_prompt(work)));
    if (!work->trained.checkpoint) /* a folder's context may be far more than fits, or is needed */
        work->trained.config.context =
            MIN(work->trained.config.context, work->count + session->options.tokens);
    MOE_TRY(moe_trained_load(session, &work->trained, MOE_USE_GENERATION, 1));
    if (work->first > 0)
        moe_say(session, "Note: the model sees only the last %d of the prompt's %d tokens",
                work->trained.config.context, work->count);

    const bool leads = session->world->rank == 0;
    const double start = moe_seconds();
    for (int made = 0; made < session->options.tokens; made++) {
        MOE_TRY(predict(work));
        if (leads)
            MOE_TRY(add_token(work));
        if (leads && !session->options.json)
            MOE_TRY(print_tokens(work, made == 0 ? 0 : work->count - 1));
    }
    if (!leads)
        return MOE_OK;
    if (session->options.json)
        return print_json(work, moe_seconds() - start);
    putchar('\n');
    return moe_flush_output();
}

static moe_status run(moe_session *session)
{
    generation work = {.session = session};
    const moe_status status = generate(&work);
    moe_trained_close(session, &work.trained, status);
    free(work.tokens);
    free(work.logits);
    return status;
}

const moe_command moe_generate_command = {
    .name = "generate",
    .usage = "MODEL [--prompt TEXT] [OPTION...]",
    .summary = "sample a continuation from a trained model",
    .bit = MOE_FOR_GENERATE,
    .min_arguments = 1,
    .max_arguments = 1,
    .prepare = prepare,
    .run = run,
};

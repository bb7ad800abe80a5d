/* moerig eval: a model's loss over all of some data, in consecutive windows. */
#include "experiments/commands/tokenizing.h"
#include "experiments/commands/trained.h"
#include "experiments/training/evaluation.h"

static moe_status prepare(moe_options *options)
{
    return options->data.count > 0 ? MOE_OK : MOE_REFUSE("eval needs data to measure on; give --data FILE");
}

static moe_status check_data(const moe_trained *trained, moe_span *span)
{
    const moe_corpus_facts *facts = moe_corpus_facts_of(span->corpus);
    span->tokens = facts->tokens;
    if (facts->is_text && !trained->reads_text)
        return moe_trained_refuse_text(trained, moe_corpus_name(span->corpus));
    if (span->tokens < 2)
        return MOE_REFUSE("%s is too short: its one token leaves nothing to predict; give more data",
                          moe_corpus_name(span->corpus));
    return moe_corpus_limit_ids(span->corpus, trained->config.vocab,
                                "give data of the kind that the model was trained on");
}

static moe_status print_result(const moe_session *session, const moe_evaluation_result *result, int context,
                               bool is_text)
{
    if (session->options.json)
        return moe_print_json(session, json_pack("{so sI so si ss si}", "loss", moe_json_number(result->loss),
                                                 "tokens", (json_int_t)result->tokens, "perplexity",
                                                 moe_json_number(exp(result->loss)), "context", context,
                                                 "device", moe_device_kind_name(session->rank.device->kind),
                                                 "ranks", session->world->ranks));
    if (session->world->rank != 0)
        return MOE_OK;
    printf("loss %.4f nats a token over %lld tokens, in windows of %d; perplexity %.2f", result->loss,
           (long long)result->tokens, context, exp(result->loss));
    if (is_text)
        printf(", %.4f bits a byte", result->loss / log(2));
    putchar('\n');
    return moe_flush_output();
}

static moe_status evaluate(moe_session *session, moe_trained *trained, moe_span *span)
{
    const moe_options *options = &session->options;
    MOE_TRY(moe_trained_open(session, options->arguments.items[0], trained));
    MOE_TRY(moe_session_agree(session, moe_corpus_open(&options->data, NULL, &span->corpus)));
    MOE_TRY(moe_session_tokenize(session, trained->tokenizer, span->corpus));
    MOE_TRY(moe_session_agree(session, check_data(trained, span)));
    moe_say_skipped(session, span->corpus);
    const int context = moe_options_given(options, "context")
                            ? options->context
                            : moe_trained_usual_context(&trained->config, !trained->checkpoint);
    if (context > trained->config.context)
        moe_say(session, "Warning: the model was trained on a context of %d, and may do badly beyond it",
                trained->config.context);
    trained->config.context = context;
    MOE_TRY(moe_trained_load(session, trained, MOE_USE_EVALUATION,
                             moe_choose_micro_batch(options->micro_batch, moe_span_windows(*span, context),
                                                    options->ranks, context)));

    moe_evaluation_result result = {0};
    const moe_status status = moe_evaluate(trained->model, &(moe_evaluation){.span = *span}, &result);
    MOE_TRY(status == MOE_BAD_INPUT ? moe_session_agree(session, status) : status);
    return print_result(session, &result, context, moe_corpus_facts_of(span->corpus)->is_text);
}

static moe_status run(moe_session *session)
{
    moe_trained trained = {0};
    moe_span span = {0};
    const moe_status status = evaluate(session, &trained, &span);
    moe_corpus_close(span.corpus);
    moe_trained_close(session, &trained, status);
    return status;
}

const moe_command moe_eval_command = {
    .name = "eval",
    .usage = "MODEL --data PATH [OPTION...]",
    .summary = "measure a trained model's loss over whole files",
    .bit = MOE_FOR_EVAL,
    .min_arguments = 1,
    .max_arguments = 1,
    .prepare = prepare,
    .run = run,
};

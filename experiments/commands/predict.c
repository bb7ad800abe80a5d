/* moerig predict: from one run's trace, the step time on other links, ranks and batches. */
#include "experiments/commands/predict.h"

#include "experiments/formats/topology_file.h"
#include "experiments/report/advice_words.h"
#include "experiments/report/prediction_words.h"
#include "router/plan.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

moe_status moe_take_run_from_links(moe_options *options)
{
    moe_strings *links = &options->link;
    if (options->arguments.count == 0 && links->count > 1) {
        MOE_TRY(moe_strings_add(&options->arguments, links->items[links->count - 1]));
        free(links->items[--links->count]);
    }
    return MOE_OK;
}

static moe_status prepare(moe_options *options)
{
    MOE_TRY(moe_take_run_from_links(options));
    if (options->arguments.count == 0)
        return MOE_REFUSE("predict needs a run's folder: moerig predict RUN --link LINK");
    if (options->link.count == 0)
        return MOE_REFUSE(
            "predict needs a link: give --link pcie4x16, a bus bandwidth such as 6GB/s, a profile, or "
            "the output of nccl-tests or p2pBandwidthLatencyTest");
    options->ranks = 1;
    return MOE_OK;
}

static void add_once(moe_number_list *list, int value)
{
    int index = 0;
    while (index < list->count && list->values[index] != value)
        index++;
    list->values[index] = value;
    list->count += index == list->count;
}

moe_status moe_read_list(const char *name, const char *text, int most, moe_number_list *list)
{
    *list = (moe_number_list){0};
    if (!text || moe_same_name(text, "auto"))
        return MOE_OK;
    for (const char *next = text;; next++) {
        char word[32];
        long double value = 0;
        next += strspn(next, " ");
        const size_t length = strcspn(next, ",");
        snprintf(word, sizeof word, "%.*s", (int)length, next);
        if (length >= sizeof word || !moe_read_number(word, &value) || value < 1 || value > most ||
            value != (int)value || list->count == MOE_MOST_LISTED)
            return MOE_REFUSE("%s is '%s', but it takes up to %d whole numbers from 1 to %d, as in 2,4,8",
                              name, text, MOE_MOST_LISTED, most);
        add_once(list, (int)value);
        next += length;
        if (!*next)
            return MOE_OK;
    }
}

moe_status moe_read_wires(const char *text, moe_number_list *list)
{
    *list = (moe_number_list){0};
    for (const char *next = text; next && !moe_same_name(text, "auto"); next++) {
        char word[32];
        next += strspn(next, " ");
        const size_t length = strcspn(next, ",");
        snprintf(word, sizeof word, "%.*s", (int)length, next);
        moe_wire_format wire = 0;
        while (wire < MOE_WIRE_FORMATS && !moe_same_name(word, moe_wire_name(wire)))
            wire++;
        if (wire == MOE_WIRE_FORMATS)
            return MOE_REFUSE("wire is '%s', but it takes some of native, bf16 and fp8, as in native,fp8",
                              text);
        add_once(list, (int)wire);
        next += length;
        if (!*next)
            break;
    }
    return MOE_OK;
}

static moe_status read_links(const moe_strings *texts, moe_links *links)
{
    for (int index = 0; index < texts->count; index++) {
        char text[PATH_MAX], *rest = NULL;
        snprintf(text, sizeof text, "%s", texts->items[index]);
        const bool is_list = strncasecmp(text, "pcie", 4) == 0 && access(text, F_OK) != 0;
        for (char *one = strtok_r(text, is_list ? "," : "", &rest); one; one = strtok_r(NULL, ",", &rest))
            MOE_TRY(moe_links_add(links, one));
    }
    return MOE_OK;
}

static moe_number_list default_ranks(const moe_inquiry *asked)
{
    const moe_question *question = &asked->question;
    const int known = question->topology             ? question->topology->gpus
                      : asked->trace.shape.ranks > 1 ? asked->trace.shape.ranks
                                                     : question->links.items[0].measured_ranks;
    return known > 0 && known <= MOE_MAX_RANKS ? (moe_number_list){{known}, 1}
                                               : (moe_number_list){{2, 4, 8}, 3};
}

/* No token travels in a group of one, so it gets a single row, with the defaults. */
static void add_wires(moe_inquiry *asked, const moe_variations *varied, moe_setting setting)
{
    const bool sends = setting.expert_ranks > 1;
    for (int index = 0; index < (sends ? varied->wires.count * varied->overlaps.count : 1); index++) {
        setting.wire = sends ? varied->wires.values[index / varied->overlaps.count] : MOE_WIRE_NATIVE;
        setting.overlap = sends ? varied->overlaps.values[index % varied->overlaps.count] : 1;
        asked->settings[asked->question.setting_count++] = setting;
    }
}

/* Adds each group size that divides the ranks and leaves no rank without an expert. */
static moe_status add_settings(const moe_options *options, moe_inquiry *asked, const moe_variations *varied,
                               int batch, int ranks)
{
    moe_question *question = &asked->question;
    const moe_model_config *config = &asked->work.config;
    if (question->topology && ranks > question->topology->gpus)
        return MOE_REFUSE("ranks is %d, but %s has only %d GPUs; lower --ranks, or leave out --topology",
                          ranks, options->topology, question->topology->gpus);
    const int requested =
        options->predicted_micro_batch ? options->predicted_micro_batch : asked->trace.options.micro_batch;
    const int micro_batch = moe_choose_micro_batch(requested, batch, ranks, config->context);
    const int before = question->setting_count;
    for (int places = 1; places <= ranks && places <= config->experts; places++)
        if (ranks % places == 0 && moe_list_allows(&varied->groups, places))
            add_wires(asked, varied,
                      (moe_setting){.ranks = ranks,
                                    .expert_ranks = places,
                                    .batch = batch,
                                    .micro_batch = micro_batch,
                                    .gradient_wire = (moe_gradient_wire)asked->trace.options.gradient_wire,
                                    .recompute = asked->trace.options.recompute});
    if (question->setting_count > before)
        return MOE_OK;
    return MOE_REFUSE(
        "expert-ranks is %s, but a group must divide the %d ranks and not exceed the %d experts; leave "
        "the option out to see all that do",
        options->expert_ranks_list, ranks, config->experts);
}

static moe_status list_settings(const moe_options *options, moe_inquiry *asked, moe_variations *given)
{
    moe_number_list ranks, batches;
    moe_variations varied = {.micro_batch = options->predicted_micro_batch};
    MOE_TRY(moe_read_list("ranks", options->ranks_list, MOE_MAX_RANKS, &ranks));
    MOE_TRY(moe_read_list("batch", options->batch_list, INT32_MAX / asked->work.config.context, &batches));
    MOE_TRY(moe_read_list("expert-ranks", options->expert_ranks_list, MOE_MAX_RANKS, &varied.groups));
    MOE_TRY(moe_read_wires(options->wire_list, &varied.wires));
    MOE_TRY(moe_read_list("overlap", options->overlap_list, MOE_MAX_CHUNKS, &varied.overlaps));
    *given = varied;
    if (varied.wires.count == 0)
        add_once(&varied.wires, asked->trace.options.wire);
    if (varied.overlaps.count == 0)
        add_once(&varied.overlaps, asked->trace.options.overlap);
    if (ranks.count == 0)
        ranks = default_ranks(asked);
    if (batches.count == 0)
        batches = (moe_number_list){{asked->trace.options.batch}, 1};
    asked->question.settings = asked->settings = calloc((size_t)batches.count * ranks.count * MOE_MAX_RANKS *
                                                            varied.wires.count * varied.overlaps.count,
                                                        sizeof *asked->settings);
    if (!asked->settings)
        return MOE_FAIL("out of memory for the prediction");
    for (int batch = 0; batch < batches.count; batch++)
        for (int index = 0; index < ranks.count; index++)
            MOE_TRY(add_settings(options, asked, &varied, batches.values[batch], ranks.values[index]));
    return MOE_OK;
}

static moe_status read_workload(const moe_options *options, const char *path, moe_inquiry *asked)
{
    const moe_card *card = NULL;
    if (options->card)
        MOE_TRY(moe_card_named(options->card, &card));
    MOE_TRY(moe_trace_digest_read(path, &asked->trace));
    const moe_options *run = &asked->trace.options;
    moe_model_config config;
    MOE_TRY(moe_model_config_from_options(run, &config));
    const int micro_batch =
        moe_choose_micro_batch(run->micro_batch, run->batch, asked->trace.shape.ranks, run->context);
    asked->question.work = &asked->work;
    MOE_TRY(moe_workload_make(&asked->work, &asked->trace, &config, micro_batch, card));
    if (options->predicted_gpu_bytes > 0)
        asked->work.memory_bytes = (double)options->predicted_gpu_bytes;
    return MOE_OK;
}

static json_t *row_json(const moe_answer *answer, const moe_prediction *row)
{
    const moe_prediction *fastest = moe_fastest(answer, row->setting.batch, NULL, 0);
    const moe_range ratio = fastest ? moe_time_ratio(row, fastest) : (moe_range){NAN, NAN, NAN};
    return json_pack("{so si si ss si sf sf sf sf sf sf si si sf sf sf sb sb so so so}", "link",
                     moe_json_text(row->link->name, strlen(row->link->name)), "ranks", row->setting.ranks,
                     "expert_ranks", row->setting.expert_ranks, "wire", moe_wire_name(row->setting.wire),
                     "overlap", row->setting.overlap, "step_seconds", row->step_seconds.likely, "low",
                     row->step_seconds.low, "high", row->step_seconds.high, "comm_share", row->comm_share,
                     "link_share", row->link_share, "hours_per_billion_tokens", row->hours_per_billion_tokens,
                     "batch", row->setting.batch, "micro_batch", row->setting.micro_batch, "exchange_bytes",
                     round(row->exchange_bytes), "allreduce_bytes", round(row->sum_bytes), "memory_bytes",
                     row->memory_bytes, "fits", row->fits, "best", row->is_best, "slowdown",
                     moe_json_number(ratio.likely), "slowdown_low", moe_json_number(ratio.low),
                     "slowdown_high", moe_json_number(ratio.high));
}

static json_t *choice_json(const moe_workload *work, const moe_candidate *choice)
{
    if (!choice)
        return json_null();
    const moe_setting setting = choice->setting;
    return json_pack("{ss si ss si si ss sb sf sf sb}", "flags", moe_candidate_flags(work, choice).text,
                     "expert_ranks", setting.expert_ranks, "wire", moe_wire_name(setting.wire), "overlap",
                     setting.overlap, "micro_batch", setting.micro_batch, "gradient_wire",
                     moe_gradient_wire_name(setting.gradient_wire), "recompute", setting.recompute,
                     "step_seconds", choice->step_seconds, "memory_bytes", choice->memory_bytes, "keeps_loss",
                     choice->keeps_loss);
}

static json_t *advice_json(const moe_advice *advice)
{
    const moe_workload *work = advice->answer->question->work;
    json_t *list = json_array();
    for (const moe_ranking *one = advice->rankings; one < advice->rankings + advice->count; one++) {
        json_t *choices = json_array();
        for (int index = 0; index < one->count; index++)
            json_array_append_new(choices, choice_json(work, &one->choices[index]));
        json_array_append_new(list,
                              json_pack("{so si si so so so}", "link",
                                        moe_json_text(one->link->name, strlen(one->link->name)), "ranks",
                                        one->ranks, "batch", one->batch, "best", choice_json(work, one->best),
                                        "same_loss", choice_json(work, one->same_loss), "ranking", choices));
    }
    return list;
}

static json_t *links_json(moe_links links)
{
    json_t *list = json_array();
    for (const moe_link *link = links.items; link < links.items + links.count; link++) {
        const double pace = link->pace[MOE_LIKELY] / 1e9;
        json_array_append_new(
            list, json_pack("{so sf sf sf si}", "link", moe_json_text(link->name, strlen(link->name)),
                            "bus_gb_per_s", pace * moe_curve_rate(&link->exchange), "all_reduce_bus_gb_per_s",
                            pace * moe_curve_rate(&link->sum), "latency_seconds",
                            moe_latency_seconds(link, MOE_LIKELY), "measured_ranks", link->measured_ranks));
    }
    return list;
}

/* What `write` writes, as a list of lines. */
static json_t *lines_json(const moe_answer *answer, void (*write)(FILE *, const moe_answer *))
{
    char *text = NULL;
    size_t length = 0;
    FILE *stream = open_memstream(&text, &length);
    if (!stream)
        return NULL;
    write(stream, answer);
    json_t *lines = fclose(stream) == 0 ? json_array() : NULL;
    for (const char *line = text; lines && *line; line += strcspn(line, "\n") + 1) {
        line += strspn(line, " ");
        json_array_append_new(lines, moe_json_text(line, strcspn(line, "\n")));
    }
    free(text);
    return lines;
}

static moe_status print_answer(const moe_session *session, const moe_advice *advice)
{
    const moe_answer *answer = advice->answer;
    if (!session->options.json) {
        if (session->world->rank == 0)
            moe_print_prediction(stdout, advice);
        return moe_flush_output();
    }
    json_t *rows = json_array();
    for (int index = 0; index < answer->count; index++)
        if (json_array_append_new(rows, row_json(answer, &answer->rows[index])) != 0) {
            json_decref(rows);
            return moe_print_json(session, NULL);
        }
    return moe_print_json(session,
                          json_pack("{so so so so so so}", "predictions", rows, "advice", advice_json(advice),
                                    "links", links_json(answer->question->links), "measured",
                                    lines_json(answer, moe_write_measured), "assumed",
                                    lines_json(answer, moe_write_assumed), "verdict",
                                    lines_json(answer, moe_write_verdict)));
}

moe_status moe_inquire(const moe_options *options, const char *run, const moe_strings *links,
                       moe_inquiry *asked)
{
    *asked = (moe_inquiry){.answer.question = &asked->question, .advice.answer = &asked->answer};
    MOE_TRY(read_workload(options, run, asked));
    MOE_TRY(read_links(links, &asked->question.links));
    if (options->topology) {
        MOE_TRY(moe_topology_read_file(options->topology, &asked->topology));
        asked->question.topology = &asked->topology;
    }
    moe_variations given;
    MOE_TRY(list_settings(options, asked, &given));
    MOE_TRY(moe_predict(&asked->question, &asked->answer));
    return moe_advise(&asked->answer, &given, &asked->advice);
}

void moe_inquiry_free(moe_inquiry *asked)
{
    moe_advice_free(&asked->advice);
    free(asked->answer.rows);
    free(asked->settings);
    free(asked->question.links.items);
    moe_trace_digest_free(&asked->trace);
}

static moe_status run(moe_session *session)
{
    const moe_options *options = &session->options;
    moe_inquiry asked;
    moe_status status =
        moe_session_agree(session, moe_inquire(options, options->arguments.items[0], &options->link, &asked));
    if (status == MOE_OK)
        status = print_answer(session, &asked.advice);
    moe_inquiry_free(&asked);
    return status;
}

const moe_command moe_predict_command = {
    .name = "predict",
    .usage = "RUN --link LINK [OPTION...]",
    .summary = "predict a run's step time on other links, GPU counts and batches",
    .bit = MOE_FOR_PREDICT,
    .max_arguments = 1,
    .prepare = prepare,
    .run = run,
};

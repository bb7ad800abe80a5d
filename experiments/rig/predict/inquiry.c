#include "experiments/rig/predict/inquiry.h"

#include "experiments/pricing/sources.h"
#include "experiments/rig/logs/topology_file.h"
#include "experiments/rig/predict/links.h"
#include "experiments/support/folders.h"
#include "experiments/support/memory.h"
#include "experiments/training/plan.h"
#include "router/plan.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

void moe_take_run_from_links(moe_options *options)
{
    moe_strings *links = &options->link;
    if (options->arguments.count == 0 && links->count > 1) {
        moe_strings_add(&options->arguments, links->items[links->count - 1]);
        free(links->items[--links->count]);
    }
}

static moe_status read_links(const moe_strings *texts, moe_links *links)
{
    for (int index = 0; index < texts->count; index++) {
        char text[PATH_MAX], *rest = NULL;
        snprintf(text, sizeof text, "%s", texts->items[index]);
        const bool is_list = strncasecmp(text, "pcie", 4) == 0 && !moe_file_exists(text);
        for (char *one = strtok_r(text, is_list ? "," : "", &rest); one; one = strtok_r(NULL, ",", &rest))
            MOE_TRY(moe_links_add(links, one));
    }
    return MOE_OK;
}

static moe_number_list default_ranks(const moe_inquiry *asked)
{
    const moe_answer *answer = &asked->answer;
    const int known = answer->topology ? answer->topology->gpus : asked->trace.shape.ranks;
    if (answer->topology || known > 1)
        return (moe_number_list){{known}, 1};
    moe_number_list measured = {0};
    for (int ranks = 2; ranks <= MOE_MAX_RANKS && measured.count < MOE_MOST_LISTED; ranks++)
        if (moe_link_on(&answer->links.items[0], ranks)->measured_ranks == ranks)
            measured.values[measured.count++] = ranks;
    return measured.count > 0 ? measured : (moe_number_list){{2, 4, 8}, 3};
}

/* No token travels in a group of one, so it gets a single row, with the defaults. */
static void add_wires(moe_inquiry *asked, const moe_variations *varied, moe_setting setting)
{
    const bool sends = setting.expert_ranks > 1;
    for (int index = 0; index < (sends ? varied->wires.count * varied->overlaps.count : 1); index++) {
        setting.wire = sends ? varied->wires.values[index / varied->overlaps.count] : MOE_WIRE_NATIVE;
        setting.overlap = sends ? varied->overlaps.values[index % varied->overlaps.count] : 1;
        asked->answer.settings[asked->answer.setting_count++] = setting;
    }
}

/* Adds each group size that divides the ranks and leaves no rank without an expert. */
static moe_status add_settings(const moe_options *options, moe_inquiry *asked, const moe_variations *varied,
                               int batch, int ranks)
{
    moe_answer *answer = &asked->answer;
    const moe_model_config *config = &asked->work.config;
    if (answer->topology && ranks > answer->topology->gpus)
        return MOE_REFUSE("ranks is %d, but %s has only %d GPUs; lower --ranks, or leave out --topology",
                          ranks, options->topology, answer->topology->gpus);
    const int requested =
        options->predicted_micro_batch ? options->predicted_micro_batch : asked->trace.options.micro_batch;
    const int micro_batch = moe_usual_micro_batch(requested, batch, ranks, config->context);
    const int before = answer->setting_count;
    for (int expert_ranks = 1; expert_ranks <= ranks && expert_ranks <= config->experts; expert_ranks++)
        if (ranks % expert_ranks == 0 && moe_list_allows(&varied->groups, expert_ranks))
            add_wires(asked, varied,
                      (moe_setting){.ranks = ranks,
                                    .expert_ranks = expert_ranks,
                                    .batch = batch,
                                    .micro_batch = micro_batch,
                                    .gradient_wire = (moe_gradient_wire)asked->trace.options.gradient_wire,
                                    .recompute = asked->trace.options.recompute});
    if (answer->setting_count > before)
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
        varied.wires = (moe_number_list){{asked->trace.options.wire}, 1};
    if (varied.overlaps.count == 0)
        varied.overlaps = (moe_number_list){{asked->trace.options.overlap}, 1};
    if (ranks.count == 0)
        ranks = default_ranks(asked);
    if (batches.count == 0)
        batches = (moe_number_list){{asked->trace.options.batch}, 1};
    asked->answer.settings = moe_allocate((size_t)batches.count * ranks.count * MOE_MAX_RANKS *
                                              varied.wires.count * varied.overlaps.count,
                                          sizeof *asked->answer.settings);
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
    MOE_TRY(moe_workload_of_trace(&asked->work, &asked->trace, card));
    if (options->predicted_gpu_bytes > 0)
        asked->work.memory_bytes = (double)options->predicted_gpu_bytes;
    return MOE_OK;
}

moe_status moe_inquire(const moe_options *options, const char *run, const moe_strings *links,
                       moe_inquiry *asked)
{
    *asked = (moe_inquiry){.answer.work = &asked->work, .advice.answer = &asked->answer};
    MOE_TRY(read_workload(options, run, asked));
    MOE_TRY(read_links(links, &asked->answer.links));
    if (options->topology) {
        MOE_TRY(moe_topology_read_file(options->topology, &asked->topology));
        asked->answer.topology = &asked->topology;
    }
    moe_variations given;
    MOE_TRY(list_settings(options, asked, &given));
    MOE_TRY(moe_predict(&asked->answer));
    return moe_advise(&asked->answer, &given, &asked->advice);
}

void moe_inquiry_free(moe_inquiry *asked)
{
    moe_advice_free(&asked->advice);
    free(asked->answer.rows);
    free(asked->answer.settings);
    moe_links_free(&asked->answer.links);
    moe_trace_digest_free(&asked->trace);
}

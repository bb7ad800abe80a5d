#include "experiments/rig/predict/text.h"

#include "experiments/rig/predict/advice_words.h"
#include "experiments/support/memory.h"
#include "experiments/support/units.h"

#include <math.h>
#include <string.h>
#include <sys/param.h>

typedef struct {
    char text[96];
} phrase;

static phrase ranks_phrase(const moe_answer *answer, int ranks)
{
    phrase words;
    snprintf(words.text, sizeof words.text, "%d %s%s", ranks,
             answer->work->trace->is_on_gpus ? "GPU" : "CPU rank", moe_plural(ranks));
    return words;
}

static phrase ratio_phrase(moe_range ratio)
{
    phrase words;
    if (ratio.likely >= 2)
        snprintf(words.text, sizeof words.text, "%.1f times as long (%.1f to %.1f)", ratio.likely, ratio.low,
                 ratio.high);
    else
        snprintf(words.text, sizeof words.text, "%ld%% longer (%ld%% to %ld%%)",
                 lround(100 * (ratio.likely - 1)), lround(100 * (ratio.low - 1)),
                 lround(100 * (ratio.high - 1)));
    return words;
}

static bool has_default_wire(moe_setting setting)
{
    return setting.wire == MOE_WIRE_NATIVE && setting.overlap == 1;
}

static bool shows_wires(const moe_answer *answer)
{
    for (int index = 0; index < answer->count; index++)
        if (!has_default_wire(answer->rows[index].setting))
            return true;
    return false;
}

static moe_words hours_words(double hours)
{
    return moe_decimal_words(hours, hours < 10 ? 2 : hours < 100 ? 1 : 0);
}

void moe_write_measured(FILE *stream, const moe_advice *advice)
{
    const moe_answer *answer = advice->answer;
    const moe_trace_digest *trace = answer->work->trace;
    fprintf(stream,
            "  compute and expert load: %d of steps %lld to %lld, on %s (%s) at batch %d; a step took %s\n",
            trace->steps, (long long)trace->first_step, (long long)trace->last_step,
            ranks_phrase(answer, trace->shape.ranks).text, trace->device_name, trace->options.batch,
            moe_seconds_words(trace->step_seconds).text);
    fprintf(stream, "  routing: the experts of %d held-out tokens in each layer\n",
            trace->shape.sample_tokens);
    if (answer->work->jitter > 1.005)
        fprintf(stream, "  waits between ranks that load does not explain: %s of compute\n",
                moe_percent_words(answer->work->jitter - 1).text);
    for (moe_used_link used = {0}; moe_next_used_link(answer, &used);)
        if (*used.link->measured)
            fprintf(stream, "  %s: %s\n", used.link->name, used.link->measured);
}

static double token_seconds(const moe_workload *work, const moe_costs *costs)
{
    const double tokens = (double)work->timed.sequences * work->config.context;
    return work->config.layers * moe_layer_token_seconds(costs, &work->config, tokens) +
           moe_head_token_seconds(costs, tokens);
}

static void write_assumed_compute(FILE *stream, const moe_workload *work)
{
    if (work->is_scaled) {
        double factors[MOE_OUTLOOKS];
        for (moe_outlook outlook = 0; outlook < MOE_OUTLOOKS; outlook++)
            factors[outlook] =
                token_seconds(work, &work->costs[outlook]) / token_seconds(work, &work->measured);
        fprintf(stream,
                "  %s: scaled by its rating, not measured; a token takes %.2g times as long (%.2g to %.2g), "
                "and the optimiser %.2g\n",
                work->card->title, factors[MOE_LIKELY], factors[MOE_FAST], factors[MOE_SLOW],
                work->costs[MOE_LIKELY].of[MOE_COST_OPTIMISER].row /
                    work->measured.of[MOE_COST_OPTIMISER].row);
    }
    fprintf(stream, "  compute grows with the tokens, and routing stays as traced\n");
    fprintf(stream, "  packing and combining run at the rate of memory that the optimiser showed\n");
    if (work->trace->has_mixed_devices)
        fprintf(stream, "  every rank is like the mean of the trace's, whose devices differ\n");
    if (work->memory_bytes > 0 && !work->trace->is_on_gpus)
        fprintf(stream, "  a rank has %s\n", moe_bytes_words(work->memory_bytes).text);
    else if (work->memory_bytes > 0)
        fprintf(stream, "  a card has %s, less 1 GiB for CUDA and NCCL\n",
                moe_bytes_words(work->memory_bytes).text);
    else
        fprintf(stream, "  every setting fits in memory\n");
}

void moe_write_assumed(FILE *stream, const moe_advice *advice)
{
    const moe_answer *answer = advice->answer;
    write_assumed_compute(stream, answer->work);
    bool limits_host = false, has_bridges = false, follows_topology = false;
    for (moe_used_link used = {0}; moe_next_used_link(answer, &used);) {
        const moe_link *link = used.link;
        const bool is_beyond = link->measured_ranks > 0 && used.most_ranks > link->measured_ranks;
        fprintf(stream, "  %s: %s%s%s\n", link->name, link->assumed,
                is_beyond ? "; further ranks get the same rate" : "",
                link->measured_ranks > 0 && answer->topology
                    ? "; its figures hold their own machine's wiring, so --topology is not applied"
                    : "");
        limits_host |= link->is_through_host && (link->was_timed_alone || is_beyond);
        has_bridges |= link->has_bridges;
        follows_topology |= answer->topology && link->measured_ranks == 0;
    }
    if (limits_host)
        fprintf(stream, "  host memory passes 50 GB/s for all cards together (14 to 100)\n");
    if (has_bridges)
        fprintf(stream, "  +nvlink joins neighbours in pairs, at 42 GB/s each way (31 to 50)\n");
    if (follows_topology)
        fprintf(stream,
                "  in the topology, NVLink reaches 0.75 of its rating (0.55 to 0.9), a switch's "
                "uplink is as wide as a card's link, and 30 GB/s pass between processors (14 to 60)\n");
}

static void write_table(FILE *stream, const moe_answer *answer, int batch)
{
    const moe_links links = answer->links;
    int width = (int)strlen("link");
    for (int link = 0; link < links.count; link++)
        width = MAX(width, (int)strlen(links.items[link].name));
    fprintf(stream, "\nPredicted at batch %d (%s tokens a step):\n", batch,
            moe_count_words((double)batch * answer->work->config.context).text);
    const bool has_wires = shows_wires(answer);
    fprintf(stream, "  %-*s  ranks  expert-ranks%s  micro-batch     step  %-20s  comm  hours/1B    memory\n",
            width, "link", has_wires ? "    wire  overlap" : "", "range");
    for (int link = 0; link < links.count; link++)
        for (int index = link; index < answer->count; index += links.count) {
            const moe_prediction *row = &answer->rows[index];
            if (row->setting.batch != batch)
                continue;
            phrase range, wire = {""};
            if (has_wires)
                snprintf(wire.text, sizeof wire.text, "  %6s  %7d", moe_wire_name(row->setting.wire),
                         row->setting.overlap);
            snprintf(range.text, sizeof range.text, "%s to %s", moe_seconds_words(row->step_seconds.low).text,
                     moe_seconds_words(row->step_seconds.high).text);
            fprintf(stream, "%c %-*s  %5d  %12d%s  %11d  %7s  %-20s  %3.0f%%  %8s  %8s%s\n",
                    row->is_best ? '*' : ' ', width, row->link->name, row->setting.ranks,
                    row->setting.expert_ranks, wire.text, row->setting.micro_batch,
                    moe_seconds_words(row->step_seconds.likely).text, range.text, 100 * row->comm_share,
                    hours_words(row->hours_per_billion_tokens).text, moe_bytes_words(row->memory_bytes).text,
                    !row->fits         ? "  does not fit"
                    : row->was_lowered ? "  micro-batch lowered to fit"
                                       : "");
        }
}

/* Settings come batch by batch, and within a batch, by their ranks. */
static bool opens_batch(const moe_answer *answer, int index)
{
    return index == 0 || answer->settings[index].batch != answer->settings[index - 1].batch;
}

static void write_batch_verdict(FILE *stream, const moe_answer *answer, int batch)
{
    const moe_prediction *best = moe_fastest(answer, batch, NULL, 0);
    if (!best) {
        fprintf(stream, "At batch %d, no setting fits of those in the table; see the advice.\n", batch);
        return;
    }
    const int ranks = best->setting.ranks;
    phrase wire = {""};
    if (!has_default_wire(best->setting))
        snprintf(wire.text, sizeof wire.text, " --wire %s --overlap %d", moe_wire_name(best->setting.wire),
                 best->setting.overlap);
    fprintf(stream, "At batch %d, expect %s hours for a billion tokens from the table's best, %s", batch,
            hours_words(best->hours_per_billion_tokens).text, ranks_phrase(answer, ranks).text);
    if (ranks > 1)
        fprintf(stream, " on %s with --expert-ranks %d%s, where the link takes %.0f%% of the time",
                best->link->name, best->setting.expert_ranks, wire.text, 100 * best->link_share);
    for (int index = 0; ranks > 1 && index < answer->links.count; index++) {
        const moe_prediction *other = moe_fastest(answer, batch, &answer->links.items[index], ranks);
        if (other != best)
            fprintf(stream, "; %s takes %s", other->link->name,
                    ratio_phrase(moe_time_ratio(other, best)).text);
    }
    for (const moe_prediction *row = answer->rows; row < answer->rows + answer->count; row++)
        if (row->is_best && row->setting.batch == batch && row->setting.ranks != ranks &&
            row == moe_fastest(answer, batch, NULL, row->setting.ranks))
            fprintf(stream, "; %s%s%s take%s %s", ranks_phrase(answer, row->setting.ranks).text,
                    row->link != best->link && row->setting.ranks > 1 ? " on " : "",
                    row->link != best->link && row->setting.ranks > 1 ? row->link->name : "",
                    row->setting.ranks == 1 ? "s" : "", ratio_phrase(moe_time_ratio(row, best)).text);
    fputs(".\n", stream);
}

/* Compares the smallest batch with the largest, on the most ranks: by the two best links, or by the one. */
static void write_batch_effect(FILE *stream, const moe_answer *answer)
{
    int small = answer->settings[0].batch, large = small, ranks = 0;
    for (int index = 0; index < answer->setting_count; index++) {
        small = MIN(small, answer->settings[index].batch);
        large = MAX(large, answer->settings[index].batch);
        ranks = MAX(ranks, answer->settings[index].ranks);
    }
    const moe_prediction *best = moe_fastest(answer, small, NULL, ranks), *next = NULL;
    if (small == large || ranks == 1 || !best)
        return;
    const moe_prediction *best_large = moe_fastest(answer, large, best->link, ranks);
    for (int index = 0; index < answer->links.count; index++) {
        const moe_prediction *other = moe_fastest(answer, small, &answer->links.items[index], ranks);
        if (other != best && (!next || other->step_seconds.likely < next->step_seconds.likely))
            next = other;
    }
    if (!next) {
        fprintf(stream, "So with %s, %s takes %.0f%% of the time at batch %d, and %.0f%% at batch %d.\n",
                ranks_phrase(answer, ranks).text, best->link->name, 100 * best->link_share, small,
                100 * best_large->link_share, large);
        return;
    }
    const moe_prediction *next_large = moe_fastest(answer, large, next->link, ranks);
    fprintf(stream,
            "So with %s, %s in place of %s saves %ld%% of the time at batch %d, and %ld%% at batch %d.\n",
            ranks_phrase(answer, ranks).text, best->link->name, next->link->name,
            lround(100 * (1 - moe_time_ratio(best, next).likely)), small,
            lround(100 * (1 - moe_time_ratio(best_large, next_large).likely)), large);
}

void moe_write_verdict(FILE *stream, const moe_advice *advice)
{
    const moe_answer *answer = advice->answer;
    for (int index = 0; index < answer->setting_count; index++)
        if (opens_batch(answer, index))
            write_batch_verdict(stream, answer, answer->settings[index].batch);
    write_batch_effect(stream, answer);
}

void moe_print_prediction(FILE *stream, const moe_advice *advice)
{
    const moe_answer *answer = advice->answer;
    fputs("Measured:\n", stream);
    moe_write_measured(stream, advice);
    fputs("Assumed:\n", stream);
    moe_write_assumed(stream, advice);
    for (int index = 0; index < answer->setting_count; index++)
        if (opens_batch(answer, index))
            write_table(stream, answer, answer->settings[index].batch);
    fprintf(stream, "* marks the best %s. comm includes waiting for busier ranks.\n\n",
            shows_wires(answer) ? "--expert-ranks, --wire and --overlap" : "--expert-ranks");
    moe_write_advice(stream, advice);
    fputc('\n', stream);
    moe_write_verdict(stream, advice);
}

char *moe_prediction_text(const moe_advice *advice, void (*write)(FILE *, const moe_advice *))
{
    moe_written written;
    FILE *stream = moe_open_memory(&written);
    write(stream, advice);
    fclose(stream);
    return written.text;
}

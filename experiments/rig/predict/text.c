#include "experiments/rig/predict/text.h"

#include "experiments/rig/predict/basis.h"
#include "experiments/rig/predict/verdict.h"
#include "experiments/rig/predict/words.h"
#include "experiments/support/memory.h"
#include "experts/journey.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

static bool shows_wires(const moe_table *table)
{
    for (const moe_row *row = table->rows; row < table->rows + table->count; row++)
        if (row->step.model.wire != MOE_WIRE_NATIVE || row->step.model.overlap > 1)
            return true;
    return false;
}

static bool shows_every_layout(const moe_question *question)
{
    return question->stages.count > 0 || question->groups.count > 0;
}

/* One stage, and the largest groups. */
static bool is_default(const moe_model_options *model)
{
    const moe_mesh *mesh = &model->layout.mesh;
    for (int group = mesh->expert_ranks + 1; group <= MIN(mesh->ranks, model->config.experts); group++)
        if (mesh->ranks % group == 0)
            return false;
    return mesh->stages == 1;
}

static void write_row(FILE *stream, const moe_row *row, int link_width, bool has_wires)
{
    const moe_prediction *step = &row->step;
    const moe_model_options *model = &step->model;
    const moe_mesh *mesh = &model->layout.mesh;
    fprintf(stream, "%c %-*s  %5d  %6d  %12d", row->is_best ? '*' : ' ', link_width, step->link->name,
            mesh->ranks, mesh->stages, mesh->expert_ranks);
    if (has_wires)
        fprintf(stream, "  %6s  %7d", moe_wire_name(model->wire), model->overlap);
    moe_phrase range;
    snprintf(range.text, sizeof range.text, "%s to %s", moe_seconds_words(step->step_seconds.low).text,
             moe_seconds_words(step->step_seconds.high).text);
    fprintf(stream, "  %11d  %7s  %-18s  %3.0f%%  %5.0f%%  %8s  %8s%s\n", model->sequences,
            moe_seconds_words(step->step_seconds.likely).text, range.text, 100 * step->comm_share,
            100 * step->bubble_share, moe_hours_words(step->hours_per_billion_tokens).text,
            moe_bytes_words(step->memory_bytes).text,
            !step->fits        ? "  does not fit"
            : row->was_lowered ? "  micro-batch lowered to fit"
                               : "");
}

static void write_table(FILE *stream, const moe_answer *answer, int batch)
{
    const moe_table *table = &answer->table;
    const moe_links links = answer->question.links;
    int width = (int)strlen("link");
    for (int link = 0; link < links.count; link++)
        width = MAX(width, (int)strlen(links.items[link].name));
    fprintf(stream, "\nPredicted at batch %d (%s tokens a step):\n", batch,
            moe_count_words((double)batch * answer->question.subject.work.config.context).text);
    const bool has_wires = shows_wires(table);
    fprintf(stream,
            "  %-*s  ranks  stages  expert-ranks%s  micro-batch     step  %-18s  comm  bubble  hours/1B    "
            "memory\n",
            width, "link", has_wires ? "    wire  overlap" : "", "range");
    for (int link = 0; link < links.count; link++)
        for (int index = link; index < table->count; index += links.count) {
            const moe_row *row = &table->rows[index];
            if (row->step.model.batch == batch &&
                (row->is_best || is_default(&row->step.model) || shows_every_layout(&answer->question)))
                write_row(stream, row, width, has_wires);
        }
}

static void write_choice(FILE *stream, const moe_subject *subject, const char *title,
                         const moe_candidate *choice)
{
    char *flags = moe_train_flags(subject, &choice->step.model);
    fprintf(stream, "    %-15s %7s  %s\n", title, moe_seconds_words(choice->step.price.seconds).text, flags);
    free(flags);
}

static void write_advice(FILE *stream, const moe_answer *answer)
{
    const moe_subject *subject = &answer->question.subject;
    const moe_advice *advice = &answer->advice;
    fputs("Advice: the flags to add to train, each with its predicted step.\n", stream);
    for (const moe_ranking *one = advice->rankings; one < advice->rankings + advice->count; one++) {
        fprintf(stream, "  On %s, with %d rank%s at batch %d\n", one->link->name, one->ranks,
                moe_plural(one->ranks), one->batch);
        if (one->best)
            write_choice(stream, subject, one->best->keeps_loss ? "best, same loss" : "best", one->best);
        else
            fprintf(stream, "    nothing fits in %s%s\n", moe_bytes_words(subject->work.memory_bytes).text,
                    shows_every_layout(&answer->question) || answer->question.micro_batch > 0
                        ? " of what was asked for; leave out the options that narrow the layout"
                        : "; give other --ranks, or shrink the model");
        if (one->same_loss && one->same_loss != one->best)
            write_choice(stream, subject, "same loss", one->same_loss);
    }
}

void moe_print_prediction(FILE *stream, const moe_answer *answer)
{
    const moe_question *question = &answer->question;
    char *measured = moe_prediction_text(answer, moe_write_measured);
    fprintf(stream, "Measured:%s%sAssumed:\n", *measured ? "\n" : " nothing\n", measured);
    free(measured);
    moe_write_assumed(stream, answer);
    for (int index = 0; index < question->batches.count; index++)
        write_table(stream, answer, question->batches.values[index]);
    fprintf(stream, "* marks the best layout%s.\n",
            shows_every_layout(question)
                ? ""
                : ", beside the default; --stages, --expert-ranks or --json lists others");
    fputs(
        "A row has the micro-batch that train takes without timing the links, so the advice may be faster.\n",
        stream);
    fputs("comm includes waiting for busier ranks. In the bubble, a stage waits for another's compute.\n\n",
          stream);
    write_advice(stream, answer);
    fputc('\n', stream);
    moe_write_verdict(stream, answer);
}

char *moe_prediction_text(const moe_answer *answer, void (*write)(FILE *, const moe_answer *))
{
    moe_written written;
    FILE *stream = moe_open_memory(&written);
    write(stream, answer);
    fclose(stream);
    return written.text;
}

#include "experiments/rig/predict/answer.h"

#include <stdlib.h>

/* In place of the usual counts that are too few, the first on which the model fits. */
static moe_number_list start_from(moe_number_list usual, int fewest)
{
    moe_number_list ranks = {{fewest}, 1};
    for (int index = 0; index < usual.count; index++)
        if (usual.values[index] > fewest)
            ranks.values[ranks.count++] = usual.values[index];
    return ranks;
}

moe_status moe_predict(const moe_options *options, const char *run, const moe_strings *links,
                       moe_answer *answer)
{
    *answer = (moe_answer){0};
    moe_question *question = &answer->question;
    MOE_TRY(moe_question_read(options, run, links, question));
    MOE_TRY(moe_find_baseline(question, &answer->baseline));
    if (question->ranks_are_guessed && answer->baseline.fewest_ranks > 1)
        question->ranks = start_from(question->ranks, answer->baseline.fewest_ranks);
    MOE_TRY(moe_fill_table(question, &answer->table));
    return moe_advise(question, &answer->advice);
}

void moe_answer_free(moe_answer *answer)
{
    moe_advice_free(&answer->advice);
    free(answer->table.rows);
    moe_question_free(&answer->question);
}

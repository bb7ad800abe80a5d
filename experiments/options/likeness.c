#include "experiments/options/likeness.h"

#include "experiments/options/chosen.h"
#include "kernels/random.h"
#include "runtime/device/checksum.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

uint64_t moe_text_fingerprint(const char *text)
{
    return moe_random(strlen(text), moe_checksum_add(0, text, strlen(text)));
}

uint64_t moe_options_fingerprint(const moe_options *options, moe_option_effect least)
{
    bool rows[MOE_MAX_OPTIONS] = {0};
    for (int row = 0; row < moe_option_count; row++) {
        const moe_option *option = &moe_option_table[row];
        rows[row] = option->life != MOE_OPTION_UNSAVED && option->effect <= least &&
                    strcmp(option->name, "seed") != 0 && !moe_option_is_open(options, option) &&
                    (least == MOE_CHANGES_STEPS || !moe_option_was_chosen(options, option));
    }
    char *text = moe_options_write_rows(options, rows);
    const uint64_t fingerprint = moe_text_fingerprint(text);
    free(text);
    return fingerprint;
}

moe_input_kind moe_inputs_difference(const moe_run_inputs *a, const moe_run_inputs *b)
{
    /* A cause comes before what it changes too. */
    static const moe_input_kind order[MOE_INPUTS] = {MOE_INPUT_TOKENIZER, MOE_INPUT_DATA, MOE_INPUT_HELD_OUT,
                                                     MOE_INPUT_INIT};
    for (const moe_input_kind *input = order; input < order + MOE_INPUTS; input++)
        if (a->fingerprints[*input] != 0 && b->fingerprints[*input] != 0 &&
            a->fingerprints[*input] != b->fingerprints[*input])
            return *input;
    return MOE_INPUTS;
}

/* The data's fingerprint covers the held-out part, and all that the tokenizer did. */
bool moe_inputs_are_known(const moe_run_inputs *inputs, const moe_options *options)
{
    return inputs->fingerprints[MOE_INPUT_DATA] != 0 &&
           (!options->init || inputs->fingerprints[MOE_INPUT_INIT] != 0);
}

const char *moe_input_noun(moe_input_kind input)
{
    static const char *const nouns[MOE_INPUTS] = {[MOE_INPUT_DATA] = "data",
                                                  [MOE_INPUT_HELD_OUT] = "held-out data",
                                                  [MOE_INPUT_TOKENIZER] = "tokenizer",
                                                  [MOE_INPUT_INIT] = "model of --init"};
    return nouns[input];
}

moe_fingerprint_digits moe_spell_fingerprint(uint64_t fingerprint)
{
    moe_fingerprint_digits digits;
    snprintf(digits.text, sizeof digits.text, "%016" PRIx64, fingerprint);
    return digits;
}

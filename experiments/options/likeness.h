/* Whether two runs, or two stretches of one, are alike. Every comparison asks here. */
#pragma once

#include "experiments/options/options.h"
#include "experts/trace/identity.h"

/* A fingerprint of the saved options that can change all that `least` names, but for the seed. What a run
 * chose for itself counts only for its steps. */
uint64_t moe_options_fingerprint(const moe_options *options, moe_option_effect least);

uint64_t moe_text_fingerprint(const char *text);

/* The first input of which both have a fingerprint, but not the same; else MOE_INPUTS. */
moe_input_kind moe_inputs_difference(const moe_run_inputs *a, const moe_run_inputs *b);

/* Whether a run with these options has recorded all that it read. */
bool moe_inputs_are_known(const moe_run_inputs *inputs, const moe_options *options);

/* "data", "model of --init"... */
const char *moe_input_noun(moe_input_kind input);

/* As JSON has a fingerprint, whose numbers are too short for one. */
typedef struct {
    char text[17];
} moe_fingerprint_digits;

moe_fingerprint_digits moe_spell_fingerprint(uint64_t fingerprint);

/* Options that a run chose from timings or free memory. Its config holds their values like any other's, and
 * two keys more: `chosen` lists them, and `chosen-for` stands for the ranks, model and options that they
 * were chosen for. */
#pragma once

#include "experiments/options/options.h"

/* Sets an option, and notes that nobody gave it. Sealing follows the last. */
moe_status moe_options_choose(moe_options *options, const char *name, const char *text);
void moe_options_seal_choices(moe_options *options);

/* Whether the option has the value that a run chose, and no stronger source has set it since. */
bool moe_option_was_chosen(const moe_options *options, const moe_option *option);

/* Keeps an earlier run's choices if they were made for these options; `chosen_for` then stays set. Otherwise
 * it returns them to their defaults, to be made anew. */
moe_status moe_options_recall_choices(moe_options *options);

/* Where --layout auto is new to a run, it overrides the defaults in a weaker source, and makes the balance
 * scope a step unless that was given. */
void moe_options_follow_layout(moe_options *options);

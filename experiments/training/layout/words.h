/* A training layout, as options, as JSON, and among its rivals. */
#pragma once

#include "experiments/model/layout_options.h"
#include "experiments/support/json.h"
#include "experiments/training/layout/choice.h"

#include <stdio.h>

typedef struct {
    const char *name; /* of an option */
    moe_freedom freedom;
    moe_list_words value;
    bool goes_unsaid; /* it has no bearing on this layout, or is the plain one */
} moe_layout_setting;

enum { MOE_LAYOUT_SETTINGS = 8 };

void moe_list_layout(const moe_model_options *model, moe_layout_setting settings[MOE_LAYOUT_SETTINGS]);

typedef struct {
    char text[256 + 2 * sizeof(moe_list_words)];
} moe_flag_words;

/* "--stages 3 --expert-ranks 1 --micro-batch 2 ...". */
moe_flag_words moe_layout_flags(const moe_model_options *model);

/* Adds the layout's keys, which are named as its options are, and the batch. */
json_object *moe_add_layout_json(json_object *object, const moe_model_options *model);

/* What --layout auto chose, and why. The timings are of no ranks if there are no links. */
void moe_print_ranking(FILE *stream, const moe_layout_ranking *ranking, const moe_link_timings *timings,
                       unsigned freedom);

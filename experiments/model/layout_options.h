/* From the options that spread a model over ranks to its layout. */
#pragma once

#include "experiments/options/fields.h"
#include "experiments/schedule/layout.h"

/* The layout that the options give on their ranks. Where they say auto, it has the largest groups, the ranks
 * in order, one micro-batch in flight, no slack, and the layers split evenly; moe_model_split_layers does the
 * last better. One that cannot work is refused, with the nearest that can. */
moe_status moe_layout_from_options(const moe_options *options, const moe_model_config *config,
                                   moe_layout *layout);

/* The number of stages nearest to `wanted` that divides the ranks and leaves each stage a layer. */
int moe_nearest_stages(int wanted, int ranks, int layers);

typedef struct {
    char text[5 * MOE_MAX_RANKS + 1];
} moe_list_words;

/* As --stage-layers and --rank-order take them: "5,5,2". */
moe_list_words moe_stage_layers_words(const moe_layout *layout);
moe_list_words moe_rank_order_words(const moe_mesh *mesh);

#include "experiments/checkpoint/spread.h"

#include "experiments/model/layout_options.h"
#include "experiments/options/options.h"

#include <sys/param.h>

static bool fits(const moe_options *options, moe_split_terms room, moe_model_options *model)
{
    moe_layout layout;
    if (moe_layout_from_options(options, &model->config, &layout) != MOE_OK)
        return false;
    model->layout = layout;
    if (!options->stage_layers)
        moe_model_split_layers(model, room);
    return moe_model_fits(model, room.device, room.bytes);
}

bool moe_spread(const moe_options *options, moe_split_terms room, moe_model_options *model)
{
    const bool may_choose = model->use == MOE_USE_GENERATION && !moe_options_given(options, "stages");
    moe_options trial = *options;
    for (; trial.stages <= (may_choose ? options->ranks : options->stages); trial.stages++)
        if (fits(&trial, room, model))
            return true;
    return false;
}

int moe_spread_least_ranks(const moe_options *options)
{
    return MIN(options->stages * MAX(options->expert_ranks, 1), MOE_MAX_RANKS);
}

int moe_spread_fewest_ranks(const moe_options *options, moe_split_terms room, moe_model_options model,
                            int most)
{
    const int least = moe_spread_least_ranks(options);
    moe_options trial = *options;
    trial.ranks = least;
    while (trial.ranks + least <= MIN(most, MOE_MAX_RANKS) && !moe_spread(&trial, room, &model))
        trial.ranks += least;
    return trial.ranks;
}

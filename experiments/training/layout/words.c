#include "experiments/training/layout/words.h"

#include "experiments/support/units.h"

#include <math.h>
#include <string.h>

static moe_list_words number_words(int number)
{
    moe_list_words words;
    snprintf(words.text, sizeof words.text, "%d", number);
    return words;
}

void moe_list_layout(const moe_model_options *model, moe_layout_setting settings[MOE_LAYOUT_SETTINGS])
{
    const moe_layout *layout = &model->layout;
    const moe_mesh *mesh = &layout->mesh,
                   plain = moe_mesh_in_order(mesh->ranks, mesh->stages, mesh->expert_ranks);
    const moe_layout_setting all[MOE_LAYOUT_SETTINGS] = {
        {"stages", MOE_FREE_STAGES, number_words(mesh->stages), false},
        {"expert-ranks", MOE_FREE_EXPERT_RANKS, number_words(mesh->expert_ranks), false},
        {"micro-batch", MOE_FREE_MICRO_BATCH, number_words(model->sequences), false},
        {"in-flight", MOE_FREE_IN_FLIGHT, number_words(layout->in_flight), false},
        {"slack", MOE_FREE_SLACK, number_words(layout->slack), mesh->stages == 1},
        {"stage-layers", MOE_FREE_SPLIT, moe_stage_layers_words(layout), mesh->stages == 1},
        {"rank-order", MOE_FREE_ORDER, moe_rank_order_words(mesh), memcmp(mesh, &plain, sizeof plain) == 0},
        {"recompute", MOE_FREE_RECOMPUTE,
         model->recompute ? (moe_list_words){"true"} : (moe_list_words){"false"}, !model->recompute},
    };
    memcpy(settings, all, sizeof all);
}

/* Of the settings that are among `freedom`. */
static moe_flag_words list_flags(const moe_model_options *model, unsigned freedom)
{
    moe_layout_setting settings[MOE_LAYOUT_SETTINGS];
    moe_list_layout(model, settings);
    moe_flag_words flags = {""};
    for (const moe_layout_setting *setting = settings; setting < settings + MOE_LAYOUT_SETTINGS; setting++) {
        const size_t length = strlen(flags.text);
        const bool is_switch = setting->freedom == MOE_FREE_RECOMPUTE;
        if (!setting->goes_unsaid && (setting->freedom & freedom))
            snprintf(flags.text + length, sizeof flags.text - length, "%s--%s%s%s", length > 0 ? " " : "",
                     setting->name, is_switch ? "" : " ", is_switch ? "" : setting->value.text);
    }
    return flags;
}

moe_flag_words moe_layout_flags(const moe_model_options *model)
{
    return list_flags(model, MOE_FREE_ALL);
}

json_object *moe_add_layout_json(json_object *object, const moe_model_options *model)
{
    const moe_layout *layout = &model->layout;
    json_object *stage_layers = moe_json_array(), *rank_order = moe_json_array();
    for (int stage = 0; stage < layout->mesh.stages; stage++)
        moe_json_append(stage_layers, moe_json_integer(moe_stage_layers(moe_layout_stage(layout, stage))));
    for (int index = 0; index < layout->mesh.ranks; index++)
        moe_json_append(rank_order, moe_json_integer(layout->mesh.order[index]));
    return MOE_JSON_ADD(object, {"stages", moe_json_integer(layout->mesh.stages)},
                        {"expert_ranks", moe_json_integer(layout->mesh.expert_ranks)},
                        {"batch", moe_json_integer(model->batch)},
                        {"micro_batch", moe_json_integer(model->sequences)},
                        {"in_flight", moe_json_integer(layout->in_flight)},
                        {"slack", moe_json_integer(layout->slack)}, {"stage_layers", stage_layers},
                        {"rank_order", rank_order}, {"recompute", moe_json_boolean(model->recompute)});
}

static void print_links(FILE *stream, const moe_link_timings *timings)
{
    double slowest = INFINITY, fastest = 0;
    for (int source = 0; source < timings->ranks; source++)
        for (int destination = 0; destination < timings->ranks; destination++)
            if (source != destination) {
                slowest = fmin(slowest, timings->pair_gb_per_s[source][destination]);
                fastest = fmax(fastest, timings->pair_gb_per_s[source][destination]);
            }
    fprintf(stream, "Links: %.3g to %.3g GB/s between two ranks, and %.3g GB/s from each when all send\n",
            slowest, fastest, timings->even_gb_per_s);
}

static void print_row(FILE *stream, const char *title, const moe_priced_layout *row)
{
    const moe_price *price = &row->price;
    fprintf(stream, "  %-10s%9s  %6s  %6s  %s\n", title, moe_seconds_words(price->seconds).text,
            moe_percent_words(price->exposed_seconds / price->seconds).text,
            moe_percent_words(price->bubble_seconds / price->seconds).text,
            moe_layout_flags(&row->model).text);
}

void moe_print_ranking(FILE *stream, const moe_layout_ranking *ranking, const moe_link_timings *timings,
                       unsigned freedom)
{
    if (timings->ranks > 1)
        print_links(stream, timings);
    const moe_flag_words given = list_flags(&ranking->best.model, ~freedom);
    if (given.text[0])
        fprintf(stream, "Kept as given: %s\n", given.text);
    if (ranking->best.price.seconds == 0) {
        fputs("No layout fits in memory\n", stream);
        return;
    }
    fprintf(stream, "  %-10s%9s  %6s  %6s\n", "predicted", "step", "comm", "bubble");
    print_row(stream, "chosen", &ranking->best);
    if (ranking->runner_up.price.seconds > 0)
        print_row(stream, "runner-up", &ranking->runner_up);
    if (ranking->usual.price.seconds > 0)
        print_row(stream, "default", &ranking->usual);
    else
        fprintf(stream, "  %-10sdoes not fit\n", "default");
    if (ranking->runner_up.price.seconds > 0 &&
        ranking->runner_up.price.seconds < ranking->best.price.seconds)
        fputs("  The first two are too close to tell apart, so the simpler is chosen\n", stream);
}

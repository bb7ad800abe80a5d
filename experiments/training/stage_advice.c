#include "experiments/training/stage_advice.h"

#include <math.h>
#include <stdio.h>

static const double UNEVEN = 1.15, WORTHWHILE = 0.95, LARGE_BUBBLE = 0.15, HIGH_SHARE = 0.25,
                    FULL_LINK = 0.75;

/* The time of a stage that does not depend on the others. */
static double work_seconds(const moe_stage_time *stage)
{
    return moe_stage_compute_seconds(stage) + stage->exposed_seconds - stage->stage_exposed_seconds;
}

/* Summed over the stages. */
typedef struct {
    double step, work, bubble, exposed, between;
    double most_work, busiest_link;
    int slowest;
} stage_sums;

static stage_sums add_up(const moe_staged_run *run)
{
    stage_sums sums = {0};
    for (int index = 0; index < run->layout->mesh.stages; index++) {
        const moe_stage_time *stage = &run->stages[index];
        sums.step += moe_stage_compute_seconds(stage) + stage->exposed_seconds + stage->bubble_seconds;
        sums.work += work_seconds(stage);
        sums.bubble += stage->bubble_seconds;
        sums.exposed += stage->exposed_seconds;
        sums.between += stage->stage_exposed_seconds;
        sums.slowest = work_seconds(stage) > sums.most_work ? index : sums.slowest;
        sums.most_work = fmax(sums.most_work, work_seconds(stage));
        sums.busiest_link = fmax(sums.busiest_link, fmax(stage->to_next.seconds, stage->from_next.seconds));
    }
    return sums;
}

/* A stage's work with another number of layers, at its own pace. */
static double work_with(const moe_staged_run *run, int stage, int layers)
{
    const double head = run->stages[stage].part_seconds[MOE_PART_HEAD];
    return head + (work_seconds(&run->stages[stage]) - head) * layers /
                      moe_stage_layers(moe_layout_stage(run->layout, stage));
}

/* Gives each further layer to the stage that it leaves with the least work. Returns the slowest's. */
static double split_again(const moe_staged_run *run, int *layers)
{
    const int stages = run->layout->mesh.stages;
    double most = 0;
    for (int layer = 0; layer < run->layout->first_layers[stages]; layer++) {
        int best = layer < stages ? layer : 0;
        for (int stage = 1; layer >= stages && stage < stages; stage++)
            if (work_with(run, stage, layers[stage] + 1) < work_with(run, best, layers[best] + 1))
                best = stage;
        most = fmax(most, work_with(run, best, ++layers[best]));
    }
    return most;
}

moe_remedy moe_advise_on_split(const moe_staged_run *run)
{
    moe_remedy remedy = {0};
    const int stages = run->layout->mesh.stages;
    const stage_sums sums = add_up(run);
    if (stages == 1 || !(sums.most_work * stages > UNEVEN * sums.work))
        return remedy;
    moe_suggest(&remedy, "Stage %d has %.2f times the work of a mean stage, so the others wait for it.",
                sums.slowest, sums.most_work * stages / sums.work);
    int layers[MOE_MAX_RANKS] = {0};
    const double gain = split_again(run, layers) / sums.most_work;
    char list[MOE_MAX_RANKS * sizeof ",1024"] = "";
    for (int stage = 0, length = 0; stage < stages; stage++)
        length += snprintf(list + length, sizeof list - length, "%s%d", stage > 0 ? "," : "", layers[stage]);
    if (gain < WORTHWHILE)
        moe_suggest(&remedy, "--stage-layers %s would give the slowest %.0f%% less, if it fits in memory.",
                    list, 100 * (1 - gain));
    else
        moe_suggest(&remedy, "No other --stage-layers is much more even; fewer --stages may be.");
    return remedy;
}

/* Odd steps of slack put off weight gradients, which recomputation rules out. */
static void suggest_slack(moe_remedy *remedy, const moe_staged_run *run, bool is_for_links)
{
    const int slack = run->layout->slack;
    if (slack == 0 && !is_for_links && !run->options->recompute)
        moe_suggest(remedy, "--slack 1 fills it with weight gradients, if they fit in memory.");
    else if (slack < 2 && is_for_links)
        moe_suggest(remedy,
                    "--slack 2 runs more forwards ahead to cover the links' delay, if they fit in memory.");
}

moe_remedy moe_advise_on_bubble(const moe_staged_run *run)
{
    moe_remedy remedy = {0};
    const moe_layout *layout = run->layout;
    const stage_sums sums = add_up(run);
    if (layout->mesh.stages == 1 || !(sums.bubble > LARGE_BUBBLE * sums.step))
        return remedy;
    const int count = moe_count_micro_batches(layout, run->options->batch, run->micro_batch);
    moe_suggest(&remedy, "The bubble takes %.0f%% of a step, with %d micro-batch%s in %d stages.",
                100 * sums.bubble / sums.step, count, count == 1 ? "" : "es", layout->mesh.stages);
    if (2 * (sums.most_work * layout->mesh.stages - sums.work) > sums.bubble) {
        moe_suggest(&remedy, "Most of it is waiting for stage %d, which has the most work.", sums.slowest);
        return remedy;
    }
    moe_suggest(&remedy, "%s larger --batch shrinks it%s.",
                run->micro_batch > 1 ? "A smaller --micro-batch or a" : "A",
                layout->in_flight > 1 ? ", and so does a lower --in-flight" : "");
    suggest_slack(&remedy, run, sums.between > sums.bubble / 4);
    return remedy;
}

moe_remedy moe_advise_on_communication(const moe_staged_run *run, moe_communication communication)
{
    const moe_mesh *mesh = &run->layout->mesh;
    const stage_sums sums = add_up(run);
    const bool is_between = 2 * sums.between > sums.exposed;
    communication.ranks = moe_mesh_stage_ranks(mesh);
    if (mesh->stages == 1 || (!is_between && communication.ranks > 1))
        return moe_find_remedy(&communication);
    moe_remedy remedy = {0};
    if (communication.shares_gpu || !(communication.share >= HIGH_SHARE))
        return remedy;
    moe_suggest(&remedy, "Communication takes %.0f%% of a step, and its largest part is %s.",
                100 * communication.share, is_between ? "between stages" : "the sums at a step's end");
    if (!is_between) {
        moe_suggest(&remedy, "A larger --batch spreads their cost%s.",
                    communication.gradient_bytes > 0
                        ? "; the first and last stages exchange the tied embedding"
                        : "");
        return remedy;
    }
    const double busy = sums.busiest_link * mesh->stages / sums.step;
    moe_suggest(&remedy, "The busiest link between them works for %.0f%% of a step.", 100 * busy);
    if (busy < FULL_LINK)
        suggest_slack(&remedy, run, true);
    if (run->options->wire != MOE_WIRE_FP8)
        moe_suggest(&remedy, "--wire fp8 sends fewer bytes between them, and changes the loss slightly.");
    moe_suggest(&remedy, "moerig predict RUN --link LINK ranks all the settings for a link.");
    return remedy;
}

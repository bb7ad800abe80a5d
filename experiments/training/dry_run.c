#include "experiments/training/dry_run.h"

#include "experiments/support/units.h"
#include "experiments/training/footprint.h"
#include "experiments/training/plan.h"
#include "experiments/training/remedy.h"
#include "router/placement.h"

enum { MOST_MICRO_BATCH = 1 << 24 };

static const struct {
    const char *key, *words;
} kinds[MOE_MEMORY_KINDS] = {
    [MOE_MEMORY_WEIGHTS] = {"weights", "weights"},
    [MOE_MEMORY_GRADIENTS] = {"gradients", "gradients"},
    [MOE_MEMORY_OPTIMISER] = {"optimiser", "optimiser state"},
    [MOE_MEMORY_ACTIVATIONS] = {"activations", "activations"},
    [MOE_MEMORY_EXPERT_ROWS] = {"expert_rows", "experts' rows"},
    [MOE_MEMORY_LOGITS] = {"logits", "logits"},
};

typedef struct {
    moe_run_shape run;
    size_t card_bytes;
    int64_t steps;
    double epochs; /* in place of the steps, where the data was not read */
    moe_model_size size;
    moe_footprint footprint;
    moe_step_traffic traffic;
    int largest, largest_recomputed; /* micro-batches */
} forecast;

static moe_status work_out(forecast *plan)
{
    const moe_model_config *config = &plan->run.model.config;
    MOE_TRY(moe_kernels_check_shape(plan->run.device, (moe_kernel_shape){.width = config->width,
                                                                         .expert_width = config->expert_width,
                                                                         .head_size = config->head_size}));
    plan->size = moe_count_parameters(config);

    moe_run_shape recomputing = plan->run;
    recomputing.model.recompute = true;
    plan->largest = moe_footprint_largest_micro_batch(&plan->run, MOST_MICRO_BATCH, plan->card_bytes);
    plan->largest_recomputed =
        moe_footprint_largest_micro_batch(&recomputing, MOST_MICRO_BATCH, plan->card_bytes);
    MOE_TRY(moe_footprint_of(&plan->run, &plan->footprint));
    return moe_step_traffic_of(&plan->run, &plan->traffic);
}

static bool fits(const forecast *plan)
{
    return plan->footprint.needed_bytes <= plan->card_bytes;
}

static json_object *json_size(size_t bytes)
{
    return moe_json_integer((int64_t)bytes);
}

static json_object *memory_as_json(const moe_footprint *footprint)
{
    json_object *object = moe_json_object();
    for (moe_memory_kind kind = 0; kind < MOE_MEMORY_KINDS; kind++)
        moe_json_set(object, kinds[kind].key, json_size(footprint->model.bytes_of[kind]));
    moe_json_set(object, "back_end", json_size(footprint->fixed_bytes));
    return object;
}

static json_object *as_json(const forecast *plan)
{
    const moe_run_shape *run = &plan->run;
    const moe_step_traffic *traffic = &plan->traffic;
    return MOE_JSON_OBJECT(
        {"parameters", moe_json_integer(plan->size.total)},
        {"active_parameters", moe_json_integer(plan->size.active)},
        {"vocab", moe_json_integer(run->model.config.vocab)},
        {"steps", plan->epochs > 0 ? NULL : moe_json_integer(plan->steps)},
        {"device", moe_json_string(moe_device_kind_name(run->device))},
        {"ranks", moe_json_integer(run->ranks)}, {"expert_ranks", moe_json_integer(run->expert_ranks)},
        {"micro_batch", moe_json_integer(run->model.sequences)},
        {"recompute", moe_json_boolean(run->model.recompute)},
        {"memory_bytes", memory_as_json(&plan->footprint)},
        {"peak_bytes", json_size(plan->footprint.peak_bytes)},
        {"assumed_bytes", json_size(plan->footprint.assumed_bytes)},
        {"gpu_bytes", json_size(plan->card_bytes)}, {"fits", moe_json_boolean(fits(plan))},
        {"largest_micro_batch", moe_json_integer(plan->largest)},
        {"largest_recomputed_micro_batch", moe_json_integer(plan->largest_recomputed)},
        {"step_bytes", MOE_JSON_OBJECT({"tokens", json_size((size_t)round(traffic->token_bytes))},
                                       {"gradients", json_size(traffic->model.gradient_bytes)},
                                       {"weights", json_size(traffic->model.weight_bytes)})});
}

static void print_bytes(const char *name, double bytes, const char *remark)
{
    printf("  %-17s%10s%s%s\n", name, moe_bytes_words(bytes).text, *remark ? "  " : "", remark);
}

static void print_memory(const forecast *plan)
{
    const moe_footprint *footprint = &plan->footprint;
    const bool is_on_gpus = plan->run.device == MOE_DEVICE_CUDA;
    printf("\nMemory of the fullest %s\n", is_on_gpus ? "GPU" : "CPU rank");
    for (moe_memory_kind kind = 0; kind < MOE_MEMORY_KINDS; kind++)
        print_bytes(kinds[kind].words, (double)footprint->model.bytes_of[kind], "");
    if (is_on_gpus)
        print_bytes("kernels' scratch", (double)footprint->fixed_bytes, "");
    print_bytes("peak", (double)footprint->peak_bytes, "all of the above, as a run reports it");
    if (is_on_gpus)
        print_bytes(plan->run.ranks > 1 ? "CUDA and NCCL" : "CUDA", (double)footprint->assumed_bytes,
                    "on top of that; an assumption");
}

static void print_traffic(const forecast *plan)
{
    if (plan->run.ranks == 1)
        return;
    printf("\nSent in a step, by all ranks\n");
    print_bytes("tokens", plan->traffic.token_bytes, plan->run.expert_ranks > 1 ? "at even routing" : "");
    print_bytes("gradients", (double)plan->traffic.model.gradient_bytes, "");
    print_bytes("new weights", (double)plan->traffic.model.weight_bytes, "");
}

static bool has_larger_group(const moe_run_shape *run)
{
    int largest = 0;
    return moe_choose_expert_ranks(run->ranks, run->model.config.experts, 0, &largest) == MOE_OK &&
           largest > run->expert_ranks;
}

static void print_verdict(const forecast *plan)
{
    printf("\nIt needs %s, and %s in %s.\n", moe_bytes_words((double)plan->footprint.needed_bytes).text,
           fits(plan) ? "fits" : "does not fit", moe_bytes_words((double)plan->card_bytes).text);
    if (plan->largest > 0 && plan->largest_recomputed > plan->largest)
        printf("The largest --micro-batch that fits is %d, or %d with --recompute.\n", plan->largest,
               plan->largest_recomputed);
    else if (plan->largest > 0)
        printf("The largest --micro-batch that fits is %d.\n", plan->largest);
    else if (plan->largest_recomputed > 0)
        printf("It fits only with --recompute, up to --micro-batch %d.\n", plan->largest_recomputed);
    else
        printf("No micro-batch fits, even with --recompute; %s.\n",
               moe_misfit_remedy(plan->run.ranks, has_larger_group(&plan->run)));
}

static moe_status print(const forecast *plan)
{
    const moe_run_shape *run = &plan->run;
    printf("%s parameters, of which a token uses %s\n", moe_count_words((double)plan->size.total).text,
           moe_count_words((double)plan->size.active).text);
    printf("%d %s rank%s, in groups of %d; %s tokens a step; micro-batch %d%s\n", run->ranks,
           moe_device_kind_name(run->device), moe_plural(run->ranks), run->expert_ranks,
           moe_count_words((double)run->batch * run->model.config.context).text, run->model.sequences,
           run->model.recompute ? ", recomputed" : "");
    if (plan->epochs > 0)
        printf("%g epoch%s\n", plan->epochs, plan->epochs == 1 ? "" : "s");
    else
        printf("%lld step%s\n", (long long)plan->steps, moe_plural(plan->steps));
    print_memory(plan);
    print_traffic(plan);
    print_verdict(plan);
    return moe_flush_output();
}

moe_status moe_dry_run(moe_session *session)
{
    const moe_options *options = &session->options;
    moe_training_plan training;
    const moe_status status = moe_plan_dry_run(session, &training);
    moe_dataset_close(&training.dataset);
    MOE_TRY(status);
    forecast plan = {.run = {.model = training.model,
                             .device = options->device == MOE_DEVICE_CPU ? MOE_DEVICE_CPU : MOE_DEVICE_CUDA,
                             .ranks = options->ranks,
                             .expert_ranks = training.model.layout.mesh.expert_ranks,
                             .batch = options->batch},
                     .card_bytes = (size_t)options->gpu_bytes,
                     .steps = options->steps,
                     .epochs = options->epochs};
    MOE_TRY(moe_session_agree(session, moe_options_locate(options, work_out(&plan))));
    if (plan.run.device == MOE_DEVICE_CUDA && moe_usable_gpus(options) == 0 && options->ranks == 1 &&
        moe_options_source(options, "ranks") == MOE_SOURCE_DEFAULT)
        moe_say(session, "Note: assuming one GPU, as there is none here; --ranks sets how many");
    if (options->json)
        return moe_print_json(session, as_json(&plan));
    return session->world->rank == 0 ? print(&plan) : MOE_OK;
}

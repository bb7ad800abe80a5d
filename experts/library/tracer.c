/* A context's trace. A step is a page of the timeline, and the forwards that ran in it. */
#include "experts/library/state.h"
#include "experts/trace/trace.h"
#include "kernels/gates/table.h"

#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>

enum { MOST_BATCH = 1 << 24, CONFIG_BYTES = 1024 };

struct moe_tracer {
    moe_trace_shape shape;
    moe_trace *trace; /* on rank 0 */
    int64_t steps;
    moe_router_totals *totals; /* [layers], of the step */
    moe_rank_cost *own_cost, *costs;
    int64_t *load, *dropped; /* [layers, experts] */
    double entropies[MOE_MOST_LAYERS], z_losses[MOE_MOST_LAYERS];
};

static moe_status check_path(const moerig_trace_options *options)
{
    struct stat facts;
    if (!options->path || !*options->path)
        return MOE_REFUSE("path is NULL or empty; name the trace's file");
    if (stat(options->path, &facts) != 0)
        return MOE_OK;
    if (!S_ISREG(facts.st_mode))
        return MOE_REFUSE("%s is not a plain file; choose another path", options->path);
    if (moe_trace_has_writer(options->path))
        return MOE_REFUSE("%s is still being written; choose another path", options->path);
    return options->replace ? MOE_OK
                            : MOE_REFUSE("%s exists; choose another path, or set replace", options->path);
}

/* `*model` becomes the shape of the last layer, with the number of layers. */
static moe_status check_start(const moerig_context *context, const moerig_trace_options *given,
                              moerig_trace_options *options, moe_stack_shape *model)
{
    MOE_TRY(moe_read_struct("moerig_trace_options", given, options, sizeof *options));
    if (context->tracer)
        return MOE_REFUSE("the context has a trace already; call moerig_trace_stop first");
    for (int number = 0; number < MOE_MOST_LAYERS; number++) {
        const moerig_layer *layer = context->layers[number];
        if (!layer)
            continue;
        if (model->layers > 0 && layer->shape.experts != model->experts)
            return MOE_REFUSE("the layers of a trace need the same number of experts, but have %d and %d; "
                              "give each kind a context of its own",
                              model->experts, layer->shape.experts);
        if (layer->borrows && options->step_tokens == 0)
            return MOE_REFUSE("step_tokens is 0, but layers that borrow have no max_tokens to go by; set it");
        *model = layer->shape;
        model->layers = number + 1;
    }
    if (model->layers == 0)
        return MOE_REFUSE("the context has no layer to trace; create them before moerig_trace_start");
    if (options->steps < 0 || options->steps > INT32_MAX || options->step_tokens < 0)
        return MOE_REFUSE("steps must be from 0 to %d, and step_tokens 0 or more", INT32_MAX);
    return context->world->rank == 0 ? check_path(options) : MOE_OK;
}

/* As train's config.ini, for the report. The caller's locale may write numbers with commas. */
static void write_config(const moe_world *world, const moe_stack_shape *model,
                         const moerig_trace_options *options, char config[CONFIG_BYTES])
{
    const int64_t tokens =
        options->step_tokens ? options->step_tokens : (int64_t)world->ranks * model->tokens;
    const int context = tokens % model->length == 0 || tokens > MOST_BATCH ? model->length : 1;
    locale_t plain = newlocale(LC_ALL_MASK, "C", NULL), before = uselocale(plain);
    snprintf(config, CONFIG_BYTES,
             "[run]\nranks = %d\n[model]\nlayers = %d\nheads = 1\nwidth = %d\ncontext = %d\n"
             "[experts]\nexperts = %d\nexpert-width = %d\ntop-k = %d\nshared-experts = %d\nrouter = %s\n"
             "bias-rate = %g\ncapacity-factor = %g\n[links]\nexpert-ranks = %d\n"
             "[training]\nbatch = %d\nsteps = %d\n",
             world->ranks, model->layers, model->width, context, model->experts, model->expert_width,
             model->top_k, model->shared_width / model->expert_width, moe_gate_name(model->routing.gate),
             model->routing.bias_rate, model->routing.capacity_factor, world->mesh.expert_ranks,
             (int)MIN(tokens / context, MOST_BATCH), (int)MAX(options->steps, 1));
    uselocale(before);
    if (plain)
        freelocale(plain);
}

static moe_status allocate(moerig_context *context, const moe_stack_shape *model)
{
    moe_tracer *tracer = context->tracer = calloc(1, sizeof *tracer);
    if (!tracer)
        return MOE_FAIL("out of host memory for the trace");
    const moe_world *world = context->world;
    const size_t cost_bytes = moe_rank_cost_bytes(model->layers, world->ranks);
    tracer->shape = (moe_trace_shape){.layers = model->layers,
                                      .experts = model->experts,
                                      .top_k = model->top_k,
                                      .ranks = world->ranks,
                                      .expert_ranks = world->mesh.expert_ranks,
                                      .sample_tokens = 1};
    tracer->totals = calloc(model->layers, sizeof *tracer->totals);
    tracer->own_cost = malloc(cost_bytes);
    tracer->costs = calloc(world->rank == 0 ? world->ranks : 1, cost_bytes);
    tracer->load = calloc((size_t)model->layers * model->experts, sizeof *tracer->load);
    tracer->dropped = calloc((size_t)model->layers * model->experts, sizeof *tracer->dropped);
    if (!tracer->totals || !tracer->own_cost || !tracer->costs || !tracer->load || !tracer->dropped)
        return MOE_FAIL("out of host memory for the trace");
    return MOE_OK;
}

static moe_status create_file(moerig_context *context, const moe_stack_shape *model,
                              const moerig_trace_options *options)
{
    char config[CONFIG_BYTES];
    write_config(context->world, model, options, config);
    const moe_trace_options described = {
        .shape = context->tracer->shape, .config = config, .overlap = 1, .trace_every = 1};
    if (context->world->rank == 0)
        moe_hdf5_borrow();
    const moe_status status =
        moe_trace_create_for_ranks(&context->rank, options->path, described, &context->tracer->trace);
    if (context->world->rank == 0)
        moe_hdf5_hand_back();
    return status;
}

static moe_status begin_step(moerig_context *context)
{
    moe_tracer *tracer = context->tracer;
    memset(tracer->totals, 0, tracer->shape.layers * sizeof *tracer->totals);
    return moe_fail_for_good(context, moe_timeline_open_page(context->rank.timeline, true));
}

static moe_status start(moerig_context *context, const moerig_trace_options *given)
{
    moerig_trace_options options;
    moe_stack_shape model = {.length = 1, .expert_width = 1};
    moe_proposal proposal = {.status = check_start(context, given, &options, &model)};
    moe_propose(&proposal, "call=trace_start layers=%d experts=%d", model.layers, model.experts);
    MOE_TRY(moe_meet(context, &proposal));
    moe_status status = moe_world_agree(context->world, allocate(context, &model));
    if (status == MOE_OK)
        status = create_file(context, &model, &options);
    return status == MOE_OK ? begin_step(context) : moe_tracer_close(context, status);
}

moe_status moe_tracer_collect(moerig_layer *layer)
{
    const bool is_due = layer->awaits_tracer && layer->context->tracer;
    layer->awaits_tracer = false;
    return is_due ? moe_add_up_forward(layer, &layer->context->tracer->totals[layer->number]) : MOE_OK;
}

static moe_status end_step(moerig_context *context)
{
    moe_tracer *tracer = context->tracer;
    const moe_trace_shape shape = tracer->shape;
    moe_page page;
    MOE_TRY(moe_timeline_close_page(context->rank.timeline));
    MOE_TRY(moe_timeline_read_page(context->rank.timeline, &page));
    for (int number = 0; number < shape.layers; number++)
        if (context->layers[number])
            MOE_TRY(moe_tracer_collect(context->layers[number]));
    moe_rank_cost_fill(tracer->own_cost, shape.layers, shape.ranks, &page);
    return moe_world_gather(context->world, MOE_TEAM_ALL, tracer->own_cost,
                            moe_rank_cost_bytes(shape.layers, shape.ranks), tracer->costs);
}

static moe_status write_step(moe_tracer *tracer, const moerig_step *step)
{
    const int layers = tracer->shape.layers;
    const size_t experts = tracer->shape.experts;
    moe_trace_step row = {.step = ++tracer->steps,
                          .loss = step->loss,
                          .gradient_norm = step->gradient_norm,
                          .learning_rate = step->learning_rate,
                          .seconds = tracer->own_cost->seconds,
                          .costs = tracer->costs,
                          .load = tracer->load,
                          .dropped = tracer->dropped,
                          .entropies = tracer->entropies,
                          .layer_z_losses = tracer->z_losses};
    for (int layer = 0; layer < layers; layer++) {
        const moe_router_totals *totals = &tracer->totals[layer];
        const double tokens = (double)MAX(totals->tokens, 1);
        memcpy(tracer->load + layer * experts, totals->load, experts * sizeof *totals->load);
        memcpy(tracer->dropped + layer * experts, totals->dropped, experts * sizeof *totals->dropped);
        tracer->entropies[layer] = totals->entropy / tokens;
        tracer->z_losses[layer] = totals->z_loss / tokens;
        row.z_loss += tracer->z_losses[layer] / layers;
        row.balance_loss += totals->balance_loss / tokens / layers;
    }
    moe_hdf5_borrow();
    const moe_status status = moe_trace_add_step(tracer->trace, &row);
    moe_hdf5_hand_back();
    return status;
}

static moe_status meet_and_end_step(moerig_context *context, const char *call, moe_status checked)
{
    moe_proposal proposal = {.status = context->tracer
                                           ? checked
                                           : MOE_REFUSE("the context has no trace; call moerig_trace_start")};
    moe_propose(&proposal, "call=%s", call);
    MOE_TRY(moe_meet(context, &proposal));
    return context->tracer ? moe_fail_for_good(context, end_step(context)) : proposal.status;
}

static moe_status record_step(moerig_context *context, const moerig_step *given)
{
    moerig_step step = {0};
    MOE_TRY(meet_and_end_step(context, "trace_step",
                              given ? moe_read_struct("moerig_step", given, &step, sizeof step) : MOE_OK));
    const moe_status status = moe_world_agree(
        context->world, context->world->rank == 0 ? write_step(context->tracer, &step) : MOE_OK);
    return status == MOE_OK ? begin_step(context) : moe_tracer_close(context, status);
}

moe_status moe_tracer_close(moerig_context *context, moe_status status)
{
    moe_tracer *tracer = context->tracer;
    if (!tracer)
        return status;
    if (tracer->trace) {
        moe_hdf5_borrow();
        status = moe_trace_close(tracer->trace, status);
        moe_hdf5_hand_back();
    }
    free(tracer->totals);
    free(tracer->own_cost);
    free(tracer->costs);
    free(tracer->load);
    free(tracer->dropped);
    free(tracer);
    context->tracer = NULL;
    return status;
}

moerig_status moerig_trace_start(moerig_context *context, const moerig_trace_options *options)
{
    if (!context)
        return MOE_REFUSE("the context is NULL");
    const int entered = moe_enter(context);
    return moe_leave(entered, start(context, options));
}

moerig_status moerig_trace_step(moerig_context *context, const moerig_step *step)
{
    if (!context)
        return MOE_REFUSE("the context is NULL");
    const int entered = moe_enter(context);
    return moe_leave(entered, record_step(context, step));
}

moerig_status moerig_trace_stop(moerig_context *context)
{
    if (!context)
        return MOE_REFUSE("the context is NULL");
    const int entered = moe_enter(context);
    moe_status status = meet_and_end_step(context, "trace_stop", MOE_OK);
    if (status == MOE_OK)
        status = moe_world_agree(context->world, moe_tracer_close(context, MOE_OK));
    return moe_leave(entered, status);
}

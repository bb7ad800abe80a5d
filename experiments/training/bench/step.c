/* bench step: the trainer of `moerig train`, on random tokens. */
#include "experiments/support/memory.h"
#include "experiments/training/bench/benchmark.h"
#include "experiments/training/layout/settle.h"
#include "experiments/training/plan.h"
#include "experiments/training/trainer.h"

#include <stdlib.h>
#include <sys/param.h>

static const float learning_rate = 1e-5F;

static const moe_bench_shape shapes[] = {
    {"cpu", 768, {DENSE(4, 4, 64, 256), EXPERTS(128, 256, 4, 2)}, 0},
    {"tiny", 16384, {DENSE(6, 6, 256, 256), EXPERTS(384, 1024, 8, 2)}, 0},
    {"base", 16384, {DENSE(12, 12, 1024, 50304), EXPERTS(768, 2048, 8, 2)}, 0},
    {"many", 16384, {DENSE(12, 16, 1024, 50304), EXPERTS(1024, 512, 64, 8)}, 0},
    {"short", 4096, {DENSE(12, 8, 512, 50304), EXPERTS(1024, 1024, 16, 2)}, 0},
    {"odd", 15360, {DENSE(10, 5, 768, 32000), EXPERTS(640, 1728, 12, 3)}, 0},
    {"grouped", 12288, {DENSE(8, 12, 1536, 49152), .kv_heads = 4, EXPERTS(1536, 896, 24, 4)}, 0},
    {"wide", 16384, {DENSE(4, 16, 2048, 50304), EXPERTS(2048, 1024, 64, 8)}, 0},
    {"long", 16384, {DENSE(12, 8, 4096, 50304), EXPERTS(1024, 2048, 8, 2)}, 0},
    {"longest", 16384, {DENSE(12, 8, 8192, 50304), EXPERTS(1024, 1024, 16, 2)}, 0},
    {0},
};

typedef struct {
    moe_model_config config;
    uint64_t key;
    moe_model *model;
    moe_trainer *trainer;
} step_bench;

static moe_status draw_sequence(void *source, int64_t step, int index, int32_t *tokens)
{
    const step_bench *bench = source;
    const uint64_t key = moe_random(moe_random(bench->key, (uint64_t)step), (uint64_t)index);
    for (int i = 0; i <= bench->config.context; i++)
        tokens[i] = (int32_t)(moe_random(key, (uint64_t)i) % (uint64_t)bench->config.vocab);
    return MOE_OK;
}

/* A named shape stands in for the options that were not given. */
static void take_shape(moe_options *options, const moe_bench_shape *shape)
{
    for (const moe_option *field = NULL; moe_next_shape_field(&field);)
        if (moe_shape_get(&shape->config, field) != 0 && !moe_options_given(options, field->name))
            moe_shape_set(&options->model, field, moe_shape_get(&shape->config, field));
    if (!moe_options_given(options, "batch"))
        options->batch = MAX(1, shape->tokens / options->model.context);
}

static moe_status create(moe_session *session, const moe_bench_shape *shape, moe_bench_work *work,
                         void **state)
{
    moe_options options = session->options; /* it borrows their strings */
    if (shape)
        take_shape(&options, shape);
    moe_choose_shape(&options);
    MOE_TRY(moe_options_locate(&options, moe_plan_model(&options, &work->model)));
    MOE_TRY(moe_settle_layout(session, &options, &work->model));
    work->tokens = (double)options.batch * options.model.context;
    work->flops = work->tokens * moe_model_flops(&work->model.config);

    const uint64_t seed = (uint64_t)options.seed;
    step_bench *bench = *state = moe_allocate(1, sizeof *bench);
    *bench = (step_bench){.config = work->model.config, .key = moe_random(seed, MOE_KEY_DATA)};
    MOE_TRY(moe_model_create(&session->rank, &work->model, &bench->model));
    MOE_TRY(moe_parameters_initialise(moe_model_parameters(bench->model), session->rank.backend, seed));
    const moe_trainer_options trainer = {
        .seed = seed,
        .dropout = (float)options.dropout,
        .balance_loss = (float)options.balance_loss,
        .z_loss = (float)options.z_loss,
        .beta2 = 0.999F, /* this and the decay are PyTorch's defaults */
        .weight_decay = 0.01F,
        .clip = 1,
        .read_sequence = draw_sequence,
        .source = bench,
    };
    return moe_trainer_create(bench->model, &trainer, &bench->trainer);
}

static moe_status queue(void *state, int repeat, bool traced)
{
    return moe_trainer_queue_step(((step_bench *)state)->trainer, repeat + 1, learning_rate, traced);
}

static moe_status read_repeat(void *state, moe_page *page)
{
    moe_step_result result;
    MOE_TRY(moe_trainer_read_step(((step_bench *)state)->trainer, &result));
    if (!result.is_finite) /* the optimiser then skips its work */
        return MOE_FAIL(
            "step %lld has a loss of %g and a gradient norm of %g, so its time would mean nothing",
            (long long)result.step, result.loss, result.gradient_norm);
    *page = result.times;
    return MOE_OK;
}

static void destroy(void *state)
{
    step_bench *bench = state;
    if (!bench)
        return;
    moe_trainer_destroy(bench->trainer);
    moe_model_destroy(bench->model);
    free(bench);
}

const moe_benchmark moe_bench_step = {"step", shapes, create, queue, read_repeat, destroy};

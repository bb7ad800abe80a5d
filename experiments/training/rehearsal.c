#include "experiments/training/rehearsal.h"

#include "experiments/support/memory.h"
#include "experiments/training/trainer.h"

static const float learning_rate = 1e-5F;

struct moe_rehearsal {
    uint64_t key;
    int64_t steps; /* that were queued */
    moe_model *model;
    moe_trainer *trainer;
};

static moe_status draw_sequence(void *source, int64_t step, int index, int32_t *tokens)
{
    const moe_rehearsal *rehearsal = source;
    const moe_model_config *config = &moe_model_options_of(rehearsal->model)->config;
    const uint64_t key = moe_random(moe_random(rehearsal->key, (uint64_t)step), (uint64_t)index);
    for (int i = 0; i <= config->context; i++)
        tokens[i] = (int32_t)(moe_random(key, (uint64_t)i) % (uint64_t)config->vocab);
    return MOE_OK;
}

moe_status moe_rehearsal_create(moe_rank *rank, const moe_options *options, const moe_model_options *model,
                                moe_rehearsal **rehearsal)
{
    const uint64_t seed = (uint64_t)options->seed;
    moe_rehearsal *made = *rehearsal = moe_allocate(1, sizeof *made);
    made->key = moe_random(seed, MOE_KEY_DATA);
    MOE_TRY(moe_model_create(rank, model, &made->model));
    MOE_TRY(moe_parameters_initialise(moe_model_parameters(made->model), rank->backend, seed));
    const moe_trainer_options trainer = {
        .seed = seed,
        .dropout = (float)options->dropout,
        .balance_loss = (float)options->balance_loss,
        .z_loss = (float)options->z_loss,
        .beta2 = 0.999F, /* this and the decay are PyTorch's defaults */
        .weight_decay = 0.01F,
        .clip = 1,
        .read_sequence = draw_sequence,
        .source = made,
    };
    return moe_trainer_create(made->model, &trainer, &made->trainer);
}

void moe_rehearsal_destroy(moe_rehearsal *rehearsal)
{
    if (!rehearsal)
        return;
    moe_trainer_destroy(rehearsal->trainer);
    moe_model_destroy(rehearsal->model);
    free(rehearsal);
}

moe_status moe_rehearsal_queue(moe_rehearsal *rehearsal, bool traced)
{
    return moe_trainer_queue_step(rehearsal->trainer, ++rehearsal->steps, learning_rate, traced);
}

moe_status moe_rehearsal_read(moe_rehearsal *rehearsal, moe_page *page)
{
    moe_step_result result;
    MOE_TRY(moe_trainer_read_step(rehearsal->trainer, &result));
    if (!result.is_finite) /* the optimiser then skips its work */
        return MOE_FAIL(
            "step %lld has a loss of %g and a gradient norm of %g, so its time would mean nothing",
            (long long)result.step, result.loss, result.gradient_norm);
    *page = result.times;
    return MOE_OK;
}

/* What crosses between two stages: a micro-batch's residual, and later its gradient. Both travel as the
 * device's reals, or narrower if the wire is. */
#include "experiments/model/model.h"
#include "experiments/model/state.h"
#include "experts/journey.h"

static bool is_forward(moe_channel channel)
{
    return channel == MOE_FROM_PREVIOUS || channel == MOE_TO_NEXT;
}

size_t moe_boundary_token_bytes(const moe_model_options *options, size_t real_bytes)
{
    return moe_journey_bytes(options->wire, real_bytes, options->config.width, 0, MOE_PHASE_COMBINE);
}

void moe_boundary_lay_out(moe_model *model, moe_arena *arena)
{
    const size_t token_bytes = moe_boundary_token_bytes(&model->options, model->real_bytes);
    for (moe_channel channel = MOE_FROM_PREVIOUS; channel < MOE_CHANNELS; channel++) {
        if (!moe_stage_has_channel(model->stage, channel) ||
            (!is_forward(channel) && model->options.use != MOE_USE_TRAINING))
            continue;
        for (int index = 0; index < model->room.in_transit; index++)
            model->in_transit[channel][index].data = moe_arena_take(arena, model->most_tokens, token_bytes);
    }
}

static moe_transit *transit_of(const moe_pass *pass, moe_channel channel)
{
    return &pass->model->in_transit[channel][pass->index % pass->model->room.in_transit];
}

static bool is_narrow(const moe_pass *pass)
{
    return moe_wire_is_narrow(pass->model->options.wire, pass->model->real_bytes);
}

/* On a narrow wire they lie in a buffer that is idle at both ends of a pass. */
void *moe_boundary_vectors(const moe_pass *pass, moe_channel channel)
{
    return is_narrow(pass) ? pass->work->norm_gradient : transit_of(pass, channel)->data;
}

static moe_wire_args coding(const moe_pass *pass, moe_channel channel)
{
    return (moe_wire_args){.format = pass->model->options.wire,
                           .vectors = moe_boundary_vectors(pass, channel),
                           .records = transit_of(pass, channel)->data,
                           .tokens = pass->tokens,
                           .width = pass->model->options.config.width};
}

moe_status moe_boundary_pack(const moe_pass *pass, moe_channel channel)
{
    const moe_wire_args args = coding(pass, channel);
    return is_narrow(pass) ? pass->backend->kernels->encode(pass->backend, &args) : MOE_OK;
}

moe_status moe_boundary_unpack(const moe_pass *pass, moe_channel channel)
{
    const moe_wire_args args = coding(pass, channel);
    return is_narrow(pass) ? pass->backend->kernels->decode(pass->backend, &args) : MOE_OK;
}

moe_status moe_boundary_start(const moe_pass *pass, moe_channel channel)
{
    const moe_model *model = pass->model;
    const moe_label label = moe_transfer_label(
        is_forward(channel) ? MOE_TRANSFER_ACTIVATIONS : MOE_TRANSFER_ACTIVATION_GRADIENTS, -1);
    moe_transit *transit = transit_of(pass, channel);
    return moe_exchange_start_between_stages(
        model->rank->exchange, channel, label, transit->data,
        pass->tokens * moe_boundary_token_bytes(&model->options, model->real_bytes), &transit->ticket);
}

moe_status moe_boundary_finish(const moe_pass *pass, moe_channel channel)
{
    return moe_exchange_finish_between_stages(pass->model->rank->exchange, channel,
                                              transit_of(pass, channel)->ticket);
}

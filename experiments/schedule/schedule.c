/* Spells out a stage's turns (pipeline.h) as operations. Within a turn, a micro-batch runs until it has
 * started an exchange, and then the next of its bundle does. */
#include "experiments/schedule/schedule.h"

#include "experiments/schedule/pipeline.h"
#include "experiments/support/memory.h"

#include <stdlib.h>
#include <sys/param.h>

typedef struct {
    const moe_schedule_shape *shape;
    moe_stage stage;
    moe_stage_room room;
    moe_schedule schedule;
    int capacity;
    int first, end; /* the micro-batches of this turn */
} builder;

moe_stage_room moe_schedule_room(const moe_schedule_shape *shape, int stage)
{
    const int all = shape->micro_batches, bundle = shape->layout.in_flight;
    const int lag = moe_pipeline_lag(shape, stage);
    const int saved = shape->is_training ? moe_pipeline_lead(shape, stage) + lag : 1;
    /* A place is needed again only after the earlier of the two stages has had its gradient. */
    const int in_transit = shape->is_training ? bundle * moe_pipeline_lead(shape, MAX(stage - 1, 0)) : all;
    return (moe_stage_room){.running = MIN(all, bundle),
                            .saved = MIN(all, bundle * saved),
                            .put_off = lag > 0 ? MIN(all, bundle * (lag + 1)) : 0,
                            .in_transit = shape->layout.mesh.stages > 1 ? MIN(all, in_transit) : 0};
}

static void append(builder *list, moe_operation operation)
{
    moe_schedule *schedule = &list->schedule;
    if (schedule->count == list->capacity) {
        list->capacity = 2 * list->capacity + 64;
        schedule->operations = moe_resize(schedule->operations, list->capacity, sizeof operation);
    }
    schedule->operations[schedule->count++] = operation;
}

static void add(builder *list, moe_operation_kind kind, int layer, int micro_batch)
{
    append(list, (moe_operation){.kind = kind, .layer = (int16_t)layer, .micro_batch = micro_batch});
}

/* A rank that is alone with its tensors has nothing to gather or sum. */
static void add_for_buckets(builder *list, moe_operation_kind kind, int layer)
{
    if (list->shape->layout.mesh.ranks > 1)
        add(list, kind, layer, -1);
}

static void add_transfer(builder *list, moe_operation_kind kind, moe_channel channel, int micro_batch)
{
    append(list, (moe_operation){.kind = kind, .channel = channel, .layer = -1, .micro_batch = micro_batch});
}

static void begin_pass(builder *list, moe_operation_kind kind, moe_channel channel, int micro_batch)
{
    if (moe_stage_has_channel(list->stage, channel))
        add_transfer(list, MOE_OP_FINISH, channel, micro_batch);
    add(list, kind, -1, micro_batch);
}

static void end_pass(builder *list, moe_operation_kind kind, moe_channel channel, int micro_batch)
{
    if (moe_stage_has_channel(list->stage, channel) && micro_batch >= list->room.in_transit)
        add_transfer(list, MOE_OP_FINISH, channel, micro_batch - list->room.in_transit);
    add(list, kind, -1, micro_batch);
    if (moe_stage_has_channel(list->stage, channel))
        add_transfer(list, MOE_OP_START, channel, micro_batch);
}

/* Where tokens would queue behind them, and there is no bubble to hide in, weights come a layer ahead. */
static bool gathers_by_layer(const builder *list)
{
    return list->stage.is_first && list->shape->layout.mesh.expert_ranks > 1;
}

/* A bundle's first classifier hides its last exchange of forward, and the others its first of backward. */
static bool classifies_late(const builder *list, int micro_batch)
{
    return list->stage.is_last && list->shape->is_training && micro_batch > list->first;
}

static void forward(builder *list)
{
    const moe_stage stage = list->stage;
    const bool gathers = list->shape->is_training && list->first == 0;
    if (gathers)
        add_for_buckets(list, MOE_OP_AWAIT_WEIGHTS, -1);
    for (int layer = stage.first_layer; layer < stage.end_layer; layer++) {
        if (gathers)
            add_for_buckets(list, MOE_OP_AWAIT_WEIGHTS, layer);
        for (int m = list->first; m < list->end; m++) {
            if (layer == stage.first_layer)
                begin_pass(list, MOE_OP_BEGIN_FORWARD, MOE_FROM_PREVIOUS, m);
            else
                add(list, MOE_OP_COMBINE, layer - 1, m);
            add(list, MOE_OP_ATTENTION, layer, m);
            add(list, MOE_OP_ROUTE, layer, m);
            add(list, MOE_OP_DISPATCH, layer, m);
        }
        if (gathers && gathers_by_layer(list) && layer + 1 < stage.end_layer)
            add_for_buckets(list, MOE_OP_GATHER, layer + 1);
        for (int m = list->first; m < list->end; m++)
            add(list, MOE_OP_EXPERTS, layer, m);
    }
    for (int m = list->first; m < list->end; m++) {
        add(list, MOE_OP_COMBINE, stage.end_layer - 1, m);
        end_pass(list, MOE_OP_END_FORWARD, MOE_TO_NEXT, m);
        if (list->shape->is_training)
            add(list, MOE_OP_STATISTICS, -1, m);
        if (stage.is_last && !classifies_late(list, m))
            add(list, MOE_OP_HEAD, -1, m);
    }
}

/* The last of a block's gradients. After the step's last micro-batch they are whole, and can travel. */
static void attention_weights(builder *list, int layer, int micro_batch)
{
    add(list, MOE_OP_ATTENTION_WEIGHTS, layer, micro_batch);
    if (micro_batch == list->shape->micro_batches - 1)
        add_for_buckets(list, MOE_OP_REDUCE, layer);
}

/* Weight gradients that are not put off follow the start of an exchange, and so hide it. But recomputation
 * overwrites what they read, so it must wait for them. */
static void backward(builder *list)
{
    const moe_stage stage = list->stage;
    const bool is_whole = list->room.put_off == 0, recompute = list->shape->recompute;
    for (int layer = stage.end_layer - 1; layer >= stage.first_layer; layer--) {
        const bool is_top = layer == stage.end_layer - 1;
        for (int m = list->first; m < list->end; m++) {
            if (is_top && classifies_late(list, m))
                add(list, MOE_OP_HEAD, -1, m);
            if (is_top) {
                begin_pass(list, MOE_OP_BEGIN_BACKWARD, MOE_FROM_NEXT, m);
            } else {
                add(list, MOE_OP_DISPATCH_BACKWARD, layer + 1, m);
                add(list, MOE_OP_ATTENTION_BACKWARD, layer + 1, m);
            }
            if (recompute && !is_top)
                attention_weights(list, layer + 1, m);
            if (recompute)
                add(list, MOE_OP_RECOMPUTE, layer, m);
            add(list, MOE_OP_COMBINE_BACKWARD, layer, m);
            if (is_whole && !recompute && !is_top)
                attention_weights(list, layer + 1, m);
        }
        for (int m = list->first; m < list->end; m++) {
            add(list, MOE_OP_EXPERTS_BACKWARD, layer, m);
            if (is_whole)
                add(list, MOE_OP_EXPERT_WEIGHTS, layer, m);
        }
    }
    for (int m = list->first; m < list->end; m++) {
        add(list, MOE_OP_DISPATCH_BACKWARD, stage.first_layer, m);
        add(list, MOE_OP_ATTENTION_BACKWARD, stage.first_layer, m);
        end_pass(list, MOE_OP_END_BACKWARD, MOE_TO_PREVIOUS, m);
        if (is_whole)
            attention_weights(list, stage.first_layer, m);
    }
}

static void weights(builder *list)
{
    for (int layer = list->stage.end_layer - 1; layer >= list->stage.first_layer; layer--)
        for (int m = list->first; m < list->end; m++) {
            add(list, MOE_OP_EXPERT_WEIGHTS, layer, m);
            attention_weights(list, layer, m);
        }
}

static void take_turn(builder *list, moe_turn turn)
{
    list->first = turn.bundle * list->shape->layout.in_flight;
    list->end = MIN(list->first + list->shape->layout.in_flight, list->shape->micro_batches);
    if (turn.kind == MOE_FORWARD)
        forward(list);
    else if (turn.kind == MOE_BACKWARD)
        backward(list);
    else if (turn.kind == MOE_WEIGHTS)
        weights(list);
    else
        for (int m = list->first; m < list->end; m++)
            add_transfer(list, MOE_OP_START,
                         turn.kind == MOE_RECEIVE_FORWARD ? MOE_FROM_PREVIOUS : MOE_FROM_NEXT, m);
}

static void begin_step(builder *list)
{
    const moe_stage stage = list->stage;
    add_for_buckets(list, MOE_OP_GATHER, -1);
    for (int layer = stage.first_layer;
         layer < (gathers_by_layer(list) ? stage.first_layer + 1 : stage.end_layer); layer++)
        add_for_buckets(list, MOE_OP_GATHER, layer);
    if (list->room.put_off > 0)
        add(list, MOE_OP_CLEAR, -1, -1);
}

static void finish_sends(builder *list, moe_channel channel)
{
    if (moe_stage_has_channel(list->stage, channel))
        add_transfer(list, MOE_OP_FINISH, channel, list->shape->micro_batches - 1);
}

static void end_step(builder *list)
{
    add_for_buckets(list, MOE_OP_REDUCE, -1);
    add_for_buckets(list, MOE_OP_AWAIT_GRADIENTS, -1);
    add(list, MOE_OP_UPDATE, -1, -1);
    finish_sends(list, MOE_TO_PREVIOUS);
}

moe_schedule moe_schedule_build(const moe_schedule_shape *shape, int stage)
{
    builder list = {.shape = shape,
                    .stage = moe_layout_stage(&shape->layout, stage),
                    .room = moe_schedule_room(shape, stage)};
    int count = 0;
    moe_turn *turns = moe_pipeline_turns(shape, stage, &count);
    if (shape->is_training)
        begin_step(&list);
    for (int index = 0; index < count; index++)
        take_turn(&list, turns[index]);
    if (shape->is_training)
        end_step(&list);
    finish_sends(&list, MOE_TO_NEXT);
    free(turns);
    return list.schedule;
}

void moe_schedule_destroy(moe_schedule *schedule)
{
    free(schedule->operations);
    *schedule = (moe_schedule){0};
}

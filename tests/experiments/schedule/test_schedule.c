/* Checks schedules with no ranks running. */
#include "experiments/schedule/schedule.h"
#include "kernels/random.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>

#include <cmocka.h>

enum { SCHEDULES = 10000, MOST_STAGES = 6, MOST_LAYERS = 2 * MOST_STAGES, MOST_MICRO_BATCHES = 24 };

typedef struct {
    moe_schedule_shape shape;
    moe_schedule lists[MOST_STAGES];
} step;

static step build(moe_schedule_shape shape)
{
    step made = {.shape = shape};
    for (int stage = 0; stage < shape.layout.mesh.stages; stage++)
        made.lists[stage] = moe_schedule_build(&shape, stage);
    return made;
}

static void drop(step *made)
{
    for (int stage = 0; stage < MOST_STAGES; stage++)
        moe_schedule_destroy(&made->lists[stage]);
}

static int draw(uint64_t *key, int least, int most)
{
    *key = moe_random(*key, 0);
    return least + (int)(*key % (uint64_t)(most - least + 1));
}

static moe_schedule_shape random_shape(uint64_t key)
{
    const int stages = draw(&key, 1, MOST_STAGES), expert_ranks = draw(&key, 1, 2), groups = draw(&key, 1, 2);
    moe_schedule_shape shape = {.layout.mesh =
                                    moe_mesh_in_order(stages * groups * expert_ranks, stages, expert_ranks)};
    shape.layout.in_flight = draw(&key, 1, 3);
    shape.layout.slack = draw(&key, 0, 5);
    shape.micro_batches = draw(&key, 1, MOST_MICRO_BATCHES);
    shape.is_training = draw(&key, 0, 9) > 0;
    shape.recompute = draw(&key, 0, 3) == 0;
    for (int stage = 0; stage < stages; stage++)
        shape.layout.first_layers[stage + 1] = shape.layout.first_layers[stage] + draw(&key, 1, 2);
    return shape;
}

/* Whether an operation holds its rank until other stages have come to their ends of it. A stage's own ranks
 * run one list, so they meet at every transfer among themselves. The embedding is taken to be tied. */
static bool meets_other_stages(moe_operation operation, moe_stage stage)
{
    const bool is_for_embedding =
        (operation.kind == MOE_OP_GATHER || operation.kind == MOE_OP_REDUCE) && operation.layer == -1;
    return operation.kind == MOE_OP_START || operation.kind == MOE_OP_UPDATE ||
           (is_for_embedding && stage.is_first != stage.is_last);
}

/* Moves the stages past the transfer at which `stage` stands, if all the others in it stand there too. */
static bool meet(const step *made, int *at, int stage)
{
    static const moe_channel other_end[MOE_CHANNELS] = {[MOE_FROM_PREVIOUS] = MOE_TO_NEXT,
                                                        [MOE_TO_NEXT] = MOE_FROM_PREVIOUS,
                                                        [MOE_FROM_NEXT] = MOE_TO_PREVIOUS,
                                                        [MOE_TO_PREVIOUS] = MOE_FROM_NEXT};
    const int last = made->shape.layout.mesh.stages - 1;
    moe_operation wanted = made->lists[stage].operations[at[stage]];
    unsigned others = 1U << (last - stage);
    if (wanted.kind == MOE_OP_UPDATE)
        others = ((2U << last) - 1) & ~(1U << stage);
    if (wanted.kind == MOE_OP_START)
        others =
            wanted.channel == MOE_TO_NEXT || wanted.channel == MOE_FROM_NEXT ? 2U << stage : 1U << stage >> 1;
    wanted.channel = other_end[wanted.channel];
    for (int other = 0; other <= last; other++)
        if (others >> other & 1 &&
            (at[other] == made->lists[other].count ||
             memcmp(&made->lists[other].operations[at[other]], &wanted, sizeof wanted) != 0))
            return false;
    for (int other = 0; other <= last; other++)
        at[other] += other == stage || others >> other & 1;
    return true;
}

/* With no buffers, one stream for everything, and a host that waits at every start. Any real rank waits less.
 */
static bool runs_to_its_end(const step *made)
{
    const moe_layout *layout = &made->shape.layout;
    int at[MOST_STAGES] = {0};
    bool is_over = false;
    for (bool has_moved = true; has_moved;) {
        has_moved = false;
        is_over = true;
        for (int stage = 0; stage < layout->mesh.stages; stage++) {
            const moe_schedule *list = &made->lists[stage];
            for (; at[stage] < list->count &&
                   !meets_other_stages(list->operations[at[stage]], moe_layout_stage(layout, stage));
                 at[stage]++)
                has_moved = true;
            is_over &= at[stage] == list->count;
            has_moved |= at[stage] < list->count && meet(made, at, stage);
        }
    }
    return is_over;
}

static void no_random_schedule_deadlocks(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < SCHEDULES; seed++) {
        step made = build(random_shape(seed));
        if (!runs_to_its_end(&made))
            fail_msg("the schedule of seed %d deadlocks", (int)seed);
        drop(&made);
    }
}

static void two_starts_out_of_order_are_seen_to_deadlock(void **state)
{
    (void)state;
    step made = build((moe_schedule_shape){
        .layout = moe_layout_of(moe_mesh_in_order(3, 3, 1), 3), .micro_batches = 4, .is_training = true});
    moe_operation *starts[2] = {0};
    for (moe_operation *operation = made.lists[1].operations; !starts[1]; operation++)
        if (operation->kind == MOE_OP_START && operation->micro_batch == 0 &&
            (operation->channel == MOE_TO_NEXT || operation->channel == MOE_FROM_NEXT))
            starts[starts[0] != NULL] = operation;
    assert_true(runs_to_its_end(&made));
    const moe_operation first = *starts[0];
    *starts[0] = *starts[1];
    *starts[1] = first;
    assert_false(runs_to_its_end(&made));
    drop(&made);
}

/* Where each operation is in a stage's list, counted from 1; 0 if it is not. Those with no layer or
 * micro-batch are under -1, and a transfer between stages has its channel for a layer. */
typedef struct {
    int at[MOE_OP_KINDS][1 + MOST_LAYERS][1 + MOST_MICRO_BATCHES];
} places;

static int place(const places *all, moe_operation_kind kind, int layer, int micro_batch)
{
    const int at = all->at[kind][1 + layer][1 + micro_batch];
    assert_true(at > 0);
    return at;
}

static void find_places(const moe_schedule *list, places *all)
{
    memset(all, 0, sizeof *all);
    for (int index = 0; index < list->count; index++) {
        const moe_operation operation = list->operations[index];
        int *at = &all->at[operation.kind][1 + (operation.channel ? operation.channel : operation.layer)]
                          [1 + operation.micro_batch];
        assert_int_equal(*at, 0);
        *at = index + 1;
    }
}

static void follow(int *latest, int next)
{
    assert_true(*latest < next);
    *latest = next;
}

/* Gives the place of the micro-batch's last operation. */
static int check_micro_batch(const places *all, const moe_schedule_shape *shape, moe_stage stage, int m)
{
    int latest = stage.is_first ? 0 : place(all, MOE_OP_START, MOE_FROM_PREVIOUS, m), last = 0;
    if (!stage.is_first)
        follow(&latest, place(all, MOE_OP_FINISH, MOE_FROM_PREVIOUS, m));
    follow(&latest, place(all, MOE_OP_BEGIN_FORWARD, -1, m));
    for (int layer = stage.first_layer; layer < stage.end_layer; layer++)
        for (moe_operation_kind kind = MOE_OP_ATTENTION; kind <= MOE_OP_COMBINE; kind++)
            follow(&latest, place(all, kind, layer, m));
    follow(&latest, place(all, MOE_OP_END_FORWARD, -1, m));
    follow(&latest,
           stage.is_last ? place(all, MOE_OP_HEAD, -1, m) : place(all, MOE_OP_START, MOE_TO_NEXT, m));
    if (!stage.is_last)
        follow(&latest, place(all, MOE_OP_START, MOE_FROM_NEXT, m));
    if (!stage.is_last)
        follow(&latest, place(all, MOE_OP_FINISH, MOE_FROM_NEXT, m));
    follow(&latest, place(all, MOE_OP_BEGIN_BACKWARD, -1, m));
    for (int layer = stage.end_layer - 1; layer >= stage.first_layer; layer--) {
        for (moe_operation_kind kind = shape->recompute ? MOE_OP_RECOMPUTE : MOE_OP_COMBINE_BACKWARD;
             kind <= MOE_OP_ATTENTION_BACKWARD; kind++)
            follow(&latest, place(all, kind, layer, m));
        const int experts = place(all, MOE_OP_EXPERT_WEIGHTS, layer, m);
        follow(&last, place(all, MOE_OP_ATTENTION_WEIGHTS, layer, m));
        assert_in_range(experts, place(all, MOE_OP_EXPERTS_BACKWARD, layer, m), last);
        assert_true(latest < last);
        if (shape->layout.mesh.ranks > 1) {
            assert_in_range(place(all, MOE_OP_AWAIT_WEIGHTS, layer, -1), place(all, MOE_OP_GATHER, layer, -1),
                            place(all, MOE_OP_ATTENTION, layer, m));
            assert_in_range(place(all, MOE_OP_REDUCE, layer, -1), last,
                            place(all, MOE_OP_AWAIT_GRADIENTS, -1, -1));
        }
    }
    follow(&latest, place(all, MOE_OP_END_BACKWARD, -1, m));
    if (!stage.is_first)
        follow(&latest, place(all, MOE_OP_START, MOE_TO_PREVIOUS, m));
    assert_true(last < place(all, MOE_OP_UPDATE, -1, -1));
    return last > latest ? last : latest;
}

/* A workspace is the micro-batch's from the start of a pass to its end, so no two that share one may
 * interleave. */
static void check_workspaces(const moe_schedule *list, moe_stage stage, moe_stage_room room)
{
    int users[MOE_MOST_IN_FLIGHT] = {0};
    for (const moe_operation *op = list->operations; op < list->operations + list->count; op++) {
        const bool needs_none = room.put_off > 0 && op->kind >= MOE_OP_EXPERT_WEIGHTS;
        if (op->micro_batch < 0 || op->channel != MOE_CHANNEL_TEAMS || needs_none)
            continue;
        int *user = &users[op->micro_batch % room.saved % room.running];
        if (op->kind == MOE_OP_BEGIN_FORWARD || (op->kind == MOE_OP_BEGIN_BACKWARD && !stage.is_last))
            *user = op->micro_batch;
        assert_int_equal(*user, op->micro_batch);
    }
}

static void check_buffers(const places *all, moe_stage stage, int m, int later)
{
    if (!stage.is_first) {
        assert_true(place(all, MOE_OP_BEGIN_FORWARD, -1, m) <
                    place(all, MOE_OP_START, MOE_FROM_PREVIOUS, later));
        assert_true(place(all, MOE_OP_FINISH, MOE_TO_PREVIOUS, m) <
                    place(all, MOE_OP_END_BACKWARD, -1, later));
    }
    if (!stage.is_last) {
        assert_true(place(all, MOE_OP_BEGIN_BACKWARD, -1, m) <
                    place(all, MOE_OP_START, MOE_FROM_NEXT, later));
        assert_true(place(all, MOE_OP_FINISH, MOE_TO_NEXT, m) < place(all, MOE_OP_END_FORWARD, -1, later));
    }
}

static void check_stage(const step *made, int index)
{
    static places all;
    const moe_schedule_shape *shape = &made->shape;
    const moe_stage stage = moe_layout_stage(&shape->layout, index);
    const moe_stage_room room = moe_schedule_room(shape, index);
    find_places(&made->lists[index], &all);
    check_workspaces(&made->lists[index], stage, room);
    for (int m = 0; m < shape->micro_batches; m++) {
        const int end = check_micro_batch(&all, shape, stage, m);
        if (m + room.saved < shape->micro_batches)
            assert_true(end < place(&all, MOE_OP_BEGIN_FORWARD, -1, m + room.saved));
        if (room.put_off > 0 && m + room.put_off < shape->micro_batches)
            assert_true(end < place(&all, MOE_OP_BEGIN_BACKWARD, -1, m + room.put_off));
        if (room.in_transit > 0 && m + room.in_transit < shape->micro_batches)
            check_buffers(&all, stage, m, m + room.in_transit);
    }
}

static void each_operation_comes_once_after_its_inputs_and_overwrites_nothing_in_use(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < SCHEDULES / 5; seed++) {
        step made = build(random_shape(seed));
        for (int stage = 0; made.shape.is_training && stage < made.shape.layout.mesh.stages; stage++)
            check_stage(&made, stage);
        drop(&made);
    }
}

/* A letter and a micro-batch for each forward, backward, and run of weight gradients of a stage with one
 * layer. */
static void expect_turns(moe_schedule_shape shape, int stage, const char *expected)
{
    char text[128] = "";
    size_t length = 0;
    moe_schedule list = moe_schedule_build(&shape, stage);
    for (const moe_operation *op = list.operations; op < list.operations + list.count; op++) {
        const char *letter = op->kind == MOE_OP_BEGIN_FORWARD    ? "F"
                             : op->kind == MOE_OP_BEGIN_BACKWARD ? "B"
                                                                 : "W";
        if (*letter != 'W' || op->kind == MOE_OP_EXPERT_WEIGHTS)
            length += (size_t)snprintf(text + length, sizeof text - length, " %s%d", letter, op->micro_batch);
    }
    assert_string_equal(text + 1, expected);
    moe_schedule_destroy(&list);
}

static void slack_runs_forwards_ahead_and_puts_off_weight_gradients(void **state)
{
    (void)state;
    moe_schedule_shape shape = {
        .layout = moe_layout_of(moe_mesh_in_order(2, 2, 1), 2), .micro_batches = 4, .is_training = true};
    expect_turns(shape, 0, "F0 F1 B0 W0 F2 B1 W1 F3 B2 W2 B3 W3");
    expect_turns(shape, 1, "F0 B0 W0 F1 B1 W1 F2 B2 W2 F3 B3 W3");
    shape.layout.slack = 2;
    expect_turns(shape, 0, "F0 F1 F2 B0 W0 F3 B1 W1 B2 W2 B3 W3");
    expect_turns(shape, 1, "F0 B0 F1 B1 W0 F2 B2 W1 F3 B3 W2 W3");
    shape.recompute = true;
    expect_turns(shape, 1, "F0 B0 W0 F1 B1 W1 F2 B2 W2 F3 B3 W3");
}

static bool computes(moe_operation operation)
{
    return operation.kind == MOE_OP_ATTENTION || operation.kind == MOE_OP_EXPERTS ||
           operation.kind == MOE_OP_HEAD || operation.kind == MOE_OP_EXPERTS_BACKWARD ||
           operation.kind == MOE_OP_ATTENTION_BACKWARD || operation.kind == MOE_OP_EXPERT_WEIGHTS;
}

/* The operation after each of these finishes the exchange that it starts. */
static void with_two_in_flight_every_exchange_has_products_to_hide_behind(void **state)
{
    (void)state;
    static const moe_operation_kind starts[] = {MOE_OP_DISPATCH, MOE_OP_EXPERTS, MOE_OP_COMBINE_BACKWARD,
                                                MOE_OP_EXPERTS_BACKWARD};
    static places all;
    moe_schedule_shape shape = {
        .layout = moe_layout_of(moe_mesh_in_order(2, 1, 2), 3), .micro_batches = 2, .is_training = true};
    shape.layout.in_flight = 2;
    moe_schedule list = moe_schedule_build(&shape, 0);
    find_places(&list, &all);
    int exposed = 0;
    for (int exchange = 0; exchange < 4 * 3 * 2; exchange++) {
        const moe_operation_kind kind = starts[exchange % 4];
        const int layer = exchange / 4 % 3, m = exchange / 12;
        bool is_hidden = false;
        for (int at = place(&all, kind, layer, m); at < place(&all, kind + 1, layer, m) - 1; at++)
            is_hidden |= computes(list.operations[at]);
        exposed += !is_hidden;
    }
    assert_int_equal(exposed, 0);
    moe_schedule_destroy(&list);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_random_schedule_deadlocks),
        cmocka_unit_test(two_starts_out_of_order_are_seen_to_deadlock),
        cmocka_unit_test(each_operation_comes_once_after_its_inputs_and_overwrites_nothing_in_use),
        cmocka_unit_test(slack_runs_forwards_ahead_and_puts_off_weight_gradients),
        cmocka_unit_test(with_two_in_flight_every_exchange_has_products_to_hide_behind),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* Three stages with a slack of 1, where F is a bundle's forward, B its backward and W its weight gradients:
 *
 *     stage 0   F0 F1 F2       B0 W0 F3 B1 W1    B2 W2 B3 W3
 *     stage 1      F0 F1    B0 F2 B1 W0 F3 B2 W1 B3 W2 W3
 *     stage 2         F0 B0 F1 B1 F2 B2 W0 F3 B3 W1 W2 W3
 *
 * The global order of transfers is that of their sends when every such turn takes the same time. A stage
 * posts each receive as early as that order lets it: right after its own last send before that one. */
#include "experiments/schedule/pipeline.h"

#include "experiments/support/memory.h"

#include <stdlib.h>
#include <sys/param.h>

enum { TURN_TICKS = 2, DIRECTIONS = 2 };

static int count_bundles(const moe_schedule_shape *shape)
{
    return howmany(shape->micro_batches, shape->layout.in_flight);
}

int moe_pipeline_lead(const moe_schedule_shape *shape, int stage)
{
    return 1 + (shape->layout.mesh.stages - 1 - stage) * (1 + shape->layout.slack / 2);
}

int moe_pipeline_lag(const moe_schedule_shape *shape, int stage)
{
    return shape->recompute || !shape->is_training ? 0 : stage * ((shape->layout.slack + 1) / 2);
}

/* The turns that compute. */
static int list_work(const moe_schedule_shape *shape, int stage, moe_turn *turns)
{
    const int bundles = count_bundles(shape);
    const int lead = moe_pipeline_lead(shape, stage), lag = moe_pipeline_lag(shape, stage);
    int count = 0;
    for (int bundle = -lead; bundle < bundles + lag; bundle++) {
        if (shape->is_training && bundle >= 0 && bundle < bundles)
            turns[count++] = (moe_turn){MOE_BACKWARD, bundle};
        if (lag > 0 && bundle >= lag)
            turns[count++] = (moe_turn){MOE_WEIGHTS, bundle - lag};
        if (bundle + lead < bundles)
            turns[count++] = (moe_turn){MOE_FORWARD, bundle + lead};
    }
    return count;
}

typedef struct {
    moe_turn *turns;
    int count, done;
    int clock;
    int *ends[DIRECTIONS]; /* by bundle, of its forward and its backward; 0 until it has run */
} rehearsal;

/* The stage that a turn takes its input from, and the one that it sends to; -1 for none. */
static int neighbour(const moe_schedule_shape *shape, int stage, moe_turn_kind kind, bool is_source)
{
    const int other = stage + ((kind == MOE_FORWARD) == is_source ? -1 : 1);
    return kind == MOE_WEIGHTS || other >= shape->layout.mesh.stages ? -1 : other;
}

/* Runs a stage's next turn, if its input has left. The link takes as long as the slack can cover. */
static bool rehearse_turn(const moe_schedule_shape *shape, rehearsal *stages, int stage)
{
    rehearsal *own = &stages[stage];
    if (own->done == own->count)
        return false;
    const moe_turn turn = own->turns[own->done];
    const int source = neighbour(shape, stage, turn.kind, true);
    if (source >= 0) {
        const int sent = stages[source].ends[turn.kind][turn.bundle];
        if (sent == 0)
            return false;
        own->clock = MAX(own->clock, sent + shape->layout.slack / 2 * 3 * TURN_TICKS / 2);
    }
    own->clock += TURN_TICKS * (turn.kind == MOE_BACKWARD && moe_pipeline_lag(shape, stage) == 0 ? 2 : 1);
    if (turn.kind != MOE_WEIGHTS)
        own->ends[turn.kind][turn.bundle] = own->clock;
    own->done++;
    return true;
}

/* A send's place in the global order. */
static int64_t place_of(const rehearsal *stages, int stage, moe_turn turn)
{
    return (int64_t)stages[stage].ends[turn.kind][turn.bundle] * MOE_MAX_RANKS + stage;
}

/* The place of the first send of a stage from one of its turns on. */
static int64_t next_send(const moe_schedule_shape *shape, const rehearsal *stages, int stage, int first_turn)
{
    const rehearsal *own = &stages[stage];
    for (int index = first_turn; shape->layout.mesh.stages > 1 && index < own->count; index++)
        if (neighbour(shape, stage, own->turns[index].kind, false) >= 0)
            return place_of(stages, stage, own->turns[index]);
    return INT64_MAX;
}

/* The earliest receive before place `limit` that is yet to be posted, as the turn that sends it. */
static bool next_receive(const moe_schedule_shape *shape, const rehearsal *stages, int stage,
                         const int *posted, int64_t limit, moe_turn *next)
{
    bool is_found = false;
    for (moe_turn_kind kind = MOE_FORWARD; kind <= (shape->is_training ? MOE_BACKWARD : MOE_FORWARD);
         kind++) {
        const moe_turn turn = {kind, posted[kind]};
        const int source = neighbour(shape, stage, kind, true);
        if (source >= 0 && turn.bundle < count_bundles(shape) && place_of(stages, source, turn) < limit) {
            limit = place_of(stages, source, turn);
            *next = turn;
            is_found = true;
        }
    }
    return is_found;
}

static int add_receives(const moe_schedule_shape *shape, const rehearsal *stages, int stage, moe_turn *turns)
{
    int count = 0, posted[DIRECTIONS] = {0};
    for (int index = 0; index < stages[stage].count; index++) {
        const int64_t limit = next_send(shape, stages, stage, index);
        for (moe_turn sent; next_receive(shape, stages, stage, posted, limit, &sent); posted[sent.kind]++)
            turns[count++] = (moe_turn){sent.kind == MOE_FORWARD ? MOE_RECEIVE_FORWARD : MOE_RECEIVE_BACKWARD,
                                        sent.bundle};
        turns[count++] = stages[stage].turns[index];
    }
    return count;
}

moe_turn *moe_pipeline_turns(const moe_schedule_shape *shape, int stage, int *count)
{
    const int stage_count = shape->layout.mesh.stages;
    const size_t bundles = count_bundles(shape);
    rehearsal stages[MOE_MAX_RANKS] = {0};
    for (int each = 0; each < stage_count; each++) {
        stages[each] =
            (rehearsal){.turns = moe_allocate(3 * bundles, sizeof(moe_turn)),
                        .ends = {moe_allocate(bundles, sizeof(int)), moe_allocate(bundles, sizeof(int))}};
        stages[each].count = list_work(shape, each, stages[each].turns);
    }
    for (bool has_moved = true; has_moved;) {
        has_moved = false;
        for (int each = 0; each < stage_count; each++)
            has_moved |= rehearse_turn(shape, stages, each);
    }
    moe_turn *turns = moe_allocate(5 * bundles, sizeof *turns);
    *count = add_receives(shape, stages, stage, turns);
    for (int each = 0; each < stage_count; each++) {
        free(stages[each].turns);
        free(stages[each].ends[MOE_FORWARD]);
        free(stages[each].ends[MOE_BACKWARD]);
    }
    return turns;
}

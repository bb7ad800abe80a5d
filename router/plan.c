#include "router/plan.h"

#include <math.h>
#include <sys/param.h>

int moe_plan_destinations(moe_plan_shape shape)
{
    return shape.placement.places - !shape.loopback;
}

int moe_plan_piece_tokens(moe_plan_shape shape)
{
    return (shape.tokens + shape.placement.places - 1) / shape.placement.places;
}

/* The load if each rank sends `tokens` tokens, and each chooses as many of a place's experts as it can. */
static moe_load worst_load(moe_plan_shape shape, int tokens)
{
    const int places = shape.placement.places;
    const int rows_each = MIN(shape.top_k, moe_placement_count(shape.placement, 0));
    return (moe_load){.tokens = tokens,
                      .guests = moe_plan_destinations(shape) * tokens,
                      .rows = places * tokens * rows_each};
}

moe_load moe_plan_even_load(moe_plan_shape shape, double margin)
{
    const moe_load worst = worst_load(shape, shape.tokens);
    const double rows_each =
        margin * shape.top_k * moe_placement_count(shape.placement, 0) / shape.placement.experts;
    const int taken = shape.quota * moe_placement_count(shape.placement, 0); /* from each rank */
    const double guests = fmax(ceil(rows_each * worst.guests), taken * moe_plan_destinations(shape));
    const int rows = (int)fmin(worst.rows, ceil(rows_each * shape.placement.places * shape.tokens));
    return (moe_load){
        .tokens = shape.tokens,
        .guests = (int)fmin(worst.guests, guests),
        .rows = MAX(rows, taken * shape.placement.places),
    };
}

moe_load moe_plan_round_limit(moe_plan_shape shape, double margin)
{
    const moe_load piece = worst_load(shape, moe_plan_piece_tokens(shape));
    moe_load limit = moe_plan_even_load(shape, margin);
    limit.guests = MAX(limit.guests, piece.guests);
    limit.rows = MAX(limit.rows, piece.rows);
    return limit;
}

/* Adds a piece to a round, and says whether the round is still within the limit. */
static bool add_piece(const moe_plan_input *input, int piece, moe_round *round)
{
    const int places = input->shape.placement.places;
    const int piece_tokens = moe_plan_piece_tokens(input->shape);
    const int first = piece * piece_tokens;
    bool fits = true;
    round->tokens += MAX(0, MIN(piece_tokens, input->tokens - first));
    for (int to = 0; to < places; to++) {
        moe_load *load = &round->loads[to];
        load->tokens += MAX(0, MIN(piece_tokens, input->shape.tokens - first));
        for (int from = 0; from < places; from++) {
            const moe_traffic traffic = input->traffic[(from * places + piece) * places + to];
            load->rows += traffic.rows;
            if (from == to && !input->shape.loopback)
                continue;
            load->guests += traffic.tokens;
            if (from == input->place)
                round->sent[to] += traffic.tokens;
            if (to == input->place)
                round->received[from] += traffic.tokens;
        }
        fits = fits && load->guests <= input->limit.guests && load->rows <= input->limit.rows;
    }
    return fits;
}

int moe_plan_rounds(const moe_plan_input *input, moe_round *rounds)
{
    moe_round *round = rounds;
    *round = (moe_round){0};
    for (int piece = 0; piece < input->shape.placement.places; piece++) {
        moe_round grown = *round;
        if (!add_piece(input, piece, &grown) && piece > 0) {
            grown = (moe_round){.first_token = round->first_token + round->tokens};
            add_piece(input, piece, &grown);
            round++;
        }
        *round = grown;
    }
    return (int)(round - rounds) + 1;
}

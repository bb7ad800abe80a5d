/* What a round puts on the wire. A token travels to a place once, however many of its experts live there,
 * and to its own only under loopback. Private to experts/. */
#pragma once

#include "experts/stack.h"

/* One round of one layer, as this rank runs it. */
typedef struct {
    moe_stack *stack;
    moe_backend *backend;
    int layer;
    const moe_round *round;
    const moe_rows *rows;
    int tokens, guests;
    /* These start at the round's first token. */
    moe_layer_io io;
    const moe_choice *choices;
    int32_t *send_slots; /* NULL if no token travels */
    float *weight_gradients;
} moe_round_view;

/* Tokens and their choices go to the experts: into rows->guest_x and guest_choices. */
moe_status moe_wire_start_dispatch(const moe_round_view *view);

/* The guests' partial sums go home: from guest_vectors into packed_vectors. */
moe_status moe_wire_start_combine(const moe_round_view *view);

/* The outputs' gradients go to the experts: into guest_vectors. */
moe_status moe_wire_start_combine_backward(const moe_round_view *view);

/* The gradients of the guests and of their weights go home: from the guest buffers into the packed ones. */
moe_status moe_wire_start_dispatch_backward(const moe_round_view *view);

/* Finishes the latest of these. */
moe_status moe_wire_finish(const moe_round_view *view);

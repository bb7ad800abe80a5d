/* The shared experts, which every token passes through at its own rank, with a weight of 1. Side by side they
 * are one dense SwiGLU feed-forward. Private to experts/. */
#pragma once

#include "experts/stack.h"

/* These add to y and to x_gradient, and do nothing in a stack without shared experts. */
moe_status moe_shared_forward(const moe_stack *stack, int layer, const moe_layer_io *io);
moe_status moe_shared_backward(const moe_stack *stack, int layer, const moe_layer_io *io);

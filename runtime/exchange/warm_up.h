#pragma once

#include "runtime/exchange/transfers.h"

/* Sends a message between every pair of a group and through every channel between stages, sums over the
 * teams, and checks what arrives. Collective. */
moe_status moe_exchange_warm_up(moe_exchange *exchange, moe_world *world, moe_device *device);

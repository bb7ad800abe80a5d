/* The bytes of a journey: one token's trip to one other rank, or back. Arithmetic alone, with no device. */
#pragma once

#include "experts/rank.h"
#include "kernels/wire_args.h"

/* Whether tokens are encoded for the wire. Reals that are bf16 already travel as they are. */
static inline bool moe_wire_is_narrow(moe_wire_format wire, size_t real_bytes)
{
    return wire == MOE_WIRE_FP8 || (wire == MOE_WIRE_BF16 && real_bytes > sizeof(uint16_t));
}

static inline moe_wire_extras moe_phase_extras(moe_transfer_kind phase)
{
    return phase == MOE_PHASE_DISPATCH            ? MOE_WITH_CHOICES
           : phase == MOE_PHASE_DISPATCH_BACKWARD ? MOE_WITH_WEIGHT_GRADIENTS
                                                  : MOE_WITH_NOTHING;
}

/* In any phase but the plan. `choices_each` is top-k, or the experts where they choose. */
static inline size_t moe_journey_bytes(moe_wire_format wire, size_t real_bytes, int width, int choices_each,
                                       moe_transfer_kind phase)
{
    const moe_wire_extras extras = moe_phase_extras(phase);
    if (moe_wire_is_narrow(wire, real_bytes))
        return (size_t)moe_record_lay_out(wire, width, choices_each, extras).bytes;
    const size_t extra_bytes = extras == MOE_WITH_CHOICES            ? sizeof(moe_choice)
                               : extras == MOE_WITH_WEIGHT_GRADIENTS ? sizeof(float)
                                                                     : 0;
    return width * real_bytes + choices_each * extra_bytes;
}

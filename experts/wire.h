/* What a round puts on the wire. A token travels to an expert rank once, however many of its experts live
 * there, and to its source rank only under loopback. Private to experts/.
 *
 *   outward   dispatch            tokens and their choices    into rows->remote_x and remote_choices
 *             combine backward    the outputs' gradients      into gradients->remote
 *   return    combine             the remote tokens' sums     into packed_vectors
 *             dispatch backward   the same, and the weights' gradients
 *
 * On a narrow wire a start encodes what leaves, and a finish decodes what came. */
#pragma once

#include "experts/round.h"

/* All chunks leave the source rank together, and are finished one by one. */
moe_status moe_wire_start_outward(const moe_round_view *view, moe_transfer_kind phase);
moe_status moe_wire_finish_outward(const moe_round_view *view, moe_transfer_kind phase, int chunk);

/* They start back one by one, and are finished together. */
moe_status moe_wire_start_return(const moe_round_view *view, moe_transfer_kind phase, int chunk);
moe_status moe_wire_finish_return(const moe_round_view *view, moe_transfer_kind phase);

/* How the exchange writes into the timeline. Private to runtime/. Outside a detailed page, these do nothing.
 */
#pragma once

#include "runtime/timeline.h"

/* A transfer of `team` lasts from this point in `stream` to the point of the next call to the second.
 * `bytes_to` has MOE_MAX_RANKS entries. */
moe_status moe_timeline_begin_transfer(moe_timeline *timeline, moe_stream stream, moe_label label,
                                       moe_team team, const int64_t *bytes_to);
moe_status moe_timeline_end_transfer(moe_timeline *timeline, moe_stream stream);

/* The compute stream's time between the two is exposed communication. */
moe_status moe_timeline_begin_stall(moe_timeline *timeline);
moe_status moe_timeline_end_stall(moe_timeline *timeline);

/* Where a rank's time goes. Events are set in the streams while a page is open and read a page later, so
 * that timing never stalls the device. Outside a page, recording does nothing. */
#pragma once

#include "runtime/ranks/collectives.h"
#include "runtime/timeline/spans.h"

typedef struct moe_timeline moe_timeline;

/* Collective, as it finds the offsets between the hosts' clocks. */
moe_status moe_timeline_create(moe_world *world, moe_device *device, moe_timeline **timeline);
void moe_timeline_destroy(moe_timeline *timeline);

/* Opens a page, in part 0. At most two pages are unread at a time, the open one included. A page that is
 * not `detailed` has only its start and end. */
moe_status moe_timeline_open_page(moe_timeline *timeline, bool detailed);
moe_status moe_timeline_close_page(moe_timeline *timeline);

/* Detailed pages opened from now on also keep their spans, and name them as ranges on the device.
 * `part_names` is static, and has one for each part in use; NULL ends the keeping. */
void moe_timeline_keep_spans(moe_timeline *timeline, const char *const *part_names);

/* What is queued on the compute stream from here on counts as `part`. */
moe_status moe_timeline_enter(moe_timeline *timeline, int part);

/* The same, and this and later parts belong to `layer`, or for -1 to none, and to `task`. */
moe_status moe_timeline_enter_task(moe_timeline *timeline, int part, int layer, moe_task task);

/* Waits for the oldest closed page to end, and gives its times. Collective. */
moe_status moe_timeline_read_page(moe_timeline *timeline, moe_page *page);

/* The rest is how the exchange writes into the timeline. Outside a detailed page, these do nothing. */

typedef struct {
    moe_label label;
    moe_team team;
    moe_channel channel; /* for any but the teams', the team is MOE_TEAM_PIPELINE */
    moe_stream stream;
    int64_t ticket; /* within its channel; 0 for a swap of counts */
    int64_t bytes_to[MOE_MAX_RANKS];
} moe_transfer_facts;

/* Notes a transfer, which lasts from the start of its stopwatch to the stop. Those two may come later, and
 * from another thread. */
moe_status moe_timeline_add_transfer(moe_timeline *timeline, const moe_transfer_facts *facts,
                                     moe_stopwatch *stopwatch);

/* The compute stream's time between the two is exposed communication; but it is bubble while a transfer in
 * `channel` waits for another stage. */
moe_status moe_timeline_begin_stall(moe_timeline *timeline, moe_label label, moe_channel channel);
moe_status moe_timeline_end_stall(moe_timeline *timeline);

/* Notes that the host has been waiting for a transfer since `start_seconds`. */
moe_status moe_timeline_add_wait(moe_timeline *timeline, moe_label label, double start_seconds);

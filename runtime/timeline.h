/* Where a rank's time goes. Marks are set in the streams while a page is open and read a page later, so
 * that timing never stalls the device. Outside a page, recording does nothing. */
#pragma once

#include "runtime/device.h"
#include "runtime/world.h"

#include <stdint.h>

enum { MOE_TIMELINE_PARTS = 8 };

/* Names a transfer, for the timeline and for errors: "dispatch of layer 3". */
typedef struct {
    const char *name; /* static */
    int kind;         /* the caller's */
    int layer;        /* -1 for none */
} moe_label;

typedef struct {
    moe_label label;
    double seconds;
    double wait_seconds; /* the part of `seconds` before the team's latest member started */
    /* Bytes sent to each rank. A sum counts what a ring sends, 2(n-1)/n of its size, to the next member. */
    int64_t bytes_to[MOE_MAX_RANKS];
} moe_timed_transfer;

typedef struct {
    double start, end;                       /* on the clock of moe_seconds() */
    double part_seconds[MOE_TIMELINE_PARTS]; /* compute, without the time in `exposed_seconds` */
    double exposed_seconds;                  /* compute stood still for communication */
    const moe_timed_transfer *transfers;     /* in the order started; valid until the next read */
    int transfer_count;
} moe_page;

typedef struct moe_timeline moe_timeline;

/* Collective, as it finds the offsets between the hosts' clocks. */
moe_status moe_timeline_create(moe_world *world, moe_device *device, moe_timeline **timeline);
void moe_timeline_destroy(moe_timeline *timeline);

/* Opens a page, in part 0. At most two pages are unread at a time, the open one included. A page that is
 * not `detailed` has only its start and end. */
moe_status moe_timeline_open_page(moe_timeline *timeline, bool detailed);
moe_status moe_timeline_close_page(moe_timeline *timeline);

/* What is queued on the compute stream from here on counts as `part`. */
moe_status moe_timeline_enter(moe_timeline *timeline, int part);

/* Waits for the oldest closed page to end, and gives its times. Collective. */
moe_status moe_timeline_read_page(moe_timeline *timeline, moe_page *page);

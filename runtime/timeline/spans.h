/* What a timeline is made of: named spans of time, and the pages that hold them. */
#pragma once

#include "runtime/device/device.h"
#include "runtime/ranks/world.h"

enum { MOE_TIMELINE_PARTS = 8, MOE_SPAN_WORD_BYTES = 32 };

/* Names a transfer, for the timeline and for errors: "dispatch of layer 3". */
typedef struct {
    const char *name; /* static */
    int kind;         /* the caller's */
    int layer;        /* -1 for none */
} moe_label;

/* What the work that is being queued belongs to. */
typedef struct {
    int micro_batch;  /* -1 for none */
    const char *pass; /* static: "forward"; NULL for none */
} moe_task;

/* One between stages lasts from when both of its ends were ready, so it has no wait. */
typedef struct {
    moe_label label;
    moe_channel channel;
    double seconds;
    double wait_seconds; /* the part of `seconds` before the team's latest member started */
    /* Bytes sent to each rank. A sum counts what a ring sends, 2(n-1)/n of its size, to the next member. A
     * reduce-scatter counts each shard as sent to its owner. */
    int64_t bytes_to[MOE_MAX_RANKS];
} moe_timed_transfer;

typedef enum {
    MOE_SPAN_PAGE,
    MOE_SPAN_PASS,       /* a stretch of one micro-batch's */
    MOE_SPAN_COMPUTE,    /* these three fill a page's compute stream */
    MOE_SPAN_EXPOSED,    /* compute stood still for a transfer */
    MOE_SPAN_BUBBLE,     /* or for another stage to come to one */
    MOE_SPAN_TRANSFER,   /* in its channel's stream */
    MOE_SPAN_COUNT_SWAP, /* a transfer from host to host */
    MOE_SPAN_HOST_WAIT,  /* for a transfer or the device; also after its page, until the next opens */
    MOE_SPAN_KINDS
} moe_span_kind;

/* It holds no pointer, so it may be sent to another rank. */
typedef struct {
    moe_span_kind kind;
    int layer, micro_batch;         /* -1 for none */
    char what[MOE_SPAN_WORD_BYTES]; /* the name of a pass, a part or a transfer, or "device" */
    double start, end;              /* on rank 0's clock */
    double wait_seconds;            /* these three for a transfer or a swap */
    int64_t bytes;
    moe_channel channel;
} moe_timed_span;

typedef struct {
    char text[96];
} moe_span_name;

/* "experts of layer 3", "exposed dispatch of layer 3", "wait for device". */
moe_span_name moe_name_span(moe_span_kind kind, moe_label label);

typedef struct {
    double start, end;                       /* on the clock of moe_seconds() */
    double part_seconds[MOE_TIMELINE_PARTS]; /* compute; with the next two, it fills the page */
    double exposed_seconds;                  /* compute stood still for communication */
    double bubble_seconds;        /* or for another stage, which had yet to start its end of a transfer */
    double stage_exposed_seconds; /* the part of `exposed_seconds` for transfers between stages */
    const moe_timed_transfer *transfers; /* in the order started; valid until the next read */
    int transfer_count;
    const moe_timed_span *spans; /* if they were kept; each kind in order; valid until the next read */
    int span_count;
} moe_page;

/* Times one transfer. The events are the timeline's, and NULL if it is not recording. */
typedef struct {
    moe_event *start, *end;
    moe_label label;
    moe_stream stream;
    bool has_range;
} moe_stopwatch;

moe_status moe_stopwatch_start(const moe_stopwatch *stopwatch, moe_device *device);
moe_status moe_stopwatch_stop(const moe_stopwatch *stopwatch, moe_device *device);

#include "experiments/training/timeline_file.h"

#include "experiments/support/json.h"

#include <math.h>

enum { FORMAT_VERSION = 1 };

/* The last is the first of the channels'. */
typedef enum { STEPS, PASSES, COMPUTE, SWAPS, HOST, EXCHANGE, TRACKS = EXCHANGE + MOE_CHANNELS } track;

static const char *const track_names[TRACKS] = {
    [STEPS] = "steps",
    [PASSES] = "micro-batches",
    [COMPUTE] = "compute stream",
    [SWAPS] = "count swaps",
    [HOST] = "host waits",
    [EXCHANGE + MOE_CHANNEL_TEAMS] = "exchange stream",
    [EXCHANGE + MOE_FROM_PREVIOUS] = "from previous stage",
    [EXCHANGE + MOE_TO_NEXT] = "to next stage",
    [EXCHANGE + MOE_FROM_NEXT] = "from next stage",
    [EXCHANGE + MOE_TO_PREVIOUS] = "to previous stage",
};

static const struct {
    const char *category;
    track track;
} kinds[MOE_SPAN_KINDS] = {
    [MOE_SPAN_PAGE] = {"step", STEPS},           [MOE_SPAN_PASS] = {"pass", PASSES},
    [MOE_SPAN_COMPUTE] = {"compute", COMPUTE},   [MOE_SPAN_EXPOSED] = {"exposed", COMPUTE},
    [MOE_SPAN_BUBBLE] = {"bubble", COMPUTE},     [MOE_SPAN_TRANSFER] = {"exchange", EXCHANGE},
    [MOE_SPAN_COUNT_SWAP] = {"exchange", SWAPS}, [MOE_SPAN_HOST_WAIT] = {"wait", HOST},
};

/* Takes over `value`. */
static void put(moe_timeline_file *file, const char *before, json_object *value)
{
    fprintf(file->stream, "%s%s", before, moe_json_print(value, MOE_JSON_COMPACT));
    json_object_put(value);
}

static void put_event(moe_timeline_file *file, json_object *event)
{
    put(file, file->has_events ? ",\n" : ",\"traceEvents\":[\n", event);
    file->has_events = true;
}

void moe_timeline_file_begin(moe_timeline_file *file, const moe_rank *rank)
{
    file->mesh = &rank->world->mesh;
    put(file, "{\"displayTimeUnit\":\"ms\",\"otherData\":",
        MOE_JSON_OBJECT({"format", moe_json_string("moerig timeline")},
                        {"format_version", moe_json_integer(FORMAT_VERSION)},
                        {"device", moe_json_string(moe_device_kind_name(rank->device->kind))},
                        {"transport", moe_json_string(moe_exchange_transport_name(rank->exchange))},
                        {"shared_gpu", moe_json_boolean(moe_exchange_shares_gpu(rank->exchange))}));
}

/* A rank is a process and a track is a thread. Viewers treat an id of 0 apart, and thread ids as global. */
static int process_id(int rank)
{
    return rank + 1;
}

static int thread_id(int rank, track which)
{
    return 100 * process_id(rank) + (int)which;
}

static void name_rank(moe_timeline_file *file, int rank)
{
    char name[48];
    if (file->mesh->stages > 1)
        snprintf(name, sizeof name, "rank %d, stage %d", rank,
                 moe_mesh_team_index(file->mesh, rank, MOE_TEAM_PIPELINE));
    else
        snprintf(name, sizeof name, "rank %d", rank);
    put_event(file, MOE_JSON_OBJECT({"ph", moe_json_string("M")}, {"name", moe_json_string("process_name")},
                                    {"pid", moe_json_integer(process_id(rank))},
                                    {"args", MOE_JSON_OBJECT({"name", moe_json_string(name)})}));
}

static void name_track(moe_timeline_file *file, int rank, track which)
{
    put_event(file,
              MOE_JSON_OBJECT({"ph", moe_json_string("M")}, {"name", moe_json_string("thread_name")},
                              {"pid", moe_json_integer(process_id(rank))},
                              {"tid", moe_json_integer(thread_id(rank, which))},
                              {"args", MOE_JSON_OBJECT({"name", moe_json_string(track_names[which])})}));
}

/* Eighths of a microsecond are exact both as doubles and in nanoseconds, so spans that meet never overlap by
 * a rounding, for which Perfetto would drop one. */
static double microseconds(const moe_timeline_file *file, double seconds)
{
    return round((seconds - file->origin_seconds) * 8e6) / 8;
}

static json_object *describe(const moe_step_span *item)
{
    const moe_timed_span *span = &item->span;
    json_object *details = MOE_JSON_OBJECT({"step", moe_json_integer(item->step)});
    if (span->kind != MOE_SPAN_PAGE)
        moe_json_set(details, "what", moe_json_string(span->what));
    if (span->layer >= 0)
        moe_json_set(details, "layer", moe_json_integer(span->layer));
    if (span->micro_batch >= 0)
        moe_json_set(details, "micro_batch", moe_json_integer(span->micro_batch));
    if (span->kind == MOE_SPAN_TRANSFER || span->kind == MOE_SPAN_COUNT_SWAP) {
        moe_json_set(details, "bytes", moe_json_integer(span->bytes));
        moe_json_set(details, "wait_seconds", moe_json_number(span->wait_seconds));
    }
    return details;
}

void moe_timeline_file_add_rank(moe_timeline_file *file, int rank, const moe_step_span *spans, int count)
{
    name_rank(file, rank);
    for (track which = 0; which < (file->mesh->stages > 1 ? TRACKS : EXCHANGE + 1); which++)
        name_track(file, rank, which);
    double ends[TRACKS] = {0}; /* a clock that is set again between two steps may go back a little */
    for (const moe_step_span *item = spans; item < spans + count; item++) {
        const moe_timed_span *span = &item->span;
        const track which = kinds[span->kind].track + span->channel;
        const double start = fmax(microseconds(file, span->start), ends[which]);
        ends[which] = fmax(microseconds(file, span->end), start);
        moe_span_name name = moe_name_span(span->kind, (moe_label){span->what, 0, span->layer});
        if (span->kind == MOE_SPAN_PAGE)
            snprintf(name.text, sizeof name.text, "step %lld", (long long)item->step);
        if (span->kind == MOE_SPAN_PASS)
            snprintf(name.text, sizeof name.text, "%s %d", span->what, span->micro_batch);
        put_event(file, MOE_JSON_OBJECT(
                            {"ph", moe_json_string("X")}, {"name", moe_json_string(name.text)},
                            {"cat", moe_json_string(kinds[span->kind].category)},
                            {"pid", moe_json_integer(process_id(rank))},
                            {"tid", moe_json_integer(thread_id(rank, which))}, {"ts", moe_json_number(start)},
                            {"dur", moe_json_number(ends[which] - start)}, {"args", describe(item)}));
    }
}

void moe_timeline_file_end(moe_timeline_file *file)
{
    fputs(file->has_events ? "\n]}\n" : "}\n", file->stream);
}

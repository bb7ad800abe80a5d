#include "runtime/timeline/spans.h"

#include <stdio.h>

moe_span_name moe_name_span(moe_span_kind kind, moe_label label)
{
    const char *prefix = kind == MOE_SPAN_EXPOSED     ? "exposed "
                         : kind == MOE_SPAN_BUBBLE    ? "bubble before "
                         : kind == MOE_SPAN_HOST_WAIT ? "wait for "
                                                      : "";
    moe_span_name name = {0};
    if (label.layer >= 0)
        snprintf(name.text, sizeof name.text, "%s%s of layer %d", prefix, label.name, label.layer);
    else
        snprintf(name.text, sizeof name.text, "%s%s", prefix, label.name);
    return name;
}

moe_status moe_stopwatch_start(const moe_stopwatch *stopwatch, moe_device *device)
{
    if (stopwatch->has_range)
        moe_device_begin_range(device, moe_name_span(MOE_SPAN_TRANSFER, stopwatch->label).text);
    return stopwatch->start ? moe_event_set(device, stopwatch->start, stopwatch->stream) : MOE_OK;
}

moe_status moe_stopwatch_stop(const moe_stopwatch *stopwatch, moe_device *device)
{
    if (stopwatch->has_range)
        moe_device_end_range(device);
    return stopwatch->end ? moe_event_set(device, stopwatch->end, stopwatch->stream) : MOE_OK;
}

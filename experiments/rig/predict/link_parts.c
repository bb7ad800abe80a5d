#include "experiments/rig/predict/link_parts.h"

#include "experiments/support/memory.h"

#include <math.h>
#include <string.h>

static void extend_down(moe_curve *curve)
{
    if (curve->bytes[0] <= 64 << 10)
        return;
    const int first_kept = curve->points == MOE_CURVE_POINTS;
    curve->points += 1 - first_kept;
    memmove(curve->bytes + 1, curve->bytes + first_kept, (curve->points - 1) * sizeof *curve->bytes);
    memmove(curve->seconds + 1, curve->seconds + first_kept, (curve->points - 1) * sizeof *curve->seconds);
    curve->bytes[0] = 0;
    curve->seconds[0] = fmin(curve->seconds[1], MOE_USUAL_LATENCY_SECONDS);
}

void moe_link_extend_down(moe_link *link)
{
    extend_down(&link->exchange);
    extend_down(&link->sum);
}

void moe_link_describe_bridges(moe_link *link)
{
    int directions = 0;
    double slowest = INFINITY;
    for (int from = 0; from < link->measured_ranks; from++)
        for (int to = 0; to < link->measured_ranks; to++)
            if (link->bridge_rate[from][to] > 0) {
                directions++;
                slowest = fmin(slowest, link->bridge_rate[from][to]);
            }
    if (directions > 0)
        moe_sentence_add(link->measured, "; %d bridge%s, at %.3g GB/s each way%s", (directions + 1) / 2,
                         directions > 2 ? "s" : "", slowest / 1e9, directions > 2 ? " or more" : "");
}

void moe_links_append(moe_links *links, const moe_link *link)
{
    links->items = moe_resize(links->items, links->count + 1, sizeof *links->items);
    links->items[links->count++] = *link;
}

void moe_link_add_alternative(moe_link *link, const moe_link *alternative)
{
    while (link->alternative)
        link = link->alternative;
    link->alternative = moe_allocate(1, sizeof *link->alternative);
    *link->alternative = *alternative;
}

/* One file, read as the output of nvidia-smi topo -m, nccl-tests, p2pBandwidthLatencyTest and nvbandwidth,
 * and as a line of NCCL's own log. It is accepted if it is any of them. */
#include "experiments/rig/logs/topology_file.h"
#include "experiments/rig/predict/links.h"
#include "runtime/exchange/route_log.h"
#include "tests/fuzz/targets.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static bool is_topology(const char *path)
{
    moe_topology topology;
    if (moe_topology_read_file(path, &topology) != MOE_OK)
        return false;
    PROMISE(topology.gpus >= 1 && topology.gpus <= MOE_MAX_GPUS);
    for (int a = 0; a < topology.gpus; a++)
        for (int b = 0; b < topology.gpus; b++)
            PROMISE(topology.links[a][b] == topology.links[b][a] && topology.links[a][b] != MOE_LINK_UNKNOWN);
    return true;
}

static bool is_route(fuzz_input input)
{
    char *line = fuzz_text(input);
    moe_nccl_connection told = {0};
    const bool is_read = moe_read_nccl_route(line, &told);
    PROMISE(told.source >= 0 && told.source < MOE_MAX_RANKS && told.destination >= 0 &&
            told.destination < MOE_MAX_RANKS);
    free(line);
    return is_read;
}

static void check_curve(const moe_curve *curve)
{
    PROMISE(curve->points >= 1 && curve->points <= MOE_CURVE_POINTS);
    PROMISE(moe_curve_rate(curve) > 0 && isfinite(moe_curve_rate(curve)));
    for (int i = 0; i < curve->points; i++)
        PROMISE(isfinite(curve->seconds[i]) && (i == 0 || curve->bytes[i] > curve->bytes[i - 1]));
}

moe_status fuzz_tool_output(fuzz_input input)
{
    if (input.length >= 4 && memcmp(input.bytes, "\x89HDF", 4) == 0)
        return MOE_REFUSE("a profile is the HDF5 library's to parse");
    fuzz_write("output", input);
    if (is_route(input) || is_topology("output"))
        return MOE_OK;
    moe_links links = {0};
    const moe_status status = moe_links_add(&links, "output");
    for (int i = 0; i < links.count; i++)
        for (const moe_link *link = &links.items[i]; link; link = link->alternative) {
            check_curve(&link->exchange);
            check_curve(&link->sum);
        }
    moe_links_free(&links);
    return status;
}

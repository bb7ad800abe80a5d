/* From the text of a --link to a link: a name, a bus bandwidth, a profile, or another tool's output. */
#include "experiments/formats/folders.h"
#include "experiments/formats/nccl_log.h"
#include "experiments/formats/p2p_log.h"
#include "experiments/formats/pasted_text.h"
#include "experiments/formats/profile_file.h"
#include "experiments/links/link.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

_Static_assert((int)MOE_CURVE_POINTS >= MOE_NCCL_ROWS && (int)MOE_CURVE_POINTS >= MOE_PROFILE_SIZES, "room");

static const double pcie3_lane_rate = 8e9 / 8 * 128 / 130;

/* Shares of a link's raw rate that an exchange reaches. */
static const double peer_pace[MOE_OUTLOOKS] = {0.86, 0.75, 0.55};
static const double host_pace_at_x16[MOE_OUTLOOKS] = {0.34, 0.27, 0.25};
static const double best_host_pace = 0.8;

static const double assumed_latency_seconds[MOE_OUTLOOKS] = {10e-6, 20e-6, 90e-6};

static void set_outlooks(double *values, double fast, double likely, double slow)
{
    values[MOE_FAST] = fast;
    values[MOE_LIKELY] = likely;
    values[MOE_SLOW] = slow;
}

static void set_rate(moe_link *link, double rate)
{
    link->exchange = link->sum = (moe_curve){.points = 2, .bytes = {0, rate}, .seconds = {0, 1}};
    memcpy(link->extra_latency_seconds, assumed_latency_seconds, sizeof assumed_latency_seconds);
}

static moe_status add_link(moe_links *links, const moe_link *link)
{
    moe_link *items = realloc(links->items, (links->count + 1) * sizeof *items);
    if (!items)
        return MOE_FAIL("out of memory for the links");
    links->items = items;
    items[links->count++] = *link;
    return MOE_OK;
}

static bool cut_suffix(char *text, const char *suffix)
{
    const size_t length = strlen(text), cut = strlen(suffix);
    if (length <= cut || strcasecmp(text + length - cut, suffix) != 0)
        return false;
    text[length - cut] = '\0';
    return true;
}

/* Through the host, only x16 links have public figures. A narrower one may lose the same share of its raw
 * rate, or run near that rate until it meets the x16 figure; the likely value lies midway, by ratio. */
static moe_status read_pcie_name(const char *text, bool has_peers, moe_link *link)
{
    char *end = NULL;
    const double generation = text[4] >= '3' && text[4] <= '5' ? text[4] - '0' : 0;
    const char *width = generation > 0 ? text + 5 + (strncmp(text + 5, ".0", 2) == 0 ? 2 : 0) : "";
    const long lanes = *width == 'x' || *width == 'X' ? strtol(width + 1, &end, 10) : 0;
    if (lanes < 1 || lanes > 16 || (lanes & (lanes - 1)) != 0 || *end)
        return MOE_REFUSE(
            "link is '%s', but names run from pcie3x1 to pcie5x16, with 1, 2, 4, 8 or 16 lanes, "
            "and may end in +p2p or +nvlink",
            link->name);
    const double raw = pcie3_lane_rate * exp2(generation - 3) * (double)lanes,
                 narrowing = 16.0 / (double)lanes;
    set_rate(link, raw);
    link->is_through_host = !has_peers;
    link->was_timed_alone = true;
    if (has_peers)
        memcpy(link->pace, peer_pace, sizeof peer_pace);
    else
        set_outlooks(link->pace, fmin(best_host_pace, narrowing * host_pace_at_x16[MOE_FAST]),
                     sqrt(host_pace_at_x16[MOE_LIKELY] *
                          fmin(best_host_pace, narrowing * host_pace_at_x16[MOE_LIKELY])),
                     host_pace_at_x16[MOE_SLOW]);
    snprintf(link->assumed, sizeof link->assumed, "%.3g GB/s each way (%.3g to %.3g), %s; 20 us (10 to 90)",
             raw * link->pace[MOE_LIKELY] / 1e9, raw * link->pace[MOE_SLOW] / 1e9,
             raw * link->pace[MOE_FAST] / 1e9, has_peers ? "peer-to-peer" : "through host memory");
    return MOE_OK;
}

static moe_status read_bandwidth(const char *text, moe_link *link)
{
    static const struct {
        const char *name;
        double bytes;
    } units[] = {{"GB/s", 1e9},     {"MB/s", 1e6},     {"GiB/s", 0x1p30}, {"MiB/s", 0x1p20},
                 {"Gbit/s", 125e6}, {"Mbit/s", 125e3}, {"gbit", 125e6},   {"mbit", 125e3}};
    char *unit = NULL;
    const double number = strtod(text, &unit);
    if (unit == text)
        return MOE_REFUSE(
            "link is '%s', which is no file, no name such as pcie4x16, and no bus bandwidth such "
            "as 6GB/s",
            link->name);
    unit += *unit == ' ';
    for (size_t i = 0; i < sizeof units / sizeof *units; i++) {
        const double rate = number * units[i].bytes;
        const bool may_mean_bits = units[i].name[1] == 'B' && *unit && unit[1] == 'b'; /* Gb/s */
        if (strcasecmp(unit, units[i].name) != 0 || may_mean_bits || !(rate >= 1e3 && rate <= 1e15))
            continue;
        set_rate(link, rate);
        set_outlooks(link->pace, 1, 1, 1);
        snprintf(link->assumed, sizeof link->assumed,
                 "a bus bandwidth of %.3g GB/s, as given; 20 us (10 to 90)", rate / 1e9);
        return MOE_OK;
    }
    return MOE_REFUSE("link is '%s', which is no file; a bus bandwidth is a positive number and GB/s, MB/s, "
                      "Gbit/s or Mbit/s, as in 6GB/s",
                      link->name);
}

/* Weighs each pair by its rate, such that an even all-to-all among all of them runs at the rate that this
 * gives: that of the rank with the worst peers. Gives 0 if a pair has no figure. */
static double weigh_pairs(moe_link *link, const double gb_per_s[MOE_MAX_RANKS][MOE_MAX_RANKS])
{
    const int ranks = link->measured_ranks;
    double worst = 0;
    for (int rank = 0; rank < ranks; rank++) {
        double out = 0, in = 0;
        for (int peer = 0; peer < ranks; peer++) {
            if (peer != rank && !(gb_per_s[rank][peer] > 0))
                return 0;
            out += peer == rank ? 0 : 1 / gb_per_s[rank][peer];
            in += peer == rank ? 0 : 1 / gb_per_s[peer][rank];
        }
        worst = fmax(worst, fmax(out, in) / (ranks - 1));
    }
    for (int rank = 0; rank < ranks; rank++)
        for (int peer = 0; peer < ranks; peer++)
            link->slowness[rank][peer] = peer == rank ? 0 : (float)(1 / gb_per_s[rank][peer] / worst);
    link->has_pairs = true;
    return 1e9 / worst;
}

static moe_status read_p2p_log(const char *text, const char *path, moe_link *link)
{
    moe_p2p_log log;
    MOE_TRY(moe_p2p_log_read(text, path, &log));
    link->measured_ranks = log.gpus;
    const moe_p2p_log *figures = &log;
    const double rate = weigh_pairs(link, figures->gb_per_s);
    set_rate(link, rate);
    for (moe_outlook outlook = 0; outlook < MOE_OUTLOOKS; outlook++)
        link->extra_latency_seconds[outlook] = fmax(assumed_latency_seconds[outlook], log.latency_seconds);
    link->is_through_host = log.peer_pairs == 0;
    link->was_timed_alone = true;
    set_outlooks(link->pace, link->is_through_host ? 1.25 : 1, link->is_through_host ? 1 : 0.87, 0.64);
    snprintf(link->measured, sizeof link->measured,
             "copies between %d GPUs, a pair at a time, %s peer access: %.3g GB/s each way; %.3g us",
             log.gpus, log.peer_pairs > 0 ? "with" : "without", rate / 1e9, log.latency_seconds * 1e6);
    snprintf(link->assumed, sizeof link->assumed,
             "NCCL reaches %.2g of that rate (%.2g to %.3g), and takes at least 20 us (10 to 90)",
             link->pace[MOE_LIKELY], link->pace[MOE_SLOW], link->pace[MOE_FAST]);
    return MOE_OK;
}

static moe_curve curve_of_test(const moe_nccl_test *test)
{
    moe_curve curve = {.points = test->rows};
    memcpy(curve.bytes, test->sent_bytes, test->rows * sizeof *curve.bytes);
    memcpy(curve.seconds, test->seconds, test->rows * sizeof *curve.seconds);
    return curve;
}

/* A sweep that starts high says nothing of latency: below its first size, take its rate and the usual. */
static void extend_down(moe_curve *curve)
{
    if (curve->bytes[0] <= 64 << 10)
        return;
    const int first_kept = curve->points == MOE_CURVE_POINTS;
    curve->points += 1 - first_kept;
    memmove(curve->bytes + 1, curve->bytes + first_kept, (curve->points - 1) * sizeof *curve->bytes);
    memmove(curve->seconds + 1, curve->seconds + first_kept, (curve->points - 1) * sizeof *curve->seconds);
    curve->bytes[0] = 0;
    curve->seconds[0] = fmin(curve->seconds[1], assumed_latency_seconds[MOE_LIKELY]);
}

static moe_status read_nccl_log(const char *text, const char *path, moe_link *link)
{
    moe_nccl_log log;
    MOE_TRY(moe_nccl_log_read(text, path, &log));
    const moe_nccl_test *test = &log.exchange;
    link->has_measured_sum = log.all_reduce.rows > 0;
    link->exchange = curve_of_test(test);
    link->sum = curve_of_test(link->has_measured_sum ? &log.all_reduce : test);
    link->measured_ranks = test->ranks > 0 ? test->ranks : 2;
    link->is_through_host = true; /* it may be, and that matters only on more ranks than were measured */
    set_outlooks(link->pace, log.is_all_to_all ? 1.05 : 1.2, 1, log.is_all_to_all ? 0.85 : 0.7);
    char ranks[32] = "an unknown number of";
    if (test->ranks > 0)
        snprintf(ranks, sizeof ranks, "%d", test->ranks);
    snprintf(
        link->measured, sizeof link->measured,
        "nccl-tests, %s on %s GPUs, at %d sizes: a bus bandwidth of %.3g GB/s at the largest; %.3g us at "
        "the smallest",
        *test->collective ? test->collective : "an unnamed test", ranks, test->rows,
        moe_curve_rate(&link->exchange) / 1e9, test->seconds[0] * 1e6);
    snprintf(link->assumed, sizeof link->assumed, "%s that test's bus bandwidth (%.2g to %.3g of it)",
             log.is_all_to_all        ? "training reaches"
             : link->has_measured_sum ? "the all-to-all reaches"
                                      : "the all-to-all and the all-reduce reach",
             link->pace[MOE_SLOW], link->pace[MOE_FAST]);
    extend_down(&link->exchange);
    extend_down(&link->sum);
    return MOE_OK;
}

static moe_curve curve_of_timings(const moe_timing *timings, int sizes, double sent_share)
{
    moe_curve curve = {0};
    for (int i = 0; i < sizes; i++)
        if (timings[i].seconds > 0 && timings[i].bytes > 0) {
            curve.bytes[curve.points] = sent_share * (double)timings[i].bytes;
            curve.seconds[curve.points++] = timings[i].seconds;
        }
    return curve;
}

static moe_status read_profiled_path(const moe_profile *profile, const moe_path_profile *path, moe_link *link)
{
    const double others = (profile->ranks - 1.0) / profile->ranks;
    link->exchange = curve_of_timings(path->even, path->sizes, others);
    link->sum = curve_of_timings(path->all_reduce, path->sizes, 2 * others);
    if (link->exchange.points == 0 || link->sum.points == 0)
        return MOE_REFUSE("%s holds no timings; run 'moerig profile' again", link->name);
    link->measured_ranks = profile->ranks;
    link->head_start_seconds = path->head_start_seconds;
    link->toll_seconds = path->toll_seconds;
    link->toll_share = path->toll_share;
    link->has_measured_sum = true;
    link->is_mpi = path->outcome.asked == MOE_PATH_MPI || !profile->is_on_gpus;
    link->is_network = profile->hosts > 1;
    link->is_through_host = !link->is_network && (link->is_mpi || path->outcome.asked == MOE_PATH_PCIE_HOST);
    weigh_pairs(link, path->pair_gb_per_s);
    set_outlooks(link->pace, 1.05, 1, 0.9);
    snprintf(link->measured, sizeof link->measured,
             "the all-to-all and the all-reduce on %d ranks, at %d sizes up to %.3g MB: bus bandwidths of "
             "%.3g and "
             "%.3g GB/s at the largest; %.3g us at the smallest",
             profile->ranks, link->exchange.points,
             link->exchange.bytes[link->exchange.points - 1] / others / 1e6,
             moe_curve_rate(&link->exchange) / 1e9, moe_curve_rate(&link->sum) / 1e9,
             link->exchange.seconds[0] * 1e6);
    snprintf(link->assumed, sizeof link->assumed, "training reaches those rates (0.9 to 1.05 of them)");
    extend_down(&link->exchange);
    extend_down(&link->sum);
    return MOE_OK;
}

/* `wanted` names one path, or is NULL for all. */
static moe_status add_paths(moe_links *links, const moe_profile *profile, const char *file,
                            const char *wanted, const moe_link *start)
{
    if (profile->shares_gpu)
        return MOE_REFUSE("the ranks of %s shared a GPU, so it measures no link between cards; name a link, "
                          "such as pcie4x16",
                          file);
    if (profile->ranks < 2 || profile->path_count == 0)
        return MOE_REFUSE("%s measured no path between ranks; profile two or more, or name a link, such as "
                          "pcie4x16",
                          file);
    const int before = links->count;
    char offered[256] = "";
    for (const moe_path_profile *path = profile->paths; path < profile->paths + profile->path_count; path++) {
        const moe_routes_name routes = moe_name_routes(&path->outcome.routes);
        snprintf(offered + strlen(offered), sizeof offered - strlen(offered), " %s", routes.text);
        if (wanted && strcasecmp(wanted, routes.text) != 0 &&
            strcasecmp(wanted, moe_path_name(path->outcome.asked)) != 0)
            continue;
        moe_link link = *start;
        snprintf(link.name, sizeof link.name, "%.200s:%s%s", file, routes.text,
                 link.has_bridges ? "+nvlink" : "");
        MOE_TRY(read_profiled_path(profile, path, &link));
        MOE_TRY(add_link(links, &link));
    }
    return links->count > before ? MOE_OK
                                 : MOE_REFUSE("%s has no path '%s'; it has:%s", file, wanted, offered);
}

static moe_status add_profile(moe_links *links, const char *file, const char *wanted, const moe_link *start)
{
    moe_profile *profile = NULL;
    MOE_TRY(moe_profile_read(file, &profile));
    const moe_status status = add_paths(links, profile, file, wanted, start);
    free(profile);
    return status;
}

/* A pipe is left unread, for the reader of text. */
static bool is_profile(const char *path)
{
    struct stat found;
    if (stat(path, &found) != 0 || !(S_ISREG(found.st_mode) || S_ISDIR(found.st_mode)))
        return false;
    char magic[4] = {0};
    FILE *file = fopen(path, "rb");
    const bool is_hdf5 = file && fread(magic, sizeof magic, 1, file) == 1 && memcmp(magic, "\x89HDF", 4) == 0;
    if (file)
        fclose(file);
    return is_hdf5 || S_ISDIR(found.st_mode);
}

static moe_status read_output(const char *path, moe_link *link)
{
    static const char what[] = "a profile, a log of nccl-tests or the output of p2pBandwidthLatencyTest";
    char *text = NULL;
    MOE_TRY(moe_pasted_text_read(path, what, &text));
    moe_status status =
        moe_looks_like_nccl_log(text) ? read_nccl_log(text, path, link)
        : strstr(text, "GPU0 GPU1") && !moe_looks_like_p2p_log(text)
            ? MOE_REFUSE("%s is a topology, which holds no rates; give it as --topology, with a "
                         "--link such as pcie4x16",
                         path)
            : MOE_REFUSE("%s is not %s", path, what);
    if (status == MOE_BAD_INPUT && moe_looks_like_p2p_log(text))
        status = read_p2p_log(text, path, link);
    free(text);
    return status;
}

moe_status moe_links_add(moe_links *links, const char *text)
{
    moe_link link = {0};
    char base[PATH_MAX];
    bool has_peers = false;
    snprintf(link.name, sizeof link.name, "%s", text);
    snprintf(base, sizeof base, "%s", text);
    for (int suffix = 0; suffix < 2 && !moe_file_exists(base); suffix++) {
        link.has_bridges |= cut_suffix(base, "+nvlink");
        has_peers |= cut_suffix(base, "+p2p");
    }
    char *colon = moe_file_exists(base) ? NULL : strrchr(base, ':');
    if (colon)
        *colon = '\0';
    const bool is_name = !moe_file_exists(base) && !colon && strncasecmp(base, "pcie", 4) == 0;
    if (has_peers && !is_name)
        return MOE_REFUSE("link is '%s', but +p2p follows only a name, as in pcie4x16+p2p", text);
    if (is_profile(base))
        return add_profile(links, base, colon ? colon + 1 : NULL, &link);
    if (colon)
        return MOE_REFUSE("link is '%s', but there is no such file, and no profile at '%s'", text, base);
    MOE_TRY(moe_file_exists(base) ? read_output(base, &link)
            : is_name             ? read_pcie_name(base, has_peers, &link)
                                  : read_bandwidth(base, &link));
    return add_link(links, &link);
}

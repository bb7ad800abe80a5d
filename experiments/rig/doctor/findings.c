/* Each check follows the kinds of finding that it draws. A comparison with NaN is false, so a reading that
 * the driver does not give leads to no finding. */
#include "experiments/rig/doctor/findings.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static const double MIB = 1 << 20, GIB = 1 << 30;
static const double HOT_CELSIUS = 85;
enum { NARROW_LANES = 4, BRIDGE_NVLINKS = 4, WHOLE_RIG = -1 };

typedef struct {
    char text[512];
} list;

__attribute__((format(printf, 4, 5))) static void add(moe_findings *found, const moe_finding_kind *kind,
                                                      int gpu, const char *format, ...)
{
    if (found->count == MOE_MAX_FINDINGS)
        return;
    moe_finding *finding = &found->items[found->count++];
    for (; finding > found->items && finding[-1].kind->severity > kind->severity; finding--)
        *finding = finding[-1];
    *finding = (moe_finding){.kind = kind, .gpu = gpu};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(finding->what, sizeof finding->what, format, arguments);
    va_end(arguments);
    found->counts[kind->severity]++;
}

static void append(list *words, const char *separator, const char *word)
{
    if (*words->text)
        strncat(words->text, separator, sizeof words->text - 1 - strlen(words->text));
    strncat(words->text, word, sizeof words->text - 1 - strlen(words->text));
}

/* "GPU 3", or "GPUs 0, 1 and 3". */
static list name_bits(const char *noun, uint64_t bits)
{
    list words = {""};
    snprintf(words.text, sizeof words.text, "%s%s", noun, bits & (bits - 1) ? "s" : "");
    for (const char *separator = " "; bits; separator = bits & (bits - 1) ? ", " : " and ") {
        char number[16];
        snprintf(number, sizeof number, "%d", __builtin_ctzll(bits));
        append(&words, separator, number);
        bits &= bits - 1;
    }
    return words;
}

static uint64_t members_of(const int *sets, int count, int set)
{
    uint64_t members = 0;
    for (int gpu = 0; gpu < count; gpu++)
        members |= (uint64_t)(sets[gpu] == set) << gpu;
    return members;
}

static const moe_finding_kind NO_GPU = {
    MOE_NOTE, "no-gpu",
    "moerig runs on the CPU here. If a card is fitted, install the NVIDIA driver, or start the "
    "container with --gpus all. To look at another rig, give its nvidia-smi topo -m to --topology."};
static const moe_finding_kind BROKEN_DRIVER = {MOE_WARNING, "driver",
                                               "Reboot, which is enough after a driver update. If "
                                               "nvidia-smi still fails, install the driver again."};
static const moe_finding_kind NO_NVML = {
    MOE_WARNING, "no-nvml",
    "Install the driver's utilities; in a container, add 'utility' to NVIDIA_DRIVER_CAPABILITIES."};
static const moe_finding_kind NO_CUDA = {MOE_WARNING, "no-cuda",
                                         "Use a build with CUDA, on a driver that is new enough for it, "
                                         "and check CUDA_VISIBLE_DEVICES and --device."};

static void check_driver(const moe_checkup *rig, moe_findings *found)
{
    if (rig->is_driver_broken)
        add(found, &BROKEN_DRIVER, WHOLE_RIG, "The driver does not answer: %s.", rig->why_no_nvml);
    else if (rig->topology.gpus == 0)
        add(found, &NO_GPU, WHOLE_RIG, "No GPU was found, so none was checked: %s, and %s.", rig->why_no_cuda,
            rig->why_no_nvml);
    else if (rig->why_no_nvml)
        add(found, &NO_NVML, WHOLE_RIG, "Links, errors, power and heat were not checked: %s.",
            rig->why_no_nvml);
    else if (rig->why_no_cuda)
        add(found, &NO_CUDA, WHOLE_RIG,
            "moerig cannot use the GPUs, so their links were read idle, and carried no exchange: %s.",
            rig->why_no_cuda);
}

static const moe_finding_kind NOT_LOADED = {
    MOE_NOTE, "not-loaded", "Run doctor again when the card is free and in CUDA_VISIBLE_DEVICES."};
static const moe_finding_kind UNREPORTED = {
    MOE_NOTE, "unreported",
    "Virtual machines and sandboxes hide these. Run doctor on the host itself, if you can."};
static const moe_finding_kind BAD_COPIES = {MOE_FAULT, "host-copies",
                                            "Do not train on this card. Reseat it or replace its "
                                            "riser, undo any overclock, and test the host's memory."};

static void check_load(const moe_checkup *rig, moe_findings *found, int index)
{
    const moe_gpu_checkup *gpu = &rig->gpus[index];
    if (gpu->copies_hung || gpu->copies_were_wrong)
        add(found, &BAD_COPIES, index, "GPU %d's copies to and from the host %s.", index,
            gpu->copies_hung ? "did not end" : "came back with wrong bytes");
    else if (!gpu->was_loaded && !rig->why_no_cuda)
        add(found, &NOT_LOADED, index, "GPU %d was read idle, not under load: %s.", index,
            gpu->why_not_loaded);

    const moe_gpu_reading *seen = moe_checkup_reading(gpu);
    const struct {
        double value;
        const char *name;
    } checks[] = {
        {seen->generation + gpu->facts.best_generation, "PCIe generation"},
        {seen->width, "PCIe width"},
        {gpu->last_replays, "replay errors"},
        {gpu->facts.power_limit_watts, "power limit"},
        {moe_checkup_throttle(gpu), "throttling"},
        {seen->celsius, "temperature"},
    };
    list missing = {""};
    for (size_t check = 0; check < sizeof checks / sizeof *checks; check++)
        if (isnan(checks[check].value))
            append(&missing, ", ", checks[check].name);
    if (*missing.text && !rig->why_no_nvml)
        add(found, &UNREPORTED, index, "Not checked on GPU %d, as the driver does not say: %s.", index,
            missing.text);
}

static const moe_finding_kind NARROW_LINK = {
    MOE_WARNING, "pcie-narrow",
    "If the slot or riser has more lanes than that, reseat the card and check the firmware's "
    "bifurcation. Otherwise train with --layout auto, as pipeline stages send little; 'moerig predict' says "
    "what a wider slot would still gain."};
static const moe_finding_kind HALF_LINK = {
    MOE_NOTE, "pcie-half-width",
    "That is usual where two slots share the lanes. If this slot should have them "
    "all, reseat the card."};
static const moe_finding_kind SLOW_LINK = {
    MOE_WARNING, "pcie-slow",
    "Set the slot's generation to Auto in the firmware, and use a riser that is "
    "rated for it. Each generation doubles the bandwidth."};
static const moe_finding_kind OLDER_SLOT = {
    MOE_NOTE, "pcie-older-slot", "If the board can do more, raise the slot's generation in the firmware."};
static const moe_finding_kind RISING_REPLAYS = {
    MOE_FAULT, "replays-rising",
    "Reseat or replace the riser. Until then, set the slot one generation lower in the firmware."};
#define REPLAY_ADVICE "A few are harmless. A run's report says if they come too often in training."
static const moe_finding_kind FEW_REPLAYS = {MOE_NOTE, "replays-few", REPLAY_ADVICE};
static const moe_finding_kind OLD_REPLAYS = {MOE_NOTE, "replays-old", REPLAY_ADVICE};

static void check_pcie(const moe_checkup *rig, moe_findings *found, int index)
{
    const moe_gpu_checkup *gpu = &rig->gpus[index];
    const moe_gpu_facts *facts = &gpu->facts;
    const moe_gpu_reading *seen = moe_checkup_reading(gpu);
    const char *when = gpu->was_loaded ? "under load" : "while idle";
    const moe_finding_kind *kind = seen->width <= NARROW_LANES ? &NARROW_LINK : &HALF_LINK;
    if (seen->width < facts->best_width)
        add(found, kind, index, "GPU %d runs at x%.0f %s, but can do x%.0f.", index, seen->width, when,
            facts->best_width);
    else if (seen->width <= NARROW_LANES) /* NVML's best may be the slot's, not the card's */
        add(found, kind, index, "GPU %d runs at only x%.0f %s.", index, seen->width, when);

    if (gpu->was_loaded && seen->generation < facts->best_generation)
        add(found, &SLOW_LINK, index,
            "GPU %d stays at PCIe %.0f.0 under load, but card and slot can do %.0f.0.", index,
            seen->generation, facts->best_generation);
    if (facts->best_generation < facts->card_generation)
        add(found, &OLDER_SLOT, index, "GPU %d can do PCIe %.0f.0, but its slot only %.0f.0.", index,
            facts->card_generation, facts->best_generation);

    if (gpu->health.most_minute_replays > MOE_REPLAYS_A_MINUTE)
        add(found, &RISING_REPLAYS, index,
            "GPU %d's PCIe replay counter rose from %.0f to %.0f during this check: its link damages "
            "packets.",
            index, gpu->idle.replays, gpu->last_replays);
    else if (gpu->last_replays > gpu->idle.replays)
        add(found, &FEW_REPLAYS, index,
            "GPU %d's PCIe replay counter rose from %.0f to %.0f during this check; a sound link may add %d "
            "a minute.",
            index, gpu->idle.replays, gpu->last_replays, MOE_REPLAYS_A_MINUTE);
    else if (gpu->last_replays > 0)
        add(found, &OLD_REPLAYS, index, "GPU %d's PCIe replay counter stands at %.0f, but did not rise %s.",
            index, gpu->last_replays, when);
}

static const moe_finding_kind IDLE_LINK = {
    MOE_NOTE, "pcie-idle",
    "Nothing: an idle link slows down to save power, and only its speed under load counts."};

static void check_idle_links(const moe_checkup *rig, moe_findings *found)
{
    uint64_t recovered = 0, untested = 0;
    for (int index = 0; index < rig->topology.gpus; index++) {
        const moe_gpu_checkup *gpu = &rig->gpus[index];
        if (gpu->was_loaded)
            recovered |=
                (uint64_t)(gpu->idle.generation < gpu->busy.generation || gpu->idle.width < gpu->busy.width)
                << index;
        else
            untested |= (uint64_t)(gpu->idle.generation < gpu->facts.best_generation) << index;
    }
    if (recovered)
        add(found, &IDLE_LINK, WHOLE_RIG,
            "PCIe only looks slow on %s: it is slower while idle, and speeds up under load.",
            name_bits("GPU", recovered).text);
    if (untested)
        add(found, &IDLE_LINK, WHOLE_RIG,
            "PCIe looks slow on %s, but was read while idle, so it may only look so.",
            name_bits("GPU", untested).text);
}

/* Whether another GPU's working links show that this one's should work too. */
static bool is_expected_on_nvlink(const moe_checkup *rig, int index)
{
    for (int other = 0; other < rig->topology.gpus; other++) {
        const moe_gpu_facts *facts = &rig->gpus[other].facts;
        if (facts->nvlinks_to[index] > 0 || facts->nvlinks_to_switch > 0)
            return true;
    }
    return false;
}

static const moe_finding_kind DEAD_NVLINK = {
    MOE_FAULT, "nvlink-dead",
    "Power off, and press the bridge home on both cards, or replace it. On a board "
    "with NVSwitches, check nvidia-fabricmanager. Look for Xid 74 in dmesg."};
static const moe_finding_kind SPARE_NVLINKS = {
    MOE_NOTE, "nvlink-partial",
    "Some cards have more links than they use, and some take three bridges. Compare the count with "
    "the card's data sheet, and reseat any bridge that is missing from it."};
static const moe_finding_kind NO_BRIDGE = {
    MOE_NOTE, "nvlink-unused",
    "Nothing, if no bridge is fitted; 'moerig predict' says what one would gain. "
    "If one is, it is not working: power off and reseat it."};

/* A card without a bridge lists its links as inactive, and so does one with more links than connectors. */
static void check_nvlinks(const moe_checkup *rig, moe_findings *found)
{
    uint64_t unbridged = 0;
    int most_to_switch = 0;
    for (int index = 0; index < rig->topology.gpus; index++)
        if (rig->gpus[index].facts.nvlinks_to_switch > most_to_switch)
            most_to_switch = rig->gpus[index].facts.nvlinks_to_switch;
    for (int index = 0; index < rig->topology.gpus; index++) {
        const moe_gpu_facts *facts = &rig->gpus[index].facts;
        const bool may_be_by_design = facts->active_nvlinks > 0 &&
                                      facts->active_nvlinks % BRIDGE_NVLINKS == 0 &&
                                      facts->active_nvlinks >= most_to_switch;
        if (facts->active_nvlinks == facts->nvlinks)
            continue;
        if (facts->active_nvlinks == 0 && !is_expected_on_nvlink(rig, index))
            unbridged |= (uint64_t)1 << index;
        else
            add(found, may_be_by_design ? &SPARE_NVLINKS : &DEAD_NVLINK, index,
                "GPU %d has %d of its %d NVLinks up; %s: %s.", index, facts->active_nvlinks, facts->nvlinks,
                may_be_by_design ? "inactive" : "dead", name_bits("link", facts->inactive_nvlinks).text);
    }
    if (unbridged & (unbridged - 1))
        add(found, &NO_BRIDGE, WHOLE_RIG, "%s have NVLink but no active link, as is normal without a bridge.",
            name_bits("GPU", unbridged).text);
}

static const moe_finding_kind POWER_LIMIT = {
    MOE_NOTE, "power-limit",
    "If that is not meant, raise it with nvidia-smi -pl. Every step waits for the "
    "slowest card, so give all the same limit."};
static const moe_finding_kind HEAT = {MOE_WARNING, "heat",
                                      "Give the card more air or room, or lower its power limit with "
                                      "nvidia-smi -pl. Every step waits for the slowest card."};
static const moe_finding_kind POWER_BRAKE = {MOE_FAULT, "slowdown",
                                             "Check the power supply, and give each of the card's sockets "
                                             "a cable of its own. Then check its cooling."};

static void check_power(const moe_checkup *rig, moe_findings *found, int index)
{
    const moe_gpu_facts *facts = &rig->gpus[index].facts;
    const moe_gpu_reading *seen = moe_checkup_reading(&rig->gpus[index]);
    const uint64_t throttle = rig->gpus[index].health.throttle;
    if (facts->power_limit_watts < facts->default_power_limit_watts)
        add(found, &POWER_LIMIT, index, "GPU %d is limited to %.0f W, against a default of %.0f W.", index,
            facts->power_limit_watts, facts->default_power_limit_watts);
    if (throttle & MOE_THROTTLE_HEAT)
        add(found, &HEAT, index, "GPU %d is throttled by heat, in its core or its memory.", index);
    else if (seen->celsius >= HOT_CELSIUS)
        add(found, &HEAT, index, "GPU %d is at %.0f C, though this check hardly warms it.", index,
            seen->celsius);
    if (rig->gpus[index].health.was_slowed)
        add(found, &POWER_BRAKE, index, "GPU %d is throttled by its %s, to half speed or less.", index,
            throttle & MOE_THROTTLE_POWER_BRAKE ? "power brake" : "hardware's protection");
}

static const moe_finding_kind NO_PEER_ACCESS = {
    MOE_NOTE, "no-peer-access",
    "That is usual with GeForce drivers, and training works. 'moerig profile' "
    "measures what the path delivers."};

static void check_peer_access(const moe_checkup *rig, moe_findings *found)
{
    const int gpus = rig->topology.gpus;
    int refused = 0;
    for (int a = 0; a < gpus; a++)
        for (int b = 0; b < a; b++)
            refused += rig->peer_access[a][b] == MOE_PEER_REFUSED;
    if (refused > 0)
        add(found, &NO_PEER_ACCESS, WHOLE_RIG,
            "Peer access is refused for %d of %d pair%s of GPUs, whose traffic goes through host memory.",
            refused, gpus * (gpus - 1) / 2, gpus > 2 ? "s" : "");
}

static const moe_finding_kind NVLINK_ISLANDS = {
    MOE_NOTE, "nvlink-islands",
    "Ranks take NVLink partners first, so with --expert-ranks set to the size of such a set (2 for "
    "bridged pairs), tokens stay on NVLink. With --stages set to the number of sets, gradients do too. "
    "'moerig predict' compares the layouts."};
static const moe_finding_kind ALL_NVLINK = {MOE_NOTE, "nvlink-all",
                                            "Nothing: one group of all ranks, the default, suits this rig."};
static const moe_finding_kind UNEVEN_NVLINK = {
    MOE_NOTE, "nvlink-uneven",
    "If the bridges are alike, one has a dead link: run nvidia-smi nvlink -s, and reseat it."};
static const moe_finding_kind PCIE_ONLY = {
    MOE_NOTE, "pcie-only",
    "Pipeline stages send the least over it, and --layout auto tries them. 'moerig profile' measures the "
    "lanes, and 'moerig predict' says what more would gain."};

static void check_nvlink_layout(const moe_checkup *rig, moe_findings *found)
{
    const moe_topology *topology = &rig->topology;
    const int gpus = topology->gpus;
    int pairs = 0, unknown = 0, fewest = UINT8_MAX, most = 0;
    for (int a = 0; a < gpus; a++) {
        for (int b = 0; b < a; b++) {
            const int nvlinks = topology->nvlinks[a][b];
            unknown += topology->links[a][b] == MOE_LINK_UNKNOWN;
            pairs += nvlinks > 0;
            fewest = nvlinks > 0 && nvlinks < fewest ? nvlinks : fewest;
            most = nvlinks > most ? nvlinks : most;
        }
    }
    int islands[MOE_MAX_GPUS];
    const int count = moe_topology_sets(topology, MOE_LINK_NVLINK, MOE_LINK_NVLINK, islands);
    list joined = {""};
    for (int island = 0; island < count; island++)
        if (__builtin_popcountll(members_of(islands, gpus, island)) > 1)
            append(&joined, ", and ", name_bits("GPU", members_of(islands, gpus, island)).text);

    if (pairs == 0 && unknown == 0)
        add(found, &PCIE_ONLY, WHOLE_RIG, "No GPUs are joined by NVLink, so all traffic crosses PCIe.");
    else if (pairs == gpus * (gpus - 1) / 2)
        add(found, &ALL_NVLINK, WHOLE_RIG, "NVLink joins every pair of GPUs.");
    else if (pairs > 0)
        add(found, &NVLINK_ISLANDS, WHOLE_RIG, "NVLink joins %s; %s.", joined.text,
            count > 1 ? "all other traffic crosses PCIe" : "but not every pair directly");
    if (rig->file && count > 1 && fewest < most) /* on the rig itself, each link is checked */
        add(found, &UNEVEN_NVLINK, WHOLE_RIG, "Some pairs have %d NVLinks, but some only %d.", most, fewest);
}

static const moe_finding_kind SHARED_UPLINK = {
    MOE_NOTE, "shared-uplink",
    "Without peer access, all their traffic crosses that uplink. 'moerig profile' "
    "shows the cost, in the host copies of all cards at once."};
static const moe_finding_kind ACROSS_NODES = {
    MOE_NOTE, "across-nodes",
    "That is the slowest route on most boards. If the pairs of 'moerig profile' "
    "show it, keep each group and each stage on one node, or let --layout auto place them."};

static void check_pcie_layout(const moe_checkup *rig, moe_findings *found)
{
    const moe_topology *topology = &rig->topology;
    const int gpus = topology->gpus;
    int switches[MOE_MAX_GPUS], across = 0;
    const int count = moe_topology_sets(topology, MOE_LINK_PIX, MOE_LINK_PXB, switches);
    for (int set = 0; set < count; set++)
        if (__builtin_popcountll(members_of(switches, gpus, set)) > 1)
            add(found, &SHARED_UPLINK, WHOLE_RIG, "%s share a PCIe switch's uplink to the processor.",
                name_bits("GPU", members_of(switches, gpus, set)).text);
    for (int a = 0; a < gpus; a++)
        for (int b = 0; b < a; b++)
            across += topology->links[a][b] == MOE_LINK_SYS;
    if (across > 0)
        add(found, &ACROSS_NODES, WHOLE_RIG,
            "Traffic crosses between NUMA nodes (SYS) for %d of %d pair%s of GPUs.", across,
            gpus * (gpus - 1) / 2, gpus > 2 ? "s" : "");
}

static const moe_finding_kind SMALL_SHM = {
    MOE_WARNING, "shm-small",
    "Start the container with --ipc=host, or with twice that as --shm-size, as "
    "groups of ranks need more; on a host, clear /dev/shm or remount it larger."};
static const moe_finding_kind LOW_MEMORY = {
    MOE_WARNING, "memory-low", "Close other programs, raise the container's limit, or add memory."};

/* A connection of NCCL's through the host holds a buffer for each of its protocols, 9.2 MiB in all, and has
 * two channels. Each rank has one to every other for the exchange, and two more for the sums. A rank's
 * libraries fill a gigabyte or two. */
static void check_memory(const moe_checkup *rig, moe_findings *found)
{
    const int gpus = rig->topology.gpus;
    const double shared_bytes = gpus > 1 ? 20 * MIB * gpus * (gpus + 1) : 32 * MIB;
    const double host_bytes = gpus > 0 ? 2 * GIB * gpus : GIB / 2;
    if (rig->shared_memory_free_bytes < shared_bytes)
        add(found, &SMALL_SHM, WHOLE_RIG,
            "/dev/shm has %.0f MiB free, but ranks that talk through host memory may need %.0f MiB.",
            rig->shared_memory_free_bytes / MIB, shared_bytes / MIB);
    if (rig->free_bytes < host_bytes)
        add(found, &LOW_MEMORY, WHOLE_RIG,
            "The host has %.1f GiB of memory free, but the ranks may need %.1f GiB.", rig->free_bytes / GIB,
            host_bytes / GIB);
}

#define PEER_ADVICE                                                                                         \
    "Between GPUs, the usual cause is peer-to-peer under ACS or the IOMMU: turn both off in the firmware, " \
    "or boot with iommu=pt. "

static const moe_finding_kind EXCHANGE_HUNG = {
    MOE_FAULT, "exchange-hung", PEER_ADVICE "On a busy machine, first try a longer --timeout."};
static const moe_finding_kind EXCHANGE_WRONG = {MOE_FAULT, "exchange-wrong",
                                                "Do not train on this path. " PEER_ADVICE
                                                "Otherwise test the host's memory."};
static const moe_finding_kind EXCHANGE_FAILED = {
    MOE_FAULT, "exchange-failed",
    "Mend any other fault first. On GPUs, NCCL_DEBUG=INFO tells more, and "
    "--transport mpi trains without NCCL."};
static const moe_finding_kind HOST_PATH_WORKS = {MOE_NOTE, "host-path-works",
                                                 "Until the fault is mended, train with --path pcie-host."};
static const moe_finding_kind SHARED_GPU = {
    MOE_NOTE, "shared-gpu", "Nothing. With a second card, doctor checks the link between them."};

static void check_exchange(moe_findings *found, const moe_path_outcome *outcome)
{
    const bool is_retry = outcome->asked != MOE_PATH_AUTO;
    const char *which = is_retry ? "The exchange through host memory" : "The exchange";
    if (outcome->verdict == MOE_PATH_HUNG)
        add(found, &EXCHANGE_HUNG, WHOLE_RIG, "%s hung, and was ended: %s.", which, outcome->reason);
    else if (outcome->verdict == MOE_PATH_WRONG)
        add(found, &EXCHANGE_WRONG, WHOLE_RIG, "%s corrupted data: %s.", which, outcome->reason);
    else if (outcome->verdict == MOE_PATH_FAILED || (outcome->verdict == MOE_PATH_ABSENT && !is_retry))
        add(found, &EXCHANGE_FAILED, WHOLE_RIG, "%s failed: %s.", which, outcome->reason);
    else if (outcome->verdict == MOE_PATH_RIGHT && is_retry)
        add(found, &HOST_PATH_WORKS, WHOLE_RIG, "With peer-to-peer off, the exchange is right.");
    else if (outcome->verdict == MOE_PATH_RIGHT && outcome->routes.shares_gpu)
        add(found, &SHARED_GPU, WHOLE_RIG,
            "The exchange's ranks shared a GPU: it shows that NCCL works, but nothing about PCIe or NVLink.");
}

static const moe_finding_kind LOST_GPU = {
    MOE_FAULT, "gpu-lost",
    "Power off, and reseat the card, its riser and its power cables. Look for Xid 79 in dmesg."};

static void check_host(const moe_checkup *rig, moe_findings *found)
{
    check_driver(rig, found);
    for (int index = 0; index < rig->topology.gpus; index++) {
        if (rig->gpus[index].facts.is_lost) {
            add(found, &LOST_GPU, index, "GPU %d has fallen off the bus.", index);
            continue;
        }
        check_load(rig, found, index);
        check_pcie(rig, found, index);
        check_power(rig, found, index);
    }
    check_idle_links(rig, found);
    check_nvlinks(rig, found);
    check_peer_access(rig, found);
    check_memory(rig, found);
    for (int index = 0; index < rig->exchange_count; index++)
        check_exchange(found, &rig->exchanges[index]);
}

static const moe_finding_kind TOPOLOGY_ONLY = {MOE_NOTE, "topology-only",
                                               "Run 'moerig doctor' on the rig itself for those."};

void moe_draw_findings(const moe_checkup *rig, moe_findings *found)
{
    *found = (moe_findings){.is_complete = rig->exchange_count > 0 && !rig->why_no_cuda && !rig->why_no_nvml};
    if (!rig->file)
        check_host(rig, found);
    if (rig->topology.gpus > 1) {
        check_nvlink_layout(rig, found);
        check_pcie_layout(rig, found);
    }
    if (rig->file)
        add(found, &TOPOLOGY_ONLY, WHOLE_RIG,
            "The matrix does not show PCIe generation or width, errors, peer access, power or heat.");
    for (const moe_finding *finding = found->items; finding < found->items + found->count; finding++)
        found->is_complete &= finding->kind != &UNREPORTED && finding->kind != &NOT_LOADED;
}

/* Linked round the real command (ld --wrap), these give it GPUs that are really the CPU, and a faulty wire.
 * STAND_IN_CUDA lists the PCI buses of the GPUs, in CUDA's order: "3,1,2".
 * STAND_IN_FAULT is "corrupt" or "hang" for rank 1's transfers, or "copies" for the GPUs' copies.
 * With STAND_IN_ROUTES, pairs claim the routes that NCCL would give them, and that file gets a line for each
 * message: its group's size, its source and its destination. */
#include "runtime/exchange/state.h"
#include "runtime/exchange/transfers.h"
#include "runtime/hardware/nvml.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#pragma GCC diagnostic ignored "-Wmissing-prototypes"

moe_status __real_moe_device_open(moe_device_kind kind, int index, moe_device **device);
void __real_moe_device_close(moe_device *device);
moe_status __real_moe_device_copy(moe_device *device, moe_stream stream, void *to, const void *from,
                                  size_t bytes);
moe_status __real_moe_exchange_start(moe_exchange *exchange, const moe_all_to_all *transfer,
                                     moe_ticket *ticket);

static bool is_set(const char *name, const char *value)
{
    const char *text = getenv(name);
    return text && strcmp(text, value) == 0;
}

/* 0 past the last GPU. */
static long bus_of(int index)
{
    char *text = getenv("STAND_IN_CUDA");
    long bus = 0;
    for (int gpu = 0; text && gpu <= index; gpu++)
        bus = strtol(text + (*text == ','), &text, 10);
    return bus;
}

static void set_busy(const moe_device *device, bool is_busy)
{
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_NOLOAD);
    void (*set)(long, bool) = library ? dlsym(library, "stand_in_set_busy") : NULL;
    if (set && device && device->bus_id[0])
        set(bus_of(device->index), is_busy);
}

int __wrap_moe_gpu_count(const char **why_none)
{
    int count = 0;
    while (bus_of(count) > 0)
        count++;
    if (why_none)
        *why_none = count == 0 ? "no NVIDIA card is visible" : NULL;
    return count;
}

void __wrap_moe_gpu_bus_id(int index, char bus_id[MOE_BUS_ID_BYTES])
{
    snprintf(bus_id, MOE_BUS_ID_BYTES, "0000:%02lx:00.0", bus_of(index));
}

moe_status __wrap_moe_device_open(moe_device_kind kind, int index, moe_device **device)
{
    MOE_TRY(__real_moe_device_open(MOE_DEVICE_CPU, 0, device));
    if (kind == MOE_DEVICE_CUDA) {
        (*device)->index = index;
        __wrap_moe_gpu_bus_id(index, (*device)->bus_id);
        snprintf((*device)->id, sizeof(*device)->id, "stand-in %d", index);
    }
    return MOE_OK;
}

void __wrap_moe_device_close(moe_device *device)
{
    set_busy(device, false);
    __real_moe_device_close(device);
}

moe_status __wrap_moe_device_copy(moe_device *device, moe_stream stream, void *to, const void *from,
                                  size_t bytes)
{
    const bool is_large = bytes > 1 << 24;
    if (is_large)
        set_busy(device, true);
    MOE_TRY(__real_moe_device_copy(device, stream, to, from, bytes));
    if (is_large && is_set("STAND_IN_FAULT", "copies"))
        ((char *)to)[bytes / 2]++;
    return MOE_OK;
}

static int card_of(int index)
{
    char bus_id[MOE_BUS_ID_BYTES];
    __wrap_moe_gpu_bus_id(index, bus_id);
    return moe_nvml_find(bus_id);
}

/* The tests keep ranks in CUDA's order. */
static void act_as_nccl(moe_transport *transport, const moe_all_to_all *transfer, const char *log)
{
    const moe_world *world = transport->world;
    for (int peer = 0; !transport->is_warm && peer < world->ranks; peer++) {
        const bool is_direct = moe_nvml_peer_access(card_of(world->rank), card_of(peer)) == MOE_PEER_ALLOWED;
        if (peer != world->rank)
            transport->routes_to[peer] = is_direct ? MOE_ROUTE_P2P : MOE_ROUTE_PCIE_HOST;
    }
    FILE *file = transport->is_warm ? fopen(log, "a") : NULL;
    for (int index = 0; file && index < transfer->send_count; index++)
        if (transfer->sends[index].bytes > 0)
            fprintf(file, "%d %d %d\n", world->mesh.expert_ranks, world->rank,
                    moe_team_rank(world, MOE_TEAM_GROUP, transfer->sends[index].member));
    if (file)
        fclose(file);
}

moe_status __wrap_moe_exchange_start(moe_exchange *exchange, const moe_all_to_all *transfer,
                                     moe_ticket *ticket)
{
    const bool is_struck =
        is_set("OMPI_COMM_WORLD_RANK", "1") && strcmp(transfer->label.name, "warm-up") != 0;
    while (is_struck && is_set("STAND_IN_FAULT", "hang"))
        pause();
    const char *log = getenv("STAND_IN_ROUTES");
    if (log)
        act_as_nccl(&exchange->queue.transport, transfer, log);
    MOE_TRY(__real_moe_exchange_start(exchange, transfer, ticket));
    if (is_struck && is_set("STAND_IN_FAULT", "corrupt"))
        MOE_TRY(moe_exchange_finish(exchange, *ticket));
    for (int index = 0; is_struck && is_set("STAND_IN_FAULT", "corrupt") && index < transfer->receive_count;
         index++)
        if (transfer->receives[index].bytes > 0)
            ((char *)transfer->receives[index].data)[transfer->receives[index].bytes - 1] ^= 1;
    return MOE_OK;
}

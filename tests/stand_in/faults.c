/* Linked round the real command (ld --wrap), these make one rank fail at a chosen moment, on the real device
 * and transport. FAULT is "KIND RANK WHERE", where WHERE begins a position's name: "kill 1 step 3, combine".
 * A RANK of * is every rank.
 *
 *   kill, crash, stop, hang   before the rank starts a transfer of tokens, or one between stages
 *   no-memory                 there, it writes a long text into memory, and the host gives it no more
 *   no-json                   json-c has no memory for a whole number
 *   hang-gpu                  there, or after a micro-batch: the device does no more work, and gives no error
 *   hang-driver               likewise, and the rank makes a call that blocks until the device is done
 *   slow-gpu                  from then on, the CPU's stand-in for a GPU takes SLOW_SECONDS a micro-batch
 *   flip                      one bit of what the rank receives in a transfer, from its highest peer
 *   flip-host                 one bit of a message that the rank sends through the host's memory
 *   nan, infinite-loss        in the rank's gradients or loss, after a micro-batch; WHERE is only "step N,"
 *
 * It strikes once in a process; or, if FAULT_ONCE names a file, once among all that can create it.
 * The file that FAULT_STRUCK names is created as it first strikes.
 *
 * With FAULT_HASTE, each rank that comes to the fault's position divides its wait by that. So a test can have
 * a short timeout for the fault, and a long one before it, which a busy machine does not trip. */
#include "experiments/model/model.h"
#include "experiments/support/json.h"
#include "experiments/support/memory.h"
#include "runtime/exchange/backends.h"
#include "runtime/ranks/messages.h"

#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#pragma GCC diagnostic ignored "-Wmissing-prototypes"

const moe_transport_ops *__real_moe_find_transport(moe_transport_kind kind, moe_device_kind device);
moe_status __real_moe_exchange_start(moe_exchange *exchange, const moe_all_to_all *transfer,
                                     moe_ticket *ticket);
moe_status __real_moe_exchange_start_between_stages(moe_exchange *exchange, moe_channel channel,
                                                    moe_label label, void *data, size_t bytes,
                                                    moe_ticket *ticket);
moe_status __real_moe_model_run(moe_model *model, moe_operation operation, const moe_micro_batch *training);
int __real_MPI_Isend(const void *data, int count, MPI_Datatype type, int rank, int tag, MPI_Comm communicator,
                     MPI_Request *request);
json_object *__real_json_object_new_int64(int64_t value);

/* Absent from a build without CUDA. */
int cudaLaunchHostFunc(void *stream, void (*run)(void *), void *argument) __attribute__((weak));

static const double SLOW_SECONDS = 0.1;

static const moe_transport_ops *real_transport;
static moe_device *own_device;
static _Atomic double busy_until; /* when the stand-in for a GPU will have done what is queued */
static moe_world *world;          /* once an exchange is open */

static bool strikes(const char *kind, moe_position position)
{
    static bool has_come;
    const char *fault = getenv("FAULT"), *once = getenv("FAULT_ONCE"), *struck = getenv("FAULT_STRUCK"),
               *haste = getenv("FAULT_HASTE");
    char its_kind[32], rank[8], where[128];
    if (has_come || !fault || sscanf(fault, "%31s %7s %127[^\n]", its_kind, rank, where) != 3 ||
        strcmp(its_kind, kind) != 0 || strncmp(moe_name_position(&position).text, where, strlen(where)) != 0)
        return false;
    has_come = true;
    const bool is_own = *rank == '*' || strtol(rank, NULL, 10) == world->rank;
    if (once && !(is_own && close(open(once, O_CREAT | O_EXCL | O_WRONLY, 0666)) == 0))
        return false;
    if (haste)
        world->timeout.waiting_seconds /= strtod(haste, NULL);
    if (is_own && struck)
        close(open(struck, O_CREAT | O_WRONLY, 0666));
    return is_own;
}

static moe_position position_of(moe_label label)
{
    return moe_position_at(world->step, label.name, label.layer);
}

static void never_return(void *unused)
{
    (void)unused;
    for (;;)
        pause();
}

/* The CPU's events are readings of the clock. */
static moe_status set_late_event(moe_event *event, void *stream)
{
    (void)stream;
    *(double *)event = fmax(moe_seconds(), busy_until);
    return MOE_OK;
}

static moe_status test_late_event(moe_event *event, bool *reached)
{
    *reached = moe_seconds() >= *(double *)event;
    return MOE_OK;
}

static void free_when_idle(void *memory)
{
    while (moe_seconds() < busy_until)
        usleep(1000);
    free(memory);
}

/* Makes the CPU seem a GPU that has been given `seconds` more of work. */
static void keep_busy(double seconds)
{
    static moe_device_ops late;
    busy_until = fmax(moe_seconds(), busy_until) + seconds;
    if (own_device->ops == &late)
        return;
    late = moe_cpu_device;
    late.set_event = set_late_event;
    late.test_event = test_late_event;
    late.free = late.free_host = free_when_idle;
    atomic_thread_fence(memory_order_release); /* other threads use the device too */
    own_device->ops = &late;
}

static moe_status maybe_hang_device(moe_position position)
{
    const bool blocks = strikes("hang-driver", position);
    if (!blocks && !strikes("hang-gpu", position))
        return MOE_OK;
    void *memory = NULL;
    MOE_TRY(moe_device_allocate(own_device, 1 << 26, &memory));
    if (own_device->kind == MOE_DEVICE_CPU)
        keep_busy(INFINITY);
    else if (!cudaLaunchHostFunc ||
             cudaLaunchHostFunc(own_device->streams[MOE_STREAM_COMPUTE], never_return, NULL))
        return MOE_FAIL("cannot make the GPU hang");
    if (blocks)
        moe_device_free(own_device, memory);
    return MOE_OK;
}

/* A copy between a GPU and ordinary host memory returns only when it is done with that memory. */
static moe_status flip_bit(moe_device *device, moe_channel channel, void *data)
{
    char byte = 0;
    MOE_TRY(moe_device_copy(device, moe_channel_stream(channel), &byte, data, 1));
    byte ^= 1;
    return moe_device_copy(device, moe_channel_stream(channel), data, &byte, 1);
}

static moe_status faulty_all_to_all(moe_transport *transport, moe_team team, const moe_all_to_all *transfer)
{
    MOE_TRY(real_transport->all_to_all(transport, team, transfer));
    const moe_message *last = NULL;
    for (int i = 0; i < transfer->receive_count; i++)
        if (transfer->receives[i].bytes > 0 && (!last || transfer->receives[i].member >= last->member))
            last = &transfer->receives[i];
    if (!last || !strikes("flip", position_of(transfer->label)))
        return MOE_OK;
    return flip_bit(transport->device, MOE_CHANNEL_TEAMS, (char *)last->data + last->bytes / 2);
}

/* Only under --verify-exchange is the rank's position still this transfer's. */
static moe_status faulty_between_stages(moe_transport *transport, moe_channel channel, void *data,
                                        size_t bytes)
{
    MOE_TRY(real_transport->between_stages(transport, channel, data, bytes));
    if (moe_channel_sends(channel) || !strikes("flip", *world->position))
        return MOE_OK;
    return flip_bit(transport->device, channel, (char *)data + bytes / 2);
}

static moe_status faulty_open(moe_transport *transport)
{
    world = transport->world;
    own_device = transport->device;
    return real_transport->open(transport);
}

const moe_transport_ops *__wrap_moe_find_transport(moe_transport_kind kind, moe_device_kind device)
{
    static moe_transport_ops faulty;
    real_transport = __real_moe_find_transport(kind, device);
    if (!real_transport)
        return NULL;
    faulty = *real_transport;
    faulty.open = faulty_open;
    faulty.all_to_all = faulty_all_to_all;
    faulty.between_stages = faulty_between_stages;
    return &faulty;
}

static void write_without_memory(void)
{
    moe_written written;
    FILE *stream = moe_open_memory(&written);
    setrlimit(RLIMIT_DATA, &(struct rlimit){1, 1});
    fprintf(stream, "%*s", 1 << 27, "");
    fclose(stream);
    free(written.text);
}

json_object *__wrap_json_object_new_int64(int64_t value)
{
    return world && strikes("no-json", *world->position) ? NULL : __real_json_object_new_int64(value);
}

static moe_status maybe_fail_before(moe_label label)
{
    const moe_position position = position_of(label);
    if (strikes("kill", position))
        raise(SIGKILL);
    if (strikes("crash", position) && setrlimit(RLIMIT_CORE, &(struct rlimit){0}) == 0)
        raise(SIGSEGV);
    if (strikes("stop", position))
        raise(SIGSTOP);
    if (strikes("no-memory", position))
        write_without_memory();
    if (strikes("hang", position))
        never_return(NULL);
    return maybe_hang_device(position);
}

moe_status __wrap_moe_exchange_start(moe_exchange *exchange, const moe_all_to_all *transfer,
                                     moe_ticket *ticket)
{
    MOE_TRY(maybe_fail_before(transfer->label));
    return __real_moe_exchange_start(exchange, transfer, ticket);
}

moe_status __wrap_moe_exchange_start_between_stages(moe_exchange *exchange, moe_channel channel,
                                                    moe_label label, void *data, size_t bytes,
                                                    moe_ticket *ticket)
{
    MOE_TRY(maybe_fail_before(label));
    return __real_moe_exchange_start_between_stages(exchange, channel, label, data, bytes, ticket);
}

moe_status __wrap_moe_model_run(moe_model *model, moe_operation operation, const moe_micro_batch *training)
{
    static const float not_a_number = NAN, infinity = INFINITY;
    static bool is_slow;
    moe_device *device = own_device = moe_model_rank(model)->device;
    const moe_parameters *parameters = moe_model_parameters(model);
    world = moe_model_rank(model)->world;
    MOE_TRY(__real_moe_model_run(model, operation, training));
    if (operation.kind != MOE_OP_END_BACKWARD)
        return MOE_OK;
    MOE_TRY(maybe_hang_device(*world->position));
    is_slow = is_slow || strikes("slow-gpu", *world->position);
    if (is_slow)
        keep_busy(SLOW_SECONDS);
    float *gradient = parameters->tensors->gradient;
    if (strikes("nan", *world->position))
        return moe_device_copy(device, MOE_STREAM_COMPUTE, gradient, &not_a_number, sizeof(float));
    if (strikes("infinite-loss", *world->position))
        return moe_device_copy(device, MOE_STREAM_COMPUTE, training->loss_sum, &infinity, sizeof(float));
    return MOE_OK;
}

int __wrap_MPI_Isend(const void *data, int count, MPI_Datatype type, int rank, int tag, MPI_Comm communicator,
                     MPI_Request *request)
{
    static char damaged[4096];
    const bool is_open = world && (tag == MOE_TOPIC_GATHER || tag == MOE_TOPIC_PAIR);
    if (is_open && count > 0 && count <= (int)sizeof damaged && strikes("flip-host", *world->position)) {
        data = memcpy(damaged, data, count);
        damaged[count / 2] ^= 1;
    }
    return __real_MPI_Isend(data, count, type, rank, tag, communicator, request);
}

/* The device, the timeline and the exchange in one process. test_ranks.py has them on several. */
#include "runtime/device/host.h"
#include "runtime/exchange/backends.h"
#include "tests/expect.h"
#include "tests/runtime/rig.h"

#include <string.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>

static test_rig rig;

static moe_status open_rig(void)
{
    MOE_TRY(moe_world_open(120, &rig.world));
    MOE_TRY(rig_open_device(0, &rig.device));
    return moe_timeline_create(rig.world, rig.device, &rig.timeline);
}

static void assert_between(double value, double low, double high)
{
    if (!(value >= low && value <= high))
        fail_msg("%.6f is not between %.6f and %.6f", value, low, high);
}

static void a_message_can_wrap_the_last_one(void **state)
{
    (void)state;
    assert_int_equal(MOE_REFUSE("top-k is %d", 5), MOE_BAD_INPUT);
    assert_int_equal(MOE_FAIL("run.ini:7: %s", moe_error_message()), MOE_FAILED);
    assert_string_equal(moe_error_message(), "run.ini:7: top-k is 5");
}

static void memory_is_aligned_and_counted(void **state)
{
    (void)state;
    moe_device *device = rig.device;
    void *first = NULL, *second = NULL, *impossible = NULL;
    EXPECT_OK(moe_device_allocate(device, 1000, &first));
    EXPECT_OK(moe_device_allocate(device, 30, &second));
    assert_int_equal(((uintptr_t)first | (uintptr_t)second) % 256, 0);
    moe_device_free(device, first);
    assert_int_equal(device->allocated_bytes, 30);
#ifndef __SANITIZE_ADDRESS__ /* which ends the process instead */
    assert_int_equal(moe_device_allocate(device, (size_t)1 << 60, &impossible), MOE_FAILED);
#endif
    moe_device_free(device, second);
    moe_device_free(device, impossible);
    assert_int_equal(device->allocated_bytes, 0);
    assert_int_equal(device->peak_bytes, 1030);
}

static void a_held_stream_sees_the_other_streams_work(void **state)
{
    (void)state;
    enum { BYTES = 1 << 24 };
    moe_device *device = rig.device;
    char *memory = NULL, *host = NULL;
    moe_event *filled = NULL;
    EXPECT_OK(moe_device_allocate(device, BYTES, (void **)&memory));
    EXPECT_OK(moe_device_allocate_host(device, 2, (void **)&host));
    EXPECT_OK(moe_event_create(device, &filled));
    for (int value = 1; value <= 20; value++)
        EXPECT_OK(moe_device_fill(device, memory, value, value < 20 ? BYTES : BYTES - 1));
    EXPECT_OK(moe_event_set(device, filled, MOE_STREAM_COMPUTE));
    EXPECT_OK(moe_event_hold(device, filled, MOE_STREAM_EXCHANGE));
    EXPECT_OK(moe_device_copy(device, MOE_STREAM_EXCHANGE, host, memory + BYTES - 2, 2));
    EXPECT_OK(moe_device_finish(device));
    assert_memory_equal(host, ((char[]){20, 19}), 2);
    moe_event_destroy(device, filled);
    moe_device_free_host(device, host);
    moe_device_free(device, memory);
}

/* The second reading comes after a GPU has renewed its anchor, and so looks back from it. */
static void an_event_lies_between_the_hosts_readings_around_it(void **state)
{
    (void)state;
    moe_event *event = NULL;
    EXPECT_OK(moe_event_create(rig.device, &event));
    const double before = moe_seconds();
    EXPECT_OK(moe_event_set(rig.device, event, MOE_STREAM_COMPUTE));
    EXPECT_OK(moe_event_wait(rig.device, event));
    const double after = moe_seconds();
    const double slack = rig.device->kind == MOE_DEVICE_CPU ? 0 : 0.1; /* a lost anchor is 0.6 s out */
    for (int reading = 0; reading < 2; reading++) {
        double seconds = 0;
        moe_nap(rig.device->kind == MOE_DEVICE_CPU ? 0 : 0.6 * reading);
        EXPECT_OK(moe_event_seconds(rig.device, event, &seconds));
        assert_between(seconds, before - slack, after + slack);
    }
    moe_event_destroy(rig.device, event);
}

static void free_memory_heeds_the_machine_and_the_ulimit(void **state)
{
    (void)state;
    struct sysinfo machine;
    struct rlimit old;
    size_t bytes = 0, limited_bytes = 0;
    assert_int_equal(sysinfo(&machine) | getrlimit(RLIMIT_DATA, &old), 0);
    EXPECT_OK(moe_host_free_bytes(&bytes));
    assert_between((double)bytes, 1e8, (double)machine.totalram * machine.mem_unit);
#ifndef __SANITIZE_ADDRESS__ /* which cannot live within a limit */
    assert_int_equal(setrlimit(RLIMIT_DATA, &(struct rlimit){90000000, old.rlim_max}), 0);
    const moe_status status = moe_host_free_bytes(&limited_bytes);
    setrlimit(RLIMIT_DATA, &old);
    EXPECT_OK(status);
#endif
    assert_between((double)limited_bytes, 0, 9e7);
}

static void spend(moe_timeline *timeline, int part, double seconds)
{
    EXPECT_OK(moe_timeline_enter(timeline, part));
    rig_stream_seconds[MOE_STREAM_COMPUTE] += seconds;
}

static void a_page_gives_each_part_its_time(void **state)
{
    (void)state;
    moe_device *device = NULL;
    moe_timeline *timeline = NULL;
    EXPECT_OK(moe_device_open(MOE_DEVICE_CPU, 0, &device));
    rig_script_clocks(device);
    EXPECT_OK(moe_timeline_create(rig.world, device, &timeline));
    spend(timeline, 5, 1000); /* outside a page */
    EXPECT_OK(moe_timeline_open_page(timeline, true));
    spend(timeline, 2, 20);
    spend(timeline, 1, 60);
    spend(timeline, 2, 20);
    for (int i = 0; i < 100; i++)
        spend(timeline, 3 + i % 2, 1 + i % 2);
    EXPECT_OK(moe_timeline_close_page(timeline));
    EXPECT_OK(moe_timeline_open_page(timeline, false));
    spend(timeline, 1, 10);
    EXPECT_OK(moe_timeline_close_page(timeline));
    assert_int_equal(moe_timeline_open_page(timeline, true), MOE_FAILED);

    moe_page first, second;
    EXPECT_OK(moe_timeline_read_page(timeline, &first));
    EXPECT_OK(moe_timeline_read_page(timeline, &second));
    const double expected[MOE_TIMELINE_PARTS] = {0, 60, 40, 50, 100};
    assert_memory_equal(first.part_seconds, expected, sizeof expected);
    assert_true(first.end - first.start == 250 && first.exposed_seconds == 0);
    assert_true(second.end - second.start == 10 && second.part_seconds[1] == 0 && second.transfer_count == 0);
    assert_int_equal(moe_timeline_read_page(timeline, &first), MOE_FAILED);
    moe_timeline_destroy(timeline);
    moe_device_close(device);
}

static void a_timeout_leaves_time_for_ending_the_run(void **state)
{
    (void)state;
    const moe_timeout usual = moe_split_timeout(300), brief = moe_split_timeout(8);
    assert_true(usual.waiting_seconds == 290 && usual.ending_seconds == 10);
    assert_true(brief.waiting_seconds == 4 && brief.ending_seconds == 4);
}

static void a_suspension_does_not_count_as_waiting(void **state)
{
    (void)state;
    double idle_seconds = 0, polled = moe_seconds() - 3600;
    moe_count_idle_time(&idle_seconds, &polled);
    assert_true(idle_seconds == 0.1);
}

static void one_rank_still_names_its_transport(void **state)
{
    (void)state;
    moe_exchange *exchange = NULL;
    EXPECT_OK(moe_exchange_open(rig.world, rig.device, rig.timeline, MOE_TRANSPORT_AUTO, &exchange));
    assert_string_equal(moe_exchange_transport_name(exchange),
                        rig.device->kind == MOE_DEVICE_CPU ? "mpi" : "nccl");

    moe_ticket ticket = 0;
    const moe_all_to_all to_itself = {{"combine", 0, 2}, .sends = &(moe_message){0}, .send_count = 1};
    assert_int_equal(moe_exchange_start(exchange, &to_itself, &ticket), MOE_FAILED);
    assert_non_null(strstr(moe_error_message(), "combine of layer 2"));
    moe_exchange_close(exchange);
}

static moe_status never_reach(moe_event *event, bool *reached)
{
    (void)event;
    *reached = false;
    return MOE_OK;
}

static void refuse_to_free(void *memory)
{
    fail_msg("freeing %p would wait for ever", memory);
}

/* With no watchdog, as in a program that uses the library. */
static void a_wait_for_a_hung_device_times_out(void **state)
{
    (void)state;
    test_rig own = {0};
    EXPECT_OK(moe_world_open(0.4, &own.world));
    EXPECT_OK(moe_device_open(MOE_DEVICE_CPU, 0, &own.device));
    EXPECT_OK(moe_exchange_open(own.world, own.device, NULL, MOE_TRANSPORT_AUTO, &own.exchange));
    EXPECT_OK(moe_device_allocate(own.device, 1, (void **)&own.memory));
    moe_device_ops hung = moe_cpu_device;
    hung.test_event = never_reach;
    hung.free = refuse_to_free;
    own.device->ops = &hung;

    assert_int_equal(moe_device_finish(own.device), MOE_FAILED);
    assert_non_null(strstr(moe_error_message(), "rank 0 timed out after 0.2 s of waiting for its own GPU;"));
    moe_exchange_close(own.exchange);
    moe_device_close(own.device);
    moe_world_close(own.world);
    moe_cpu_device.free(own.memory);
}

static void impossible_requests_are_refused_with_the_fix(void **state)
{
    (void)state;
    moe_device *cpu = NULL, *gpu = NULL;
    moe_exchange *exchange = NULL;
    EXPECT_OK(moe_device_open(MOE_DEVICE_CPU, 0, &cpu));
    assert_int_equal(moe_exchange_open(rig.world, cpu, rig.timeline, MOE_TRANSPORT_NCCL, &exchange),
                     MOE_BAD_INPUT);
    assert_non_null(strstr(moe_error_message(), "--transport mpi"));
    moe_device_close(cpu);

    assert_int_equal(moe_device_open(MOE_DEVICE_CUDA, 999, &gpu), MOE_BAD_INPUT);
    assert_non_null(strstr(moe_error_message(), "there is no GPU"));
    const moe_mesh pairs = moe_mesh_in_order(1, 1, 2);
    assert_int_equal(moe_world_arrange(rig.world, &pairs), MOE_BAD_INPUT);
    assert_non_null(strstr(moe_error_message(), "--expert-ranks"));
}

static void versions_are_known_without_a_launcher(void **state)
{
    (void)state;
    const moe_versions versions = moe_library_versions();
    assert_non_null(strstr(versions.mpi, "MPI"));
    if (rig.device->kind == MOE_DEVICE_CUDA)
        assert_true(versions.nccl[0] == '2' && versions.cuda.toolkit[0] == '1' &&
                    versions.cuda.driver[0] == '1');
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_message_can_wrap_the_last_one),
        cmocka_unit_test(memory_is_aligned_and_counted),
        cmocka_unit_test(a_held_stream_sees_the_other_streams_work),
        cmocka_unit_test(an_event_lies_between_the_hosts_readings_around_it),
        cmocka_unit_test(free_memory_heeds_the_machine_and_the_ulimit),
        cmocka_unit_test(a_page_gives_each_part_its_time),
        cmocka_unit_test(a_timeout_leaves_time_for_ending_the_run),
        cmocka_unit_test(a_suspension_does_not_count_as_waiting),
        cmocka_unit_test(one_rank_still_names_its_transport),
        cmocka_unit_test(a_wait_for_a_hung_device_times_out),
        cmocka_unit_test(impossible_requests_are_refused_with_the_fix),
        cmocka_unit_test(versions_are_known_without_a_launcher),
    };
    int failures = 1;
    if (open_rig() == MOE_OK)
        failures = cmocka_run_group_tests(tests, NULL, NULL);
    else
        print_error("%s\n", moe_error_message());
    moe_timeline_destroy(rig.timeline);
    moe_device_close(rig.device);
    moe_world_close(rig.world);
    return failures;
}

/* Who runs the transfers, and in what order. A transfer that never runs ends the program by SIGALRM. */
#include "runtime/exchange/progress_thread.h"
#include "tests/expect.h"

#include <stdatomic.h>
#include <unistd.h>

enum { PATIENCE_SECONDS = 120 };

static moe_device *device;
static moe_progress_thread *progress;
static _Atomic int64_t ended, slow_ticket, failing_ticket;
static atomic_bool is_out_of_order;

static moe_status note_transfer(void *context, int64_t ticket)
{
    (void)context;
    if (ticket == slow_ticket)
        moe_nap(0.02);
    if (ticket != ended + 1)
        is_out_of_order = true;
    ended = ticket;
    return ticket == failing_ticket ? MOE_FAIL("the link is down") : MOE_OK;
}

static int set_up(void **has_thread)
{
    ended = slow_ticket = failing_ticket = 0;
    return moe_device_open(MOE_DEVICE_CPU, 0, &device) != MOE_OK ||
           moe_progress_thread_create(device, *(bool *)*has_thread, note_transfer, NULL, &progress) != MOE_OK;
}

static int tear_down(void **state)
{
    (void)state;
    moe_progress_thread_destroy(progress);
    moe_device_close(device);
    return is_out_of_order;
}

static moe_status wait_for(int64_t ticket)
{
    bool has_waited = false;
    return moe_progress_thread_wait(progress, ticket, &has_waited);
}

static void stay_away_until_it_has_run(int64_t ticket)
{
    while (ended < ticket)
        moe_nap(1e-3);
}

static void a_transfer_runs_unawaited_after_any_number_that_were_awaited(void **state)
{
    (void)state;
    int64_t ticket = 0;
    for (int awaited = 0; awaited < 10000; awaited = 3 * awaited + 1) {
        for (int i = 0; i < awaited; i++) {
            EXPECT_OK(moe_progress_thread_post(progress, ++ticket, false));
            EXPECT_OK(wait_for(ticket));
            assert_int_equal(ended, ticket);
        }
        EXPECT_OK(moe_progress_thread_post(progress, ++ticket, false));
        stay_away_until_it_has_run(ticket);
    }
}

static void a_transfer_runs_unawaited_behind_one_that_outlasts_the_alarm(void **state)
{
    (void)state;
    slow_ticket = 1;
    EXPECT_OK(moe_progress_thread_post(progress, 1, false));
    EXPECT_OK(moe_progress_thread_post(progress, 2, false));
    EXPECT_OK(wait_for(1));
    stay_away_until_it_has_run(2);
}

static void without_a_thread_a_wait_runs_what_it_needs_and_a_failure_stops_the_rest(void **state)
{
    (void)state;
    failing_ticket = 3;
    EXPECT_OK(moe_progress_thread_post(progress, 4, false));
    assert_int_equal(ended, 0);
    EXPECT_OK(wait_for(2));
    assert_int_equal(ended, 2);
    assert_int_equal(wait_for(4), MOE_FAILED);
    assert_int_equal(moe_progress_thread_post(progress, 5, false), MOE_FAILED);
    assert_string_equal(moe_error_message(), "the link is down");
    assert_int_equal(ended, 3);
}

#define TEST(name, has_thread) \
    cmocka_unit_test_prestate_setup_teardown(name, set_up, tear_down, &(bool){has_thread})

int main(void)
{
    alarm(PATIENCE_SECONDS);
    const struct CMUnitTest tests[] = {
        TEST(a_transfer_runs_unawaited_after_any_number_that_were_awaited, true),
        TEST(a_transfer_runs_unawaited_behind_one_that_outlasts_the_alarm, true),
        TEST(without_a_thread_a_wait_runs_what_it_needs_and_a_failure_stops_the_rest, false),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

#include "tests/expect.h"
#include "tests/speed/links/ports.h"

#include <stdlib.h>

static const double MB = 1e6, LATENCY = 0.01, MOMENT = 1e-6;

/* A megabyte takes a second. */
static int open_ports(void **state)
{
    *state = calloc(1, sizeof(slow_ports));
    ports_open(*state, MB, LATENCY);
    return 0;
}

static int close_ports(void **state)
{
    free(*state);
    return 0;
}

static void post_both(slow_ports *ports, port_lane lane, double bytes, double now)
{
    ports_receive(ports, lane, now);
    ports_send(ports, lane, bytes, now);
}

static void expect_leaving(slow_ports *ports, port_lane lane, int64_t message, double seconds)
{
    assert_false(ports_has_left(ports, lane, message, seconds - MOMENT));
    assert_true(ports_has_left(ports, lane, message, seconds + MOMENT));
}

static void an_idle_port_saves_nothing_up(void **state)
{
    const port_lane lane = {0, 1, 0};
    post_both(*state, lane, MB, 0);
    post_both(*state, lane, MB, 100);
    expect_leaving(*state, lane, 1, 101);
    assert_false(ports_has_arrived(*state, lane, 1, 101 + LATENCY - MOMENT));
    assert_true(ports_has_arrived(*state, lane, 1, 101 + LATENCY + MOMENT));
}

static void peers_and_topics_share_a_port_but_directions_do_not(void **state)
{
    const port_lane out[] = {{0, 1, 0}, {0, 1, 1}, {0, 2, 0}}, in[] = {{1, 0, 0}, {3, 0, 0}};
    for (int i = 0; i < 3; i++)
        post_both(*state, out[i], (i + 1) * MB, 0);
    post_both(*state, in[0], MB, 0);
    post_both(*state, in[1], 3 * MB, 0.5);
    expect_leaving(*state, in[0], 0, 1.5);
    expect_leaving(*state, out[0], 0, 3);
    expect_leaving(*state, in[1], 0, 4);
    expect_leaving(*state, out[1], 0, 5);
    expect_leaving(*state, out[2], 0, 6);
}

static void only_a_small_message_leaves_before_its_receive(void **state)
{
    const port_lane lane = {0, 1, 0};
    ports_send(*state, lane, 1000, 0);
    ports_send(*state, lane, MB, 0);
    expect_leaving(*state, lane, 0, 0.001);
    ports_receive(*state, lane, 5);
    ports_receive(*state, lane, 7);
    expect_leaving(*state, lane, 1, 8);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(an_idle_port_saves_nothing_up, open_ports, close_ports),
        cmocka_unit_test_setup_teardown(peers_and_topics_share_a_port_but_directions_do_not, open_ports,
                                        close_ports),
        cmocka_unit_test_setup_teardown(only_a_small_message_leaves_before_its_receive, open_ports,
                                        close_ports),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

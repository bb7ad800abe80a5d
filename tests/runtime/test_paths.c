/* The lines of NCCL's log are in the formats that its library holds, from 2.18 to 2.28. */
#include "runtime/exchange/route_log.h"
#include "runtime/hardware/topology.h"
#include "tests/expect.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define INFO "rig:4021:4057 [1] NCCL INFO "

static void lines_that_tell_of_a_connection_give_its_ranks_and_route(void **state)
{
    (void)state;
    const struct {
        const char *line;
        moe_nccl_connection told;
    } cases[] = {
        {INFO "Channel 00/0 : 1[1] -> 0[0] via P2P/CUMEM/read\n", {1, 0, 0, MOE_ROUTE_P2P}},
        {INFO "Channel 03/1 : 12[b3000] -> 7[1a000] via P2P/IPC", {12, 7, 3, MOE_ROUTE_P2P}},
        {INFO "Channel 00/0 : 0[0] -> 1[1] via P2P/direct pointer", {0, 1, 0, MOE_ROUTE_P2P}},
        {INFO "Channel 08/1 : 0[0] -> 5[5] via P2P/indirect/4[4]", {0, 5, 8, MOE_ROUTE_NVLINK}},
        {INFO "Channel 01 : 2[2] -> 3[3] via SHM/direct/direct", {2, 3, 1, MOE_ROUTE_PCIE_HOST}},
        {INFO "Channel 00/1 : 1[0] -> 0[0] [send] via NET/Socket/0/Shared", {1, 0, 0, MOE_ROUTE_SOCKETS}},
        {INFO "Channel 07/0 : 0[0] -> 2[0] [receive] via NET/IB/3/GDRDMA", {0, 2, 7, MOE_ROUTE_NETWORK}},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        moe_nccl_connection told;
        assert_true(moe_read_nccl_route(cases[i].line, &told));
        assert_memory_equal(&told, &cases[i].told, sizeof told);
    }
}

static void other_lines_give_nothing(void **state)
{
    (void)state;
    const char *const lines[] = {
        "",
        INFO "Channel 00/02 : 0 1",
        INFO "GPU 0 / HCA 2 connected via C2C link",
        INFO "CollNet 00/0 : 1 [send] via COLLNET/SHARP/0",
        INFO "Channel 00/0 : 1[1] -> 0[",
        INFO "Channel 00/0 : 1[1] -> 64[0] via P2P/IPC",
    };
    for (size_t i = 0; i < sizeof lines / sizeof *lines; i++)
        assert_false(moe_read_nccl_route(lines[i], &(moe_nccl_connection){0}));
}

/* Four ranks, in the pairs (0, 1) and (2, 3). */
static moe_routes paired(moe_route_kind within, moe_route_kind across)
{
    moe_routes routes = {.ranks = 4};
    for (int a = 0; a < 4; a++)
        for (int b = 0; b < 4; b++)
            routes.between[a][b] = a == b ? MOE_ROUTE_UNKNOWN : a / 2 == b / 2 ? within : across;
    return routes;
}

static void a_path_is_judged_by_the_routes_taken(void **state)
{
    (void)state;
    const moe_routes geforce = paired(MOE_ROUTE_PCIE_HOST, MOE_ROUTE_PCIE_HOST);
    EXPECT_OK(moe_path_check_taken(MOE_PATH_PCIE_HOST, &geforce));
    EXPECT_REFUSAL(moe_path_check_taken(MOE_PATH_PCIE_P2P, &geforce), "NCCL took pcie-host instead");
    EXPECT_REFUSAL(moe_path_check_taken(MOE_PATH_NVLINK, &geforce), "no working NVLink");
    assert_false(moe_path_is_mixed(MOE_PATH_PCIE_HOST, &geforce));

    const moe_routes bridged = paired(MOE_ROUTE_NVLINK, MOE_ROUTE_PCIE_HOST);
    EXPECT_OK(moe_path_check_taken(MOE_PATH_NVLINK, &bridged));
    assert_true(moe_path_is_mixed(MOE_PATH_NVLINK, &bridged));
    assert_string_equal(moe_name_routes(&bridged).text, "nvlink+pcie-host");

    const moe_routes silent = {.ranks = 4};
    EXPECT_REFUSAL(moe_path_check_taken(MOE_PATH_SOCKETS, &silent), "does not say");
    assert_string_equal(moe_name_routes(&silent).text, "unknown");
}

static void ranks_on_one_gpu_have_no_pcie_or_nvlink_path(void **state)
{
    (void)state;
    moe_routes routes = paired(MOE_ROUTE_SOCKETS, MOE_ROUTE_SOCKETS);
    routes.shares_gpu = true;
    assert_string_equal(moe_name_routes(&routes).text, "sockets (shared GPU)");
    EXPECT_OK(moe_path_check_possible(MOE_PATH_SOCKETS, 4, 3));
    for (moe_path path = MOE_PATH_NVLINK; path <= MOE_PATH_PCIE_HOST; path++) {
        EXPECT_OK(moe_path_check_possible(path, 4, 4));
        EXPECT_REFUSAL(moe_path_check_possible(path, 4, 3), "4 ranks share 3 GPUs");
        EXPECT_REFUSAL(moe_path_check_taken(path, &routes), "ranks on one GPU");
    }
}

static void peer_to_peer_is_named_for_the_link_beneath_it(void **state)
{
    (void)state;
    uint8_t links[MOE_MAX_RANKS][MOE_MAX_RANKS] = {{0}};
    unsetenv("NCCL_P2P_LEVEL");
    moe_routes routes = paired(MOE_ROUTE_P2P, MOE_ROUTE_P2P);
    moe_routes_settle_p2p(&routes, (uint8_t *)links);
    assert_string_equal(moe_name_routes(&routes).text, "peer-to-peer");
    EXPECT_REFUSAL(moe_path_check_taken(MOE_PATH_PCIE_P2P, &routes), "NVML cannot say");

    for (int a = 0; a < 4; a++)
        for (int b = 0; b < 4; b++)
            links[a][b] = a / 2 == b / 2 ? MOE_LINK_NVLINK : MOE_LINK_PHB;
    moe_routes_settle_p2p(&routes, (uint8_t *)links);
    const moe_routes expected = paired(MOE_ROUTE_NVLINK, MOE_ROUTE_PCIE_P2P);
    assert_memory_equal(routes.between, expected.between, sizeof routes.between);

    routes = paired(MOE_ROUTE_PCIE_HOST, MOE_ROUTE_PCIE_HOST); /* a bridge that NCCL left unused */
    moe_routes_settle_p2p(&routes, (uint8_t *)links);
    assert_string_equal(moe_name_routes(&routes).text, "pcie-host");
}

static void check_only_warnings_reach_the_user(FILE *log)
{
    static const char WARNING[] = "rig:4021:4057 [1] misc/shmutils.cc:72 NCCL WARN Error: no space\n";
    const int heard = memfd_create("heard", 0), output = dup(STDOUT_FILENO), errors = dup(STDERR_FILENO);
    fflush(stdout);
    dup2(heard, STDOUT_FILENO);
    dup2(heard, STDERR_FILENO);
    const int muted = moe_route_log_mute_output();
    puts("NCCL version 2.18.5+cuda12.2");
    moe_route_log_restore_output(muted);
    fprintf(log, INFO "Connected all rings\n\n%s", WARNING);
    fflush(log);
    moe_route_log_drain(false);
    dup2(output, STDOUT_FILENO);
    dup2(errors, STDERR_FILENO);
    char text[256] = "";
    assert_true(pread(heard, text, sizeof text - 1, 0) > 0);
    assert_string_equal(text, WARNING);
}

static void check_space_is_freed(FILE *log)
{
    if (fallocate(fileno(log), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 1) != 0)
        skip();
    for (int line = 0; line < 100000; line++)
        fputs(INFO "Something for each transfer\n", log);
    fflush(log);
    moe_route_log_drain(false);
    struct stat facts;
    assert_int_equal(fstat(fileno(log), &facts), 0);
    assert_true(facts.st_blocks * 512 < facts.st_size / 2);
}

static void the_log_is_read_as_it_grows_in_each_communicators_own_numbers(void **state)
{
    (void)state;
    const moe_members all = {4, 3, {0, 1, 2, 3}}, group = {2, 1, {2, 3}}, to_next = {2, 0, {3, 1}};
    setenv("NCCL_DEBUG", "WARN", 1);
    unsetenv("NCCL_DEBUG_FILE");
    moe_route_log_capture();
    assert_null(getenv("NCCL_DEBUG_FILE"));

    assert_false(moe_path_steer_nccl(MOE_PATH_AUTO));
    assert_true(moe_path_steer_nccl(MOE_PATH_PCIE_HOST));
    moe_route_log_insist();
    moe_route_log_capture();
    const char *path = getenv("NCCL_DEBUG_FILE");
    FILE *log = path ? fopen(path, "w") : NULL;
    if (!log) {
        fail_msg("there is no log to write");
        return;
    }
    moe_route_log_restore_output(moe_route_log_mute_output());
    assert_int_equal(access(path, F_OK), -1);
    uint8_t routes_to[MOE_MAX_RANKS] = {0};
    fputs(INFO "Channel 00 : 3[3] -> 0[0] via SHM/direct/direct\n" INFO
               "Channel 01/0 : 3[3] -> 0[0] via P2P/IPC\n" INFO
               "Channel 00/0 : 2[2] -> 3[3] [receive] via NET/Socket/0\n",
          log);
    fflush(log);
    assert_int_equal(moe_route_log_read(&all, routes_to), 2);
    fputs(INFO "Channel 00/1 : 1[3] -> ", log);
    fflush(log);
    moe_route_log_read(&group, routes_to);
    fputs("0[2] via P2P/IPC\n", log);
    fflush(log);
    moe_route_log_read(&group, routes_to);
    fputs(INFO "Channel 00/1 : 0[3] -> 1[1] [send] via NET/Socket/0\n", log);
    fflush(log);
    assert_int_equal(moe_route_log_read(&to_next, routes_to), 1);
    const uint8_t expected[4] = {MOE_ROUTE_PCIE_HOST, MOE_ROUTE_SOCKETS, MOE_ROUTE_P2P, MOE_ROUTE_UNKNOWN};
    assert_memory_equal(routes_to, expected, sizeof expected);
    check_only_warnings_reach_the_user(log);
    check_space_is_freed(log);
    fclose(log);
}

static void nccl_gets_loopback_on_one_host_unless_the_user_has_chosen(void **state)
{
    (void)state;
    const moe_world one_host = {.ranks = 4, .host_ranks = 4}, two_hosts = {.ranks = 4, .host_ranks = 2};
    unsetenv("NCCL_SOCKET_IFNAME");
    setenv("NCCL_SOCKET_FAMILY", "AF_INET6", 1);
    moe_keep_nccl_on_host(&one_host);
    unsetenv("NCCL_SOCKET_FAMILY");
    moe_keep_nccl_on_host(&two_hosts);
    assert_null(getenv("NCCL_SOCKET_IFNAME"));
    moe_keep_nccl_on_host(&one_host);
    assert_string_equal(getenv("NCCL_SOCKET_IFNAME"), "=lo");
    setenv("NCCL_SOCKET_IFNAME", "eth1", 1);
    moe_keep_nccl_on_host(&one_host);
    assert_string_equal(getenv("NCCL_SOCKET_IFNAME"), "eth1");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lines_that_tell_of_a_connection_give_its_ranks_and_route),
        cmocka_unit_test(other_lines_give_nothing),
        cmocka_unit_test(a_path_is_judged_by_the_routes_taken),
        cmocka_unit_test(ranks_on_one_gpu_have_no_pcie_or_nvlink_path),
        cmocka_unit_test(peer_to_peer_is_named_for_the_link_beneath_it),
        cmocka_unit_test(the_log_is_read_as_it_grows_in_each_communicators_own_numbers),
        cmocka_unit_test(nccl_gets_loopback_on_one_host_unless_the_user_has_chosen),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* A library that the launcher preloads into mpirun and the ranks; it is not linked into the command.
 * Open MPI binds its listeners to every interface, and its settings only choose which addresses it gives out.
 * Here "every interface" becomes loopback, which takes no privilege and no namespace.
 * It also ends an mpirun that has outlived its launcher, which nothing else could. */
#include "experiments/launch/link.h"

#include <arpa/inet.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A rank's peers call it on the interface that MPI was given, so one that the user named must stay open. */
static bool is_called_on_loopback(void)
{
    const char *interface = getenv("OMPI_MCA_btl_tcp_if_include");
    return !getenv("OMPI_COMM_WORLD_RANK") || (interface && strcmp(interface, "lo") == 0);
}

static int bind_as_given(int file, const void *address, socklen_t length)
{
    return (int)syscall(SYS_bind, file, address, length);
}

static int bind_ipv4(int file, struct sockaddr_in address)
{
    if (address.sin_addr.s_addr == htonl(INADDR_ANY))
        address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    return bind_as_given(file, &address, sizeof address);
}

static int bind_ipv6(int file, struct sockaddr_in6 address)
{
    if (!IN6_IS_ADDR_UNSPECIFIED(&address.sin6_addr))
        return bind_as_given(file, &address, sizeof address);
    address.sin6_addr = in6addr_loopback;
    const int result = bind_as_given(file, &address, sizeof address);
    if (result == 0 || errno != EADDRNOTAVAIL)
        return result;
    /* Containers often lack ::1, and a failure here would cost MPI its IPv4 too. */
    setsockopt(file, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    inet_pton(AF_INET6, "::ffff:127.0.0.1", &address.sin6_addr);
    return bind_as_given(file, &address, sizeof address);
}

/* This is bind(). It has another name in C, as glibc declares that one with a union of its own. */
int moe_bind(int file, const struct sockaddr *address, socklen_t length) __asm__("bind");

int moe_bind(int file, const struct sockaddr *address, socklen_t length)
{
    const bool applies = address && is_called_on_loopback();
    if (applies && length >= sizeof(struct sockaddr_in) && address->sa_family == AF_INET)
        return bind_ipv4(file, *(const struct sockaddr_in *)address);
    if (applies && length >= sizeof(struct sockaddr_in6) && address->sa_family == AF_INET6)
        return bind_ipv6(file, *(const struct sockaddr_in6 *)address);
    return bind_as_given(file, address, length);
}

static pid_t launcher;

static void *end_after_launcher(void *unused)
{
    while (getppid() == launcher)
        sleep(1);
    sleep(MOE_MPIRUN_PATIENCE_SECONDS);
    raise(SIGKILL);
    return unused;
}

/* The launcher, which loads this to try it, has no address in its environment. */
__attribute__((constructor)) static void watch_launcher(void)
{
    if (!getenv(MOE_LINK_VARIABLE) || getenv("OMPI_COMM_WORLD_RANK"))
        return;
    launcher = getppid();
    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_create(&thread, NULL, end_after_launcher, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

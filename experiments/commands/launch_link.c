#include "experiments/commands/launch_link.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { FILES_BYTES = MOE_LINK_FILES * sizeof(int) };

/* One byte, with room for the files to ride on it. */
typedef struct {
    struct msghdr header;
    struct iovec body;
    char byte;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(FILES_BYTES)];
} file_parcel;

static void prepare_parcel(file_parcel *parcel)
{
    memset(parcel, 0, sizeof *parcel);
    parcel->body = (struct iovec){&parcel->byte, 1};
    parcel->header.msg_iov = &parcel->body;
    parcel->header.msg_iovlen = 1;
    parcel->header.msg_control = parcel->control;
    parcel->header.msg_controllen = sizeof parcel->control;
}

moe_status moe_link_listen(int *listener, char address[MOE_LINK_ADDRESS_BYTES])
{
    /* Given no name, Linux picks an abstract one: a zero byte and five hexadecimal digits. */
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    socklen_t length = sizeof name;
    *listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (*listener < 0 || bind(*listener, (struct sockaddr *)&name, sizeof name.sun_family) != 0 ||
        getsockname(*listener, (struct sockaddr *)&name, &length) != 0 ||
        listen(*listener, MOE_MAX_RANKS) != 0)
        return MOE_FAIL("cannot open a socket for the ranks: %s", strerror(errno));
    snprintf(address, MOE_LINK_ADDRESS_BYTES, "%.*s", MOE_LINK_ADDRESS_BYTES - 1, name.sun_path + 1);
    return MOE_OK;
}

moe_status moe_link_accept(int listener, const int files[MOE_LINK_FILES], int *link, pid_t *process)
{
    *link = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    if (*link < 0)
        return MOE_FAIL("cannot answer a rank: %s", strerror(errno));

    file_parcel parcel;
    prepare_parcel(&parcel);
    struct cmsghdr *control = (struct cmsghdr *)parcel.control;
    control->cmsg_len = CMSG_LEN(FILES_BYTES);
    control->cmsg_level = SOL_SOCKET;
    control->cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(control), files, FILES_BYTES);

    struct ucred caller = {0};
    socklen_t length = sizeof caller;
    if (getsockopt(*link, SOL_SOCKET, SO_PEERCRED, &caller, &length) != 0 || caller.uid != geteuid() ||
        caller.pid <= 0 || sendmsg(*link, &parcel.header, MSG_NOSIGNAL) != 1) {
        close(*link);
        return MOE_FAIL("a caller was not one of the ranks");
    }
    *process = caller.pid;
    return MOE_OK;
}

static bool receive_files(int link, const char *address, int files[MOE_LINK_FILES])
{
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "%s", address);
    const socklen_t length = offsetof(struct sockaddr_un, sun_path) + 1 + strlen(name.sun_path + 1);
    file_parcel parcel;
    prepare_parcel(&parcel);
    errno = ECONNRESET; /* if the launcher hangs up */
    if (connect(link, (struct sockaddr *)&name, length) != 0 ||
        recvmsg(link, &parcel.header, MSG_CMSG_CLOEXEC) != 1)
        return false;
    const struct cmsghdr *control = CMSG_FIRSTHDR(&parcel.header);
    if (!control || control->cmsg_type != SCM_RIGHTS || control->cmsg_len != CMSG_LEN(FILES_BYTES))
        return false;
    memcpy(files, CMSG_DATA(control), FILES_BYTES);
    return true;
}

moe_status moe_link_call(const char *address, int files[MOE_LINK_FILES])
{
    const int link = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (link < 0 || !receive_files(link, address, files)) {
        moe_set_error("this rank cannot reach its launcher (%s is set): %s", MOE_LINK_VARIABLE,
                      strerror(errno));
        if (link >= 0)
            close(link);
        return MOE_FAILED;
    }
    /* The link stays open and silent, so its next event is the launcher's end. */
    fcntl(link, F_SETOWN, getpid());
    fcntl(link, F_SETSIG, SIGKILL);
    fcntl(link, F_SETFL, O_ASYNC);
    return MOE_OK;
}

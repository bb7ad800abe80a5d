#include "runtime/exchange/route_log.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

static FILE *log_file;
static char log_path[PATH_MAX]; /* empty once it is removed */
static bool is_needed, wants_warnings, wants_all;

/* "... NCCL INFO Channel 00/1 : 0[0] -> 1[1] [send] via NET/Socket/0/Shared". The brackets hold GPUs. */
bool moe_read_nccl_route(const char *line, moe_nccl_connection *connection)
{
    static const struct {
        const char *words;
        moe_route_kind route;
    } ways[] = {
        {" via P2P/indirect", MOE_ROUTE_NVLINK}, /* two hops of it, through a third GPU */
        {" via P2P/MNNVL", MOE_ROUTE_NVLINK},    {" via P2P", MOE_ROUTE_P2P},
        {" via SHM", MOE_ROUTE_PCIE_HOST},       {" via direct shared memory", MOE_ROUTE_PCIE_HOST},
        {" via NET/Socket", MOE_ROUTE_SOCKETS},  {" via NET", MOE_ROUTE_NETWORK},
    };
    const char *text = strstr(line, "NCCL INFO Channel ");
    if (!text)
        return false;
    char bracket = 0;
    int block = 0, source = 0, destination = 0;
    const int found = /* NOLINTNEXTLINE(cert-err34-c): two digits cannot overflow */
        sscanf(text, "NCCL INFO Channel %2d%*[^:]: %2d[%*[^]]] -> %2d[%*[^]]%c", &block, &source,
               &destination, &bracket);
    if (found != 4 || MIN(source, destination) < 0 || MAX(source, destination) >= MOE_MAX_RANKS)
        return false;
    for (size_t i = 0; i < sizeof ways / sizeof *ways; i++) {
        if (strstr(text, ways[i].words)) {
            *connection = (moe_nccl_connection){source, destination, block, ways[i].route};
            return true;
        }
    }
    return false;
}

void moe_route_log_insist(void)
{
    is_needed = true;
}

static void remove_name(void)
{
    if (log_path[0])
        unlink(log_path);
    log_path[0] = '\0';
}

void moe_route_log_capture(void)
{
    const char *level = getenv("NCCL_DEBUG"), *folder = getenv("TMPDIR");
    const bool is_asked_for = level && *level && strcasecmp(level, "VERSION") != 0;
    if (log_file || (is_asked_for && !is_needed))
        return;
    snprintf(log_path, sizeof log_path, "%s/moerig-nccl-XXXXXX", folder && *folder ? folder : "/tmp");
    const int file = mkostemp(log_path, O_CLOEXEC);
    log_file = file >= 0 ? fdopen(file, "r") : NULL;
    if (!log_file) {
        log_path[0] = '\0';
        return;
    }
    atexit(remove_name);
    wants_warnings = is_asked_for;
    wants_all = is_asked_for && strcasecmp(level, "WARN") != 0;
    setenv("NCCL_DEBUG", "INFO", 1);
    unsetenv("NCCL_DEBUG_SUBSYS"); /* the default has the connections, and nothing for each transfer */
    setenv("NCCL_DEBUG_FILE", log_path, 1);
}

int moe_route_log_mute_output(void)
{
    const int nowhere = log_file ? open("/dev/null", O_WRONLY | O_CLOEXEC) : -1;
    if (nowhere < 0)
        return -1;
    fflush(stdout);
    const int output = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0);
    if (output >= 0)
        dup2(nowhere, STDOUT_FILENO);
    close(nowhere);
    return output;
}

void moe_route_log_restore_output(int output)
{
    remove_name();
    if (output < 0)
        return;
    fflush(stdout);
    dup2(output, STDOUT_FILENO);
    close(output);
}

/* Gives false at the end, and leaves a line that NCCL is still writing for the next time. */
static bool next_line(char **line, size_t *capacity, bool has_failed)
{
    if (!log_file)
        return false;
    const ssize_t length = getline(line, capacity, log_file);
    if (length > 0 && (*line)[length - 1] == '\n') {
        if (wants_all || ((wants_warnings || has_failed) && strstr(*line, " NCCL WARN ")))
            fputs(*line, stderr);
        return true;
    }
    if (length > 0)
        fseeko(log_file, -length, SEEK_CUR);
    clearerr(log_file);
    return false;
}

int moe_route_log_read(const moe_members *members, uint8_t routes_to[MOE_MAX_RANKS])
{
    char *line = NULL;
    size_t capacity = 0;
    int blocks = 0;
    while (next_line(&line, &capacity, false)) {
        moe_nccl_connection told;
        if (!moe_read_nccl_route(line, &told) || told.source != members->own ||
            told.destination == told.source || told.destination >= members->count)
            continue;
        uint8_t *noted = &routes_to[members->ranks[told.destination]];
        *noted = told.route > *noted ? told.route : *noted;
        blocks = MAX(blocks, told.block + 1);
    }
    free(line);
    return blocks;
}

void moe_route_log_drain(bool has_failed)
{
    char *line = NULL;
    size_t capacity = 0;
    bool has_grown = false;
    while (next_line(&line, &capacity, has_failed))
        has_grown = true;
    free(line);
    if (has_grown) /* not cut short, as NCCL keeps its own place in it */
        fallocate(fileno(log_file), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, ftello(log_file));
}

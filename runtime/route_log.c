#include "runtime/route_log.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

static FILE *log_file;
static char log_path[PATH_MAX]; /* empty once it is removed */

void moe_route_log_capture(void)
{
    const char *level = getenv("NCCL_DEBUG"), *folder = getenv("TMPDIR");
    if (log_file || (level && *level && strcasecmp(level, "VERSION") != 0))
        return;
    snprintf(log_path, sizeof log_path, "%s/moerig-nccl-XXXXXX", folder && *folder ? folder : "/tmp");
    const int file = mkstemp(log_path);
    log_file = file >= 0 ? fdopen(file, "r") : NULL;
    if (!log_file)
        return;
    setenv("NCCL_DEBUG", "INFO", 1);
    unsetenv("NCCL_DEBUG_SUBSYS"); /* the default has the connections, and nothing for each transfer */
    setenv("NCCL_DEBUG_FILE", log_path, 1);
}

void moe_route_log_read(const moe_world *world, moe_team team, uint8_t routes_to[MOE_MAX_RANKS])
{
    if (!log_file)
        return;
    if (log_path[0]) /* NCCL has it open by now */
        unlink(log_path);
    log_path[0] = '\0';

    char *line = NULL;
    size_t capacity = 0;
    while (getline(&line, &capacity, log_file) > 0) {
        int source = 0, destination = 0;
        moe_route_kind route = MOE_ROUTE_UNKNOWN;
        if (!moe_read_nccl_route(line, &source, &destination, &route) ||
            source != moe_team_index(world, team) || destination == source ||
            destination >= moe_team_size(world, team))
            continue;
        uint8_t *noted = &routes_to[moe_team_rank(world, team, destination)];
        *noted = route > *noted ? route : *noted;
    }
    clearerr(log_file);
    free(line);
}

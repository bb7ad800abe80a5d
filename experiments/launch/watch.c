#include "experiments/launch/watch.h"

#include "runtime/clock.h"

#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/* Of the longest wait. The launcher knows why a stopped rank is missing, so it speaks before the others do.
 */
static const double STOPPED_SHARE = 0.9;

/* A longer gap between two looks means that the launcher was suspended, as by Ctrl-Z, with its ranks. */
static const double LONGEST_GAP_SECONDS = 0.5;

static const double LEAST_JOINING_SECONDS = 60, REAPING_SECONDS = 2, MOST_DYING_SECONDS = 10,
                    NAP_SECONDS = 0.01;

typedef enum { UNKNOWN, RUNNING, STOPPED, DYING } process_state;

/* A process on a GPU may take a while to die, and its peers' NCCL can fail meanwhile. So the kernel's flag
 * for that counts as death. */
static process_state read_state(pid_t process)
{
    enum { FIELDS_BEFORE_FLAGS = 5, IS_EXITING = 4 };
    char path[32], line[256] = "";
    snprintf(path, sizeof path, "/proc/%d/stat", (int)process);
    FILE *file = fopen(path, "re");
    if (!file)
        return UNKNOWN;
    char *field = fgets(line, sizeof line, file) ? strrchr(line, ')') : NULL;
    fclose(file);
    if (!field || strlen(field) < strlen(") S "))
        return UNKNOWN;
    const char letter = field[2];
    long flags = 0;
    field += strlen(") S");
    for (int index = 0; index <= FIELDS_BEFORE_FLAGS; index++)
        flags = strtol(field, &field, 10);
    return letter == 'Z' || flags & IS_EXITING ? DYING : letter == 'T' ? STOPPED : RUNNING;
}

/* A rank that has ended has closed its link, and its number may be another process's by now. */
static void drop_ended(moe_rank_watch *watch)
{
    for (int i = 0; i < watch->joined; i++) {
        struct pollfd link = {.fd = watch->callers[i].link};
        if (poll(&link, 1, 0) > 0) {
            close(link.fd);
            watch->callers[i].link = -1;
        }
    }
}

static process_state state_of(const moe_rank_watch *watch, pid_t process)
{
    for (int i = 0; i < watch->joined; i++)
        if (watch->callers[i].process == process)
            return watch->callers[i].link < 0 ? DYING : read_state(process);
    return UNKNOWN;
}

static bool lose(moe_rank_watch *watch, moe_lost_kind kind, int rank, double seconds)
{
    const moe_seat *seat = &watch->board->seats[rank];
    watch->loss = (moe_lost_rank){kind, rank, seat->process, seat->stop_signal, seat->position, seconds};
    return true;
}

/* Once a rank has ended with a failure, mpirun kills the rest. */
static bool find_dead(moe_rank_watch *watch, const process_state *states)
{
    const moe_board *board = watch->board;
    for (int rank = 0; rank < board->ranks; rank++)
        if (board->seats[rank].state == MOE_SEAT_ENDED && board->seats[rank].exit_status != 0)
            return false;
    for (int rank = 0; rank < board->ranks; rank++)
        if (states[rank] == DYING && board->seats[rank].state == MOE_SEAT_AT_WORK)
            return lose(watch, MOE_LOST_DEAD, rank, 0);
    return false;
}

static bool find_failed(moe_rank_watch *watch)
{
    for (int rank = 0; rank < watch->board->ranks; rank++)
        if (watch->board->seats[rank].state == MOE_SEAT_FAILED)
            return lose(watch, MOE_LOST_FAILED, rank, 0);
    return false;
}

/* If all of several ranks are stopped, someone has paused the run. */
static bool find_stopped(moe_rank_watch *watch, const process_state *states, double gap_seconds)
{
    const int ranks = watch->board->ranks;
    int stopped = 0;
    for (int rank = 0; rank < ranks; rank++)
        stopped += states[rank] == STOPPED;
    for (int rank = 0; rank < ranks; rank++) {
        double *seconds = &watch->stopped_seconds[rank];
        *seconds = states[rank] == STOPPED && (stopped < ranks || ranks == 1) ? *seconds + gap_seconds : 0;
        if (*seconds > STOPPED_SHARE * watch->timeout.waiting_seconds)
            return lose(watch, MOE_LOST_STOPPED, rank, *seconds);
    }
    return false;
}

/* The others would wait for it in MPI_Init, which has no timeout. */
static bool find_absent(moe_rank_watch *watch, double gap_seconds)
{
    watch->joining_seconds += watch->joined > 0 ? gap_seconds : 0;
    for (int rank = 0; rank < watch->board->ranks; rank++)
        if (watch->board->seats[rank].process == 0 &&
            watch->joining_seconds > fmax(watch->timeout.waiting_seconds, LEAST_JOINING_SECONDS))
            return lose(watch, MOE_LOST_ABSENT, rank, watch->joining_seconds);
    return false;
}

bool moe_rank_watch_look(moe_rank_watch *watch)
{
    const double now = moe_seconds(), gap_seconds = fmin(now - watch->looked_seconds, LONGEST_GAP_SECONDS);
    watch->looked_seconds = now;
    drop_ended(watch);
    process_state states[MOE_MAX_RANKS] = {UNKNOWN};
    for (int rank = 0; rank < watch->board->ranks; rank++)
        states[rank] = state_of(watch, watch->board->seats[rank].process);
    return find_dead(watch, states) || find_stopped(watch, states, gap_seconds) || find_failed(watch) ||
           find_absent(watch, gap_seconds);
}

bool moe_rank_watch_is_over(const moe_rank_watch *watch)
{
    int ended = 0;
    for (int i = 0; i < watch->joined; i++)
        ended += watch->callers[i].link < 0;
    return watch->loss.kind != MOE_LOST_NONE || (ended > 0 && ended == watch->joined);
}

void moe_rank_watch_signal(moe_rank_watch *watch, int signal_number)
{
    drop_ended(watch);
    for (int i = 0; i < watch->joined; i++)
        if (watch->callers[i].link >= 0)
            kill(watch->callers[i].process, signal_number);
}

void moe_rank_watch_kill_all(moe_rank_watch *watch)
{
    /* mpirun exits with the status of the first rank that it reaps, which tells what killed that one. */
    const double deadline = moe_seconds() + REAPING_SECONDS;
    while (watch->loss.kind == MOE_LOST_DEAD && kill(watch->loss.process, 0) == 0 && moe_seconds() < deadline)
        moe_nap(NAP_SECONDS);
    moe_rank_watch_signal(watch, SIGKILL);
}

void moe_rank_watch_reap(moe_rank_watch *watch)
{
    const double deadline = moe_seconds() + MOST_DYING_SECONDS;
    for (int i = 0; i < watch->joined; i++) {
        const pid_t process = watch->callers[i].process;
        while (waitpid(process, NULL, WNOHANG) == 0 && moe_seconds() < deadline)
            moe_nap(NAP_SECONDS);
        if (waitpid(process, NULL, WNOHANG) == 0)
            fprintf(stderr,
                    "Warning: process %d, a rank, outlives SIGKILL; it may be stuck in the GPU's driver\n",
                    (int)process);
        if (watch->callers[i].link >= 0)
            close(watch->callers[i].link);
        watch->callers[i].link = -1;
    }
}

void moe_rank_watch_describe(const moe_rank_watch *watch, int signal_number)
{
    const moe_lost_rank *loss = &watch->loss;
    const moe_position_name where = moe_name_position(&loss->position);
    const char *name = watch->board->seats[loss->rank].name;
    if (loss->kind == MOE_LOST_FAILED)
        moe_set_error("%s", watch->board->seats[loss->rank].failure);
    else if (loss->kind == MOE_LOST_ABSENT)
        moe_set_error("rank %d had not started %.0f s after the first", loss->rank, loss->seconds);
    else if (loss->kind == MOE_LOST_STOPPED)
        moe_set_error("%s: %s was stopped, as by SIGSTOP, and " MOE_TIMED_OUT " after %.1f s; to pause a "
                      "run, press Ctrl-Z, or raise --timeout",
                      where.text, name, loss->seconds);
    else if (signal_number > 0)
        moe_set_error("%s: %s was killed by signal %d (%s)%s", where.text, name, signal_number,
                      strsignal(signal_number),
                      signal_number == SIGKILL && !loss->stop_signal ? "; the host may be out of memory"
                                                                     : "");
    else
        moe_set_error("%s: %s ended without a word", where.text, name);
}

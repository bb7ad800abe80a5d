/* The launcher's watch over its ranks: which one was lost first, how and where. */
#pragma once

#include "experiments/launch/board.h"

#include <sys/types.h>

typedef enum {
    MOE_LOST_NONE,
    MOE_LOST_DEAD,
    MOE_LOST_STOPPED,
    MOE_LOST_FAILED,
    MOE_LOST_ABSENT
} moe_lost_kind;

typedef struct {
    moe_lost_kind kind;
    int rank;
    pid_t process;
    int stop_signal; /* that the rank had been sent by then, or 0 */
    moe_position position;
    double seconds; /* for which it was stopped, or absent */
} moe_lost_rank;

/* Starts zeroed, but for the first two. */
typedef struct {
    moe_board *board;
    moe_timeout timeout;
    struct {
        int link; /* -1 once the rank has ended */
        pid_t process;
    } callers[MOE_MAX_RANKS];
    int joined;
    double looked_seconds, joining_seconds, stopped_seconds[MOE_MAX_RANKS];
    moe_lost_rank loss; /* the first */
} moe_rank_watch;

/* Looks at the ranks, and gives whether one has been lost. To be called several times a second. */
bool moe_rank_watch_look(moe_rank_watch *watch);

/* Whether a look has found a rank lost, or that all which had joined have ended. */
bool moe_rank_watch_is_over(const moe_rank_watch *watch);

void moe_rank_watch_signal(moe_rank_watch *watch, int signal_number);

void moe_rank_watch_kill_all(moe_rank_watch *watch);

/* After mpirun's end, which makes the ranks that are left this process's children: waits for them to die, and
 * so to let go of their folder and GPUs. It closes the links. */
void moe_rank_watch_reap(moe_rank_watch *watch);

/* Puts the loss into words, as this thread's error. `signal_number` killed a dead rank, or is 0. */
void moe_rank_watch_describe(const moe_rank_watch *watch, int signal_number);

/* A timeout for calls that block the calling thread. Private to runtime/. A thread wakes now and then to
 * look, so that a watched call costs no system call. Time for which the process is suspended does not count.
 */
#pragma once

#include "runtime/status.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

typedef struct {
    void (*interrupt)(void *context);
    void *context;
    pthread_t thread;
    bool is_running;
    atomic_bool should_stop;
    _Atomic double timeout_seconds;
    atomic_llong
        calls; /* counts entries and exits, and so is odd inside a call; negative once it has fired */
} moe_watchdog;

/* `watchdog` must be zeroed. It fires at most once, by calling `interrupt` from its own thread. */
moe_status moe_watchdog_start(moe_watchdog *watchdog, void (*interrupt)(void *context), void *context);

/* Harmless if it is not running. */
void moe_watchdog_stop(moe_watchdog *watchdog);

/* Around a call, from one thread. Leaving gives false if it has fired, and only after `interrupt` has ended.
 */
void moe_watchdog_enter(moe_watchdog *watchdog, double timeout_seconds);
bool moe_watchdog_leave(moe_watchdog *watchdog);

bool moe_watchdog_has_fired(const moe_watchdog *watchdog);

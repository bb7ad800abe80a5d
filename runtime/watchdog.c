#include "runtime/watchdog.h"

#include "runtime/device.h"
#include "runtime/pause.h"

#include <string.h>
#include <time.h>

/* The nap is shorter than the longest gap that moe_count_idle_time counts in full. */
enum { FIRED = -2, NAP_NANOSECONDS = 50000000 };

static void *keep_watch(void *argument)
{
    moe_watchdog *watchdog = argument;
    long long seen = 0;
    double idle_seconds = 0, polled = moe_seconds();
    while (!watchdog->should_stop) {
        nanosleep(&(struct timespec){.tv_nsec = NAP_NANOSECONDS}, NULL);
        moe_count_idle_time(&idle_seconds, &polled);
        const long long calls = watchdog->calls;
        if (calls != seen || calls % 2 == 0) {
            seen = calls;
            idle_seconds = 0;
        } else if (idle_seconds > watchdog->timeout_seconds &&
                   atomic_compare_exchange_strong(&watchdog->calls, &seen, FIRED)) {
            watchdog->interrupt(watchdog->context);
            break;
        }
    }
    return NULL;
}

moe_status moe_watchdog_start(moe_watchdog *watchdog, void (*interrupt)(void *context), void *context)
{
    watchdog->interrupt = interrupt;
    watchdog->context = context;
    const int error = pthread_create(&watchdog->thread, NULL, keep_watch, watchdog);
    watchdog->is_running = error == 0;
    return error ? MOE_FAIL("cannot start a thread to keep the timeout: %s", strerror(error)) : MOE_OK;
}

void moe_watchdog_stop(moe_watchdog *watchdog)
{
    watchdog->should_stop = true;
    if (watchdog->is_running)
        pthread_join(watchdog->thread, NULL);
    watchdog->is_running = false;
}

/* Gives false if the watchdog has fired. Of a call's end and the firing, only the first takes effect. */
static bool advance(moe_watchdog *watchdog)
{
    long long calls = watchdog->calls;
    return calls != FIRED && atomic_compare_exchange_strong(&watchdog->calls, &calls, calls + 1);
}

void moe_watchdog_enter(moe_watchdog *watchdog, double timeout_seconds)
{
    watchdog->timeout_seconds = timeout_seconds;
    advance(watchdog);
}

bool moe_watchdog_leave(moe_watchdog *watchdog)
{
    if (advance(watchdog))
        return true;
    moe_watchdog_stop(watchdog);
    return false;
}

bool moe_watchdog_has_fired(const moe_watchdog *watchdog)
{
    return watchdog->calls == FIRED;
}

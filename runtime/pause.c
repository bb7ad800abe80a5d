#include "runtime/pause.h"

#include "runtime/device.h"

#include <math.h>
#include <sched.h>
#include <time.h>

static const double SPIN_SECONDS = 5e-5, YIELD_SECONDS = 5e-3;
static const double LONGEST_GAP_SECONDS = 0.1;

void moe_pause(double idle_seconds)
{
    if (idle_seconds < SPIN_SECONDS)
        return;
    if (idle_seconds < YIELD_SECONDS)
        sched_yield();
    else
        nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL);
}

void moe_count_idle_time(double *idle_seconds, double *polled)
{
    double now = moe_seconds();
    *idle_seconds += fmin(now - *polled, LONGEST_GAP_SECONDS);
    *polled = now;
}

#include "runtime/thread.h"

#include "runtime/clock.h"

#include <math.h>
#include <signal.h>

int moe_thread_start(pthread_t *thread, void *(*run)(void *), void *argument)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

bool moe_thread_join(pthread_t thread, double patience_seconds)
{
    for (const double deadline = moe_seconds() + patience_seconds; pthread_tryjoin_np(thread, NULL) != 0;
         moe_nap(1e-4)) {
        if (moe_seconds() > deadline) {
            pthread_detach(thread);
            return false;
        }
    }
    return true;
}

bool moe_await_post(sem_t *semaphore, double seconds)
{
    const double end = moe_seconds() + seconds;
    const struct timespec until = {(time_t)end, (long)(1e9 * fmod(end, 1))};
    return sem_clockwait(semaphore, CLOCK_MONOTONIC, &until) == 0;
}

static void *keep_ticking(void *argument)
{
    moe_ticker *ticker = argument;
    while (!moe_await_post(&ticker->stop, ticker->every_seconds))
        ticker->tick(ticker->context);
    return NULL;
}

int moe_ticker_start(moe_ticker *ticker)
{
    sem_init(&ticker->stop, 0, 0);
    const int error = moe_thread_start(&ticker->thread, keep_ticking, ticker);
    ticker->is_running = error == 0;
    return error;
}

bool moe_ticker_stop(moe_ticker *ticker, double patience_seconds)
{
    if (!ticker->is_running)
        return true;
    ticker->is_running = false;
    sem_post(&ticker->stop);
    return moe_thread_join(ticker->thread, patience_seconds);
}

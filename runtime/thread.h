/* Threads that work in the background, and leave all signals to the others. */
#pragma once

#include <pthread.h>
#include <semaphore.h>
#include <stdbool.h>

/* As pthread_create. */
int moe_thread_start(pthread_t *thread, void *(*run)(void *), void *argument);

/* Waits for a thread's end. After `patience_seconds`, it leaves the thread behind and gives false. */
bool moe_thread_join(pthread_t thread, double patience_seconds);

/* As sem_wait, but gives false if no post has come within `seconds`. */
bool moe_await_post(sem_t *semaphore, double seconds);

/* A thread that calls `tick` again and again. */
typedef struct {
    double every_seconds;
    void (*tick)(void *context);
    void *context;

    pthread_t thread;
    sem_t stop;
    bool is_running;
} moe_ticker;

/* `ticker` has its first three fields set. Gives 0 or an errno. */
int moe_ticker_start(moe_ticker *ticker);

/* Waits for a tick that is under way, as moe_thread_join does; one that is left behind still uses the ticker.
 * Harmless if it is not running. */
bool moe_ticker_stop(moe_ticker *ticker, double patience_seconds);

/* The thread sleeps on an alarm, which gives a caller that has been awaiting its transfers at once the time
 * to take the next itself. Setting it takes some microseconds, and so does a waking, which may take a rank's
 * core. So nothing clears it, and a post puts it off only once half its time has gone: in a tight loop of
 * awaited transfers it is seldom set, and never rings. */
#include "runtime/exchange/progress_thread.h"

#include "runtime/pause.h"
#include "runtime/thread.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <unistd.h>

static const double ALARM_SECONDS = 5e-4, AT_ONCE_SECONDS = 1e-9;

struct moe_progress_thread {
    moe_device *device;
    moe_status (*run)(void *context, int64_t ticket);
    void *context;
    int alarm;
    bool has_thread;
    pthread_t thread;
    moe_background background;

    pthread_mutex_t lock; /* of what follows; never held during a transfer */
    pthread_cond_t ending;
    int64_t posted, begun, ended;
    bool should_stop;
    double rings_seconds; /* when the alarm does, or did */
    double posted_seconds;
    bool
        is_left_to_thread; /* the caller did not await its latest transfer at once, so it will not the next */
    char failure[MOE_MESSAGE_BYTES];
};

static void set_alarm(moe_progress_thread *progress, double seconds)
{
    progress->rings_seconds = moe_seconds() + seconds;
    timerfd_settime(progress->alarm, 0, &(struct itimerspec){.it_value.tv_nsec = lround(1e9 * seconds)},
                    NULL);
}

static bool can_begin(const moe_progress_thread *progress)
{
    return progress->begun == progress->ended && progress->begun < progress->posted && !progress->failure[0];
}

static void note_failure(moe_progress_thread *progress)
{
    snprintf(progress->failure, sizeof progress->failure, "%s", moe_error_message());
}

/* Called with the lock held. */
static void run_next(moe_progress_thread *progress)
{
    const int64_t ticket = ++progress->begun;
    pthread_mutex_unlock(&progress->lock);
    const moe_status status = progress->run(progress->context, ticket);
    pthread_mutex_lock(&progress->lock);
    if (status != MOE_OK)
        note_failure(progress);
    progress->ended = ticket;
    pthread_cond_signal(&progress->ending);
}

/* Where it shares a core with compute, Linux lets it run as soon as it wakes only if its time slice is the
 * shorter. Kernels before 6.12 ignore the request. */
static void ask_for_short_slices(void)
{
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t slice_nanoseconds, deadline, period;
    } attributes = {0};
    if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) != 0)
        return;
    attributes.slice_nanoseconds = 100000;
    syscall(SYS_sched_setattr, 0, &attributes, 0);
}

static void *run_transfers(void *argument)
{
    moe_progress_thread *progress = argument;
    ask_for_short_slices();
    moe_pause_in_background(&progress->background);
    const moe_status adopted = moe_device_adopt_thread(progress->device);
    pthread_mutex_lock(&progress->lock);
    if (adopted != MOE_OK)
        note_failure(progress);
    while (!progress->should_stop) {
        pthread_mutex_unlock(&progress->lock);
        uint64_t rings = 0;
        const bool has_rung = read(progress->alarm, &rings, sizeof rings) > 0;
        pthread_mutex_lock(&progress->lock);
        while (has_rung && can_begin(progress))
            run_next(progress);
    }
    pthread_mutex_unlock(&progress->lock);
    return NULL;
}

static void release(moe_progress_thread *progress)
{
    if (progress->alarm >= 0)
        close(progress->alarm);
    sem_destroy(&progress->background.alert);
    pthread_cond_destroy(&progress->ending);
    pthread_mutex_destroy(&progress->lock);
    free(progress);
}

moe_status moe_progress_thread_create(moe_device *device, bool has_thread,
                                      moe_status (*run)(void *context, int64_t ticket), void *context,
                                      moe_progress_thread **progress)
{
    moe_progress_thread *made = malloc(sizeof *made);
    if (!made)
        return MOE_FAIL("out of host memory");
    *made = (moe_progress_thread){.device = device, .run = run, .context = context, .has_thread = has_thread};
    pthread_mutex_init(&made->lock, NULL);
    sem_init(&made->background.alert, 0, 0);
    pthread_cond_init(&made->ending, NULL);
    made->alarm = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC);
    const int error = made->alarm < 0 ? errno
                      : has_thread    ? moe_thread_start(&made->thread, run_transfers, made)
                                      : 0;
    if (error) {
        release(made);
        return MOE_FAIL("cannot start the thread that runs transfers: %s", strerror(error));
    }
    *progress = made;
    return MOE_OK;
}

static moe_status unlock_and_report(moe_progress_thread *progress)
{
    const moe_status status = progress->failure[0] ? MOE_FAIL("%s", progress->failure) : MOE_OK;
    pthread_mutex_unlock(&progress->lock);
    return status;
}

moe_status moe_progress_thread_post(moe_progress_thread *progress, int64_t ticket, bool is_urgent)
{
    pthread_mutex_lock(&progress->lock);
    const bool is_first = progress->begun == progress->posted; /* a later one must not put an earlier off */
    progress->posted_seconds = moe_seconds();
    if (is_urgent || (progress->is_left_to_thread && progress->ended == progress->posted))
        set_alarm(progress, AT_ONCE_SECONDS);
    else if (is_first && progress->rings_seconds - progress->posted_seconds < ALARM_SECONDS / 2)
        set_alarm(progress, ALARM_SECONDS);
    progress->posted = ticket;
    return unlock_and_report(progress);
}

moe_status moe_progress_thread_wait(moe_progress_thread *progress, int64_t ticket, bool *has_waited)
{
    pthread_mutex_lock(&progress->lock);
    ticket = ticket < progress->posted ? ticket : progress->posted;
    *has_waited = progress->ended < ticket;
    progress->is_left_to_thread =
        ticket < progress->posted || moe_seconds() - progress->posted_seconds > ALARM_SECONDS / 2;
    progress->background.is_awaited = true;
    if (*has_waited && progress->begun > progress->ended)
        sem_post(&progress->background.alert);
    while (progress->ended < ticket && !progress->failure[0]) {
        if (can_begin(progress))
            run_next(progress);
        else
            pthread_cond_wait(&progress->ending, &progress->lock);
    }
    if (can_begin(progress)) /* the alarm may have rung in vain, while this thread ran an earlier one */
        set_alarm(progress, AT_ONCE_SECONDS);
    progress->background.is_awaited = false;
    return unlock_and_report(progress);
}

bool moe_progress_thread_cancel(moe_progress_thread *progress)
{
    pthread_mutex_lock(&progress->lock);
    const bool was_busy = progress->ended < progress->posted;
    progress->posted = progress->begun;
    pthread_mutex_unlock(&progress->lock);
    return was_busy;
}

void moe_progress_thread_destroy(moe_progress_thread *progress)
{
    if (!progress)
        return;
    pthread_mutex_lock(&progress->lock);
    progress->posted = progress->begun;
    progress->should_stop = true;
    set_alarm(progress, AT_ONCE_SECONDS);
    pthread_mutex_unlock(&progress->lock);
    if (progress->has_thread)
        pthread_join(progress->thread, NULL);
    release(progress);
}

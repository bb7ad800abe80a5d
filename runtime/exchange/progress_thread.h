/* Stands in for a stream where a transfer's call blocks: it runs transfers in the order of their tickets, one
 * at a time. One that is awaited at once runs in the caller's thread, and so costs no switch of threads. Any
 * other begins in the progress thread within half a millisecond, however long a kernel keeps the caller busy.
 * Private to runtime/. */
#pragma once

#include "runtime/device/device.h"

#include <stdint.h>

typedef struct moe_progress_thread moe_progress_thread;

/* `run` may use its channel's stream, but must not wait through moe_device_finish. Without a thread,
 * every transfer runs when it is awaited. */
moe_status moe_progress_thread_create(moe_device *device, bool has_thread,
                                      moe_status (*run)(void *context, int64_t ticket), void *context,
                                      moe_progress_thread **progress);

/* Lets the transfers up to `ticket` run; they count from 1. Once one has failed, no more run, and both calls
 * give its message. An urgent one is not left for the caller to take, and so begins at once. */
moe_status moe_progress_thread_post(moe_progress_thread *progress, int64_t ticket, bool is_urgent);

/* Returns when the transfers up to `ticket` have run. `*has_waited` tells whether any was yet to end. */
moe_status moe_progress_thread_wait(moe_progress_thread *progress, int64_t ticket, bool *has_waited);

/* Drops the transfers that have not begun, and tells whether there were any, or one is still running. */
bool moe_progress_thread_cancel(moe_progress_thread *progress);

/* Cancels, and waits for a running transfer. Destroying NULL does nothing. */
void moe_progress_thread_destroy(moe_progress_thread *progress);

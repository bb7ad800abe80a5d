/* Status codes, and the message that goes with a failure. Library code never prints or exits. */
#pragma once

typedef enum {
    MOE_OK = 0,
    MOE_FAILED = 1,    /* a failure while running; also the command's exit status */
    MOE_BAD_INPUT = 2, /* bad usage or input; also the command's exit status */
} moe_status;

enum { MOE_MESSAGE_BYTES = 2048 }; /* a longer message is cut */

/* Words that the messages of these kinds of failure hold, by which a parent process tells them apart. */
#define MOE_TIMED_OUT "timed out"
#define MOE_WRONG_BYTES "wrong bytes"
#define MOE_DIVERGED "training diverged: " /* at the start */

/* Sets this thread's message. The arguments may include moe_error_message(), to add context to it. */
void moe_set_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* The message of this thread's latest failure: what went wrong, where, and what to do. */
const char *moe_error_message(void);

/* Each sets the message and gives its status: `return MOE_REFUSE("top-k is %d, but ...", top_k);` */
#define MOE_FAIL(...) (moe_set_error(__VA_ARGS__), MOE_FAILED)
#define MOE_REFUSE(...) (moe_set_error(__VA_ARGS__), MOE_BAD_INPUT)

/* Returns from the calling function if `call` fails. */
#define MOE_TRY(call)                    \
    do {                                 \
        const moe_status tried = (call); \
        if (tried != MOE_OK)             \
            return tried;                \
    } while (0)

/* cmocka, and checks of a status that show the message when they fail. */
#pragma once

#include "runtime/status.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#define EXPECT_OK(call)                          \
    do {                                         \
        if ((call) != MOE_OK)                    \
            fail_msg("%s", moe_error_message()); \
    } while (0)

#define EXPECT_MESSAGE(part)                                           \
    do {                                                               \
        if (!strstr(moe_error_message(), part))                        \
            fail_msg("'%s' is not in: %s", part, moe_error_message()); \
    } while (0)

#define EXPECT_REFUSAL(call, part)             \
    do {                                       \
        assert_int_equal(call, MOE_BAD_INPUT); \
        EXPECT_MESSAGE(part);                  \
    } while (0)

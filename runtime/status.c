#include "runtime/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[MOE_MESSAGE_BYTES];

void moe_set_error(const char *format, ...)
{
    char draft[MOE_MESSAGE_BYTES]; /* the arguments may point into `message` */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(draft, sizeof draft, format, arguments);
    va_end(arguments);
    memcpy(message, draft, strlen(draft) + 1);
}

const char *moe_error_message(void)
{
    return message;
}

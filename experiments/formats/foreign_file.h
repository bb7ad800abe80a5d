/* Files that stand in for the one that is wanted: pointers to it, compressed copies, and other containers. */
#pragma once

#include "runtime/status.h"

#include <stddef.h>

/* Enough of a file's start to know any of them. */
enum { MOE_FOREIGN_HEAD_BYTES = 512 };

/* Refuses a file that begins as one of them does, for what it is and with the fix. */
moe_status moe_refuse_foreign_file(const char *name, const void *head, size_t length);

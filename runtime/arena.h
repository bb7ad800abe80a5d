/* Carves one allocation into buffers. A module lays itself out twice with the same code: over an arena
 * with no base, which only counts bytes, and then over real memory. */
#pragma once

#include <stddef.h>

enum { MOE_ARENA_ALIGNMENT = 256 };

typedef struct {
    char *base; /* NULL to count */
    size_t used_bytes;
} moe_arena;

/* The next `count` items of `item_bytes` each, or NULL when the arena only counts. */
static inline void *moe_arena_take(moe_arena *arena, size_t count, size_t item_bytes)
{
    char *start = arena->base ? arena->base + arena->used_bytes : NULL;
    size_t blocks = (count * item_bytes + MOE_ARENA_ALIGNMENT - 1) / MOE_ARENA_ALIGNMENT;
    arena->used_bytes += blocks * MOE_ARENA_ALIGNMENT;
    return start;
}

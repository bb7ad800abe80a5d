/* The CPU's kernel table, its threads and its scratch. */
#include "kernels/cpu/backend.h"

#include <cblas.h>
#include <omp.h>
#include <stdlib.h>

enum { CACHE_LINE_BYTES = 64 };

typedef struct {
    int threads;
    char *scratch;
    size_t scratch_bytes;
} cpu_state;

static moe_status open_backend(moe_backend *backend)
{
    cpu_state *state = calloc(1, sizeof *state);
    if (!state)
        return MOE_FAIL("out of host memory while opening the CPU's kernels");
    state->threads = omp_get_max_threads();
    backend->state = state;
    backend->name = "cpu";

    /* OpenBLAS's OpenMP build keeps to one thread inside a parallel region. Its pthread build must be told.
     */
    if (openblas_get_parallel() == OPENBLAS_THREAD)
        openblas_set_num_threads(1);
    return MOE_OK;
}

static void close_backend(moe_backend *backend)
{
    cpu_state *state = backend->state;
    if (state)
        free(state->scratch);
    free(state);
}

static moe_status check_shape(moe_kernel_shape shape)
{
    (void)shape; /* the CPU runs any */
    return MOE_OK;
}

int moe_cpu_threads(const moe_backend *backend)
{
    const cpu_state *state = backend->state;
    return state->threads;
}

moe_status moe_cpu_take_scratch(moe_backend *backend, size_t piece_bytes, moe_cpu_scratch *scratch)
{
    cpu_state *state = backend->state;
    piece_bytes = (piece_bytes / CACHE_LINE_BYTES + 1) * CACHE_LINE_BYTES;
    const size_t bytes = piece_bytes * (size_t)state->threads;
    if (bytes > state->scratch_bytes) {
        free(state->scratch);
        state->scratch = aligned_alloc(CACHE_LINE_BYTES, bytes);
        state->scratch_bytes = state->scratch ? bytes : 0;
        if (!state->scratch)
            return MOE_FAIL("out of host memory for %zu bytes of scratch; lower OMP_NUM_THREADS", bytes);
    }
    *scratch = (moe_cpu_scratch){state->scratch, piece_bytes};
    return MOE_OK;
}

#define TABLE_ROW(name, args_type) .name = moe_cpu_##name,

const moe_kernels moe_cpu_kernels = {
    .open = open_backend, .close = close_backend, .check_shape = check_shape, MOE_KERNEL_LIST(TABLE_ROW)};

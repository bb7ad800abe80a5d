/* Packing tokens for the wire, and summing rows back into tokens. Both are bound by memory. */
#include "kernels/cpu/backend.h"
#include "kernels/cpu/vectors.h"

moe_status moe_cpu_pack(moe_backend *backend, const moe_pack_args *args)
{
    const size_t bytes = args->item_bytes;
#pragma omp parallel for num_threads(moe_cpu_threads(backend))
    for (int token = 0; token < args->tokens; token++)
        for (int j = 0; j < args->top_k; j++) {
            const int slot = args->slots[(size_t)token * args->top_k + j];
            if (slot >= 0)
                memcpy((char *)args->packed + slot * bytes, (const char *)args->items + token * bytes, bytes);
        }
    return MOE_OK;
}

static void add_rows(const moe_combine_args *args, float *out, const float *rows, const int32_t *slots)
{
    for (int j = 0; j < args->top_k; j++)
        if (slots[j] >= 0)
            moe_add(out, rows + (size_t)slots[j] * args->width, args->width);
}

static void sum_vectors(const moe_combine_args *args, float *out, size_t first_choice)
{
    moe_clear(out, args->width);
    add_rows(args, out, args->rows, args->slots + first_choice);
    if (args->returned_slots)
        add_rows(args, out, args->returned, args->returned_slots + first_choice);
}

static void sum_weight_gradients(const moe_combine_args *args, size_t first_choice)
{
    const int32_t *slots = args->slots + first_choice;
    float *sums = args->weight_gradients + first_choice;
    for (int j = 0; j < args->top_k; j++) {
        sums[j] = 0;
        for (int part = 0; part < args->part_count && slots[j] >= 0; part++)
            sums[j] += args->parts[(size_t)slots[j] * args->part_count + part];
    }
    for (int i = 0; i < args->top_k && args->returned_slots; i++) {
        const int slot = args->returned_slots[first_choice + i];
        if (slot >= 0)
            moe_add(sums, args->returned_gradients + (size_t)slot * args->top_k, args->top_k);
    }
}

moe_status moe_cpu_combine(moe_backend *backend, const moe_combine_args *args)
{
#pragma omp parallel for num_threads(moe_cpu_threads(backend))
    for (int token = 0; token < args->tokens; token++) {
        const size_t first_choice = (size_t)token * args->top_k;
        if (args->out)
            sum_vectors(args, (float *)args->out + (size_t)token * args->width, first_choice);
        if (args->weight_gradients)
            sum_weight_gradients(args, first_choice);
    }
    return MOE_OK;
}

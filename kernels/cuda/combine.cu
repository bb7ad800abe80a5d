/* Packing tokens for the wire and summing their rows. A thread moves 16 bytes; both are bound by memory. */
#include "kernels/cuda/common.cuh"

namespace moe
{

constexpr unsigned threads = 256;

template <class Word> static __global__ void pack_kernel(moe_pack_args args, int words)
{
    follow_earlier_kernels();
    const size_t index = grid_thread();
    const int token = static_cast<int>(index / words);
    if (token >= args.tokens)
        return;
    const Word word = static_cast<const Word *>(args.items)[index];
    for (int choice = 0; choice < args.top_k; choice++) {
        const int slot = row_of(args.slots, token, args.top_k)[choice];
        if (slot >= 0)
            row_of(static_cast<Word *>(args.packed), slot, words)[index % words] = word;
    }
}

moe_status pack(moe_backend *backend, const moe_pack_args *args)
{
    const uintptr_t bits = args->item_bytes | reinterpret_cast<uintptr_t>(args->items) |
                           reinterpret_cast<uintptr_t>(args->packed);
    const bool is_wide = bits % sizeof(uint4) == 0;
    const size_t words = args->item_bytes / (is_wide ? sizeof(uint4) : sizeof(uint32_t));
    return launch(backend, "pack", is_wide ? pack_kernel<uint4> : pack_kernel<uint32_t>,
                  {blocks_for(args->tokens * words, threads), threads}, *args, static_cast<int>(words));
}

/* Loads go out four at a time, ahead of the sums that wait for them. */
static __device__ void add_rows(floats<8> &sum, const bf16 *rows, const int32_t *slots, int count, int width)
{
    constexpr int together = 4;
    for (int first = 0; first < count; first += together) {
        packed_reals<8> loaded[together] = {};
#pragma unroll
        for (int i = 0; i < together; i++) {
            const int slot = first + i < count ? slots[first + i] : -1;
            if (slot >= 0)
                loaded[i] = load_packed<8>(row_of(rows, slot, width));
        }
#pragma unroll
        for (const packed_reals<8> &values : loaded)
            add_to(sum, widen(values));
    }
}

static __device__ void combine_vectors(const moe_combine_args &args, size_t index)
{
    const int token = static_cast<int>(index / (args.width / 8));
    const int column = static_cast<int>(index - static_cast<size_t>(token) * (args.width / 8)) * 8;
    if (token >= args.tokens)
        return;
    floats<8> sum = {};
    add_rows(sum, reals(args.rows) + column, row_of(args.slots, token, args.top_k), args.top_k, args.width);
    if (args.returned_slots)
        add_rows(sum, reals(args.returned) + column, row_of(args.returned_slots, token, args.top_k),
                 args.top_k, args.width);
    store(reals(args.out) + 8 * index, sum);
}

static __device__ void combine_weight_gradient(const moe_combine_args &args, size_t index)
{
    const int token = static_cast<int>(index / args.top_k);
    if (token >= args.tokens)
        return;
    const int slot = args.slots[index];
    float sum = 0;
#pragma unroll 8
    for (int part = 0; part < (slot >= 0 ? args.part_count : 0); part++)
        sum += row_of(args.parts, slot, args.part_count)[part];
    for (int other = 0; args.returned_slots && other < args.top_k; other++) {
        const int returned = row_of(args.returned_slots, token, args.top_k)[other];
        if (returned >= 0)
            sum += row_of(args.returned_gradients, returned, args.top_k)[index % args.top_k];
    }
    args.weight_gradients[index] = sum;
}

static __global__ void combine_kernel(moe_combine_args args, unsigned weight_blocks)
{
    follow_earlier_kernels();
    if (blockIdx.x < weight_blocks)
        combine_weight_gradient(args, grid_thread());
    else
        combine_vectors(args, grid_thread() - static_cast<size_t>(weight_blocks) * threads);
}

moe_status combine(moe_backend *backend, const moe_combine_args *args)
{
    const size_t tokens = args->tokens;
    const unsigned weight_blocks = args->weight_gradients ? blocks_for(tokens * args->top_k, threads) : 0;
    const unsigned vector_blocks = args->out ? blocks_for(tokens * args->width / 8, threads) : 0;
    return launch(backend, "combine", combine_kernel, {weight_blocks + vector_blocks, threads}, *args,
                  weight_blocks);
}

} // namespace moe

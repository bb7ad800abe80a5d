/* Encoding tokens as fp8 records, and decoding them. A thread has 8 values, so four lanes have a block and
 * find its scale together. A token's first thread also moves its extras. Both are bound by memory. */
#include "kernels/cuda/common.cuh"

#include "kernels/wire_values.h"

namespace moe
{

constexpr unsigned threads = 256;
constexpr int block_lanes = MOE_FP8_BLOCK / 8;

struct wire_job {
    moe_wire_args args;
    moe_record_layout layout;
    int token_threads; /* whole blocks of lanes, so the last few may have no values */
};

struct alignas(8) eight_codes {
    uint32_t words[2];
};

static __device__ uint32_t block_scale(const floats<8> &values)
{
    uint32_t most = 0;
#pragma unroll
    for (const float value : values.at)
        most = max(most, moe_magnitude_bits(value));
#pragma unroll
    for (int distance = block_lanes / 2; distance > 0; distance /= 2)
        most = max(most, __shfl_xor_sync(whole_warp, most, distance));
    return moe_fp8_scale(most);
}

static __global__ void encode_kernel(wire_job job)
{
    follow_earlier_kernels();
    const moe_wire_args &args = job.args;
    const int token = static_cast<int>(grid_thread() / job.token_threads);
    const int column = static_cast<int>(grid_thread() % job.token_threads) * 8;
    const bool exists = token < args.tokens && column < args.width;
    floats<8> values = {};
    if (exists)
        values = load<8>(row_of(reals(args.vectors), token, args.width) + column);
    const uint32_t scale = block_scale(values);
    if (!exists)
        return;
    eight_codes codes = {};
#pragma unroll
    for (int i = 0; i < 8; i++)
        codes.words[i / 4] |= moe_to_fp8(values.at[i], scale) << (i % 4 * 8);

    for (int choice = 0; choice < (args.slots ? args.top_k : 1); choice++) {
        const int slot = args.slots ? row_of(args.slots, token, args.top_k)[choice] : token;
        if (slot < 0)
            continue;
        uint8_t *record = row_of(static_cast<uint8_t *>(args.records), slot, job.layout.bytes);
        *reinterpret_cast<eight_codes *>(record + column) = codes;
        if (column % MOE_FP8_BLOCK == 0)
            record[job.layout.scales + column / MOE_FP8_BLOCK] = static_cast<uint8_t>(scale);
        if (column == 0)
            moe_fp8_put_extras(&args, job.layout, token, record);
    }
}

static __global__ void decode_kernel(wire_job job)
{
    follow_earlier_kernels();
    const moe_wire_args &args = job.args;
    const int token = static_cast<int>(grid_thread() / job.token_threads);
    const int column = static_cast<int>(grid_thread() % job.token_threads) * 8;
    if (token >= args.tokens || column >= args.width)
        return;
    const uint8_t *record = row_of(static_cast<const uint8_t *>(args.records), token, job.layout.bytes);
    const eight_codes codes = *reinterpret_cast<const eight_codes *>(record + column);
    const uint32_t scale = record[job.layout.scales + column / MOE_FP8_BLOCK];
    floats<8> values;
#pragma unroll
    for (int i = 0; i < 8; i++)
        values.at[i] = moe_from_fp8(codes.words[i / 4] >> (i % 4 * 8) & 0xff, scale);
    store(row_of(reals(args.vectors), token, args.width) + column, values);
    if (column == 0)
        moe_fp8_get_extras(&args, job.layout, token, record);
}

static moe_status run(moe_backend *backend, const char *name, void (*kernel)(wire_job),
                      const moe_wire_args &args)
{
    if (args.format != MOE_WIRE_FP8)
        return MOE_FAIL("%s was given a format that is no narrower than bf16", name);
    const wire_job job = {args, moe_record_lay_out(args.format, args.width, args.top_k, args.with),
                          divide_up<int>(args.width, MOE_FP8_BLOCK) * block_lanes};
    return launch(backend, name, kernel,
                  {blocks_for(static_cast<size_t>(args.tokens) * job.token_threads, threads), threads}, job);
}

moe_status encode(moe_backend *backend, const moe_wire_args *args)
{
    return run(backend, "encode", encode_kernel, *args);
}

moe_status decode(moe_backend *backend, const moe_wire_args *args)
{
    return run(backend, "decode", decode_kernel, *args);
}

} // namespace moe

/* Encoding tokens for a narrow wire, and decoding them. A token is encoded once, and copied to its other
 * slots.
 */
#include "kernels/cpu/backend.h"
#include "kernels/wire_values.h"

static void encode_block(const float *values, int count, uint8_t *codes, uint8_t *scale_byte)
{
    uint32_t most = 0;
#pragma omp simd reduction(max : most)
    for (int i = 0; i < count; i++)
        most = moe_magnitude_bits(values[i]) > most ? moe_magnitude_bits(values[i]) : most;
    const uint32_t scale = moe_fp8_scale(most);
#pragma omp simd
    for (int i = 0; i < count; i++)
        codes[i] = (uint8_t)moe_to_fp8(values[i], scale);
    *scale_byte = (uint8_t)scale;
}

static void decode_block(const uint8_t *codes, uint32_t scale, int count, float *values)
{
#pragma omp simd
    for (int i = 0; i < count; i++)
        values[i] = moe_from_fp8(codes[i], scale);
}

static void encode_token(const moe_wire_args *args, moe_record_layout layout, int token, uint8_t *record)
{
    const int width = args->width;
    const float *values = (const float *)args->vectors + (size_t)token * width;
    if (args->format == MOE_WIRE_FP8) {
        for (int first = 0; first < width; first += MOE_FP8_BLOCK)
            encode_block(values + first, moe_least(MOE_FP8_BLOCK, width - first), record + first,
                         record + layout.scales + first / MOE_FP8_BLOCK);
        moe_fp8_put_extras(args, layout, token, record);
        return;
    }
    uint16_t *codes = (uint16_t *)record;
#pragma omp simd
    for (int i = 0; i < width; i++)
        codes[i] = (uint16_t)moe_to_bf16(values[i]);
    const size_t extra_bytes = layout.used_bytes - layout.extras;
    if (extra_bytes > 0)
        memcpy(record + layout.extras, (const char *)args->extras + token * extra_bytes, extra_bytes);
    memset(record + layout.used_bytes, 0, layout.bytes - layout.used_bytes);
}

static void decode_token(const moe_wire_args *args, moe_record_layout layout, int token,
                         const uint8_t *record)
{
    const int width = args->width;
    float *values = (float *)args->vectors + (size_t)token * width;
    if (args->format == MOE_WIRE_FP8) {
        for (int first = 0; first < width; first += MOE_FP8_BLOCK)
            decode_block(record + first, record[layout.scales + first / MOE_FP8_BLOCK],
                         moe_least(MOE_FP8_BLOCK, width - first), values + first);
        moe_fp8_get_extras(args, layout, token, record);
        return;
    }
    const uint16_t *codes = (const uint16_t *)record;
#pragma omp simd
    for (int i = 0; i < width; i++)
        values[i] = moe_from_bf16(codes[i]);
    const size_t extra_bytes = layout.used_bytes - layout.extras;
    if (extra_bytes > 0)
        memcpy((char *)args->extras + token * extra_bytes, record + layout.extras, extra_bytes);
}

moe_status moe_cpu_encode(moe_backend *backend, const moe_wire_args *args)
{
    const moe_record_layout layout = moe_record_lay_out(args->format, args->width, args->top_k, args->with);
#pragma omp parallel for num_threads(moe_cpu_threads(backend))
    for (int token = 0; token < args->tokens; token++) {
        const uint8_t *encoded = NULL;
        for (int j = 0; j < (args->slots ? args->top_k : 1); j++) {
            const int slot = args->slots ? args->slots[(size_t)token * args->top_k + j] : token;
            if (slot < 0)
                continue;
            uint8_t *record = (uint8_t *)args->records + (size_t)slot * layout.bytes;
            if (encoded)
                memcpy(record, encoded, layout.bytes);
            else
                encode_token(args, layout, token, record);
            encoded = record;
        }
    }
    return MOE_OK;
}

moe_status moe_cpu_decode(moe_backend *backend, const moe_wire_args *args)
{
    const moe_record_layout layout = moe_record_lay_out(args->format, args->width, args->top_k, args->with);
#pragma omp parallel for num_threads(moe_cpu_threads(backend))
    for (int token = 0; token < args->tokens; token++)
        decode_token(args, layout, token, (const uint8_t *)args->records + (size_t)token * layout.bytes);
    return MOE_OK;
}

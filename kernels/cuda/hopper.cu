/* The host's side of Hopper's units. */
#include "kernels/cuda/hopper.cuh"

#include <cudaTypedefs.h>

namespace moe
{

static __global__ void probe_kernel(int *has_sm90)
{
    follow_earlier_kernels();
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    *has_sm90 = 1;
#else
    *has_sm90 = 0;
#endif
}

/* A build for other cards reaches a Hopper only as PTX, without these units. */
moe_status find_sm90_kernels(moe_backend *backend, bool *found)
{
    auto *answer = static_cast<int *>(state_of(backend).scratch);
    int has_sm90 = 0;
    MOE_TRY(launch(backend, "the first kernel", probe_kernel, {1, 1}, answer));
    MOE_TRY(moe_device_copy(backend->device, MOE_STREAM_COMPUTE, &has_sm90, answer, sizeof has_sm90));
    MOE_TRY(moe_device_finish(backend->device));
    *found = has_sm90 != 0;
    return MOE_OK;
}

/* Looked up at run time, so that the program starts on a machine without a driver. */
static PFN_cuTensorMapEncodeTiled_v12000 find_encoder()
{
    void *function = nullptr;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr);
#else
    cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault, nullptr);
#endif
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

/* A box is square, and its lines have 128 bytes. */
static moe_status describe(const void *memory, CUtensorMapDataType type, cuuint32_t side, tensor_shape shape,
                           CUtensorMap *map)
{
    static const auto encode = find_encoder();
    if (!encode)
        return MOE_FAIL("the driver has no cuTensorMapEncodeTiled; update it, or use --kernels sm80");
    const cuuint64_t sizes[] = {static_cast<cuuint64_t>(shape.columns), static_cast<cuuint64_t>(shape.lines),
                                static_cast<cuuint64_t>(shape.planes)};
    const cuuint64_t line_bytes = sizes[0] * (128 / side);
    const cuuint64_t strides[] = {line_bytes, line_bytes * sizes[1]};
    const auto box_planes = static_cast<cuuint32_t>(shape.box_planes);
    const cuuint32_t box[] = {side, side / box_planes, box_planes};
    const cuuint32_t steps[] = {1, 1, 1};
    const CUresult result = encode(map, type, 3, const_cast<void *>(memory), sizes, strides, box, steps,
                                   CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                   CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (result != CUDA_SUCCESS)
        return MOE_FAIL("the driver refused a tensor of %d x %d x %d (error %d)", shape.planes, shape.lines,
                        shape.columns, static_cast<int>(result));
    return MOE_OK;
}

moe_status describe_tensor(const void *memory, tensor_shape shape, CUtensorMap *map)
{
    return describe(memory, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, box_size, shape, map);
}

moe_status describe_float_tensor(float *memory, tensor_shape shape, CUtensorMap *map)
{
    return describe(memory, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, float_box_size, shape, map);
}

} // namespace moe

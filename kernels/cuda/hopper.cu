/* The host's side of Hopper's units. */
#include "kernels/cuda/hopper.cuh"

#include <cudaTypedefs.h>

namespace moe
{

static __global__ void probe_kernel(int *has_sm90)
{
    follow_earlier_kernels();
    *has_sm90 = is_sm90a;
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

moe_status describe_tensor(const void *memory, tensor_shape shape, CUtensorMap *map)
{
    static const auto encode = find_encoder();
    if (!encode)
        return MOE_FAIL("the driver has no cuTensorMapEncodeTiled; update it, or use --kernels sm80");
    const cuuint64_t sizes[] = {static_cast<cuuint64_t>(shape.columns), static_cast<cuuint64_t>(shape.lines),
                                static_cast<cuuint64_t>(shape.planes)};
    const cuuint64_t strides[] = {sizes[0] * sizeof(bf16), sizes[0] * sizes[1] * sizeof(bf16)};
    const auto box_planes = static_cast<cuuint32_t>(shape.box_planes);
    const cuuint32_t box[] = {box_size, box_size / box_planes, box_planes};
    const cuuint32_t steps[] = {1, 1, 1};
    const CUresult result =
        encode(map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 3, const_cast<void *>(memory), sizes, strides, box,
               steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
               CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (result != CUDA_SUCCESS)
        return MOE_FAIL("the driver refused a tensor of %d x %d x %d (error %d)", shape.planes, shape.lines,
                        shape.columns, static_cast<int>(result));
    return MOE_OK;
}

} // namespace moe

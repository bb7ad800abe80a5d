/* The CUDA back end: its state and its table. */
#include "kernels/cuda/hopper.cuh"

#include <algorithm>
#include <cstdlib>

namespace moe
{

moe_status check(cudaError_t error, const char *what)
{
    return error == cudaSuccess ? MOE_OK : MOE_FAIL("CUDA failed in %s: %s", what, cudaGetErrorString(error));
}

moe_status check(cublasStatus_t error, const char *what)
{
    return error == CUBLAS_STATUS_SUCCESS
               ? MOE_OK
               : MOE_FAIL("cuBLAS failed in %s: %s", what, cublasGetStatusString(error));
}

static moe_status open_cublas(cuda_state &state, moe_device *device)
{
    constexpr size_t workspace_bytes = 32 << 20;
    static_assert(workspace_bytes + scratch_bytes == MOE_CUDA_BACKEND_BYTES, "plans of memory count these");
    MOE_TRY(moe_device_allocate(device, workspace_bytes, &state.cublas_workspace));
    MOE_TRY(check(cublasCreate(&state.cublas), "cublasCreate"));
    MOE_TRY(check(cublasSetStream(state.cublas, state.stream), "cublasSetStream"));
    MOE_TRY(check(cublasSetWorkspace(state.cublas, state.cublas_workspace, workspace_bytes),
                  "cublasSetWorkspace"));
    return check(cublasSetMathMode(state.cublas, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION),
                 "cublasSetMathMode");
}

static moe_status open(moe_backend *backend)
{
    constexpr size_t counter_bytes = sizeof(unsigned) * 2 * counter_pairs;
    moe_device *device = backend->device;
    backend->state = calloc(1, sizeof(cuda_state));
    if (!backend->state)
        return MOE_FAIL("out of host memory for the CUDA back end");
    cuda_state &state = state_of(backend);
    state.stream = static_cast<cudaStream_t>(device->streams[MOE_STREAM_COMPUTE]);

    MOE_TRY(check(cudaDeviceGetAttribute(&state.processors, cudaDevAttrMultiProcessorCount, device->index),
                  "open"));
    MOE_TRY(moe_device_allocate(device, scratch_bytes, &state.scratch));
    MOE_TRY(moe_device_allocate(device, counter_bytes, reinterpret_cast<void **>(&state.tile_counters)));
    MOE_TRY(moe_device_fill(device, state.tile_counters, 0, counter_bytes));
    if (backend->kernel_class == MOE_KERNELS_AUTO)
        MOE_TRY(find_sm90_kernels(backend, &state.uses_sm90));
    backend->name = state.uses_sm90 ? "sm90" : "sm80";
    return open_cublas(state, device);
}

static void close(moe_backend *backend)
{
    if (!backend->state)
        return;
    const cuda_state &state = state_of(backend);
    if (state.cublas)
        cublasDestroy(state.cublas);
    moe_device_free(backend->device, state.cublas_workspace);
    moe_device_free(backend->device, state.scratch);
    moe_device_free(backend->device, state.tile_counters);
    free(backend->state);
    backend->state = nullptr;
}

static moe_status check_aligned(const char *option, int value)
{
    if (value % 8 != 0)
        return MOE_REFUSE("%s is %d, but the GPU kernels need a multiple of 8; use --%s %d", option, value,
                          option, std::max(8, (value + 4) / 8 * 8));
    return MOE_OK;
}

static moe_status check_shape(moe_kernel_shape shape)
{
    MOE_TRY(check_aligned("width", shape.width));
    MOE_TRY(check_aligned("expert-width", shape.expert_width));
    if (shape.width > most_width)
        return MOE_REFUSE("width is %d, but the GPU kernels take at most %d; lower --width", shape.width,
                          most_width);
    if (shape.head_size != 0 && shape.head_size != 32 && shape.head_size != 64 && shape.head_size != 128)
        return MOE_REFUSE(
            "the head size (width / heads) is %d, but the GPU kernels take 32, 64 or 128; change "
            "--heads or --width",
            shape.head_size);
    return MOE_OK;
}

} // namespace moe

#define MOE_KERNEL_ENTRY(name, args_type) moe::name,
extern "C" const moe_kernels moe_cuda_kernels = {moe::open, moe::close, moe::check_shape,
                                                 MOE_KERNEL_LIST(MOE_KERNEL_ENTRY)};

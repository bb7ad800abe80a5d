/* The list of back ends. */
#include "kernels/kernels.h"

#include <stdlib.h>

extern const moe_kernels moe_cpu_kernels;
#ifdef MOE_WITH_CUDA
extern const moe_kernels moe_cuda_kernels;
#endif

static const moe_kernels *const back_ends[MOE_DEVICE_AUTO] = {
    [MOE_DEVICE_CPU] = &moe_cpu_kernels,
#ifdef MOE_WITH_CUDA
    [MOE_DEVICE_CUDA] = &moe_cuda_kernels,
#endif
};

size_t moe_real_bytes(moe_device_kind kind)
{
    return kind == MOE_DEVICE_CUDA ? sizeof(uint16_t) : sizeof(float);
}

moe_status moe_kernels_check_shape(moe_device_kind kind, moe_kernel_shape shape)
{
    return back_ends[kind] ? back_ends[kind]->check_shape(shape) : MOE_OK;
}

moe_status moe_backend_open(moe_device *device, moe_kernel_class kernel_class, moe_backend **backend)
{
    *backend = NULL;
    const moe_kernels *kernels = back_ends[device->kind];
    if (!kernels)
        return MOE_REFUSE("this build has no %s kernels; install the CUDA Toolkit and run make again",
                          moe_device_kind_name(device->kind));
    moe_backend *opened = malloc(sizeof *opened);
    if (!opened)
        return MOE_FAIL("out of host memory while opening the kernels");
    *opened = (moe_backend){
        .kernels = kernels,
        .device = device,
        .kernel_class = kernel_class,
        .real_bytes = moe_real_bytes(device->kind),
    };
    const moe_status status = kernels->open(opened);
    if (status == MOE_OK)
        *backend = opened;
    else
        moe_backend_close(opened);
    return status;
}

void moe_backend_close(moe_backend *backend)
{
    if (!backend)
        return;
    backend->kernels->close(backend);
    free(backend);
}

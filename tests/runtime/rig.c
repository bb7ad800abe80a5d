#include "tests/runtime/rig.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static char complaint[MOE_MESSAGE_BYTES];

void rig_expect(bool holds, const char *format, ...)
{
    if (holds || complaint[0])
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(complaint, sizeof complaint, format, arguments);
    va_end(arguments);
}

moe_status rig_verdict(void)
{
    moe_status status = complaint[0] ? MOE_FAIL("%s", complaint) : MOE_OK;
    complaint[0] = '\0';
    return status;
}

moe_status rig_open_device(int host_rank, moe_device **device)
{
    const char *name = getenv("MOERIG_TEST_DEVICE");
    if (!name || strcmp(name, "cuda") != 0)
        return moe_device_open(MOE_DEVICE_CPU, 0, device);
    const int gpus = moe_gpu_count(NULL);
    return moe_device_open(MOE_DEVICE_CUDA, gpus > 0 ? host_rank % gpus : 0, device);
}

// The calls that describe the card and its context.
#pragma once
#include "state.h"

CUresult give(auto *out, auto value) {
    *out = value;
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *out) { return give(out, 12080); }
CUresult cuGetErrorName(CUresult, const char **out) { return give(out, "the stand-in's error"); }
CUresult cuGetErrorString(CUresult, const char **out) { return give(out, "see standard error"); }

CUresult cuDeviceGetCount(int *out) { return give(out, 1); }
CUresult cuDeviceGet(CUdevice *out, int index) { return index ? CUDA_ERROR_INVALID_DEVICE : give(out, 0); }
CUresult cuDeviceTotalMem(size_t *out, CUdevice) { return give(out, settings::MEMORY); }
CUresult cuDeviceGetUuid(CUuuid *out, CUdevice) { return give(out, CUuuid{{1}}); }
CUresult cuDeviceGetUuid_v2(CUuuid *out, CUdevice device) { return cuDeviceGetUuid(out, device); }

CUresult cuDeviceGetName(char *out, int size, CUdevice) {
    snprintf(out, size, "Interpreted sm_%d", settings::ARCH);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *out, int size, CUdevice) {
    snprintf(out, size, "0000:01:00.0");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *out, CUdevice_attribute which, CUdevice) {
    switch (which) {
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return give(out, 1024);
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return give(out, 64);
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return give(out, INT32_MAX);
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return give(out, 65535);
        case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return give(out, 32);
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return give(out, settings::SMS);
        case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID:
        case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: return give(out, 1);
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return give(out, settings::ARCH / 10);
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return give(out, settings::ARCH % 10);
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return give(out, 48 << 10);
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return give(out, settings::SHARED_BYTES);
        default: return give(out, 0);
    }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice) { return give(out, CUcontext(&driver)); }
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return give(&current_context, context); }
CUresult cuCtxGetCurrent(CUcontext *out) { return give(out, current_context); }

/* HIP's modules and launches. */
#include "hip.h"

#include <assert.h>
#include <dlfcn.h>
#include <unistd.h>

Kernel *(*on_load)(const void *image); /* set by hip.py */
void (*on_launch)(const Launch *launch, int captured);
pthread_mutex_t machine = PTHREAD_MUTEX_INITIALIZER;

/* Whether EMULATOR_KERNELS is `mishap`, or `mishap:` and the start of this kernel's name. */
static bool is_to(const char *mishap, const Kernel *kernel) {
    const char *setting = getenv("EMULATOR_KERNELS");
    if (!setting || strncmp(setting, mishap, strlen(mishap))) return false;
    const char *colon = strchr(setting, ':');
    return !colon || !strncmp(kernel->name, colon + 1, strlen(colon + 1));
}

hipError_t execute(const Launch *launch) {
    if (is_to("abort", launch->kernel)) abort();
    while (is_to("hang", launch->kernel)) pause();
    if (is_to("skip", launch->kernel)) return hipSuccess;
    bool succeeded;
    pthread_mutex_lock(&machine);
    miscompiled = is_to("miscompile", launch->kernel);
    succeeded = dispatch(launch);
    pthread_mutex_unlock(&machine);
    return succeeded ? hipSuccess : (last_error = hipErrorLaunchFailure);
}

static void pack_arguments(Launch *launch, void **params) {
    const Kernel *kernel = launch->kernel;
    for (u32 i = 0; i < kernel->argument_count; i++) {
        memcpy(launch->arguments + kernel->argument_offsets[i], params[i],
               kernel->argument_sizes[i]);
    }
    if (kernel->grid_offset < 0) return;
    u16 group_size[] = {launch->threads, 1, 1};
    memcpy(launch->arguments + kernel->grid_offset, launch->grid, sizeof launch->grid);
    memcpy(launch->arguments + kernel->grid_offset + sizeof launch->grid, group_size,
           sizeof group_size);
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z,
                                 unsigned threads, unsigned threads_y, unsigned threads_z,
                                 unsigned lds_bytes, hipStream_t stream, void **params,
                                 void **extra) {
    CALL(hipErrorLaunchFailure);
    Kernel *kernel = (Kernel *)function;
    Launch launch = {kernel, {x, y, z}, threads, kernel->lds_bytes + lds_bytes};
    TRY(check_stream(__func__, stream));
    assert(threads % LANES == 0 && threads_y == 1 && threads_z == 1 && !extra); /* as Triton's */
    REFUSE_IF(!x || !y || !z || (u64)x * threads > UINT32_MAX, hipErrorInvalidValue, "a bad grid");
    /* Too large for the device, which a search for tiles may find out by trying. */
    if (threads > kernel->max_threads || launch.lds_bytes > LDS_BYTES) {
        return last_error = hipErrorInvalidValue;
    }
    pack_arguments(&launch, params);
    Handle *queue = (Handle *)stream;
    if (on_launch) on_launch(&launch, queue->capture);
    if (!queue->capture) {
        queue->queued++;
        return execute(&launch);
    }
    queue->launches = realloc(queue->launches, (queue->launch_count + 1) * sizeof launch);
    queue->launches[queue->launch_count++] = launch;
    return hipSuccess;
}

/* What Triton's driver calls besides */

hipError_t hipDriverGetVersion(int *version) {
    *version = 70100000;
    return hipSuccess;
}

hipError_t hipRuntimeGetVersion(int *version) { return hipDriverGetVersion(version); }

hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int device) {
    *properties = (hipDeviceProp_t){
        .sharedMemPerBlock = LDS_BYTES, .warpSize = LANES, .gcnArchName = "gfx1151"};
    return hipSuccess;
}

hipError_t hipGetProcAddress(const char *name, void **function, int version, uint64_t flags,
                             hipDriverProcAddressQueryResult *status) {
    Dl_info library;
    dladdr(&machine, &library);
    bool is_renamed_by_header = !strcmp(name, "hipGetDeviceProperties");
    *function = is_renamed_by_header ? hipGetDeviceProperties
                                     : dlsym(dlopen(library.dli_fname, RTLD_NOW), name);
    return hipSuccess;
}

/* A module has one kernel, and both handles are that kernel. */
hipError_t hipModuleLoadDataEx(hipModule_t *module, const void *image, unsigned count,
                               hipJitOption *options, void **values) {
    *module = (hipModule_t)on_load(image);
    return *module ? hipSuccess : (last_error = hipErrorInvalidImage);
}

hipError_t hipModuleUnload(hipModule_t module) { return hipSuccess; }

hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
    assert(!strcmp(((Kernel *)module)->name, name));
    *function = (hipFunction_t)module;
    return hipSuccess;
}

hipError_t hipFuncGetAttribute(int *value, hipFunction_attribute attribute,
                               hipFunction_t function) {
    const Kernel *kernel = (Kernel *)function;
    if (attribute == HIP_FUNC_ATTRIBUTE_NUM_REGS) *value = kernel->vgprs;
    else if (attribute == HIP_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES) *value = kernel->scratch_bytes;
    else *value = kernel->max_threads;
    return hipSuccess;
}

/* The HIP runtime, on host memory and the emulated GPU. It is compiled against AMD's own header,
 * and aborts on a handle, flag or order of calls that the real one would refuse. Work is done at
 * the time of the call. docs/emulator.md lists the variables that make it misbehave. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <hip/hip_runtime_api.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "machine.h"

enum { PAGE = 4096 };
_Atomic int live; /* handles, allocations and registrations */
int graph_launches, last_error, last_register_flags, last_event_flags;
Kernel *(*on_load)(const void *image); /* set by hip.py */
void (*on_launch)(const Launch *launch, int captured);
static pthread_mutex_t machine = PTHREAD_MUTEX_INITIALIZER;

#define LOCKED(statement)               \
    do {                                \
        pthread_mutex_lock(&machine);   \
        statement;                      \
        pthread_mutex_unlock(&machine); \
    } while (0)

#define MAY_FAIL(error)                                                       \
    do {                                                                      \
        const char *failing = getenv("EMULATOR_FAIL");                        \
        if (failing && !strcmp(failing, __func__)) return last_error = error; \
    } while (0)

static void *map(size_t size) { /* above 4 GiB, so a truncated pointer faults */
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    return mmap(0, size, PROT_READ | PROT_WRITE, flags, -1, 0);
}

/* Handles */

typedef enum { STREAM = 0x51, EVENT, GRAPH, EXECUTABLE_GRAPH } Kind;
typedef struct {
    Kind kind;
    bool capturing, recorded, timed;
    int polls;
    double milliseconds;
    Launch *launches;
    int launch_count;
} Handle;

static void *create(Kind kind) {
    Handle *handle = map(PAGE);
    handle->kind = kind;
    live++;
    return handle;
}

static Handle *as(void *handle, Kind kind) {
    assert(((Handle *)handle)->kind == kind);
    return handle;
}

static Handle *not_capturing(hipStream_t stream) {
    assert(!as(stream, STREAM)->capturing);
    return (Handle *)stream;
}

static hipError_t destroy(void *handle, Kind kind) {
    free(as(handle, kind)->launches);
    munmap(handle, PAGE);
    live--;
    return hipSuccess;
}

static void copy_launches(Handle *target, const Handle *source) {
    size_t bytes = source->launch_count * sizeof(Launch);
    target->launches = memcpy(malloc(bytes + 1), source->launches, bytes);
    target->launch_count = source->launch_count;
}

/* Errors */

hipError_t hipGetLastError(void) {
    hipError_t error = last_error;
    last_error = hipSuccess;
    return error;
}

const char *hipGetErrorString(hipError_t error) {
    if (error == hipErrorLaunchFailure) return "the launch failed";
    return error == hipErrorIllegalAddress ? "illegal address" : "refused";
}

/* Memory. An allocation's size is kept in the page before it. */

static size_t *size_of(void *allocation) { return (size_t *)((u8 *)allocation - PAGE); }

hipError_t hipMalloc(void **address, size_t size) {
    MAY_FAIL(hipErrorOutOfMemory);
    u8 *block = map(PAGE + size);
    if (block == MAP_FAILED) return last_error = hipErrorOutOfMemory;
    *address = block + PAGE;
    *size_of(*address) = size;
    LOCKED(allow(*address, size));
    live++;
    return hipSuccess;
}

hipError_t hipFree(void *address) {
    LOCKED(forbid(address));
    munmap(size_of(address), PAGE + *size_of(address));
    live--;
    return hipSuccess;
}

hipError_t hipMemsetAsync(void *address, int value, size_t size, hipStream_t stream) {
    not_capturing(stream);
    assert(value == 0 && size == *size_of(address)); /* all that the backend asks for */
    madvise(address, size, MADV_DONTNEED);           /* zeros that take no memory */
    return hipSuccess;
}

hipError_t hipMemcpyAsync(void *target, const void *source, size_t size, hipMemcpyKind kind,
                          hipStream_t stream) {
    not_capturing(stream);
    assert(kind == hipMemcpyDefault);
    memcpy(target, source, size);
    return hipSuccess;
}

hipError_t hipHostRegister(void *host, size_t size, unsigned flags) {
    MAY_FAIL(hipErrorInvalidValue);
    assert((size_t)host % PAGE == 0);
    assert((flags & ~hipExtHostRegisterCoarseGrained) == hipHostRegisterMapped);
    last_register_flags = flags;
    LOCKED(allow(host, size));
    live++;
    return hipSuccess;
}

hipError_t hipHostGetDevicePointer(void **device, void *host, unsigned flags) {
    MAY_FAIL(hipErrorInvalidValue);
    assert(flags == 0);
    *device = host;
    return hipSuccess;
}

hipError_t hipHostUnregister(void *host) {
    bool still_mapped = msync(host, PAGE, MS_ASYNC) == 0;
    assert(still_mapped);
    LOCKED(forbid(host));
    live--;
    return hipSuccess;
}

/* Streams and events */

hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags) {
    assert(flags == hipStreamNonBlocking);
    *stream = create(STREAM);
    return hipSuccess;
}

hipError_t hipStreamDestroy(hipStream_t stream) { return destroy(stream, STREAM); }

static hipError_t poll(Handle *handle) { /* busy twice, so that polling loops turn */
    if (++handle->polls % 3) return last_error = hipErrorNotReady;
    return hipSuccess;
}

hipError_t hipStreamQuery(hipStream_t stream) { return poll(not_capturing(stream)); }

hipError_t hipStreamSynchronize(hipStream_t stream) {
    MAY_FAIL(hipErrorIllegalAddress);
    not_capturing(stream);
    return hipSuccess;
}

hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags) {
    assert(!(flags & ~(hipEventDisableTiming | hipEventBlockingSync)));
    last_event_flags = flags;
    *event = create(EVENT);
    as(*event, EVENT)->timed = !(flags & hipEventDisableTiming);
    return hipSuccess;
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
    not_capturing(stream);
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    as(event, EVENT)->milliseconds = time.tv_sec * 1e3 + time.tv_nsec / 1e6;
    as(event, EVENT)->recorded = true;
    return hipSuccess;
}

static Handle *recorded(hipEvent_t event) {
    assert(as(event, EVENT)->recorded);
    return (Handle *)event;
}

hipError_t hipEventQuery(hipEvent_t event) { return poll(recorded(event)); }

hipError_t hipEventSynchronize(hipEvent_t event) {
    recorded(event);
    return hipSuccess;
}

hipError_t hipEventElapsedTime(float *milliseconds, hipEvent_t start, hipEvent_t stop) {
    assert(recorded(start)->timed && recorded(stop)->timed);
    *milliseconds = recorded(stop)->milliseconds - recorded(start)->milliseconds;
    return hipSuccess;
}

hipError_t hipEventDestroy(hipEvent_t event) { return destroy(event, EVENT); }

/* Launches */

/* Whether EMULATOR_KERNELS is `mishap`, or `mishap:` and the start of this kernel's name. */
static bool is_to(const char *mishap, const Kernel *kernel) {
    const char *setting = getenv("EMULATOR_KERNELS");
    if (!setting || strncmp(setting, mishap, strlen(mishap))) return false;
    const char *colon = strchr(setting, ':');
    return !colon || !strncmp(kernel->name, colon + 1, strlen(colon + 1));
}

static hipError_t execute(const Launch *launch) {
    if (is_to("abort", launch->kernel)) abort();
    while (is_to("hang", launch->kernel)) pause();
    if (is_to("skip", launch->kernel)) return hipSuccess;
    bool succeeded;
    LOCKED(succeeded = dispatch(launch));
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
    MAY_FAIL(hipErrorLaunchFailure);
    Kernel *kernel = (Kernel *)function;
    Launch launch = {kernel, {x, y, z}, threads, kernel->lds_bytes + lds_bytes};
    assert(threads % LANES == 0 && threads_y == 1 && threads_z == 1 && !extra);
    if (!x || !y || !z || threads > kernel->max_threads || launch.lds_bytes > LDS_BYTES) {
        return last_error = hipErrorInvalidValue;
    }
    pack_arguments(&launch, params);
    Handle *queue = as(stream, STREAM);
    if (on_launch) on_launch(&launch, queue->capturing);
    if (!queue->capturing) return execute(&launch);
    queue->launches = realloc(queue->launches, (queue->launch_count + 1) * sizeof launch);
    queue->launches[queue->launch_count++] = launch;
    return hipSuccess;
}

/* Graphs */

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
    MAY_FAIL(hipErrorStreamCaptureUnsupported);
    assert(mode == hipStreamCaptureModeThreadLocal);
    not_capturing(stream)->capturing = true;
    as(stream, STREAM)->launch_count = 0;
    return hipSuccess;
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t *graph) {
    assert(as(stream, STREAM)->capturing);
    as(stream, STREAM)->capturing = false;
    MAY_FAIL(hipErrorStreamCaptureInvalidated);
    *graph = create(GRAPH);
    copy_launches(as(*graph, GRAPH), as(stream, STREAM));
    return hipSuccess;
}

hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t *executable, hipGraph_t graph,
                                        unsigned long long flags) {
    MAY_FAIL(hipErrorOutOfMemory);
    assert(flags == 0);
    *executable = create(EXECUTABLE_GRAPH);
    copy_launches(as(*executable, EXECUTABLE_GRAPH), as(graph, GRAPH));
    return hipSuccess;
}

hipError_t hipGraphLaunch(hipGraphExec_t executable, hipStream_t stream) {
    MAY_FAIL(hipErrorLaunchFailure);
    not_capturing(stream);
    graph_launches++;
    Handle *graph = as(executable, EXECUTABLE_GRAPH);
    hipError_t error = hipSuccess;
    for (int i = 0; i < graph->launch_count && !error; i++) error = execute(graph->launches + i);
    return error;
}

hipError_t hipGraphDestroy(hipGraph_t graph) { return destroy(graph, GRAPH); }
hipError_t hipGraphExecDestroy(hipGraphExec_t executable) {
    return destroy(executable, EXECUTABLE_GRAPH);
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
    dladdr(&last_error, &library);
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

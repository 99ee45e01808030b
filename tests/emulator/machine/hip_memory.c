/* HIP's allocations, registrations and copies. */
#include "hip.h"

#include <assert.h>
#include <sys/mman.h>

enum { MAX_RANGES = 1024 };

typedef struct {
    u8 *start; /* null for memory that HIP does not know */
    size_t size;
    bool on_host; /* registered, not allocated */
    bool cached;  /* by the GPU */
} Range;

static Range ranges[MAX_RANGES];
static int range_count;
static pthread_mutex_t table = PTHREAD_MUTEX_INITIALIZER;

static Range range_at(const void *address) {
    Range found = {0};
    LOCKED(table, for (int i = 0; i < range_count; i++) {
        if ((size_t)((u8 *)address - ranges[i].start) < ranges[i].size) found = ranges[i];
    });
    return found;
}

static void add(Range range) {
    LOCKED(table, assert(range_count < MAX_RANGES); ranges[range_count++] = range);
    LOCKED(machine, allow(range.start, range.size));
    live++;
}

static void drop(void *start) {
    LOCKED(table, for (int i = 0; i < range_count; i++) {
        if (ranges[i].start == start) ranges[i] = ranges[--range_count];
    });
    LOCKED(machine, forbid(start));
    live--;
}

static bool overruns(Range range, const void *address, size_t size) {
    return range.start && size > range.size - ((u8 *)address - range.start);
}

/* For disguise.py, which answers the backend's questions about speed. */
int is_cached(const void *address) { return range_at(address).cached; }

hipError_t hipMalloc(void **address, size_t size) {
    CALL(hipErrorOutOfMemory);
    TRY(check_not_capturing(__func__));
    *address = NULL;
    if (!size) return hipSuccess;
    /* Above 4 GiB, so a truncated pointer faults. A page of no allocation's lies before it. */
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    u8 *block = mmap(0, PAGE + size, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (block == MAP_FAILED) return last_error = hipErrorOutOfMemory;
    *address = block + PAGE;
    memset(*address, 0xff, MIN(size, PAGE)); /* HIP promises no zeros */
    add((Range){*address, size, .cached = true});
    return hipSuccess;
}

hipError_t hipFree(void *address) {
    CALL(hipErrorInvalidValue);
    TRY(check_not_capturing(__func__));
    if (!address) return hipSuccess;
    Range range = range_at(address);
    REFUSE_IF(range.start != address || range.on_host, hipErrorInvalidValue, "no allocation");
    drop(address);
    munmap(range.start - PAGE, PAGE + range.size);
    return hipSuccess;
}

hipError_t hipHostRegister(void *host, size_t size, unsigned flags) {
    CALL(hipErrorInvalidValue);
    TRY(check_not_capturing(__func__));
    unsigned known = hipHostRegisterPortable | hipHostRegisterMapped | hipHostRegisterIoMemory |
                     hipExtHostRegisterCoarseGrained;
    REFUSE_IF(!host || !size || flags & ~known, hipErrorInvalidValue, "no memory, or a bad flag");
    REFUSE_IF(range_at(host).start, hipErrorHostMemoryAlreadyRegistered, "registered twice");
    /* Older runtimes accept the flag, and do nothing with it. */
    bool cached = flags & hipExtHostRegisterCoarseGrained && !is_set_to("EMULATOR_UNCACHED", "1");
    add((Range){host, size, .on_host = true, .cached = cached});
    return hipSuccess;
}

hipError_t hipHostGetDevicePointer(void **device, void *host, unsigned flags) {
    CALL(hipErrorInvalidValue);
    REFUSE_IF(!range_at(host).start, hipErrorInvalidValue, "the memory is not registered");
    *device = host;
    return hipSuccess;
}

hipError_t hipHostUnregister(void *host) {
    CALL(hipErrorInvalidValue);
    TRY(check_not_capturing(__func__));
    Range range = range_at(host);
    REFUSE_IF(range.start != host || !range.on_host, hipErrorHostMemoryNotRegistered,
              "the memory is not registered");
    bool still_mapped = msync((void *)((size_t)host / PAGE * PAGE), PAGE, MS_ASYNC) == 0;
    assert(still_mapped); /* or the driver would have stopped the process's queues */
    drop(host);
    return hipSuccess;
}

/* Graphs of the stand-in hold only kernels. */
static hipError_t enqueue(const char *call, hipStream_t stream) {
    TRY(check_stream(call, stream));
    if (((Handle *)stream)->capture) return refuse(call, hipErrorNotSupported, "not emulated");
    ((Handle *)stream)->queued++;
    return hipSuccess;
}

hipError_t hipMemsetAsync(void *address, int value, size_t size, hipStream_t stream) {
    CALL(hipErrorInvalidValue);
    if (!size) return hipSuccess;
    Range range = range_at(address);
    REFUSE_IF(!range.start || overruns(range, address, size), hipErrorInvalidValue,
              "outside every allocation");
    TRY(enqueue(__func__, stream));
    if (value || size < range.size || range.on_host) memset(address, value, size);
    else madvise(address, size, MADV_DONTNEED); /* zeros that take no memory */
    return hipSuccess;
}

hipError_t hipMemcpyAsync(void *target, const void *source, size_t size, hipMemcpyKind kind,
                          hipStream_t stream) {
    CALL(hipErrorInvalidValue);
    if (!size) return check_stream(__func__, stream);
    Range to = range_at(target), from = range_at(source);
    REFUSE_IF(!target || !source, hipErrorInvalidValue, "a null pointer");
    REFUSE_IF(kind > hipMemcpyDefault, hipErrorInvalidMemcpyDirection, "an unknown direction");
    REFUSE_IF((kind == hipMemcpyDeviceToHost && !from.start) ||
                  (kind == hipMemcpyHostToDevice && !to.start),
              hipErrorInvalidValue, "the direction does not fit the memory");
    REFUSE_IF(overruns(to, target, size) || overruns(from, source, size), hipErrorInvalidValue,
              "past the end of an allocation");
    TRY(enqueue(__func__, stream));
    /* It is only asynchronous where one side is device memory, and HIP knows the other. */
    if (!to.start || !from.start || (to.on_host && from.on_host)) {
        hidden_waits++;
        finish((Handle *)stream);
    }
    memmove(target, source, size);
    return hipSuccess;
}

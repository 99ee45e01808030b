/* HIP's handles, streams, events and graphs. */
#include "hip.h"

#include <time.h>

/* A stream's pool of kernel arguments. An instantiated graph has a stream of its own in the
 * runtime that scripts/start installs (ROCm/rocm-systems#10257). */
enum { STREAM_KIB = 4096 };

static Handle *handles;
static pthread_mutex_t list = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local Handle *own_capture; /* this thread's, unless its mode is relaxed */
int blocking_waits;                       /* set by hipSetDeviceFlags */

/* Handles */

Handle *create(Kind kind, int kib) {
    Handle *handle = calloc(1, sizeof *handle);
    handle->kind = kind;
    driver_kib += handle->kib = kib;
    LOCKED(list, handle->next = handles; handles = handle);
    live++;
    return handle;
}

bool is_alive(const void *handle, Kind kind) {
    bool found = false;
    LOCKED(list, for (Handle *each = handles; each && !found; each = each->next) {
        found = each == handle && each->kind == kind;
    });
    return found;
}

void destroy(void *opaque) {
    Handle *handle = opaque, **link = &handles;
    LOCKED(list, while (*link != handle) link = &(*link)->next; *link = handle->next);
    driver_kib -= handle->kib;
    free(handle->launches);
    free(handle);
    live--;
}

/* Streams. The null stream is not emulated: nothing here should share it with a host program. */

hipError_t check_stream(const char *call, hipStream_t stream) {
    if (!is_alive(stream, STREAM)) return refuse(call, hipErrorContextIsDestroyed, "no stream");
    bool spoiled = ((Handle *)stream)->capture == hipStreamCaptureStatusInvalidated;
    return spoiled ? last_error = hipErrorStreamCaptureInvalidated : hipSuccess;
}

static hipError_t spoil(const char *call, Handle *stream, hipError_t error) {
    stream->capture = hipStreamCaptureStatusInvalidated;
    return refuse(call, error, "not allowed during a capture");
}

hipError_t check_not_capturing(const char *call) {
    return own_capture ? spoil(call, own_capture, hipErrorStreamCaptureUnsupported) : hipSuccess;
}

static hipError_t check_waitable(const char *call, hipStream_t stream) {
    TRY(check_stream(call, stream));
    Handle *handle = (Handle *)stream;
    if (handle->capture) return spoil(call, handle, hipErrorStreamCaptureUnsupported);
    return check_not_capturing(call);
}

hipError_t hipSetDeviceFlags(unsigned flags) {
    CALL(hipErrorInvalidValue);
    unsigned schedule = flags & hipDeviceScheduleMask;
    unsigned known = hipDeviceScheduleMask | hipDeviceMapHost | hipDeviceLmemResizeToMax;
    REFUSE_IF(flags & ~known || schedule & (schedule - 1), hipErrorInvalidValue, "a bad flag");
    blocking_waits = schedule == hipDeviceScheduleBlockingSync;
    return hipSuccess;
}

hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags) {
    CALL(hipErrorOutOfMemory);
    REFUSE_IF(flags & ~hipStreamNonBlocking, hipErrorInvalidValue, "a bad flag");
    Handle *handle = create(STREAM, STREAM_KIB);
    handle->spins = !blocking_waits; /* a later hipSetDeviceFlags does not change it */
    spinning_streams += handle->spins;
    *stream = (hipStream_t)handle;
    return hipSuccess;
}

hipError_t hipStreamDestroy(hipStream_t stream) {
    CALL(hipErrorInvalidValue);
    REFUSE_IF(!is_alive(stream, STREAM), hipErrorContextIsDestroyed, "no stream");
    if (own_capture == (Handle *)stream) own_capture = NULL;
    LOCKED(list, for (Handle *each = handles; each; each = each->next) {
        if (each->stream == (Handle *)stream) each->work = 0; /* done */
    });
    spinning_streams -= ((Handle *)stream)->spins;
    destroy(stream);
    return hipSuccess;
}

void finish(Handle *stream) { stream->done = stream->queued; }

static bool is_done(const Handle *stream, long work) { return !work || stream->done >= work; }

/* Busy twice, so that polling loops turn. "Not ready" never becomes the thread's last error. */
static hipError_t poll(Handle *stream, long work) {
    if (is_done(stream, work)) return hipSuccess;
    if (is_set_to("EMULATOR_BUSY", "1") || ++stream->polls % 3) return hipErrorNotReady;
    stream->done = work;
    return hipSuccess;
}

static hipError_t wait_for(Handle *stream, long work, bool sleeps) {
    if (is_done(stream, work)) return hipSuccess;
    ++*(sleeps || blocking_waits ? &sleeping_waits : &spinning_waits);
    stream->done = work;
    return hipSuccess;
}

hipError_t hipStreamQuery(hipStream_t stream) {
    CALL(hipErrorIllegalAddress);
    TRY(check_waitable(__func__, stream));
    return poll((Handle *)stream, ((Handle *)stream)->queued);
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
    CALL(hipErrorIllegalAddress);
    TRY(check_waitable(__func__, stream));
    return wait_for((Handle *)stream, ((Handle *)stream)->queued, false);
}

/* Events. One that was never recorded counts as done. */

hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags) {
    CALL(hipErrorOutOfMemory);
    unsigned releases = hipEventReleaseToDevice | hipEventReleaseToSystem |
                        hipEventDisableSystemFence;
    unsigned known = releases | hipEventBlockingSync | hipEventDisableTiming | hipEventInterprocess;
    REFUSE_IF(flags & ~known || __builtin_popcount(flags & releases) > 1 ||
                  (flags & hipEventInterprocess && !(flags & hipEventDisableTiming)),
              hipErrorInvalidValue, "a bad flag");
    Handle *handle = create(EVENT, 0);
    handle->flags = flags;
    *event = (hipEvent_t)handle;
    return hipSuccess;
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
    CALL(hipErrorIllegalAddress);
    REFUSE_IF(!is_alive(event, EVENT), hipErrorInvalidHandle, "no event");
    TRY(check_stream(__func__, stream));
    Handle *handle = (Handle *)event;
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    handle->milliseconds = time.tv_sec * 1e3 + time.tv_nsec / 1e6;
    handle->stream = (Handle *)stream;
    handle->captured = handle->stream->capture;
    handle->work = handle->captured ? 0 : ++handle->stream->queued;
    return hipSuccess;
}

static hipError_t check_event(const char *call, Handle *event) {
    if (!is_alive(event, EVENT)) return refuse(call, hipErrorInvalidHandle, "no event");
    if (event->captured && is_alive(event->stream, STREAM) && event->stream->capture) {
        return spoil(call, event->stream, hipErrorCapturedEvent);
    }
    return event->stream ? check_not_capturing(call) : hipSuccess;
}

hipError_t hipEventQuery(hipEvent_t event) {
    CALL(hipErrorIllegalAddress);
    Handle *handle = (Handle *)event;
    TRY(check_event(__func__, handle));
    return poll(handle->stream, handle->work);
}

hipError_t hipEventSynchronize(hipEvent_t event) {
    CALL(hipErrorIllegalAddress);
    Handle *handle = (Handle *)event;
    TRY(check_event(__func__, handle));
    /* HIP compares all of the flags, so any other beside this one makes it spin. */
    return wait_for(handle->stream, handle->work, handle->flags == hipEventBlockingSync);
}

hipError_t hipEventElapsedTime(float *milliseconds, hipEvent_t start, hipEvent_t stop) {
    CALL(hipErrorInvalidHandle);
    Handle *both[] = {(Handle *)start, (Handle *)stop};
    for (int i = 0; i < 2; i++) {
        REFUSE_IF(!is_alive(both[i], EVENT) || !both[i]->stream ||
                      both[i]->flags & hipEventDisableTiming,
                  hipErrorInvalidHandle, "no event that was recorded with its time");
        if (!is_done(both[i]->stream, both[i]->work)) return hipErrorNotReady;
    }
    *milliseconds = both[1]->milliseconds - both[0]->milliseconds;
    return hipSuccess;
}

hipError_t hipEventDestroy(hipEvent_t event) {
    CALL(hipErrorInvalidHandle);
    REFUSE_IF(!is_alive(event, EVENT), hipErrorContextIsDestroyed, "no event");
    destroy(event);
    return hipSuccess;
}

/* Graphs */

static Handle *with_launches(Handle *target, const Handle *source) {
    size_t bytes = source->launch_count * sizeof(Launch);
    target->launches = malloc(bytes + 1);
    if (bytes) memcpy(target->launches, source->launches, bytes);
    target->launch_count = source->launch_count;
    return target;
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
    CALL(hipErrorStreamCaptureUnsupported);
    TRY(check_stream(__func__, stream));
    Handle *handle = (Handle *)stream;
    REFUSE_IF(mode > hipStreamCaptureModeRelaxed, hipErrorInvalidValue, "an unknown mode");
    REFUSE_IF(handle->capture, hipErrorIllegalState, "it is capturing already");
    handle->capture = hipStreamCaptureStatusActive;
    handle->mode = mode;
    handle->capturer = pthread_self();
    handle->launch_count = 0;
    if (mode != hipStreamCaptureModeRelaxed) own_capture = handle;
    return hipSuccess;
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t *graph) {
    Handle *handle = (Handle *)stream;
    REFUSE_IF(!is_alive(stream, STREAM), hipErrorContextIsDestroyed, "no stream");
    REFUSE_IF(!handle->capture, hipErrorIllegalState, "it is not capturing");
    REFUSE_IF(handle->mode != hipStreamCaptureModeRelaxed &&
                  !pthread_equal(handle->capturer, pthread_self()),
              hipErrorStreamCaptureWrongThread, "another thread began the capture");
    bool spoiled = handle->capture == hipStreamCaptureStatusInvalidated;
    handle->capture = hipStreamCaptureStatusNone;
    if (own_capture == handle) own_capture = NULL;
    *graph = NULL;
    CALL(hipErrorStreamCaptureInvalidated);
    if (spoiled) return last_error = hipErrorStreamCaptureInvalidated;
    *graph = (hipGraph_t)with_launches(create(GRAPH, 0), handle);
    return hipSuccess;
}

hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t *executable, hipGraph_t graph,
                                        unsigned long long flags) {
    CALL(hipErrorOutOfMemory);
    unsigned known = hipGraphInstantiateFlagAutoFreeOnLaunch |
                     hipGraphInstantiateFlagUseNodePriority;
    REFUSE_IF(!is_alive(graph, GRAPH), hipErrorInvalidValue, "no graph");
    REFUSE_IF(flags & ~known, hipErrorInvalidValue, "a bad flag");
    const char *cost = getenv("EMULATOR_GRAPH_KIB");
    Handle *handle = create(EXECUTABLE_GRAPH, cost ? atoi(cost) : STREAM_KIB);
    *executable = (hipGraphExec_t)with_launches(handle, (Handle *)graph);
    graphs++;
    return hipSuccess;
}

hipError_t hipGraphLaunch(hipGraphExec_t executable, hipStream_t stream) {
    CALL(hipErrorLaunchFailure);
    REFUSE_IF(!is_alive(executable, EXECUTABLE_GRAPH), hipErrorInvalidValue, "no graph");
    TRY(check_stream(__func__, stream));
    REFUSE_IF(((Handle *)stream)->capture, hipErrorNotSupported, "not emulated");
    ((Handle *)stream)->queued++;
    graph_launches++;
    Handle *graph = (Handle *)executable;
    for (int i = 0; i < graph->launch_count; i++) TRY(execute(graph->launches + i));
    return hipSuccess;
}

hipError_t hipGraphDestroy(hipGraph_t graph) {
    CALL(hipErrorInvalidValue);
    REFUSE_IF(!is_alive(graph, GRAPH), hipErrorInvalidValue, "no graph");
    destroy(graph);
    return hipSuccess;
}

hipError_t hipGraphExecDestroy(hipGraphExec_t executable) {
    CALL(hipErrorInvalidValue);
    REFUSE_IF(!is_alive(executable, EXECUTABLE_GRAPH), hipErrorInvalidValue, "no graph");
    destroy(executable);
    graphs--;
    return hipSuccess;
}

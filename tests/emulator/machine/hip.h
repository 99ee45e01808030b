/* The HIP runtime, on host memory and the emulated GPU. It is compiled against AMD's own header,
 * and follows the rules of AMD's source (hipamd in ROCm/clr): what that refuses is refused with the
 * same error, and what that ignores is ignored. Kernels and copies run at the time of the call.
 * docs/internals/emulator.md lists the variables that make it misbehave. */
#pragma once
#define _GNU_SOURCE
#include <hip/hip_runtime_api.h>
#include <pthread.h>
#include <stdlib.h>

#include "machine.h"

enum { PAGE = 4096, MIB = 1 << 20 };

/* Counters, which tests read by name. They are defined in hip_errors.c. */
extern _Atomic int live;             /* handles, allocations and registrations */
extern _Atomic int graphs;           /* instantiated, and not yet destroyed */
extern _Atomic int graph_launches;
extern _Atomic int driver_kib;       /* GPU memory that the runtime holds for streams and graphs */
extern _Atomic int sleeping_waits;   /* calls that waited for work, asleep */
extern _Atomic int spinning_waits;   /* the same, on a busy core */
extern _Atomic int hidden_waits;     /* "asynchronous" copies that waited for their stream */
extern _Atomic int spinning_streams; /* streams that keep a core busy while the process is idle */
extern _Atomic int gil_releases;     /* calls from a thread that had let go of Python's GIL */
extern _Thread_local int last_error;

/* hip_errors.c */
void enter(void);
hipError_t refuse(const char *call, hipError_t error, const char *why);
bool is_set_to(const char *variable, const char *value);

/* Begins every call that can fail. EMULATOR_FAIL makes it return `error`. */
#define CALL(error) \
    enter();        \
    if (is_set_to("EMULATOR_FAIL", __func__)) return last_error = error
#define REFUSE_IF(condition, error, why) \
    if (condition) return refuse(__func__, error, why)
#define TRY(expression)                    \
    do {                                   \
        hipError_t error_ = (expression);  \
        if (error_) return error_;         \
    } while (0)
#define LOCKED(mutex, statement)      \
    do {                              \
        pthread_mutex_lock(&mutex);   \
        statement;                    \
        pthread_mutex_unlock(&mutex); \
    } while (0)

typedef enum { STREAM, EVENT, GRAPH, EXECUTABLE_GRAPH } Kind;

typedef struct Handle {
    Kind kind;
    struct Handle *next; /* in the list of those that are alive */
    unsigned flags;
    int kib; /* its share of `driver_kib` */
    /* Streams and graphs */
    Launch *launches;
    int launch_count;
    /* Streams. Work is numbered, and counts as done once it has been waited or polled for. */
    _Atomic long queued, done;
    int polls;
    bool spins;
    hipStreamCaptureStatus capture;
    hipStreamCaptureMode mode;
    pthread_t capturer;
    /* Events */
    struct Handle *stream; /* where it was last recorded */
    long work;             /* the number of that record */
    bool captured;
    double milliseconds;
} Handle;

/* hip_streams.c */
Handle *create(Kind kind, int kib);
bool is_alive(const void *handle, Kind kind);
void destroy(void *handle);
void finish(Handle *stream);
hipError_t check_stream(const char *call, hipStream_t stream);
hipError_t check_not_capturing(const char *call);
/* hip.c */
extern pthread_mutex_t machine;
hipError_t execute(const Launch *launch);

/* A runner and a batch, as module.c gives them to the decode loop. */
#pragma once
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "kernels.h"

#define MAX_SEGMENTS 16 /* MAX_DECODE_ROWS of batch.py */

enum { TABLE = SPACES, GRIDS, SCRATCH, TIMERS, BUFFERS };

typedef struct {
    Machine machine;
    Kernel *const *kernels;
    Py_buffer buffers[BUFFERS];
    pid_t owner;
} Runner;

/* `BoundSegment` of base.py, and those of one batch. */
typedef struct { Py_buffer state; long long position, rows; } Segment;
typedef struct { Segment each[MAX_SEGMENTS]; i64 count, rows; } Segments;

/* These return NULL, or the condition that did not hold. `name` is then the operation's. */
const char *resolve(const Machine *machine, View *view);
const char *execute(Runner *runner, const Segments *batch, const char *program, size_t size, const char **name);

/* How far the decode loop got. */
typedef struct {
    void *visits; /* a VisitsInterface */
    i64 stage;    /* the first to run, and afterwards the first that has not ended */
    bool needs_python;
} Loop;

const char *run_loop(Runner *runner, const Segments *batch, const char *stages, size_t size, Loop *loop, const char **name);

static inline double seconds_on(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

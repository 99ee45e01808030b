/* The store's work without the GIL. It knows only reads that go well: at the first surprise it
   hands the read to Python, which retries, falls back, or names the fault. */
#pragma once
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

typedef long long i64;

/* `Source` of files.py: a descriptor, and what fstat says while its file is unchanged. */
typedef struct {
    int fd;
    i64 size;
    i64 mtime_ns;
    i64 ctime_ns; /* negative: any */
} Source;

#define SOURCE_FORMAT "(iLLL)"
#define SOURCE_FIELDS(source) &(source).fd, &(source).size, &(source).mtime_ns, &(source).ctime_ns

static inline i64 nanoseconds(struct timespec time) {
    return (i64)((uint64_t)time.tv_sec * 1000000000 + time.tv_nsec);
}

static inline i64 now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return nanoseconds(time);
}

/* Ask after reading: a write stamps the file before it changes any byte. */
static inline bool is_unchanged(const Source *source) {
    struct stat status;
    if (fstat(source->fd, &status)) return false;
    if (source->ctime_ns >= 0 && nanoseconds(status.st_ctim) != source->ctime_ns) return false;
    return status.st_size == source->size && nanoseconds(status.st_mtim) == source->mtime_ns;
}

extern PyType_Spec QUEUE_SPEC, JOB_SPEC, ROWS_SPEC, POLICY_SPEC, VISITS_SPEC;
extern PyTypeObject *queue_type, *job_type, *rows_type, *policy_type;
PyObject *decode_rows(PyObject *module, PyObject *arguments);

static inline void free_object(void *object) {
    PyTypeObject *type = Py_TYPE((PyObject *)object);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(object);
    Py_DECREF(type);
}

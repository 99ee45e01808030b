/* The Python boundary: checks every view of a program, then runs it with the GIL released. */
#include "runner.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../../../expert_store/csrc/visits.h"

#define LIMIT ((i64)1 << 31) /* keeps every product of two sizes inside 64 bits */

static const struct { const char *name; size_t size; int views; } OP_TABLE[] = {
#define X(name, views) {#name, sizeof(name), views},
    OPS(X)
#undef X
};

enum {
#define X(name, views) OP_##name,
    OPS(X)
#undef X
    OP_COUNT
};

typedef union {
#define X(name, views) name as_##name;
    OPS(X)
#undef X
    View views[7];
} AnyOp;

static Kernel *const *kernels_for(const char *path) {
#ifdef __x86_64__
#define HAS(feature) __builtin_cpu_supports(feature)
    bool avx2 = HAS("avx2") && HAS("fma"); /* and so F16C */
    if (!strcmp(path, "avx2") && avx2) return avx2_kernels;
    bool avx512bw = avx2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512vl") && HAS("avx512dq");
    if (!strcmp(path, "avx512bw") && avx512bw) return avx512bw_kernels;
    if (!strcmp(path, "avx512") && avx512bw && HAS("avx512vnni") && HAS("avx512vbmi")) return avx512_kernels;
#endif
    return strcmp(path, "portable") ? NULL : portable_kernels;
}

const char *resolve(const Machine *machine, View *view) {
    REQUIRE(0 <= view->space && view->space < SPACES);
    REQUIRE(0 <= view->rows && view->rows < LIMIT && 0 <= view->cols && view->cols < LIMIT);
    REQUIRE(0 < view->ratio && view->ratio < LIMIT);
    i64 width = view_row_bytes(view), size = machine->space_size[view->space];
    REQUIRE(0 <= width && width <= view->stride && view->stride < LIMIT);
    REQUIRE(0 <= view->offset && view->offset <= size);
    REQUIRE(!view->rows || (view->rows - 1) * view->stride + width <= size - view->offset);
    REQUIRE((view->dtype != F32 && view->dtype != I32) || (view->offset | view->stride) % 4 == 0);
    view->data = machine->space[view->space] + view->offset;
    return NULL;
}

static const char *resolve_views(Machine *machine, const Segment *segment, i64 code, AnyOp *op) {
    machine->space[STATE] = segment->state.buf;
    machine->space_size[STATE] = segment->state.len;
    machine->position = segment->position;
    const char *failed = NULL;
    for (int i = 0; i < OP_TABLE[code].views && !failed; i++) failed = resolve(machine, &op->views[i]);
    return failed;
}

/* An operation's `at`, and its views with a row for each token, of which the first is never left out. */
typedef struct { i64 *at; View *views[4]; } TokenRows;

/* Mirrors `slice_rows` of ops.py. `at` is NULL where a row's context and position do not matter. */
static TokenRows token_rows(i64 code, AnyOp *any) {
#define CASE(name, ...) \
    case OP_##name: { name *op = &any->as_##name; return (TokenRows){&op->at, {__VA_ARGS__}}; }
    switch (code) {
    CASE(WriteCache, &op->x, &op->angles)
    CASE(CompressGroup, &op->out)
    CASE(Attend, &op->q, &op->angles, &op->selected)
    CASE(IndexScores, &op->scores, &op->q, &op->weights, &op->candidates)
    CASE(TopGroups, &op->selected, &op->scores, &op->candidates)
    CASE(TopBlocks, &op->candidates, &op->scores)
    default: return (TokenRows){0};
    }
#undef CASE
}

/* Once for each segment, on its rows: the kernels share keys between adjacent positions. */
static const char *run_segments(Runner *runner, const Segments *batch, i64 code, AnyOp *whole) {
    TokenRows all = token_rows(code, whole);
    i64 at = *all.at, rows = all.views[0]->rows, start = 0;
    REQUIRE(0 <= at && 0 <= rows && at <= batch->rows && rows <= batch->rows - at);
    for (const Segment *segment = batch->each; segment < batch->each + batch->count; start += segment++->rows) {
        i64 first = most(at, start), end = least(at + rows, start + segment->rows);
        if (first >= end) continue;
        AnyOp op = *whole;
        const char *failed = resolve_views(&runner->machine, segment, code, &op);
        if (failed) return failed;
        TokenRows part = token_rows(code, &op);
        *part.at = first - start;
        for (int i = 0; i < 4 && part.views[i]; i++) {
            View *view = part.views[i];
            if (!given(view)) continue;
            REQUIRE(view->rows == rows);
            view->data = bytes_at(view, first - at);
            view->rows = end - first;
        }
        if ((failed = runner->kernels[code](&runner->machine, &op))) return failed;
    }
    return NULL;
}

static const char *run_op(Runner *runner, const Segments *batch, i64 code, AnyOp *op) {
    if (batch->count > 1 && token_rows(code, op).at) return run_segments(runner, batch, code, op);
    const char *failed = resolve_views(&runner->machine, &batch->each[0], code, op);
    return failed ? failed : runner->kernels[code](&runner->machine, op);
}

const char *execute(Runner *runner, const Segments *batch, const char *program, size_t size, const char **name) {
    double *timers = runner->buffers[TIMERS].buf; /* each operation's seconds, then this thread's in all */
    if (timers) timers[OP_COUNT] -= seconds_on(CLOCK_THREAD_CPUTIME_ID);
    while (size) {
        i64 code;
        AnyOp op;
        REQUIRE(size >= sizeof code);
        memcpy(&code, program, sizeof code);
        REQUIRE(0 <= code && code < OP_COUNT && size - sizeof code >= OP_TABLE[code].size);
        *name = OP_TABLE[code].name;
        memcpy(&op, program + sizeof code, OP_TABLE[code].size);
        double began = timers ? seconds_on(CLOCK_MONOTONIC) : 0;
        const char *failed = run_op(runner, batch, code, &op);
        if (timers) timers[code] += seconds_on(CLOCK_MONOTONIC) - began;
        if (failed) return failed;
        program += sizeof code + OP_TABLE[code].size;
        size -= sizeof code + OP_TABLE[code].size;
    }
    if (timers) timers[OP_COUNT] += seconds_on(CLOCK_THREAD_CPUTIME_ID);
    return NULL;
}

static void destroy(Runner *runner) {
    /* A forked child has none of the threads to join. */
    if (runner->machine.threads && runner->owner == getpid()) stop_threads(runner->machine.threads);
    for (int i = 0; i < BUFFERS; i++) PyBuffer_Release(&runner->buffers[i]);
    free(runner);
}

static void destroy_capsule(PyObject *capsule) { destroy(PyCapsule_GetPointer(capsule, "runner")); }

static PyObject *create(PyObject *module, PyObject *arguments) {
    Runner *runner = calloc(1, sizeof *runner);
    if (!runner) return PyErr_NoMemory();
    Py_buffer *buffer = runner->buffers;
    Machine *machine = &runner->machine;
    const char *path;
    if (!PyArg_ParseTuple(arguments, "siw*w*w*w*y*w*", &path, &machine->thread_count, &buffer[WORK],
                          &buffer[DENSE], &buffer[SLOTS], &buffer[TABLE], &buffer[GRIDS],
                          &buffer[SCRATCH])) {
        free(runner);
        return NULL;
    }
    i64 private = (i64)machine->thread_count * THREAD_SCRATCH;
    runner->kernels = kernels_for(path);
    if (!runner->kernels || machine->thread_count < 1 || machine->thread_count > MAX_THREADS ||
        buffer[GRIDS].len != sizeof(Grids) || buffer[SCRATCH].len <= private ||
        (uintptr_t)buffer[SCRATCH].buf % 64) {
        destroy(runner);
        return PyErr_Format(PyExc_ValueError, "bad vector path, thread count, grids or scratch");
    }
    for (int i = 0; i < SPACES; i++)
        machine->space[i] = buffer[i].buf, machine->space_size[i] = buffer[i].len;
    machine->slot_table = buffer[TABLE].buf;
    machine->slot_count = buffer[TABLE].len / sizeof *machine->slot_table;
    machine->grids = buffer[GRIDS].buf;
    machine->thread_scratch = buffer[SCRATCH].buf;
    machine->shared_scratch = machine->thread_scratch + private;
    machine->shared_size = buffer[SCRATCH].len - private;
    machine->threads = start_threads(machine->thread_count);
    runner->owner = getpid();
    PyObject *capsule = machine->threads ? PyCapsule_New(runner, "runner", destroy_capsule) : PyErr_NoMemory();
    if (!capsule) destroy(runner);
    return capsule;
}

/* On failure an exception is set. Either way the caller releases the first `count` states. */
static bool parse_segments(PyObject *tuple, Segments *batch) {
    Py_ssize_t count = PyTuple_Size(tuple);
    if (count < 1 || count > MAX_SEGMENTS) {
        PyErr_Format(PyExc_ValueError, "A batch needs 1 to %d segments", MAX_SEGMENTS);
        return false;
    }
    while (batch->count < count) {
        Segment *segment = &batch->each[batch->count];
        if (!PyArg_Parse(PyTuple_GetItem(tuple, batch->count), "(w*LL)", &segment->state, &segment->position, &segment->rows))
            return false;
        batch->count++;
        if (segment->position < 0 || segment->position >= LIMIT || segment->rows < 0 || segment->rows >= LIMIT) {
            PyErr_SetString(PyExc_ValueError, "A segment needs a position and rows in range");
            return false;
        }
        batch->rows += segment->rows;
    }
    return true;
}

/* A program, or with `loop` the stages of a decode loop. It releases `code`. */
static bool run_code(PyObject *capsule, Py_buffer *code, PyObject *segments, Loop *loop) {
    Runner *runner = PyCapsule_GetPointer(capsule, "runner");
    Segments batch;
    batch.count = batch.rows = 0;
    bool ready = runner && parse_segments(segments, &batch);
    const char *name = "A program", *failed = NULL;
    if (ready) {
        Py_BEGIN_ALLOW_THREADS
        if (loop) failed = run_loop(runner, &batch, code->buf, code->len, loop, &name);
        else failed = execute(runner, &batch, code->buf, code->len, &name);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(code);
    for (i64 i = 0; i < batch.count; i++) PyBuffer_Release(&batch.each[i].state);
    if (failed) PyErr_Format(PyExc_ValueError, "%s needs %s", name, failed);
    return ready && !failed;
}

static PyObject *run(PyObject *module, PyObject *arguments) {
    PyObject *capsule, *segments;
    Py_buffer program;
    if (!PyArg_ParseTuple(arguments, "Oy*O!", &capsule, &program, &PyTuple_Type, &segments)) return NULL;
    return run_code(capsule, &program, segments, NULL) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *decode_loop(PyObject *module, PyObject *arguments) {
    PyObject *capsule, *segments, *visits;
    Py_buffer stages;
    long long first;
    if (!PyArg_ParseTuple(arguments, "Oy*O!OL", &capsule, &stages, &PyTuple_Type, &segments, &visits, &first)) return NULL;
    Loop loop = {PyCapsule_GetPointer(visits, VISITS_CAPSULE), first};
    if (!loop.visits) PyBuffer_Release(&stages);
    if (!loop.visits || !run_code(capsule, &stages, segments, &loop)) return NULL;
    return Py_BuildValue("LO", (long long)loop.stage, loop.needs_python ? Py_True : Py_False);
}

static PyObject *set_timers(PyObject *module, PyObject *arguments) {
    PyObject *capsule;
    Py_buffer timers;
    if (!PyArg_ParseTuple(arguments, "Ow*", &capsule, &timers)) return NULL;
    Runner *runner = PyCapsule_GetPointer(capsule, "runner");
    if (!runner || timers.len != (OP_COUNT + 1) * sizeof(double)) {
        PyBuffer_Release(&timers);
        return runner ? PyErr_Format(PyExc_ValueError, "Give a timer for each operation, and one more") : NULL;
    }
    PyBuffer_Release(&runner->buffers[TIMERS]);
    runner->buffers[TIMERS] = timers;
    return Py_NewRef(Py_None);
}

static PyObject *supports(PyObject *module, PyObject *arguments) {
    const char *path;
    return PyArg_ParseTuple(arguments, "s", &path) ? PyBool_FromLong(!!kernels_for(path)) : NULL;
}

PyObject *quantize_blocks(PyObject *module, PyObject *arguments); /* quantize.c */

static PyMethodDef METHODS[] = {
    {"quantize", quantize_blocks, METH_VARARGS, "Quantize blocks of weights to Q6_K or Q5_K, in place."},
    {"create", create, METH_VARARGS, "A runner over these buffers. Its threads end with it."},
    {"run", run, METH_VARARGS, "Run a packed program on a batch's segments."},
    {"decode_loop", decode_loop, METH_VARARGS, "Run packed stages, until their end or until Python is needed."},
    {"set_timers", set_timers, METH_VARARGS, "Add each operation's time to these doubles from now on."},
    {"supports", supports, METH_VARARGS, "Whether this processor can run a vector path."},
    {NULL, NULL, 0, NULL},
};
static struct PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_methods = METHODS};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModule_Create(&MODULE); }

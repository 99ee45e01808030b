/* The Python boundary: checks every view of a program, then runs it with the GIL released. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "kernels.h"

#define LIMIT ((i64)1 << 31) /* keeps every product of two sizes inside 64 bits */

static const struct { const char *name; size_t size; int views; } OP_TABLE[] = {
#define X(name, views) {#name, sizeof(name), views},
    OPS(X)
#undef X
};
#define OP_COUNT (i64)(sizeof OP_TABLE / sizeof *OP_TABLE)

typedef union {
#define X(name, views) name as_##name;
    OPS(X)
#undef X
    View views[7];
} AnyOp;

enum { TABLE = SPACES, GRIDS, SCRATCH, BUFFERS };

typedef struct {
    Machine machine;
    Kernel *const *kernels;
    Py_buffer buffers[BUFFERS];
    pid_t owner;
} Runner;

static Kernel *const *kernels_for(const char *path) {
#ifdef __x86_64__
#define HAS(feature) __builtin_cpu_supports(feature)
    bool avx2 = HAS("avx2") && HAS("fma"); /* and so F16C */
    if (!strcmp(path, "avx2") && avx2) return avx2_kernels;
    if (!strcmp(path, "avx512") && avx2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512vl") &&
        HAS("avx512dq") && HAS("avx512vnni") && HAS("avx512vbmi"))
        return avx512_kernels;
#endif
    return strcmp(path, "portable") ? NULL : portable_kernels;
}

static const char *resolve(const Machine *machine, View *view) {
    REQUIRE(0 <= view->space && view->space < SPACES);
    REQUIRE(0 <= view->rows && view->rows < LIMIT && 0 <= view->cols && view->cols < LIMIT);
    REQUIRE(0 < view->ratio && view->ratio < LIMIT);
    i64 width = row_bytes(view->dtype, view->cols), size = machine->space_size[view->space];
    REQUIRE(0 <= width && width <= view->stride && view->stride < LIMIT);
    REQUIRE(0 <= view->offset && view->offset <= size);
    REQUIRE(!view->rows || (view->rows - 1) * view->stride + width <= size - view->offset);
    REQUIRE((view->dtype != F32 && view->dtype != I32) || (view->offset | view->stride) % 4 == 0);
    view->data = machine->space[view->space] + view->offset;
    return NULL;
}

static const char *execute(Runner *runner, const char *program, size_t size, const char **name) {
    while (size) {
        i64 code;
        AnyOp op;
        REQUIRE(size >= sizeof code);
        memcpy(&code, program, sizeof code);
        REQUIRE(0 <= code && code < OP_COUNT && size - sizeof code >= OP_TABLE[code].size);
        *name = OP_TABLE[code].name;
        memcpy(&op, program + sizeof code, OP_TABLE[code].size);
        const char *failed = NULL;
        for (int i = 0; i < OP_TABLE[code].views && !failed; i++)
            failed = resolve(&runner->machine, &op.views[i]);
        if (failed || (failed = runner->kernels[code](&runner->machine, &op))) return failed;
        program += sizeof code + OP_TABLE[code].size, size -= sizeof code + OP_TABLE[code].size;
    }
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

static PyObject *run(PyObject *module, PyObject *arguments) {
    PyObject *capsule;
    Py_buffer program, state;
    long long position;
    if (!PyArg_ParseTuple(arguments, "Oy*w*L", &capsule, &program, &state, &position)) return NULL;
    Runner *runner = PyCapsule_GetPointer(capsule, "runner");
    const char *name = "A program", *failed = position < 0 || position >= LIMIT ? "a position in range" : NULL;
    if (runner && !failed) {
        runner->machine.space[STATE] = state.buf, runner->machine.space_size[STATE] = state.len;
        runner->machine.position = position;
        Py_BEGIN_ALLOW_THREADS
        failed = execute(runner, program.buf, program.len, &name);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&program);
    PyBuffer_Release(&state);
    if (!runner) return NULL;
    if (failed) return PyErr_Format(PyExc_ValueError, "%s needs %s", name, failed);
    return Py_NewRef(Py_None);
}

static PyObject *supports(PyObject *module, PyObject *arguments) {
    const char *path;
    return PyArg_ParseTuple(arguments, "s", &path) ? PyBool_FromLong(!!kernels_for(path)) : NULL;
}

static PyMethodDef METHODS[] = {
    {"create", create, METH_VARARGS, "A runner over these buffers. Its threads end with it."},
    {"run", run, METH_VARARGS, "Run a packed program on a context's state, at a position."},
    {"supports", supports, METH_VARARGS, "Whether this processor can run a vector path."},
    {NULL, NULL, 0, NULL},
};
static struct PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_methods = METHODS};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModule_Create(&MODULE); }

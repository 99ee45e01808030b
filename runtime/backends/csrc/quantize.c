/* The Python boundary of the quantizers in quantize.h. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <string.h>

#include "kernels.h"

#define BLOCK 256

typedef void Quantize(const View *out, const View *source);
Quantize portable_quantize, avx2_quantize, avx512bw_quantize, avx512_quantize;

static Quantize *quantizer_for(const char *path) {
#ifdef __x86_64__
    if (!strcmp(path, "avx2")) return avx2_quantize;
    if (!strcmp(path, "avx512bw")) return avx512bw_quantize;
    if (!strcmp(path, "avx512")) return avx512_quantize;
#endif
    return portable_quantize;
}

static bool can_quantize(i64 from, i64 to) {
    bool is_wide = from == F32 || from == F16 || from == BF16 || from == Q8_0 || from == Q6_K;
    return is_wide && (to == Q6_K || to == Q5_K) && from != to;
}

/* quantize(path, buffer, start, blocks, source_dtype, dtype). The blocks of 256 values at `start` are
 * quantized to the front of the same buffer. */
PyObject *quantize_blocks(PyObject *module, PyObject *arguments) {
    const char *path;
    Py_buffer buffer;
    Py_ssize_t start, blocks;
    int from, to;
    if (!PyArg_ParseTuple(arguments, "sw*nnii", &path, &buffer, &start, &blocks, &from, &to)) return NULL;
    PyObject *supported = PyObject_CallMethod(module, "supports", "s", path);
    bool valid = supported == Py_True && can_quantize(from, to) && 0 <= start && start <= buffer.len && 0 <= blocks &&
                 blocks <= (buffer.len - start) / row_bytes(from, BLOCK);
    Py_XDECREF(supported);
    if (valid) {
        uint8_t *bytes = buffer.buf;
        View source = {.dtype = from, .data = bytes + start, blocks, BLOCK, row_bytes(from, BLOCK)};
        View out = {.dtype = to, .data = bytes, blocks, BLOCK, row_bytes(to, BLOCK)};
        Py_BEGIN_ALLOW_THREADS
        quantizer_for(path)(&out, &source);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&buffer);
    if (!valid) return PyErr_Format(PyExc_ValueError, "bad vector path, weight types or range of blocks");
    return Py_NewRef(Py_None);
}

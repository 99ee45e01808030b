/* Rows whose values are codebook[code] * scales[scale], with one scale for each run of 32. */
#include "store.h"

#define RUN 32
#define SHORT_CALL_BYTES (4 << 20) /* of output: under a millisecond, for which it keeps the GIL */

typedef struct {
    i64 row_bytes;
    i64 runs;
    i64 codes_at, codes_step; /* of the first run, and from one run to the next */
    i64 scale_at, scale_step;
    bool has_nibbles;     /* the low halves of 16 bytes, then their high halves */
    bool has_wide_scales; /* two bytes, little-endian */
} Layout;

static void decode_row(const Layout *layout, const float *restrict codebook, const float *scales,
                       const uint8_t *restrict row, float *restrict out) {
    for (i64 run = 0; run < layout->runs; run++, out += RUN) {
        const uint8_t *codes = row + layout->codes_at + run * layout->codes_step;
        const uint8_t *index = row + layout->scale_at + run * layout->scale_step;
        float scale = scales[layout->has_wide_scales ? index[0] | index[1] << 8 : index[0]];
        if (layout->has_nibbles) {
            for (int i = 0; i < RUN / 2; i++) {
                out[i] = codebook[codes[i] & 15] * scale;
                out[i + RUN / 2] = codebook[codes[i] >> 4] * scale;
            }
        } else {
            for (int i = 0; i < RUN; i++) out[i] = codebook[codes[i]] * scale;
        }
    }
}

static bool fits(const Layout *layout, i64 at, i64 step, i64 size) {
    bool small = at >= 0 && at <= layout->row_bytes && step >= 0 && step <= layout->row_bytes;
    return small && at + (layout->runs - 1) * step + size <= layout->row_bytes;
}

PyObject *decode_rows(PyObject *module, PyObject *arguments) {
    Layout layout;
    Py_buffer codebook, scales, raw, out;
    if (!PyArg_ParseTuple(arguments, "LL(LL)(LL)y*y*y*w*", &layout.row_bytes, &layout.runs, &layout.codes_at,
                          &layout.codes_step, &layout.scale_at, &layout.scale_step, &codebook, &scales, &raw, &out))
        return NULL;
    layout.has_nibbles = codebook.len == 16 * sizeof(float);
    layout.has_wide_scales = scales.len == 65536 * sizeof(float);
    bool valid = (layout.has_nibbles || codebook.len == 256 * sizeof(float))
        && (layout.has_wide_scales || scales.len == 256 * sizeof(float))
        && 0 < layout.runs && layout.runs <= layout.row_bytes && layout.row_bytes < INT32_MAX
        && fits(&layout, layout.codes_at, layout.codes_step, layout.has_nibbles ? RUN / 2 : RUN)
        && fits(&layout, layout.scale_at, layout.scale_step, layout.has_wide_scales ? 2 : 1)
        && raw.len / layout.row_bytes * layout.runs * RUN * (i64)sizeof(float) == out.len;
    PyThreadState *released = out.len > SHORT_CALL_BYTES ? PyEval_SaveThread() : NULL;
    for (i64 row = 0; valid && row < raw.len / layout.row_bytes; row++)
        decode_row(&layout, codebook.buf, scales.buf, (uint8_t *)raw.buf + row * layout.row_bytes,
                   (float *)out.buf + row * layout.runs * RUN);
    if (released) PyEval_RestoreThread(released);
    PyBuffer_Release(&codebook);
    PyBuffer_Release(&scales);
    PyBuffer_Release(&raw);
    PyBuffer_Release(&out);
    return valid ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "The layout does not fit the rows");
}

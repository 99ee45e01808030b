/* The module `_sampling`: the passes over a row of logits. Each takes well under a millisecond
   and keeps the GIL. numpy would release it at every pass, and wait 5 ms for it beside a busy thread. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* The loops over a whole row are plain C that the compiler vectorizes, for AVX2 as well where the
   loader can choose. Both copies give the same bits. */
#if defined(__x86_64__) && defined(__GLIBC__)
#define VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORIZED
#endif

#define SUMS 4    /* running sums of a block's weights. Their number decides a seed's tokens */
#define BLOCK 256 /* tokens whose weights are summed together */
#define DIGIT_BITS 12
#define DIGITS (1 << DIGIT_BITS)

typedef long long i64;

/* A token's gap below the highest logit, then its id. Positive floats sort as their bits do, so
   the likeliest token has the lowest key, and ties go to the lower id. */
typedef uint64_t Key;
#define ID(key) ((uint32_t)(key))

typedef struct {
    const float *logits; /* [vocab] */
    i64 vocab;
    float highest, temperature;
    float widest_gap; /* below the highest logit, that min_p allows */
    float *weights;   /* [vocab]: probabilities, scaled so that the highest is 1 */
    Key *keys, *spare; /* [vocab] each */
} Row;

typedef union { float value; int32_t bits; } Float;

static inline int32_t bits_of(float value) { return (Float){.value = value}.bits; }
static inline float from_bits(int32_t bits) { return (Float){.bits = bits}.value; }
static inline i64 block_end(i64 start, i64 count) { return start + BLOCK < count ? start + BLOCK : count; }

/* For x from -87 to 0: x = n ln 2 + r, and a Taylor series in r. */
static inline float exponential(float x) {
    float n = (x * 1.44269504f + 12582912.0f) - 12582912.0f; /* rounds to an integer */
    float r = x - n * 0.693145752f - n * 1.42860677e-6f;
    float series = 1 / 24.0f + r * (1 / 120.0f + r * (1 / 720.0f + r * (1 / 5040.0f)));
    series = 1 + r * (1 + r * (0.5f + r * (1 / 6.0f + r * series)));
    return from_bits(bits_of(series) + (int32_t)n * (1 << 23));
}

/* Fills in the weights of one block, and returns their sum. `allowed` counts what min_p leaves. */
VECTORIZED static double weigh_block(const Row *row, i64 start, i64 *allowed) {
    const float highest = row->highest, temperature = row->temperature, widest_gap = row->widest_gap;
    const float *logits = row->logits + start;
    float *restrict weights = row->weights + start;
    int size = block_end(start, row->vocab) - start, count = 0;
    for (int i = 0; i < size; i++) {
        float gap = highest - logits[i], exponent = gap / -temperature;
        int32_t is_allowed = gap <= widest_gap;
        int32_t mask = -(is_allowed & (exponent >= -87.0f));
        weights[i] = from_bits(bits_of(exponential(from_bits(bits_of(exponent) & mask))) & mask);
        count += is_allowed;
    }
    *allowed += count;

    double sums[SUMS] = {0};
    i64 i = 0; /* an int may wrap under Python's -fwrapv, which stops the vectorizer */
    for (; i + SUMS <= size; i += SUMS)
        for (i64 sum = 0; sum < SUMS; sum++) sums[sum] += weights[i + sum];
    for (; i < size; i++) sums[i % SUMS] += weights[i];
    return sums[0] + sums[1] + sums[2] + sums[3];
}

/* The token at which the weights, in order of id, pass `target`. Never one without weight. */
static i64 draw_by_id(const Row *row, const double *block_sums, i64 blocks, double target) {
    while (block_sums[blocks - 1] == 0) blocks--;
    i64 block = 0, token = 0;
    for (; block < blocks - 1 && block_sums[block] <= target; block++) target -= block_sums[block];
    for (i64 id = block * BLOCK; id < row->vocab && id < (block + 1) * BLOCK; id++) {
        if (row->weights[id] == 0) continue;
        token = id;
        if ((target -= row->weights[id]) < 0) break;
    }
    return token;
}

/* Makes the keys of the tokens with at least this weight. Returns their count. */
static i64 collect(const Row *row, float least_weight) {
    i64 count = 0;
    for (i64 id = 0; id < row->vocab; id++) {
        float gap = fabsf(row->highest - row->logits[id]);
        uint32_t bits;
        memcpy(&bits, &gap, sizeof bits);
        row->keys[count] = (Key)bits << 32 | id;
        count += row->weights[id] >= least_weight;
    }
    return count;
}

typedef enum { COUNT_REACHES, WEIGHT_REACHES, WEIGHT_PASSES } Rule;

/* The key at which the tokens, likeliest first, add up to `target`. A radix selection: it sorts nothing. */
static Key select_key(const Row *row, i64 count, Rule rule, double target) {
    const Key *keys = row->keys;
    for (int shift = 63 - DIGIT_BITS; count > 1; shift = shift > DIGIT_BITS ? shift - DIGIT_BITS : 0) {
        double sums[DIGITS] = {0};
        for (i64 i = 0; i < count; i++)
            sums[keys[i] >> shift & (DIGITS - 1)] += rule == COUNT_REACHES ? 1 : row->weights[ID(keys[i])];
        int last = DIGITS - 1, digit = 0;
        while (sums[last] == 0) last--;
        for (; digit < last; target -= sums[digit++])
            if (sums[digit] > 0 && (rule == WEIGHT_PASSES ? sums[digit] > target : sums[digit] >= target)) break;
        i64 kept = 0;
        for (i64 i = 0; i < count; i++) {
            Key key = keys[i];
            row->spare[kept] = key;
            kept += (key >> shift & (DIGITS - 1)) == (Key)digit;
        }
        keys = row->spare;
        count = kept;
    }
    return keys[0];
}

/* Drops the keys after `last`. Returns the weight of those that stay. */
static double keep_through(const Row *row, i64 *count, Key last) {
    i64 kept = 0;
    for (i64 i = 0; i < *count; i++) {
        Key key = row->keys[i];
        row->keys[kept] = key;
        kept += key <= last;
    }
    double total = 0;
    for (i64 i = 0; i < kept; i++) total += row->weights[ID(row->keys[i])];
    *count = kept;
    return total;
}

/* Without top_k and top_p, tokens are drawn in order of id. With them, of likelihood. */
static i64 draw_token(const Row *row, i64 top_k, double top_p, double draw) {
    double *block_sums = (double *)row->spare, total = 0;
    i64 blocks = 0, allowed = 0;
    for (i64 start = 0; start < row->vocab; start += BLOCK) total += block_sums[blocks++] = weigh_block(row, start, &allowed);
    if (top_k >= allowed) top_k = 0; /* it would remove nothing */
    if (!top_k && top_p >= 1) return draw_by_id(row, block_sums, blocks, draw * total);

    /* All tokens that are lighter than this weigh less together than what top_p leaves out. */
    double light = top_k ? 0 : (1 - top_p) * total / row->vocab / 2;
    i64 count = collect(row, fmax(light, 1e-38));
    if (top_k) total = keep_through(row, &count, select_key(row, count, COUNT_REACHES, top_k));
    if (top_p < 1) total = keep_through(row, &count, select_key(row, count, WEIGHT_REACHES, top_p * total));
    return ID(select_key(row, count, WEIGHT_PASSES, draw * total));
}

static PyObject *draw(PyObject *module, PyObject *arguments) {
    Row row;
    Py_buffer logits, scratch;
    i64 top_k;
    double top_p, random;
    if (!PyArg_ParseTuple(arguments, "y*w*fffLdd", &logits, &scratch, &row.highest, &row.temperature, &row.widest_gap,
                          &top_k, &top_p, &random))
        return NULL;
    row.logits = logits.buf;
    row.vocab = logits.len / sizeof(float);
    row.keys = scratch.buf;
    row.spare = row.keys + row.vocab;
    row.weights = (float *)(row.spare + row.vocab);
    bool fits = row.vocab > 0 && scratch.len >= row.vocab * 20;
    i64 token = fits ? draw_token(&row, top_k, top_p, random) : -1;
    PyBuffer_Release(&logits);
    PyBuffer_Release(&scratch);
    return fits ? PyLong_FromLongLong(token) : PyErr_Format(PyExc_ValueError, "The scratch memory is too small");
}

/* An integer that sorts as the float does, with both zeros equal and every NaN above infinity. */
static inline int32_t rank_of(float value) {
    int32_t bits = bits_of(value), size = bits & INT32_MAX;
    int32_t sign = bits >> 31, is_nan = (bits_of(INFINITY) - size) >> 31; /* masks: branches would not vectorize */
    return (((size ^ sign) - sign) | is_nan) & ~(is_nan & INT32_MIN);
}

VECTORIZED static i64 first_highest(const float *values, i64 count) {
    int32_t best = INT32_MIN;
    i64 id = 0;
    for (i64 start = 0; start < count; start += BLOCK) {
        int32_t highest = INT32_MIN;
        for (i64 i = start, end = block_end(start, count); i < end; i++) {
            int32_t rank = rank_of(values[i]);
            highest = rank > highest ? rank : highest;
        }
        if (highest > best) best = highest, id = start;
    }
    while (id < count && rank_of(values[id]) != best) id++;
    return id;
}

static PyObject *argmax(PyObject *module, PyObject *arguments) {
    Py_buffer logits;
    if (!PyArg_ParseTuple(arguments, "y*", &logits)) return NULL;
    i64 id = first_highest(logits.buf, logits.len / sizeof(float));
    PyBuffer_Release(&logits);
    return PyLong_FromLongLong(id);
}

VECTORIZED static PyObject *all_finite(PyObject *module, PyObject *arguments) {
    Py_buffer logits;
    if (!PyArg_ParseTuple(arguments, "y*", &logits)) return NULL;
    const uint32_t *bits = logits.buf;
    uint32_t has_other = 0;
    for (size_t i = 0; i < logits.len / sizeof *bits; i++) has_other |= (bits[i] & 0x7f800000) == 0x7f800000;
    PyBuffer_Release(&logits);
    return PyBool_FromLong(!has_other);
}

static PyMethodDef METHODS[] = {
    {"draw", draw, METH_VARARGS, NULL},
    {"argmax", argmax, METH_VARARGS, NULL},
    {"all_finite", all_finite, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static struct PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "_sampling", .m_methods = METHODS};

PyMODINIT_FUNC PyInit__sampling(void) { return PyModule_Create(&MODULE); }

/* What the module, the thread pool and each vector path share. Mirrors views.py and ops.py. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef int64_t i64;

enum Space { WORK, DENSE, STATE, SLOTS, SPACES };
enum DType {
    F32 = 0, F16 = 1, Q4_0 = 2, Q5_0 = 6, Q8_0 = 8, Q2_K = 10, Q3_K = 11, Q4_K = 12, Q5_K = 13, Q6_K = 14,
    IQ2_XXS = 16, IQ2_XS = 17, IQ3_XXS = 18, IQ1_S = 19, IQ4_NL = 20, IQ3_S = 21, IQ2_S = 22,
    IQ4_XS = 23, I32 = 26, IQ1_M = 29, BF16 = 30, MXFP4 = 39, FP8 = 61, FP4_16 = 62, FP4_32 = 63,
    FP8_ROPE = 64, DTYPES
};

/* name, values and bytes in a block, and the form of its runs (see runs.h) */
#define QUANTIZED_DTYPES(X)                                                          \
    X(Q4_0, 32, 18, PLAIN) X(Q5_0, 32, 22, PLAIN)                                    \
    X(Q8_0, 32, 34, PLAIN) X(Q2_K, 256, 84, HALVES | MINS) X(Q3_K, 256, 110, HALVES) \
    X(Q4_K, 256, 144, MINS) X(Q5_K, 256, 176, MINS) X(Q6_K, 256, 210, HALVES | BIASED) \
    X(IQ2_XXS, 256, 66, MINS | CROSSED) X(IQ2_XS, 256, 74, HALVES) X(IQ2_S, 256, 82, HALVES) \
    X(IQ3_XXS, 256, 98, PLAIN) X(IQ3_S, 256, 110, PLAIN) X(IQ1_S, 256, 50, PLAIN)   \
    X(IQ1_M, 256, 56, HALVES) X(IQ4_NL, 32, 18, PLAIN) X(IQ4_XS, 256, 136, PLAIN) X(MXFP4, 32, 17, PLAIN)

typedef struct {
    i64 space, dtype;
    union { i64 offset; uint8_t *data; }; /* an address once the view has been checked */
    i64 rows, cols, stride, ratio;
} View;

typedef struct { View out, x, weight; i64 groups; } Matmul;
typedef struct { View out, x, weight; double eps; } Norm;
typedef struct { View out, parts, weights; double scale; } Accumulate;
typedef struct {
    View out, mixing, streams, norm, logits, scale, base;
    i64 iterations;
    double eps, mixing_eps;
    i64 mix_first;
} ReadStreams;
typedef struct { View streams, y, mixing; } WriteStreams;
typedef struct { View streams, keys, q_weight, k_weight; double eps; } EngramGate;
typedef struct { View cache, x, norm, angles; i64 at, head_dim; double eps; i64 hadamard; } WriteCache;
typedef struct { View out, inputs, gate_bias; i64 at, ratio; } CompressGroup;
typedef struct {
    View q, keys, values, angles, sinks, extra, selected;
    i64 at, head_dim, window, inverse_rope;
    double scale;
    i64 rounding, oldest;
    double q_eps;
} Attend;
typedef struct { View q, angles; i64 head_dim, rounding, hadamard; } IndexQuery;
typedef struct { View scores, q, weights, keys, candidates; i64 at, block; double scale; } IndexScores;
typedef struct { View selected, scores, candidates; i64 at, ratio, block; } TopGroups;
typedef struct { View candidates, scores; i64 at, ratio, block; } TopBlocks;
typedef struct { View experts, weights, logits, bias, given; double scale; } Route;
typedef struct { View out, x, gate, up, down; double limit; } Ffn;
typedef struct { View out, x, experts, slot_of, gate, up, down; double limit; } RoutedFfn;
typedef struct { View out, x, weight, bias; } Linear;
typedef struct { View x, factor; } Activate;
typedef struct { View q, keys, values; double scale; } AttendAll;

/* name and number of views, in the order of `Op` */
#define OPS(X)                                                                                   \
    X(Matmul, 3) X(Norm, 3) X(Accumulate, 3) X(ReadStreams, 7) X(WriteStreams, 3)                \
    X(EngramGate, 4) X(WriteCache, 4) X(CompressGroup, 3) X(Attend, 7) X(IndexQuery, 2)          \
    X(IndexScores, 5) X(TopGroups, 3) X(TopBlocks, 2) X(Route, 5) X(Ffn, 5) X(RoutedFfn, 7)      \
    X(Linear, 4) X(Activate, 2) X(AttendAll, 3)

/* The IQ codebooks as level numbers. Eight-wide entries hold value i + 4 above value i in byte i. */
typedef struct {
    uint32_t iq2_xs[512], iq2_s[1024], iq3_xxs[256], iq3_s[512], iq1_s[2048];
    /* Values 0, 1, 4, 5 and 2, 3, 6, 7 of each entry, two bits apiece. In the steps, each byte is
     * XORed with the one 16 before it, within each half of the table. */
    uint8_t iq2_xxs_planes[2][256], iq2_xxs_steps[2][256];
    uint16_t iq2_xxs_words[256]; /* both planes of an entry */
} Grids;

#define THREAD_SCRATCH (1 << 20)
#define MAX_THREADS 256
#define MAX_HEAD_DIM 1024
#define MAX_STREAMS 16

typedef struct Threads Threads;

typedef struct {
    Threads *threads;
    int thread_count;
    uint8_t *space[SPACES];
    i64 space_size[SPACES];
    const i64 (*slot_table)[3];
    i64 slot_count;
    const Grids *grids;
    uint8_t *thread_scratch, *shared_scratch;
    i64 shared_size;
    i64 position; /* of the segment whose state is in space[STATE] */
} Machine;

/* Returns NULL, or the condition on its arguments that did not hold. */
typedef const char *Kernel(const Machine *machine, const void *op);
#define REQUIRE(condition) do { if (!(condition)) return #condition; } while (0)

extern Kernel *const portable_kernels[], *const avx2_kernels[], *const avx512bw_kernels[], *const avx512_kernels[];

typedef void Task(const Machine *machine, const void *job, i64 index, void *scratch);

Threads *start_threads(int count);
void stop_threads(Threads *threads);
/* Runs task 0 .. count - 1, each with THREAD_SCRATCH bytes of its thread's own. */
void parallel(const Machine *machine, Task *task, const void *job, i64 count);

static inline i64 least(i64 a, i64 b) { return a < b ? a : b; }
static inline i64 most(i64 a, i64 b) { return a > b ? a : b; }
static inline i64 divide_up(i64 a, i64 b) { return (a + b - 1) / b; }

/* The size of `cols` values, or -1 where they are not whole blocks of a known dtype. */
static inline i64 row_bytes(i64 dtype, i64 cols) {
    switch (dtype) {
    case F32: case I32: return cols * 4;
    case F16: case BF16: return cols * 2;
#define X(name, values, bytes, form) case name: return cols % values ? -1 : cols / values * bytes;
    QUANTIZED_DTYPES(X) X(FP8, 32, 33, ) X(FP4_16, 32, 18, ) X(FP4_32, 32, 17, )
#undef X
    default: return -1;
    }
}

/* How many channels of an FP8_ROPE row are FP8, as in views.py. */
static inline i64 fp8_channels(const View *v) { return (2 * v->cols - v->stride + 62) / 63 * 64; }

/* `row_bytes` of a view. An FP8_ROPE row fills its stride. */
static inline i64 view_row_bytes(const View *v) {
    if (v->dtype != FP8_ROPE) return row_bytes(v->dtype, v->cols);
    return 0 < v->stride && v->stride <= 2 * v->cols + 62 && fp8_channels(v) <= v->cols ? v->stride : -1;
}

static inline uint8_t *bytes_at(const View *v, i64 row) { return v->data + row * v->stride; }
static inline float *floats_at(const View *v, i64 row) { return (float *)bytes_at(v, row); }
static inline int32_t *ints_at(const View *v, i64 row) { return (int32_t *)bytes_at(v, row); }
static inline bool given(const View *v) { return v->rows > 0; }
static inline bool is_floats(const View *v, i64 rows, i64 cols) {
    return v->dtype == F32 && v->rows == rows && v->cols == cols && cols > 0;
}
static inline bool is_ints(const View *v, i64 rows) {
    return v->dtype == I32 && v->rows == rows && v->cols > 0;
}

/* One matrix times a batch of tokens: what the matmul kernels share. */

#define TASK_ROWS 32
#define TASK_TOKENS 264 /* a whole tile of the forward pass, so that its weights are decoded once */
#define FLOAT_TASK_TOKENS 48

typedef struct {
    View weight;
    const uint8_t *x; /* Packed for quantized weights, else floats */
    i64 x_stride, tokens;
    View out;
    const int32_t *out_rows; /* if given, token t goes to row out_rows[t] */
    i64 first_task;
    const uint8_t *next_weight; /* what a thread will most likely read after this one */
} Gemm;

INLINE bool is_float_kind(i64 dtype) { return dtype == F32 || dtype == F16 || dtype == BF16; }
INLINE bool is_weight(const View *weight, i64 rows, i64 cols) {
    return weight->dtype != I32 && weight->dtype < FP8 && weight->rows == rows && weight->cols == cols && rows && cols;
}
INLINE float *output_of(const Gemm *p, i64 token) {
    return floats_at(&p->out, p->out_rows ? p->out_rows[token] : token);
}

/* Lanes past the last row repeat it, and their results are dropped. */
INLINE void point_at_rows(const uint8_t *rows[LANES], const View *weight, i64 first) {
    UNROLL for (int r = 0; r < LANES; r++) rows[r] = bytes_at(weight, least(first + r, weight->rows - 1));
}

/* Where to prefetch from, to have the rows from `row` on. */
INLINE const uint8_t *rows_ahead(const Gemm *p, i64 row) {
    return row < p->weight.rows ? bytes_at(&p->weight, row) : p->next_weight;
}

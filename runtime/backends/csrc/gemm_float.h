/* A matmul task for F32, F16 and BF16 weights. */

/* Values `at ..` of a row of F32, F16 or BF16; past `count` of them, zeros. */
INLINE vf load_widened(const uint8_t *row, i64 dtype, i64 at, i64 count) {
    if (dtype == F32) return load_some((const float *)row + at, count);
    uint16_t some[LANES] = {0};
    const void *from = count >= LANES ? row + 2 * at : memcpy(some, row + 2 * at, 2 * count);
    return dtype == F16 ? load_halves(from) : (vf)(load_shorts(from) << 16);
}

INLINE int step_bytes(int dtype) { return FLOAT_ROWS * LANES * (dtype == F32 ? 4 : 2); }

INLINE void float_step(vf sum[][FLOAT_TOKENS], const uint8_t *const *rows, const float *const *x, i64 at,
                       i64 count, int dtype, int tokens) {
    vf weights[FLOAT_ROWS];
    UNROLL for (int r = 0; r < FLOAT_ROWS; r++) weights[r] = load_widened(rows[r], dtype, at, count);
    UNROLL for (int t = 0; t < tokens; t++) {
        vf values = load_some(x[t] + at, count);
        UNROLL for (int r = 0; r < FLOAT_ROWS; r++) sum[r][t] = fused(weights[r], values, sum[r][t]);
    }
}

/* Float weights need no decoding, so here the lanes run along a row. */
INLINE void float_tile(const Gemm *p, i64 row, i64 end, i64 token, Prefetch *ahead, int dtype, int tokens) {
    const uint8_t *rows[FLOAT_ROWS];
    const float *x[FLOAT_TOKENS];
    UNROLL for (int r = 0; r < FLOAT_ROWS; r++) rows[r] = bytes_at(&p->weight, least(row + r, end - 1));
    UNROLL for (int t = 0; t < tokens; t++) x[t] = (const float *)(p->x + (token + t) * p->x_stride);
    vf sum[FLOAT_ROWS][FLOAT_TOKENS] = {0};
    i64 at = 0, cols = p->weight.cols;
    for (; at + LANES <= cols; at += LANES) {
        prefetch(ahead, step_bytes(dtype));
        float_step(sum, rows, x, at, LANES, dtype, tokens);
    }
    if (at < cols) float_step(sum, rows, x, at, cols - at, dtype, tokens);
    UNROLL for (int t = 0; t < tokens; t++)
        UNROLL for (int r = 0; r < FLOAT_ROWS; r++)
            if (row + r < end) output_of(p, token + t)[row + r] = sum_lanes(sum[r][t]);
}

INLINE void float_rows(const Gemm *p, i64 row, i64 end, i64 token, i64 tokens, int dtype) {
    /* Each tile of tokens prefetches its share of the next rows. */
    i64 step = divide_up(step_bytes(dtype), divide_up(tokens, FLOAT_TOKENS));
    for (; row < end; row += FLOAT_ROWS) {
        Prefetch ahead = {bytes_at(&p->weight, row + FLOAT_ROWS), step};
        i64 t = 0;
        for (; t + FLOAT_TOKENS <= tokens; t += FLOAT_TOKENS) float_tile(p, row, end, token + t, &ahead, dtype, FLOAT_TOKENS);
        UNROLL for (int rest = 1; rest < FLOAT_TOKENS; rest++)
            if (tokens - t == rest) float_tile(p, row, end, token + t, &ahead, dtype, rest);
    }
}

/* Not inlined, so that their loops have the registers to themselves. */
#define X(dtype)                                                                                   \
    static NO_INLINE void float_task_##dtype(const Gemm *p, i64 row, i64 end, i64 token, i64 tokens) { \
        float_rows(p, row, end, token, tokens, dtype);                                             \
    }
X(F32) X(F16) X(BF16)
#undef X

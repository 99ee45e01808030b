/* Matmuls: the inner loops that every weight type shares, and their split into tasks. */

#define PANEL_ROWS (PANEL_VECTORS * LANES)
#define PANEL_RUNS 16  /* a decoded panel stays in L1 */
#define TASK_ROWS 32
#define TASK_TOKENS 264 /* a whole tile of the forward pass, so that its weights are decoded once */
#define FLOAT_TASK_TOKENS 48
#define FILL_TOKENS 4 /* decoding a panel takes about as long as this many tokens do with it */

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

static void pack_activations(Packed *out, const float *x, i64 count) {
    enum { VECTORS = 32 / LANES };
    for (; count; count -= 32, x += 32, out++) {
        vf top = magnitude(load(x)), halves[2] = {0};
        vu bytes[VECTORS]; /* a code in each lane */
        UNROLL for (int v = 1; v < VECTORS; v++) top = larger(top, magnitude(load(x + v * LANES)));
        float largest = max_lanes(top), scale = largest / 127, inverse = largest > 1e-30f ? 127 / largest : 0;
        UNROLL for (int v = 0; v < VECTORS; v++) {
            vf scaled = load(x + v * LANES) * inverse;
            vi codes = nearest(scaled);
            store_bytes((int8_t *)out->codes[0] + v * LANES, codes);
            bytes[v] = (vu)codes & 255;
            halves[2 * v / VECTORS] += fused(scaled, splat(0), to_float(codes)); /* a NaN survives */
        }
        float sums[3] = {sum_lanes(halves[0]), sum_lanes(halves[1])};
        sums[2] = sums[0] + sums[1];
        bool finite = sums[2] == sums[2];
        out->scale = finite ? scale : NAN;
        UNROLL for (int i = 0; i < 3; i++) out->sum[i] = sums[i] * scale, out->offset[i] = finite ? -128 * (int32_t)sums[i] : 0;
        typedef uint32_t eight __attribute__((vector_size(32)));
        eight quarters[4];
        memcpy(quarters, bytes, sizeof quarters);
        eight crossed = quarters[0] | quarters[1] << 8 | quarters[2] << 16 | quarters[3] << 24;
        memcpy(out->codes[1], &crossed, sizeof crossed);
    }
}

/* Lanes past the last row repeat it, and their results are dropped. */
INLINE void point_at_rows(const uint8_t *rows[LANES], const View *weight, i64 first) {
    UNROLL for (int r = 0; r < LANES; r++) rows[r] = bytes_at(weight, least(first + r, weight->rows - 1));
}

/* Where to prefetch from, to have the rows from `row` on. */
INLINE const uint8_t *rows_ahead(const Gemm *p, i64 row) {
    return row < p->weight.rows ? bytes_at(&p->weight, row) : p->next_weight;
}

/* Each takes the LANES rows of the weight from `first_row` on. */
typedef vf OneToken(const Grids *grids, const Gemm *p, i64 first_row, const Packed *x);
typedef void FewTokens(const Grids *grids, const Gemm *p, i64 first_row, const Packed *x, i64 x_stride,
                       i64 tokens, vf *totals);
typedef void FillPanel(const Grids *grids, const View *weight, i64 first_row, i64 first_run, i64 runs, Run *panel,
                       Prefetch *ahead);

#define X(name, values, bytes, form)                                                                        \
    INLINE void stream_##name(Sink *sink, const Gemm *p, i64 first_row) {                                \
        const uint8_t *rows[LANES];                                                                         \
        point_at_rows(rows, &p->weight, first_row);                                                         \
        sink->ahead = (Prefetch){rows_ahead(p, first_row + LANES), LANES * bytes * 32 / values};            \
        for (i64 at = 0, end = p->weight.cols / values * bytes; at < end; at += bytes)                      \
            decode_##name(sink, rows, at);                                                                  \
    }                                                                                                       \
    static vf one_token_##name(const Grids *grids, const Gemm *p, i64 first_row, const Packed *x) {      \
        vf total = {0};                                                                                     \
        stream_##name(&(Sink){grids, form, TO_ONE_TOKEN, x, .totals = &total}, p, first_row);               \
        return total;                                                                                       \
    }                                                                                                       \
    static void few_tokens_##name(const Grids *grids, const Gemm *p, i64 first_row, const Packed *x,     \
                                  i64 x_stride, i64 tokens, vf *restrict totals) {                          \
        stream_##name(&(Sink){grids, form, TO_FEW_TOKENS, x, x_stride, tokens, totals}, p, first_row);      \
    }                                                                                                       \
    static void fill_panel_##name(const Grids *grids, const View *weight, i64 first_row, i64 first_run,     \
                                  i64 runs, Run *panel, Prefetch *ahead) {                                  \
        const uint8_t *rows[LANES];                                                                         \
        point_at_rows(rows, weight, first_row);                                                             \
        Sink sink = {grids, form, TO_PANEL, .panel = panel, .ahead = *ahead};                               \
        for (i64 run = first_run; run < first_run + runs; run += values / 32)                               \
            decode_##name(&sink, rows, run / (values / 32) * bytes);                                        \
        ahead->next = sink.ahead.next;                                                                      \
    }
QUANTIZED_DTYPES(X)
#undef X

/* Only short blocks gain from `few_tokens`: they decode so fast that memory sets their pace. */
static const struct { OneToken *one_token; FewTokens *few_tokens; FillPanel *fill_panel; int form; } DECODERS[DTYPES] = {
#define X(name, values, bytes, form) \
    [name] = {one_token_##name, FEW_TOKENS > 1 && values == 32 ? few_tokens_##name : NULL, fill_panel_##name, form},
    QUANTIZED_DTYPES(X)
#undef X
};

typedef struct {
    Run runs[PANEL_RUNS * PANEL_VECTORS];
    vf totals[TASK_TOKENS][PANEL_VECTORS];
    i64 run_count, x_stride;
    Prefetch ahead; /* of the next panel's rows; the step is for one token */
} Panel;

INLINE void multiply_tile(Panel *panel, const Packed *x, i64 first, int form, int tokens) {
    vf total[PANEL_VECTORS][TILE_TOKENS];
    UNROLL for (int t = 0; t < tokens; t++)
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) total[v][t] = panel->totals[first + t][v];
    Prefetch ahead = {panel->ahead.next, panel->ahead.step * tokens};
    i64 x_stride = panel->x_stride;
    for (i64 run = 0; run < panel->run_count; run++) {
        prefetch_in_loop(&ahead);
        multiply_runs(total, panel->runs + run * PANEL_VECTORS, x + first * x_stride + run, x_stride, form, PANEL_VECTORS, tokens);
    }
    panel->ahead.next = ahead.next;
    UNROLL for (int t = 0; t < tokens; t++)
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) panel->totals[first + t][v] = total[v][t];
}

INLINE void multiply_tokens(Panel *panel, const Packed *x, i64 tokens, int form) {
    i64 t = 0;
    for (; t + TILE_TOKENS <= tokens; t += TILE_TOKENS) multiply_tile(panel, x, t, form, TILE_TOKENS);
    for (; t + 2 <= tokens; t += 2) multiply_tile(panel, x, t, form, 2);
    if (t < tokens) multiply_tile(panel, x, t, form, 1);
}

static __attribute__((noinline)) void multiply_panel(Panel *panel, const Packed *x, i64 tokens, int form) {
    switch (form) {
    case PLAIN: return multiply_tokens(panel, x, tokens, PLAIN);
    case HALVES: return multiply_tokens(panel, x, tokens, HALVES);
    case HALVES | BIASED: return multiply_tokens(panel, x, tokens, HALVES | BIASED);
    case MINS: return multiply_tokens(panel, x, tokens, MINS);
    case MINS | CROSSED: return multiply_tokens(panel, x, tokens, MINS | CROSSED);
    default: return multiply_tokens(panel, x, tokens, HALVES | MINS);
    }
}

static void quantized_task(const Grids *grids, const Gemm *p, i64 row, i64 end, i64 token, i64 tokens, Panel *panel) {
    const View *weight = &p->weight;
    const Packed *x = (const Packed *)(p->x + token * p->x_stride);
    i64 runs = weight->cols / 32, dtype = weight->dtype;
    if (tokens == 1) {
        for (; row < end; row += LANES)
            store_some(output_of(p, token) + row, DECODERS[dtype].one_token(grids, p, row, x), end - row);
        return;
    }
    panel->x_stride = p->x_stride / sizeof *x;
    if (tokens <= FEW_TOKENS && DECODERS[dtype].few_tokens) {
        for (; row < end; row += LANES) {
            vf totals[FEW_TOKENS];
            for (i64 t = 0; t < tokens; t++) totals[t] = splat(0);
            DECODERS[dtype].few_tokens(grids, p, row, x, panel->x_stride, tokens, totals);
            for (i64 t = 0; t < tokens; t++) store_some(output_of(p, token + t) + row, totals[t], end - row);
        }
        return;
    }
    /* Decoding and multiplying both prefetch their share, so that memory never idles. */
    panel->ahead.step = divide_up(PANEL_ROWS * weight->stride, runs * (FILL_TOKENS + tokens));
    for (; row < end; row += PANEL_ROWS) {
        memset(panel->totals, 0, tokens * sizeof *panel->totals);
        panel->ahead.next = rows_ahead(p, row + PANEL_ROWS);
        for (i64 run = 0; run < runs; run += PANEL_RUNS) {
            panel->run_count = least(PANEL_RUNS, runs - run);
            Prefetch ahead = {panel->ahead.next, panel->ahead.step * FILL_TOKENS / PANEL_VECTORS};
            for (int v = 0; v < PANEL_VECTORS; v++)
                DECODERS[dtype].fill_panel(grids, weight, row + v * LANES, run, panel->run_count, panel->runs + v, &ahead);
            panel->ahead.next = ahead.next;
            multiply_panel(panel, x + run, tokens, DECODERS[dtype].form);
        }
        for (i64 t = 0; t < tokens; t++)
            for (i64 v = 0, at = row; v < PANEL_VECTORS && at < end; v++, at += LANES)
                store_some(output_of(p, token + t) + at, panel->totals[t][v], end - at);
    }
}

/* Values `at ..` of a row of F32, F16 or BF16; past `count` of them, zeros. */
INLINE vf load_widened(const uint8_t *row, i64 dtype, i64 at, i64 count) {
    if (dtype == F32) return load_some((const float *)row + at, count);
    uint16_t some[LANES] = {0};
    const void *from = count >= LANES ? row + 2 * at : memcpy(some, row + 2 * at, 2 * count);
    return dtype == F16 ? load_halves(from) : (vf)(load_shorts(from) << 16);
}

INLINE void float_step(vf sum[][TILE_TOKENS], const uint8_t *const *rows, const Gemm *p, i64 token, i64 at,
                       i64 count, int dtype, int tokens) {
    vf weights[FLOAT_ROWS];
    UNROLL for (int r = 0; r < FLOAT_ROWS; r++) weights[r] = load_widened(rows[r], dtype, at, count);
    UNROLL for (int t = 0; t < tokens; t++) {
        vf x = load_some((const float *)(p->x + (token + t) * p->x_stride) + at, count);
        UNROLL for (int r = 0; r < FLOAT_ROWS; r++) sum[r][t] = fused(weights[r], x, sum[r][t]);
    }
}

/* Float weights need no decoding, so here the lanes run along a row. */
INLINE void float_tile(const Gemm *p, i64 row, i64 end, i64 token, int dtype, int tokens) {
    bool fetches = token == 0; /* later tokens find the rows in cache */
    const uint8_t *rows[FLOAT_ROWS], *ahead = bytes_at(&p->weight, row + FLOAT_ROWS);
    UNROLL for (int r = 0; r < FLOAT_ROWS; r++) rows[r] = bytes_at(&p->weight, least(row + r, end - 1));
    vf sum[FLOAT_ROWS][TILE_TOKENS] = {0};
    i64 at = 0, cols = p->weight.cols, step = FLOAT_ROWS * LANES * (dtype == F32 ? 4 : 2);
    for (; at + LANES <= cols; at += LANES, ahead += step) {
        if (fetches) UNROLL for (int line = 0; line < step; line += 64) __builtin_prefetch(ahead + line, 0, 2);
        float_step(sum, rows, p, token, at, LANES, dtype, tokens);
    }
    if (at < cols) float_step(sum, rows, p, token, at, cols - at, dtype, tokens);
    UNROLL for (int t = 0; t < tokens; t++)
        UNROLL for (int r = 0; r < FLOAT_ROWS; r++)
            if (row + r < end) output_of(p, token + t)[row + r] = sum_lanes(sum[r][t]);
}

INLINE void float_rows(const Gemm *p, i64 row, i64 end, i64 token, i64 tokens, int dtype) {
    for (; row < end; row += FLOAT_ROWS) {
        i64 t = 0;
        for (; t + TILE_TOKENS <= tokens; t += TILE_TOKENS) float_tile(p, row, end, token + t, dtype, TILE_TOKENS);
        for (; t + 2 <= tokens; t += 2) float_tile(p, row, end, token + t, dtype, 2);
        if (t < tokens) float_tile(p, row, end, token + t, dtype, 1);
    }
}

INLINE i64 task_rows(const Gemm *p) { return is_float_kind(p->weight.dtype) ? 12 : TASK_ROWS; }
INLINE i64 task_tokens(const Gemm *p) { return is_float_kind(p->weight.dtype) ? FLOAT_TASK_TOKENS : TASK_TOKENS; }

typedef struct { const Gemm *gemms; i64 count; } Gemms;

static void gemm_task(const Machine *machine, const void *job, i64 index, void *scratch) {
    const Gemm *p = ((const Gemms *)job)->gemms;
    for (i64 count = ((const Gemms *)job)->count; count > 1; count -= count / 2)
        if (p[count / 2].first_task <= index) p += count / 2;
    index -= p->first_task;
    i64 across = divide_up(p->weight.rows, task_rows(p));
    i64 row = index % across * task_rows(p), end = least(row + task_rows(p), p->weight.rows);
    i64 token = index / across * task_tokens(p), tokens = least(task_tokens(p), p->tokens - token);
    switch (p->weight.dtype) {
    case F32: return float_rows(p, row, end, token, tokens, F32);
    case F16: return float_rows(p, row, end, token, tokens, F16);
    case BF16: return float_rows(p, row, end, token, tokens, BF16);
    default: return quantized_task(machine->grids, p, row, end, token, tokens, scratch);
    }
}

static void run_gemms(const Machine *machine, Gemm *gemms, i64 count) {
    i64 tasks = 0;
    for (Gemm *p = gemms; p < gemms + count; p++) {
        p->first_task = tasks;
        p->next_weight = p + 1 < gemms + count ? p[1].weight.data : bytes_at(&p->weight, p->weight.rows);
        tasks += divide_up(p->weight.rows, task_rows(p)) * divide_up(p->tokens, task_tokens(p));
    }
    parallel(machine, gemm_task, &(Gemms){gemms, count}, tasks);
}

/* One spare Packed a row keeps the rows of a tile out of each other's cache sets. */
INLINE i64 packed_bytes(i64 cols) { return (cols / 32 + 1) * sizeof(Packed); }

typedef struct { View x; uint8_t *packed; } Packing;

static void pack_task(const Machine *machine, const void *job, i64 row, void *scratch) {
    const Packing *packing = job;
    i64 cols = packing->x.cols;
    pack_activations((Packed *)(packing->packed + row * packed_bytes(cols)), floats_at(&packing->x, row), cols);
}

static const char *run_Matmul(const Machine *machine, const Matmul *op) {
    i64 tokens = op->x.rows, groups = op->groups, rows = op->weight.rows, cols = op->weight.cols;
    REQUIRE(groups > 0 && rows % groups == 0 && is_weight(&op->weight, rows, cols));
    REQUIRE(is_floats(&op->x, tokens, groups * cols) && is_floats(&op->out, tokens, rows));
    bool packs = !is_float_kind(op->weight.dtype);
    Gemm *gemms = (Gemm *)machine->shared_scratch;
    i64 reserved = divide_up(groups * sizeof *gemms, 64) * 64, stride = packed_bytes(groups * cols);
    i64 batch = packs ? least(TASK_TOKENS, (machine->shared_size - reserved) / stride) : most(tokens, 1);
    REQUIRE(reserved <= machine->shared_size && batch > 0);
    for (i64 first = 0; first < tokens; first += batch) {
        i64 count = least(batch, tokens - first);
        Packing packing = {op->x, machine->shared_scratch + reserved};
        packing.x.data = bytes_at(&op->x, first);
        if (packs) parallel(machine, pack_task, &packing, count);
        for (i64 g = 0; g < groups; g++) {
            Gemm *p = &gemms[g];
            *p = (Gemm){op->weight, packing.x.data + g * cols * 4, op->x.stride, count, op->out};
            if (packs) p->x = packing.packed + g * cols / 32 * sizeof(Packed), p->x_stride = stride;
            p->weight.rows = rows / groups, p->weight.data = bytes_at(&op->weight, g * rows / groups);
            p->out.data = bytes_at(&op->out, first) + g * rows / groups * 4;
        }
        run_gemms(machine, gemms, groups);
    }
    return NULL;
}

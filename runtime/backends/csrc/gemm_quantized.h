/* A matmul task for quantized weights. Many tokens share a panel: weights that are decoded once. */

#define PANEL_ROWS (PANEL_VECTORS * LANES)
#define PANEL_RUNS 16 /* a panel stays in L1 */
#define FILL_TOKENS 4 /* decoding a panel takes about as long as this many tokens do with it */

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
        sink->most_ahead = LANES * bytes * 32 / values;                                                     \
        sink->ahead = (Prefetch){rows_ahead(p, first_row + LANES), sink->most_ahead};                       \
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
        sink.most_ahead = LANES * bytes * 32 / values * FILL_TOKENS / (FILL_TOKENS + 2);                    \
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
    UNROLL for (int rest = 1; rest < TILE_TOKENS; rest++)
        if (tokens - t == rest) multiply_tile(panel, x, t, form, rest);
}

static NO_INLINE void multiply_panel(Panel *panel, const Packed *x, i64 tokens, int form) {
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

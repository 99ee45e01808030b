/* Attention straight from the packed cache, a chunk of keys at a time.
 *
 * Chunks start at multiples of CHUNK and a hidden key adds an exact zero, so a query's result does
 * not depend on which other queries share its task.
 */

#define CHUNK 32
#define TASK_QUERIES 64

INLINE void dense_tile(float *c, i64 c_pitch, const float *a, i64 a_pitch, const float *b, i64 b_pitch,
                       i64 depth, bool add, int rows) {
    vf sum[QUERY_ROWS][2];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < 2; v++) sum[r][v] = add ? load(c + r * c_pitch + v * LANES) : splat(0);
    for (i64 k = 0; k < depth; k++)
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < 2; v++)
                sum[r][v] = fused(splat(a[r * a_pitch + k]), load(b + k * b_pitch + v * LANES), sum[r][v]);
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < 2; v++) store(c + r * c_pitch + v * LANES, sum[r][v]);
}

/* c = a b, or c += a b, for a `width` that is a multiple of CHUNK. */
static void dense_matmul(float *c, i64 c_pitch, const float *a, i64 a_pitch, const float *b, i64 b_pitch,
                          i64 rows, i64 depth, i64 width, bool add) {
#define TILES(count)                                 \
    for (; r + count <= rows; r += count)            \
        for (i64 at = 0; at < width; at += 2 * LANES) \
            dense_tile(c + r * c_pitch + at, c_pitch, a + r * a_pitch, a_pitch, b + at, b_pitch, depth, add, count);
    i64 r = 0;
    TILES(QUERY_ROWS) TILES(2) TILES(1)
#undef TILES
}

/* CHUNK unpacked rows of one head, and their transpose. */
typedef struct { i64 width, pitch; float *rows, *columns; } Chunk;

static Chunk carve_chunk(uint8_t **free, i64 width) {
    Chunk chunk = {width, divide_up(width, CHUNK) * CHUNK + 16};
    chunk.rows = (float *)carve(free, CHUNK * chunk.pitch * sizeof(float));
    chunk.columns = (float *)carve(free, CHUNK * chunk.pitch * sizeof(float));
    if (width % CHUNK) memset(chunk.rows, 0, CHUNK * chunk.pitch * sizeof(float));
    return chunk;
}

INLINE void unpack_rows(const Chunk *chunk, const View *cache, i64 dtype, const int32_t index[CHUNK], i64 head) {
    for (int i = 0; i < CHUNK; i++) {
        float *row = chunk->rows + i * chunk->pitch;
        if (index[i] < 0) memset(row, 0, chunk->width * sizeof *row);
        else if (dtype == FP8_ROPE) unpack_fp8_rope(row, bytes_at(cache, index[i]), cache->cols, fp8_channels(cache));
        else unpack_row(row, bytes_at(cache, index[i]), dtype, cache->cols, head * chunk->width, chunk->width);
    }
}

/* Rows `index` of the cache; -1 gives zeros. */
static void unpack_chunk(const Chunk *chunk, const View *cache, const int32_t index[CHUNK], i64 head) {
    switch (cache->dtype) {
#define X(dtype) case dtype: return unpack_rows(chunk, cache, dtype, index, head);
        X(F32) X(F16) X(Q8_0) X(FP8) X(FP4_16) X(FP4_32) X(FP8_ROPE)
#undef X
    }
}

/* scores[query][CHUNK] = queries . rows */
static void score_chunk(const Chunk *chunk, float *scores, const float *queries, i64 pitch, i64 count, bool transpose) {
    for (int first = 0; transpose && first < CHUNK; first += LANES) {
        const uint8_t *rows[LANES];
        UNROLL for (int r = 0; r < LANES; r++) rows[r] = (const uint8_t *)(chunk->rows + (first + r) * chunk->pitch);
        for (i64 at = 0; at < chunk->width; at += 8) {
            vu eight[8];
            columns(eight, 8, rows, at * sizeof(float));
            UNROLL for (int i = 0; i < 8; i++) store(chunk->columns + (at + i) * CHUNK + first, (vf)eight[i]);
        }
    }
    dense_matmul(scores, CHUNK, queries, pitch, chunk->columns, CHUNK, count, chunk->width, CHUNK, false);
}

typedef struct { const Attend *op; i64 key_heads, group, heads, head_parts, tokens; } AttendJob;

/* A running softmax for each query of a task. */
typedef struct {
    vf totals[TASK_QUERIES];
    float weights[TASK_QUERIES][CHUNK], tops[TASK_QUERIES];
    float *queries, *sums;
    i64 count;
    Chunk chunk;
} Softmax;

/* Turn one query's scores into weights. It sees keys low .. high - 1 of the chunk. */
INLINE void weigh(Softmax *s, i64 query, i64 low, i64 high) {
    enum { VECTORS = CHUNK / LANES };
    vf scores[VECTORS], top = splat(-INFINITY);
    UNROLL for (int v = 0; v < VECTORS; v++) {
        vi key = lane_numbers() + v * LANES;
        scores[v] = load(s->weights[query] + v * LANES);
        if (low > 0 || high < CHUNK) scores[v] = choose((key >= (int32_t)low) & (key < (int32_t)high), scores[v], splat(-INFINITY));
        top = larger(top, scores[v]);
    }
    if (any_above(top, splat(s->tops[query]))) {
        float higher = max_lanes(top), shrink = exponential(splat(s->tops[query] - higher))[0];
        float *sum = s->sums + query * s->chunk.pitch;
        scale_into(sum, sum, shrink, s->chunk.width);
        s->totals[query] *= shrink, s->tops[query] = higher;
    }
    UNROLL for (int v = 0; v < VECTORS; v++) {
        vf weight = exponential(scores[v] - s->tops[query]);
        store(s->weights[query] + v * LANES, weight);
        s->totals[query] += weight;
    }
}

static void add_values(Softmax *s, i64 low, i64 high) {
    const Chunk *chunk = &s->chunk;
    dense_matmul(s->sums, chunk->pitch, s->weights[0] + low, CHUNK, chunk->rows + low * chunk->pitch, chunk->pitch,
                  s->count, high - low, chunk->pitch - 16, true);
}

/* One head's part of consecutive rows lies too far apart for the processor to fetch it unasked. */
static void prefetch_chunk(const View *cache, i64 position, i64 end, i64 head, i64 width) {
    if (cache->cols == width || cache->dtype >= FP8) return;
    i64 bytes = row_bytes(cache->dtype, width), row = position % cache->rows;
    for (i64 i = 0; i < least(CHUNK, end - position); i++) {
        for (i64 at = 0; at < bytes; at += 64) __builtin_prefetch(bytes_at(cache, row) + head * bytes + at, 0, 2);
        if (++row == cache->rows) row = 0;
    }
}

static void attend_window(const Attend *op, Softmax *s, i64 position, i64 tokens, i64 key_head) {
    i64 oldest = most(op->oldest, position - op->window + 1), end = position + tokens, heads = s->count / tokens;
    for (i64 first = oldest - oldest % CHUNK; first < end; first += CHUNK) {
        i64 low = most(oldest - first, 0), high = least(end - first, CHUNK), row = (first + low) % op->keys.rows;
        int32_t index[CHUNK];
        for (int i = 0; i < CHUNK; i++) {
            index[i] = low <= i && i < high ? row++ : -1;
            if (row == op->keys.rows) row = 0;
        }
        unpack_chunk(&s->chunk, &op->keys, index, key_head);
        prefetch_chunk(&op->values, first, end, key_head, op->head_dim);
        score_chunk(&s->chunk, s->weights[0], s->queries, s->chunk.pitch, s->count, true);
        for (i64 t = 0, seen = position + 1 - first; t < tokens; t++, seen++)
            for (i64 h = 0; h < heads; h++) weigh(s, t * heads + h, most(seen - op->window, low), seen);
        if (op->values.data != op->keys.data) unpack_chunk(&s->chunk, &op->values, index, key_head);
        prefetch_chunk(&op->keys, first + CHUNK, end, key_head, op->head_dim);
        add_values(s, low, high);
    }
}

static void attend_selected(const Attend *op, Softmax *s, const int32_t *selected, i64 key_head) {
    i64 count = 0;
    while (count < op->selected.cols && selected[count] >= 0) count++;
    for (i64 first = 0; first < count; first += CHUNK) {
        int32_t index[CHUNK];
        for (int i = 0; i < CHUNK; i++) index[i] = first + i < count ? selected[first + i] : -1;
        unpack_chunk(&s->chunk, &op->extra, index, key_head);
        score_chunk(&s->chunk, s->weights[0], s->queries, s->chunk.pitch, s->count, true);
        for (i64 query = 0; query < s->count; query++) weigh(s, query, 0, count - first);
        add_values(s, 0, least(count - first, CHUNK));
    }
}

/* Every extra row whose group has ended. Neighbouring tokens share nearly all of them. */
static void attend_visible(const Attend *op, Softmax *s, i64 position, i64 tokens, i64 key_head) {
    i64 ratio = op->extra.ratio, count = least((position + tokens) / ratio, op->extra.rows), heads = s->count / tokens;
    for (i64 first = 0; first < count; first += CHUNK) {
        int32_t index[CHUNK];
        for (int i = 0; i < CHUNK; i++) index[i] = first + i < count ? first + i : -1;
        unpack_chunk(&s->chunk, &op->extra, index, key_head);
        score_chunk(&s->chunk, s->weights[0], s->queries, s->chunk.pitch, s->count, true);
        for (i64 t = 0; t < tokens; t++) {
            i64 seen = least((position + t + 1) / ratio, count) - first;
            for (i64 h = 0; h < heads; h++) weigh(s, t * heads + h, 0, seen);
        }
        add_values(s, 0, least(count - first, CHUNK));
    }
}

static void attend_task(const Machine *machine, const void *argument, i64 index, void *scratch) {
    const AttendJob *job = argument;
    const Attend *op = job->op;
    i64 blocks = divide_up(op->q.rows, job->tokens), width = op->head_dim;
    i64 token = index % blocks * job->tokens, tokens = least(job->tokens, op->q.rows - token);
    i64 key_head = index / blocks / job->head_parts, within = index / blocks % job->head_parts * job->heads;
    i64 head = key_head * job->group + within, heads = least(job->heads, job->group - within);

    uint8_t *free = scratch;
    Softmax *s = (Softmax *)carve(&free, sizeof *s);
    s->count = tokens * heads, s->chunk = carve_chunk(&free, width);
    i64 pitch = s->chunk.pitch, bytes = s->count * pitch * sizeof(float);
    s->queries = (float *)carve(&free, bytes), s->sums = memset(carve(&free, bytes), 0, bytes);
    for (i64 query = 0; query < s->count; query++) {
        i64 row = token + query / heads, own = head + query % heads;
        const float *q = floats_at(&op->q, row) + own * width;
        scale_into(s->queries + query * pitch, q, op->q_eps ? op->scale * inverse_rms(q, width, op->q_eps) : op->scale, width);
        rope(s->queries + query * pitch, width, &op->angles, row, 1);
        s->tops[query] = given(&op->sinks) ? floats_at(&op->sinks, 0)[own] : -1e30f;
        s->totals[query] = (vf){given(&op->sinks)};
    }
    attend_window(op, s, machine->position + op->at + token, tokens, key_head);
    if (given(&op->selected)) attend_selected(op, s, ints_at(&op->selected, token), key_head);
    else if (given(&op->extra)) attend_visible(op, s, machine->position + op->at + token, tokens, key_head);
    for (i64 query = 0; query < s->count; query++) {
        i64 row = token + query / heads;
        float *out = floats_at(&op->q, row) + (head + query % heads) * width;
        scale_into(out, s->sums + query * pitch, 1 / sum_lanes(s->totals[query]), width);
        if (op->inverse_rope) rope(out, width, &op->angles, row, -1);
        if (op->rounding == FP8) round_as_cached(out, width, FP8);
    }
}

static const char *run_Attend(const Machine *machine, const Attend *op) {
    i64 rows = op->q.rows, width = op->head_dim, cols = op->keys.cols;
    REQUIRE(is_cache(&op->keys) && is_cache(&op->values) && op->values.rows == op->keys.rows && op->values.cols == cols);
    REQUIRE(width <= MAX_HEAD_DIM && is_head(width, cols, op->keys.dtype) && is_head(width, cols, op->values.dtype));
    REQUIRE(is_floats(&op->q, rows, op->q.cols) && op->q.cols % cols == 0 && is_angles(&op->angles, rows, width));
    REQUIRE(!given(&op->sinks) || is_floats(&op->sinks, 1, op->q.cols / width));
    REQUIRE(op->rounding == F32 || (op->rounding == FP8 && is_head(width, cols, FP8)));
    REQUIRE(is_position(op->at) && is_position(op->window - 1));
    REQUIRE(is_position(op->oldest) && op->oldest <= machine->position + op->at);
    if (given(&op->extra)) REQUIRE(is_cache(&op->extra) && op->extra.cols == cols && is_head(width, cols, op->extra.dtype));
    if (given(&op->selected)) {
        REQUIRE(is_ints(&op->selected, rows) && given(&op->extra));
        for (i64 row = 0; row < rows; row++)
            for (i64 i = 0; i < op->selected.cols; i++) REQUIRE(ints_at(&op->selected, row)[i] < op->extra.rows);
    }
    AttendJob job = {op, cols / width, op->q.cols / cols};
    i64 spread = divide_up(machine->thread_count, most(rows, 1) * job.key_heads); /* few tokens: split the heads */
    job.heads = least(least(job.group, TASK_QUERIES), most(QUERY_ROWS, divide_up(job.group, spread)));
    job.head_parts = divide_up(job.group, job.heads);
    job.tokens = given(&op->selected) ? 1 : TASK_QUERIES / job.heads;
    parallel(machine, attend_task, &job, job.key_heads * job.head_parts * divide_up(rows, job.tokens));
    return NULL;
}

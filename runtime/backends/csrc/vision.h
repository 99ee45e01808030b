/* The image encoder's matmuls and attention. Both have hundreds of tokens, which lie along the lanes.
 *
 * An operand is made of 32-bit words: one float each or, when `paired`, two bfloat16 values that are
 * adjacent in the sum. A processor that multiplies such pairs does twice the work an instruction.
 */

#define STRIP_VECTORS 3
#define STRIP (STRIP_VECTORS * LANES) /* tokens that go through a matmul together */
#define BAND_ROWS 64                  /* weight rows in one task */
#define KEY_BLOCK 64                  /* keys in one step of the running softmax */

typedef uint32_t __attribute__((may_alias, aligned(1))) Word;
typedef vf Strip[STRIP_VECTORS]; /* one word for each token */

#if LANES == 16
INLINE bool multiplies_pairs(void) { return __builtin_cpu_supports("avx512bf16"); }
INLINE vf add_pairs(vf sum, vf a, vf b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
#else
INLINE bool multiplies_pairs(void) { return false; }
INLINE vf add_pairs(vf sum, vf a, vf b) { __builtin_unreachable(); }
#endif

INLINE vf pair_up(vf low, vf high) {
    return (vf)((((vu)low + 0x8000) >> 16) | (((vu)high + 0x8000) & 0xFFFF0000));
}

INLINE i64 words_for(i64 values, bool paired) { return paired ? divide_up(values, 2) : values; }

/* `count` floats as words, which go `step` apart. */
INLINE void to_words(Word *out, i64 step, const float *x, i64 count, bool paired) {
    const Word *bits = (const Word *)x;
    if (!paired) {
        for (i64 i = 0; i < count; i++) out[i * step] = bits[i];
        return;
    }
    for (i64 i = 0; i < count / 2; i++)
        out[i * step] = (bits[2 * i] + 0x8000) >> 16 | ((bits[2 * i + 1] + 0x8000) & 0xFFFF0000);
    if (count % 2) out[count / 2 * step] = (bits[count - 1] + 0x8000) >> 16;
}

/* Up to STRIP rows of `x`, transposed. Tokens past the last row are zeros. */
INLINE void fill_strip(Strip *strip, const View *x, i64 first, i64 column, i64 count, bool paired) {
    i64 tokens = least(STRIP, x->rows - first);
    if (tokens < STRIP) memset(strip, 0, words_for(count, paired) * sizeof *strip);
    for (i64 t = 0; t < tokens; t++) to_words((Word *)strip + t, STRIP, floats_at(x, first + t) + column, count, paired);
}

/* out[r] = out[r] * kept + the sum over i of a[r * row_step + i * step] * b[i], for QUERY_ROWS rows.
 * Without `kept`, out is only written. */
INLINE void multiply_strip(Strip *out, const vf *kept, const Word *a, i64 row_step, i64 step, const Strip *b,
                           i64 words, bool paired) {
    vf sums[QUERY_ROWS][STRIP_VECTORS];
    UNROLL for (int r = 0; r < QUERY_ROWS; r++)
        UNROLL for (int v = 0; v < STRIP_VECTORS; v++) sums[r][v] = kept ? out[r][v] * kept[v] : splat(0);
    for (i64 i = 0; i < words; i++, a += step)
        UNROLL for (int r = 0; r < QUERY_ROWS; r++) {
            vf word = (vf)splat_bits(a[r * row_step]);
            UNROLL for (int v = 0; v < STRIP_VECTORS; v++)
                sums[r][v] = paired ? add_pairs(sums[r][v], word, b[i][v]) : fused(word, b[i][v], sums[r][v]);
        }
    UNROLL for (int r = 0; r < QUERY_ROWS; r++)
        UNROLL for (int v = 0; v < STRIP_VECTORS; v++) out[r][v] = sums[r][v];
}

typedef struct {
    const Linear *op;
    bool paired;
    i64 words;       /* in a row */
    i64 band_rows;
    i64 first_token; /* of the batch */
    i64 strip_count;
    Strip *strips;   /* [strip_count][words] */
} LinearBatch;

/* A spare cache line keeps the rows of a tile out of each other's sets. */
INLINE i64 band_pitch(i64 words) { return (divide_up(words, 16) | 1) * 16; }

static void strip_task(const Machine *machine, const void *job, i64 index, void *scratch) {
    const LinearBatch *batch = job;
    const View *x = &batch->op->x;
    fill_strip(batch->strips + index * batch->words, x, batch->first_token + index * STRIP, 0, x->cols, batch->paired);
}

/* A band of weight rows as words. Rows past the last repeat it, and their results are dropped. */
static void fill_band(Word *band, const LinearBatch *batch, i64 first_row) {
    const View *weight = &batch->op->weight;
    for (i64 r = 0; r < batch->band_rows; r++, band += band_pitch(batch->words)) {
        const uint8_t *row = bytes_at(weight, least(first_row + r, weight->rows - 1));
        if (batch->paired) {
            band[batch->words - 1] = 0;
            memcpy(band, row, 2 * weight->cols);
        } else {
            EACH_VECTOR(i, weight->cols) store((float *)band + i, load_widened(row, weight->dtype, i, weight->cols - i));
        }
    }
}

static void band_task(const Machine *machine, const void *job, i64 index, void *scratch) {
    const LinearBatch *batch = job;
    const Linear *op = batch->op;
    i64 first_row = index * batch->band_rows;
    i64 rows = least(batch->band_rows, op->weight.rows - first_row);
    i64 pitch = band_pitch(batch->words);
    Word *band = scratch;
    fill_band(band, batch, first_row);
    const float *bias = given(&op->bias) ? floats_at(&op->bias, 0) + first_row : NULL;
    for (i64 s = 0; s < batch->strip_count; s++) {
        const Strip *strip = batch->strips + s * batch->words;
        Strip sums[BAND_ROWS];
        for (i64 r = 0; r < rows; r += QUERY_ROWS) {
            if (batch->paired) multiply_strip(sums + r, NULL, band + r * pitch, pitch, 1, strip, batch->words, true);
            else multiply_strip(sums + r, NULL, band + r * pitch, pitch, 1, strip, batch->words, false);
        }
        i64 first = batch->first_token + s * STRIP;
        for (i64 t = 0; t < least(STRIP, op->out.rows - first); t++) {
            float *out = floats_at(&op->out, first + t) + first_row;
            for (i64 r = 0; r < rows; r++) out[r] = ((const float *)sums[r])[t] + (bias ? bias[r] : 0);
        }
    }
}

static const char *run_Linear(const Machine *machine, const Linear *op) {
    i64 tokens = op->x.rows, rows = op->weight.rows, cols = op->weight.cols;
    REQUIRE(is_float_kind(op->weight.dtype) && is_floats(&op->x, tokens, cols) && is_floats(&op->out, tokens, rows));
    REQUIRE(!given(&op->bias) || is_floats(&op->bias, 1, rows));
    LinearBatch batch = {op, .paired = op->weight.dtype == BF16 && multiplies_pairs()};
    batch.words = words_for(cols, batch.paired);
    batch.band_rows = least(BAND_ROWS, THREAD_SCRATCH / 4 / band_pitch(batch.words) / QUERY_ROWS * QUERY_ROWS);
    batch.strips = (Strip *)machine->shared_scratch;
    i64 room = machine->shared_size / (batch.words * sizeof(Strip));
    REQUIRE(batch.band_rows > 0 && room > 0);
    for (; batch.first_token < tokens; batch.first_token += room * STRIP) {
        batch.strip_count = least(room, divide_up(tokens - batch.first_token, STRIP));
        parallel(machine, strip_task, &batch, batch.strip_count);
        parallel(machine, band_task, &batch, divide_up(rows, batch.band_rows));
    }
    return NULL;
}

static void activate_row(const Machine *machine, const void *job, i64 row, void *scratch) {
    const Activate *op = job;
    float *x = floats_at(&op->x, row);
    i64 count = op->x.cols;
    if (!given(&op->factor)) {
        for (i64 i = 0; i < count; i++) x[i] *= 0.5f * erfcf(-0.70710678f * x[i]);
        return;
    }
    EACH_VECTOR(i, count) {
        vf gate = load_some(x + i, count - i);
        vf factor = load_some(floats_at(&op->factor, row) + i, count - i);
        store_some(x + i, gate / (1 + exponential(-gate)) * factor, count - i);
    }
}

static const char *run_Activate(const Machine *machine, const Activate *op) {
    i64 rows = op->x.rows, cols = op->x.cols;
    REQUIRE(is_floats(&op->x, rows, cols) && (!given(&op->factor) || is_floats(&op->factor, rows, cols)));
    parallel(machine, activate_row, op, rows);
    return NULL;
}

typedef struct {
    const AttendAll *op;
    bool paired;
    i64 channels; /* the head's, padded to whole vectors and tiles */
    Word *keys;   /* [keys][words of a head] */
    Word *values; /* [words of all the keys][channels] */
} Head;

static void key_block_task(const Machine *machine, const void *job, i64 block, void *scratch) {
    const Head *head = job;
    const AttendAll *op = head->op;
    i64 cols = op->q.cols, first = block * KEY_BLOCK, count = least(KEY_BLOCK, op->keys.rows - first);
    i64 words = words_for(cols, head->paired), block_words = words_for(KEY_BLOCK, head->paired);
    Word *keys = head->keys + first * words;
    float *values = (float *)head->values + block * block_words * head->channels;
    memset(keys, 0, KEY_BLOCK * words * 4);
    memset(values, 0, block_words * head->channels * 4);
    for (i64 k = 0; k < count; k++) to_words(keys + k * words, 1, floats_at(&op->keys, first + k), cols, head->paired);
    for (i64 k = 0; k < count; k += 1 + head->paired, values += head->channels)
        EACH_VECTOR(i, cols) {
            vf value = load_some(floats_at(&op->values, first + k) + i, cols - i);
            vf next = splat(0);
            if (head->paired && k + 1 < count) next = load_some(floats_at(&op->values, first + k + 1) + i, cols - i);
            store(values + i, head->paired ? pair_up(value, next) : value);
        }
}

/* A block's scores become the words of its weights. `kept` is what remains of the earlier blocks'. */
INLINE void weigh_block(Strip *scores, Strip highest, Strip total, Strip kept, float scale, bool paired) {
    for (int v = 0; v < STRIP_VECTORS; v++) {
        vf top = highest[v];
        UNROLL for (int k = 0; k < KEY_BLOCK; k += 2) top = larger(top, larger(scores[k][v], scores[k + 1][v]));
        kept[v] = exponential((highest[v] - top) * scale);
        highest[v] = top;
        vf sum = {0};
        for (int k = 0; k < KEY_BLOCK; k += 2) {
            vf even = exponential((scores[k][v] - top) * scale);
            vf odd = exponential((scores[k + 1][v] - top) * scale);
            sum += even + odd;
            if (paired) scores[k / 2][v] = pair_up(even, odd);
            else scores[k][v] = even, scores[k + 1][v] = odd;
        }
        total[v] = fused(total[v], kept[v], sum);
    }
}

INLINE void attend_strip(const Head *head, i64 first, Strip *scratch, bool paired) {
    const AttendAll *op = head->op;
    i64 cols = op->q.cols, channels = head->channels;
    i64 words = words_for(cols, paired), block_words = words_for(KEY_BLOCK, paired);
    Strip *scores = scratch;          /* [KEY_BLOCK] */
    Strip *sums = scores + KEY_BLOCK; /* [channels] */
    Strip *queries = sums + channels; /* [words] */
    fill_strip(queries, &op->q, first, 0, cols, paired);
    memset(sums, 0, channels * sizeof *sums);
    Strip highest, kept, total = {0};
    for (int v = 0; v < STRIP_VECTORS; v++) highest[v] = splat(-INFINITY);

    for (i64 block = 0; block * KEY_BLOCK < op->keys.rows; block++) {
        const Word *keys = head->keys + block * KEY_BLOCK * words;
        const Word *values = head->values + block * block_words * channels;
        for (i64 k = 0; k < KEY_BLOCK; k += QUERY_ROWS)
            multiply_strip(scores + k, NULL, keys + k * words, words, 1, queries, words, paired);
        for (i64 k = op->keys.rows - block * KEY_BLOCK; k < KEY_BLOCK; k++)
            for (int v = 0; v < STRIP_VECTORS; v++) scores[k][v] = splat(-INFINITY);
        weigh_block(scores, highest, total, kept, op->scale, paired);
        for (i64 c = 0; c < cols; c += QUERY_ROWS)
            multiply_strip(sums + c, kept, values + c, 1, channels, scores, block_words, paired);
    }

    for (i64 t = 0; t < least(STRIP, op->q.rows - first); t++) {
        float inverse = 1 / ((const float *)total)[t];
        for (i64 c = 0; c < cols; c++) floats_at(&op->q, first + t)[c] = ((const float *)sums[c])[t] * inverse;
    }
}

static void query_strip_task(const Machine *machine, const void *job, i64 index, void *scratch) {
    const Head *head = job;
    if (head->paired) attend_strip(head, index * STRIP, scratch, true);
    else attend_strip(head, index * STRIP, scratch, false);
}

static const char *run_AttendAll(const Machine *machine, const AttendAll *op) {
    i64 cols = op->q.cols, count = op->keys.rows, blocks = divide_up(count, KEY_BLOCK);
    REQUIRE(is_floats(&op->q, op->q.rows, cols) && cols <= MAX_HEAD_DIM && op->scale > 0);
    REQUIRE(count > 0 && is_floats(&op->keys, count, cols) && is_floats(&op->values, count, cols));
    Head head = {op, multiplies_pairs(), .channels = divide_up(cols, 16) * 16};
    i64 each = blocks * KEY_BLOCK * head.channels; /* words that hold all the keys, or all the values */
    REQUIRE(2 * each * 4 <= machine->shared_size);
    head.keys = (Word *)machine->shared_scratch;
    head.values = head.keys + each;
    parallel(machine, key_block_task, &head, blocks);
    parallel(machine, query_strip_task, &head, divide_up(op->q.rows, STRIP));
    return NULL;
}

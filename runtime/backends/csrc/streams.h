/* Hyper-connections and the Engram gate: everything that touches the residual streams. */

/* Scale every line of `length` entries, `along` apart, to a sum of one. */
INLINE void normalize_lines(float *m, i64 lines, i64 apart, i64 length, i64 along, float eps) {
    for (i64 line = 0; line < lines; line++) {
        float sum = 0;
        for (i64 i = 0; i < length; i++) sum += m[line * apart + i * along];
        for (i64 i = 0; i < length; i++) m[line * apart + i * along] /= sum + eps;
    }
}

/* The same arithmetic with the matrix in four registers. */
static void balance_4x4(float *m, i64 iterations, float eps) {
    typedef float four __attribute__((vector_size(16)));
    four row[4];
    memcpy(row, m, sizeof row);
    for (i64 i = 0; i < iterations; i++) {
        if (i) UNROLL for (int r = 0; r < 4; r++) row[r] /= row[r][0] + row[r][1] + row[r][2] + row[r][3] + eps;
        four sums = row[0] + row[1] + row[2] + row[3] + eps;
        UNROLL for (int r = 0; r < 4; r++) row[r] /= sums;
    }
    memcpy(m, row, sizeof row);
}

/* Makes a `size` x `size` matrix of logits doubly stochastic, in place. */
static void sinkhorn(float *m, i64 size, i64 iterations, float eps) {
    for (float *row = m; row < m + size * size; row += size) {
        float top = row[0], sum = 0;
        for (i64 i = 1; i < size; i++) top = row[i] > top ? row[i] : top;
        for (i64 i = 0; i < size; i++) sum += row[i] = expf(row[i] - top);
        for (i64 i = 0; i < size; i++) row[i] = row[i] / sum + eps;
    }
    if (size == 4) return balance_4x4(m, iterations, eps);
    for (i64 i = 0; i < iterations; i++) {
        if (i) normalize_lines(m, size, size, size, 1, eps);
        normalize_lines(m, size, 1, size, size, eps);
    }
}

static void update_mixing(const ReadStreams *op, i64 row, i64 count) {
    float *mixing = floats_at(&op->mixing, row);
    float inverse = inverse_rms(floats_at(&op->streams, row), op->streams.cols, op->eps);
    for (i64 i = 0; i < op->logits.cols; i++) {
        i64 part = least(i / count, 2);
        float z = floats_at(&op->logits, row)[i] * inverse * floats_at(&op->scale, 0)[part] + floats_at(&op->base, 0)[i];
        mixing[i] = part == 0 ? sigmoid(z) + (float)op->mixing_eps : part == 1 ? 2 * sigmoid(z) : z;
    }
    if (op->logits.cols > count) sinkhorn(mixing + 2 * count, count, op->iterations, op->mixing_eps);
}

static void read_streams_row(const Machine *machine, const void *job, i64 row, void *scratch) {
    const ReadStreams *op = job;
    i64 width = op->out.cols, count = op->streams.cols / width;
    const float *streams = floats_at(&op->streams, row);
    float *out = floats_at(&op->out, row), *mixing = floats_at(&op->mixing, row);
    if (given(&op->logits) && op->mix_first) update_mixing(op, row, count);
    scale_into(out, streams, mixing[0], width);
    for (i64 s = 1; s < count; s++) add_scaled(out, streams + s * width, mixing[s], width);
    normalize(out, out, floats_at(&op->norm, 0), width, op->eps);
    if (given(&op->logits) && !op->mix_first) update_mixing(op, row, count);
}

/* The number of streams, or 0 if the three shapes disagree. */
static i64 stream_count(const View *streams, const View *one, const View *mixing) {
    i64 rows = streams->rows, count = one->cols ? streams->cols / one->cols : 0;
    bool agree = count <= MAX_STREAMS && is_floats(one, rows, one->cols) &&
                 is_floats(streams, rows, count * one->cols) && is_floats(mixing, rows, count * (count + 2));
    return agree ? count : 0;
}

static const char *run_ReadStreams(const Machine *machine, const ReadStreams *op) {
    i64 rows = op->out.rows, count = stream_count(&op->streams, &op->out, &op->mixing);
    REQUIRE(count && is_floats(&op->norm, 1, op->out.cols));
    i64 mixes = op->logits.cols == count ? count : op->mixing.cols, scales = mixes == count ? 1 : 3;
    if (given(&op->logits))
        REQUIRE(is_floats(&op->logits, rows, mixes) && is_floats(&op->scale, 1, scales) && is_floats(&op->base, 1, mixes));
    parallel(machine, read_streams_row, op, rows);
    return NULL;
}

INLINE void mix_streams(float *streams, const float *y, const float *mixing, i64 width, i64 count) {
    const float *post = mixing + count, *matrix = post + count;
    EACH_VECTOR(at, width) {
        vf before[MAX_STREAMS], added = load_some(y + at, width - at);
        for (i64 i = 0; i < count; i++) before[i] = load_some(streams + i * width + at, width - at);
        for (i64 j = 0; j < count; j++) {
            vf sum = added * post[j];
            for (i64 i = 0; i < count; i++) sum = fused(before[i], splat(matrix[i * count + j]), sum);
            store_some(streams + j * width + at, sum, width - at);
        }
    }
}

static void write_streams_row(const Machine *machine, const void *job, i64 row, void *scratch) {
    const WriteStreams *op = job;
    i64 width = op->y.cols, count = op->streams.cols / width;
    float *streams = floats_at(&op->streams, row), *y = floats_at(&op->y, row), *mixing = floats_at(&op->mixing, row);
    if (count == 4) mix_streams(streams, y, mixing, width, 4); /* unrolled */
    else mix_streams(streams, y, mixing, width, count);
}

static const char *run_WriteStreams(const Machine *machine, const WriteStreams *op) {
    REQUIRE(stream_count(&op->streams, &op->y, &op->mixing));
    parallel(machine, write_streams_row, op, op->y.rows);
    return NULL;
}

static void engram_gate_row(const Machine *machine, const void *job, i64 row, void *scratch) {
    const EngramGate *op = job;
    i64 all = op->streams.cols, width = op->keys.cols - all;
    for (i64 first = 0; first < all; first += width) {
        float *stream = floats_at(&op->streams, row) + first, *key = floats_at(&op->keys, row) + first;
        vf sum = {0};
        EACH_VECTOR(at, width) {
            vf weight = load_some(floats_at(&op->q_weight, 0) + first + at, width - at);
            if (given(&op->k_weight)) weight *= load_some(floats_at(&op->k_weight, 0) + first + at, width - at);
            sum = fused(load_some(stream + at, width - at) * weight, load_some(key + at, width - at), sum);
        }
        float match = sum_lanes(sum) * inverse_rms(stream, width, op->eps) * inverse_rms(key, width, op->eps) / sqrtf(width);
        float gate = sigmoid(copysignf(sqrtf(fmaxf(fabsf(match), 1e-6f)), match));
        add_scaled(stream, floats_at(&op->keys, row) + all, gate, width);
    }
}

static const char *run_EngramGate(const Machine *machine, const EngramGate *op) {
    i64 rows = op->streams.rows, all = op->streams.cols, width = op->keys.cols - all;
    REQUIRE(width > 0 && all % width == 0 && is_floats(&op->streams, rows, all) && is_floats(&op->keys, rows, all + width));
    REQUIRE(is_floats(&op->q_weight, 1, all) && (!given(&op->k_weight) || is_floats(&op->k_weight, 1, all)));
    parallel(machine, engram_gate_row, op, rows);
    return NULL;
}

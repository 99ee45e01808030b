/* Float helpers. Each sums in one fixed order, whatever the thread count or number of rows. */

#define EACH_VECTOR(i, count) for (i64 i = 0; i < (count); i += LANES)

/* Within an ulp or two; exactly 1 at 0, and exactly 0 below -87. */
INLINE vf exponential(vf x) {
    vf bounded = smaller(splat(88), larger(splat(-87), x));
    vi power = nearest(bounded * 1.44269504f);
    vf n = to_float(power), r = fused(n, splat(-1.42860677e-6f), fused(n, splat(-0.693145752f), bounded));
    static const float TAYLOR[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    vf series = splat(1.0f / 5040);
    UNROLL for (int i = 0; i < 7; i++) series = fused(series, r, splat(TAYLOR[i]));
    return choose(x < -87.0f, splat(0), series * (vf)(((vu)power + 127) << 23));
}

INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

static float inverse_rms(const float *x, i64 count, float eps) {
    vf sums[4] = {0};
    i64 i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES)
        UNROLL for (int s = 0; s < 4; s++) sums[s] = fused(load(x + i + s * LANES), load(x + i + s * LANES), sums[s]);
    for (; i < count; i += LANES) sums[0] = fused(load_some(x + i, count - i), load_some(x + i, count - i), sums[0]);
    return 1 / sqrtf(sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3])) / count + eps);
}

static void normalize(float *out, const float *x, const float *weight, i64 count, float eps) {
    float scale = inverse_rms(x, count, eps);
    EACH_VECTOR(i, count)
        store_some(out + i, load_some(x + i, count - i) * scale * load_some(weight + i, count - i), count - i);
}

static void add_scaled(float *out, const float *x, float scale, i64 count) {
    EACH_VECTOR(i, count)
        store_some(out + i, fused(load_some(x + i, count - i), splat(scale), load_some(out + i, count - i)), count - i);
}

static void scale_into(float *out, const float *x, float scale, i64 count) {
    EACH_VECTOR(i, count) store_some(out + i, load_some(x + i, count - i) * scale, count - i);
}

INLINE bool is_angles(const View *angles, i64 rows, i64 head_dim) {
    return !given(angles) || (is_floats(angles, rows, angles->cols) && angles->cols % 2 == 0 && angles->cols <= head_dim);
}

/* RoPE on the last channels of one head, by a row of `angles`. A direction of -1 inverts it. */
static void rope(float *head, i64 head_dim, const View *angles, i64 row, float direction) {
    if (!given(angles)) return;
    i64 pairs = angles->cols / 2;
    const float *restrict cosines = floats_at(angles, row), *restrict sines = cosines + pairs;
    float *restrict v = head + head_dim - 2 * pairs;
    for (i64 i = 0; i < pairs; i++) {
        float a = v[2 * i], b = v[2 * i + 1], sine = sines[i] * direction;
        v[2 * i] = a * cosines[i] - b * sine, v[2 * i + 1] = a * sine + b * cosines[i];
    }
}

INLINE bool is_power_of_two(i64 n) { return n > 0 && !(n & (n - 1)); }

/* The Walsh-Hadamard rotation of one head. */
static void hadamard(float *head, i64 head_dim) {
    for (i64 step = 1; step < head_dim; step *= 2)
        for (float *low = head; low < head + head_dim; low += 2 * step)
            for (i64 i = 0; i < step; i++) {
                float a = low[i], b = low[i + step];
                low[i] = a + b, low[i + step] = a - b;
            }
    scale_into(head, head, 1 / sqrt(head_dim), head_dim);
}

static void norm_row(const Machine *machine, const void *job, i64 row, void *scratch) {
    const Norm *op = job;
    normalize(floats_at(&op->out, row), floats_at(&op->x, row), floats_at(&op->weight, 0), op->x.cols, op->eps);
}

static const char *run_Norm(const Machine *machine, const Norm *op) {
    i64 rows = op->x.rows, cols = op->x.cols;
    REQUIRE(is_floats(&op->x, rows, cols) && is_floats(&op->out, rows, cols) && is_floats(&op->weight, 1, cols));
    parallel(machine, norm_row, op, rows);
    return NULL;
}

static void accumulate_row(const Machine *machine, const void *job, i64 row, void *scratch) {
    const Accumulate *op = job;
    i64 parts = op->parts.rows / op->out.rows;
    for (i64 k = 0; k < parts; k++) {
        float weight = (float)op->scale * (given(&op->weights) ? floats_at(&op->weights, row)[k] : 1);
        add_scaled(floats_at(&op->out, row), floats_at(&op->parts, row * parts + k), weight, op->out.cols);
    }
}

static const char *run_Accumulate(const Machine *machine, const Accumulate *op) {
    i64 rows = op->out.rows, cols = op->out.cols, parts = given(&op->weights) ? op->weights.cols : 1;
    REQUIRE(is_floats(&op->out, rows, cols) && is_floats(&op->parts, rows * parts, cols));
    REQUIRE(!given(&op->weights) || is_floats(&op->weights, rows, parts));
    parallel(machine, accumulate_row, op, rows);
    return NULL;
}

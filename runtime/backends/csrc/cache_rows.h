/* The cache formats, and the operations that write rows in them. */

INLINE bool is_cache_kind(i64 dtype) { return dtype == F32 || dtype == F16 || dtype == Q8_0 || (FP8 <= dtype && dtype < DTYPES); }
INLINE bool is_cache(const View *cache) { return is_cache_kind(cache->dtype) && cache->rows && cache->cols; }
INLINE bool is_position(i64 at) { return 0 <= at && at < INT32_MAX; }

INLINE vf from_e4m3(vu codes) { return from_halves((codes & 0x80) << 8 | (codes & 0x7F) << 7) * 0x1p8f; }
INLINE vf from_e2m1(vu codes) { return from_halves((codes & 8) << 12 | (codes & 7) << 9) * 0x1p14f; }
INLINE vf from_power(uint8_t power) { return (vf)splat_bits((uint32_t)power << 23); }
INLINE vf half_at(const uint8_t *from) { return from_halves(splat_bits(read16(from))); }

/* To the nearest small float, ties to even, saturating. Its subnormals lie below 2^lowest. */
INLINE vu to_small_float(vf value, int mantissa, int lowest, float largest, int sign_bit) {
    vf size = smaller(magnitude(value), splat(largest));
    vu bits = (vu)size - ((126u + lowest) << 23);
    vu normal = (bits + ((1u << (22 - mantissa)) - 1) + (bits >> (23 - mantissa) & 1)) >> (23 - mantissa);
    vf code = choose(size < ldexpf(1, lowest), (vf)nearest(size * ldexpf(1, mantissa - lowest)), (vf)normal);
    return (vu)code | (vu)value >> 31 << sign_bit;
}
INLINE vu to_e4m3(vf value) { return to_small_float(value, 3, -6, 448, 7); }
INLINE vu to_e2m1(vf value) { return to_small_float(value, 1, 0, 6, 3); }

/* The biased exponent of the least power of two that is not below `value`. A NaN gives
 * infinity's, so that it reaches the logits. */
INLINE uint8_t power_above(float value) { return least(((i64)((vu)splat(value))[0] + 0x7FFFFF) >> 23, 255); }

INLINE float largest_of(const float *x, int count, float floor) {
    vf top = splat(floor);
    UNROLL for (int at = 0; at < count; at += LANES) top = larger(top, magnitude(load(x + at)));
    return max_lanes(top);
}

static void pack_q8_run(uint8_t *block, const float *x) {
    float scale = largest_of(x, 32, 0) / 127, inverse = scale ? 1 / scale : 0;
    uint16_t halves[LANES];
    store_halves(halves, splat(scale));
    memcpy(block, halves, 2);
    UNROLL for (int at = 0; at < 32; at += LANES) {
        vf scaled = load(x + at) * inverse, size = smaller(magnitude(scaled), splat(127));
        vi whole = __builtin_convertvector(size, vi), negative = scaled < 0;
        whole -= size - to_float(whole) >= 0.5f; /* halves go away from zero */
        store_bytes(block + 2 + at, (whole ^ negative) - negative);
    }
}

static void pack_fp4_run(uint8_t *codes, uint8_t *scales, const float *x, i64 dtype) {
    vf scale[2];
    if (dtype == FP4_32) {
        scale[0] = scale[1] = from_power(*scales = power_above(largest_of(x, 32, 6 * 0x1p-126f) / 6));
    } else {
        for (int half = 0; half < 2; half++) {
            vu code = to_e4m3(splat(largest_of(x + 16 * half, 16, 6 * 0x1p-9f) / 6));
            scales[half] = code[0], scale[half] = from_e4m3(code);
        }
    }
    UNROLL for (int at = 0; at < 16; at += LANES)
        store_bytes(codes + at, (vi)(to_e2m1(load(x + at) / scale[0]) | to_e2m1(load(x + 16 + at) / scale[1]) << 4));
}

/* Returns the scale's byte. */
INLINE uint8_t pack_fp8_run(uint8_t *codes, const float *x, int count) {
    uint8_t power = power_above(largest_of(x, count, 1e-4f) / 448);
    UNROLL for (int at = 0; at < count; at += LANES) store_bytes(codes + at, (vi)to_e4m3(load(x + at) / from_power(power)));
    return power;
}

INLINE void unpack_fp8_run(float *x, const uint8_t *codes, uint8_t power, int count) {
    UNROLL for (int at = 0; at < count; at += LANES) store(x + at, from_e4m3(load_bytes(codes + at)) * from_power(power));
}

/* An FP8_ROPE row of `cols` channels, of which the first `split` are FP8. */
static void pack_fp8_rope(uint8_t *row, const float *x, i64 cols, i64 split) {
    for (i64 at = 0; at < split; at += 64) row[2 * cols - split + at / 64] = pack_fp8_run(row + at, x + at, 64);
    for (i64 at = split; at < cols; at++) {
        uint32_t bits = ((vu)splat(x[at]))[0];
        uint16_t nearest_even = isnan(x[at]) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
        memcpy(row + 2 * at - split, &nearest_even, 2);
    }
}

INLINE void unpack_fp8_rope(float *x, const uint8_t *row, i64 cols, i64 split) {
    for (i64 at = 0; at < split; at += 64) unpack_fp8_run(x + at, row + at, row[2 * cols - split + at / 64], 64);
    EACH_VECTOR(at, cols - split) store(x + split + at, load_widened(row + split, BF16, at, cols - split - at));
}

/* Pack `count` values as columns `first ..` of a row that has `cols`. */
static void pack_row(uint8_t *row, i64 dtype, i64 cols, i64 first, const float *x, i64 count) {
    if (dtype == F32) {
        memcpy(row + 4 * first, x, 4 * count);
    } else if (dtype == F16) {
        EACH_VECTOR(at, count) {
            uint16_t halves[LANES];
            store_halves(halves, larger(splat(-65504), smaller(splat(65504), load_some(x + at, count - at))));
            if (count - at >= LANES) memcpy(row + 2 * (first + at), halves, sizeof halves);
            else memcpy(row + 2 * (first + at), halves, 2 * (count - at));
        }
    } else {
        for (i64 run = first / 32; run < (first + count) / 32; run++, x += 32) {
            if (dtype == Q8_0) {
                pack_q8_run(row + 34 * run, x);
            } else if (dtype == FP8) {
                row[cols + run] = pack_fp8_run(row + 32 * run, x, 32);
            } else {
                pack_fp4_run(row + 16 * run, row + cols / 2 + (dtype == FP4_16 ? 2 * run : run), x, dtype);
            }
        }
    }
}

/* The reverse. F32 and F16 fill their last vector with zeros. */
INLINE void unpack_row(float *x, const uint8_t *row, i64 dtype, i64 cols, i64 first, i64 count) {
    if (dtype == F32 || dtype == F16) {
        EACH_VECTOR(at, count) store(x + at, load_widened(row, dtype, first + at, count - at));
        return;
    }
    for (i64 run = first / 32; run < (first + count) / 32; run++, x += 32) {
        if (dtype == Q8_0) {
            vf scale = half_at(row + 34 * run);
            UNROLL for (int at = 0; at < 32; at += LANES)
                store(x + at, to_float((vi)(load_bytes(row + 34 * run + 2 + at) << 24) >> 24) * scale);
        } else if (dtype == FP8) {
            unpack_fp8_run(x, row + 32 * run, row[cols + run], 32);
        } else {
            const uint8_t *scales = row + cols / 2;
            UNROLL for (int half = 0; half < 2; half++) {
                vf scale = dtype == FP4_32 ? from_power(scales[run]) : from_e4m3(splat_bits(scales[2 * run + half]));
                UNROLL for (int at = 0; at < 16; at += LANES)
                    store(x + 16 * half + at, from_e2m1(load_bytes(row + 16 * run + at) >> 4 * half) * scale);
            }
        }
    }
}

/* Round a head's values as storing them in a cache of type `dtype` would. */
INLINE void round_as_cached(float *head, i64 head_dim, i64 dtype) {
    uint8_t packed[4 * MAX_HEAD_DIM];
    pack_row(packed, dtype, head_dim, 0, head, head_dim);
    unpack_row(head, packed, dtype, head_dim, 0, head_dim);
}

INLINE bool is_head(i64 head_dim, i64 cols, i64 dtype) {
    if (head_dim <= 0 || head_dim > 2 * MAX_HEAD_DIM || cols % head_dim) return false;
    return dtype == FP8_ROPE ? head_dim == cols : row_bytes(dtype, head_dim) > 0;
}

static void store_row(const Machine *machine, const void *job, i64 row, void *scratch) {
    const WriteCache *op = job;
    const View *cache = &op->cache;
    i64 position = machine->position + op->at + row, cols = op->x.cols;
    if ((position + 1) % cache->ratio) return;
    if (given(&op->norm)) normalize(scratch, floats_at(&op->x, row), floats_at(&op->norm, 0), cols, op->eps);
    else memcpy(scratch, floats_at(&op->x, row), cols * sizeof(float));
    for (float *head = scratch; head < (float *)scratch + cols; head += op->head_dim) {
        rope(head, op->head_dim, &op->angles, row, 1);
        if (op->hadamard) hadamard(head, op->head_dim);
    }
    uint8_t *target = bytes_at(cache, position / cache->ratio % cache->rows);
    if (cache->dtype == FP8_ROPE) pack_fp8_rope(target, scratch, cols, fp8_channels(cache));
    else pack_row(target, cache->dtype, cols, 0, scratch, cols);
}

static const char *run_WriteCache(const Machine *machine, const WriteCache *op) {
    i64 rows = op->x.rows, cols = op->cache.cols;
    REQUIRE(is_cache(&op->cache) && is_floats(&op->x, rows, cols) && is_position(op->at));
    REQUIRE(is_head(op->head_dim, cols, F32) && is_angles(&op->angles, rows, op->head_dim));
    REQUIRE(cols * (i64)sizeof(float) <= THREAD_SCRATCH && (!given(&op->norm) || is_floats(&op->norm, 1, cols)));
    REQUIRE(!op->hadamard || is_power_of_two(op->head_dim));
    parallel(machine, store_row, op, rows);
    return NULL;
}

/* Where the channels lie that a position gives to the group which ends at `end`. */
INLINE i64 member_column(const CompressGroup *op, i64 position, i64 end) {
    return position < end - op->ratio ? 0 : op->inputs.cols / 2 - op->out.cols;
}

INLINE vf gate_of(const CompressGroup *op, i64 position, i64 column, i64 count) {
    vf gate = load_some(floats_at(&op->inputs, position % op->inputs.rows) + op->inputs.cols / 2 + column, count);
    return given(&op->gate_bias) ? gate + load_some(floats_at(&op->gate_bias, position % op->ratio) + column, count) : gate;
}

static void pool_row(const Machine *machine, const void *job, i64 row, void *scratch) {
    const CompressGroup *op = job;
    i64 end = machine->position + op->at + row + 1, cols = op->out.cols;
    float *out = floats_at(&op->out, row);
    if (end % op->ratio) return (void)memset(out, 0, cols * sizeof *out);
    i64 start = most(end - op->inputs.cols / (2 * cols) * op->ratio, 0);
    EACH_VECTOR(at, cols) {
        vf top = splat(-INFINITY), total = {0}, sum = {0};
        for (i64 p = start; p < end; p++) top = larger(top, gate_of(op, p, member_column(op, p, end) + at, cols - at));
        for (i64 p = start; p < end; p++) {
            i64 column = member_column(op, p, end) + at;
            vf weight = exponential(gate_of(op, p, column, cols - at) - top);
            total += weight, sum = fused(weight, load_some(floats_at(&op->inputs, p % op->inputs.rows) + column, cols - at), sum);
        }
        store_some(out + at, sum / total, cols - at);
    }
}

static const char *run_CompressGroup(const Machine *machine, const CompressGroup *op) {
    i64 cols = op->out.cols, groups = op->inputs.cols == 4 * cols ? 2 : 1;
    REQUIRE(is_floats(&op->out, op->out.rows, cols) && is_floats(&op->inputs, op->inputs.rows, 2 * groups * cols));
    REQUIRE(0 < op->ratio && op->ratio <= op->inputs.rows / groups && is_position(op->at));
    REQUIRE(!given(&op->gate_bias) || is_floats(&op->gate_bias, op->ratio, groups * cols));
    parallel(machine, pool_row, op, op->out.rows);
    return NULL;
}

static void index_query_row(const Machine *machine, const void *job, i64 row, void *scratch) {
    const IndexQuery *op = job;
    i64 width = op->head_dim;
    for (float *head = floats_at(&op->q, row); head < floats_at(&op->q, row) + op->q.cols; head += width) {
        rope(head, width, &op->angles, row, 1);
        if (op->hadamard) hadamard(head, width);
        if (op->rounding == FP4_32) round_as_cached(head, width, FP4_32);
    }
}

static const char *run_IndexQuery(const Machine *machine, const IndexQuery *op) {
    REQUIRE(is_floats(&op->q, op->q.rows, op->q.cols) && (op->rounding == F32 || op->rounding == FP4_32));
    REQUIRE(is_head(op->head_dim, op->q.cols, op->rounding) && is_angles(&op->angles, op->q.rows, op->head_dim));
    REQUIRE(!op->hadamard || is_power_of_two(op->head_dim));
    parallel(machine, index_query_row, op, op->q.rows);
    return NULL;
}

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
                vf scale = from_power(row[cols + run] = power_above(largest_of(x, 32, 1e-4f) / 448));
                UNROLL for (int at = 0; at < 32; at += LANES) store_bytes(row + 32 * run + at, (vi)to_e4m3(load(x + at) / scale));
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
            UNROLL for (int at = 0; at < 32; at += LANES)
                store(x + at, from_e4m3(load_bytes(row + 32 * run + at)) * from_power(row[cols + run]));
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
    return 0 < head_dim && head_dim <= 2 * MAX_HEAD_DIM && cols % head_dim == 0 && row_bytes(dtype, head_dim) > 0;
}

static void store_row(const Machine *machine, const void *job, i64 row, void *scratch) {
    const WriteCache *op = job;
    const View *cache = &op->cache;
    i64 position = machine->position + op->at + row, cols = op->x.cols;
    if ((position + 1) % cache->ratio) return;
    if (given(&op->norm)) normalize(scratch, floats_at(&op->x, row), floats_at(&op->norm, 0), cols, op->eps);
    else memcpy(scratch, floats_at(&op->x, row), cols * sizeof(float));
    for (i64 at = 0; at < cols; at += op->head_dim) rope((float *)scratch + at, op->head_dim, &op->angles, row, 1);
    pack_row(bytes_at(cache, position / cache->ratio % cache->rows), cache->dtype, cols, 0, scratch, cols);
}

static const char *run_WriteCache(const Machine *machine, const WriteCache *op) {
    i64 rows = op->x.rows, cols = op->cache.cols;
    REQUIRE(is_cache(&op->cache) && is_floats(&op->x, rows, cols) && is_position(op->at));
    REQUIRE(is_head(op->head_dim, cols, F32) && is_angles(&op->angles, rows, op->head_dim));
    REQUIRE(cols * (i64)sizeof(float) <= THREAD_SCRATCH && (!given(&op->norm) || is_floats(&op->norm, 1, cols)));
    parallel(machine, store_row, op, rows);
    return NULL;
}

static void pool_row(const Machine *machine, const void *job, i64 row, void *scratch) {
    const CompressGroup *op = job;
    i64 end = machine->position + op->at + row + 1, cols = op->out.cols;
    float *out = floats_at(&op->out, row);
    if (end % op->ratio) return (void)memset(out, 0, cols * sizeof *out);
    EACH_VECTOR(at, cols) {
        vf top = splat(-INFINITY), total = {0}, sum = {0};
        for (i64 p = end - op->ratio; p < end; p++)
            top = larger(top, load_some(floats_at(&op->inputs, p % op->inputs.rows) + cols + at, cols - at));
        for (i64 p = end - op->ratio; p < end; p++) {
            const float *values = floats_at(&op->inputs, p % op->inputs.rows) + at;
            vf weight = exponential(load_some(values + cols, cols - at) - top);
            total += weight, sum = fused(weight, load_some(values, cols - at), sum);
        }
        store_some(out + at, sum / total, cols - at);
    }
}

static const char *run_CompressGroup(const Machine *machine, const CompressGroup *op) {
    REQUIRE(is_floats(&op->out, op->out.rows, op->out.cols) && is_floats(&op->inputs, op->inputs.rows, 2 * op->out.cols));
    REQUIRE(0 < op->ratio && op->ratio <= op->inputs.rows && is_position(op->at));
    parallel(machine, pool_row, op, op->out.rows);
    return NULL;
}

static void index_query_row(const Machine *machine, const void *job, i64 row, void *scratch) {
    const IndexQuery *op = job;
    i64 width = op->head_dim;
    for (float *head = floats_at(&op->q, row); head < floats_at(&op->q, row) + op->q.cols; head += width) {
        rope(head, width, &op->angles, row, 1);
        if (op->rounding == FP4_32) round_as_cached(head, width, FP4_32);
    }
}

static const char *run_IndexQuery(const Machine *machine, const IndexQuery *op) {
    REQUIRE(is_floats(&op->q, op->q.rows, op->q.cols) && (op->rounding == F32 || op->rounding == FP4_32));
    REQUIRE(is_head(op->head_dim, op->q.cols, op->rounding) && is_angles(&op->angles, op->q.rows, op->head_dim));
    parallel(machine, index_query_row, op, op->q.rows);
    return NULL;
}

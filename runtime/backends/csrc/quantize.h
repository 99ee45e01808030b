/* The Q6_K and Q5_K quantizers.
 *
 * A lane is a block of 256 values. Lanes never meet, and nothing is fused, so every path writes the
 * same bytes. Each sub-block tries a few of the scales that the format can store, and keeps the one
 * with the least squared error. That beats fitting a free scale and rounding it afterwards, and it
 * is fast enough to run at every start.
 */

#define BLOCK 256
#define COUNT(array) (int)(sizeof(array) / sizeof *(array))
#define HALF_NAN 0x7E00

/* The levels that a Q6_K sub-block's peak is tried at. */
static const float Q6_K_PEAKS[] = {32.4, 32, 31.6, 31.2, 30.8, 30.4, 30, 29.5, 29};
/* The levels that a Q5_K sub-block's range is tried across. */
static const float Q5_K_SPANS[] = {31.5, 31, 30.5, 30};

INLINE vf clamped(vf value, float low, float high) { return smaller(larger(value, splat(low)), splat(high)); }
INLINE vf rounded(vf value) { return value + 0x1.8p23f - 0x1.8p23f; }
INLINE vu choose_bits(vi mask, vu yes, vu no) { return (vu)choose(mask, (vf)yes, (vf)no); }

/* The bits of the least positive float16 that is no smaller, so that tiny weights keep a scale. */
INLINE vu half_above(vf value) {
    uint16_t halves[LANES];
    store_halves(halves, larger(value, splat(0x1p-24f)));
    vu bits = load_shorts(halves);
    return choose_bits(from_halves(bits) < value, bits + 1, bits);
}

INLINE void extremes(const vf *x, int count, vf *lowest, vf *highest) {
    *lowest = *highest = x[0];
    UNROLL for (int i = 1; i < count; i++) {
        *lowest = smaller(*lowest, x[i]);
        *highest = larger(*highest, x[i]);
    }
}

/* The values `scale * level - min`, for whole levels from `low` to `high`. */
typedef struct { vf scale, min; float low, high; bool has_min; } Levels;

INLINE vf place_among(const Levels *levels, vf x) { return (levels->has_min ? x + levels->min : x) * (1 / levels->scale); }

INLINE vf squared_error(const Levels *levels, const vf *x, int count) {
    vf sums[2] = {0};
    UNROLL for (int i = 0; i < count; i++) {
        vf place = place_among(levels, x[i]);
        vf miss = place - rounded(clamped(place, levels->low, levels->high));
        sums[i % 2] += miss * miss;
    }
    return (sums[0] + sums[1]) * levels->scale * levels->scale;
}

/* The nearest levels, counted from the lowest, as the bytes of `count / 4` words. */
INLINE void write_codes(vu *words, const Levels *levels, const vf *x, int count) {
    for (int word = 0; word < count / 4; word++) {
        vu codes = {0};
        UNROLL for (int i = 0; i < 4; i++) {
            vf place = clamped(place_among(levels, x[4 * word + i]), levels->low, levels->high);
            codes |= (vu)(nearest(place) - (int)levels->low) << 8 * i;
        }
        words[word] = codes;
    }
}

/* Words 0-31: low nibbles. 32-47: high bit pairs. 48-51: 16 signed scales. 52: their float16 unit. */
static void quantize_Q6_K(vu *words, const vf *x) {
    vf peaks[16], top = {0};
    for (int sub = 0; sub < 16; sub++) {
        vf lowest, highest;
        extremes(x + 16 * sub, 16, &lowest, &highest);
        peaks[sub] = choose(highest > -lowest, highest, lowest);
        top = larger(top, magnitude(peaks[sub]));
    }
    words[52] = half_above(top / (30 * 127));
    vf unit = from_halves(words[52]);

    vu codes[64];
    for (int sub = 0; sub < 16; sub++) {
        vf signed_unit = choose(peaks[sub] > 0, -unit, unit); /* the peak gets the longer, negative side */
        vf units = magnitude(peaks[sub]) / unit, best = splat(1), least_error = splat(INFINITY);
        for (int i = 0; i < COUNT(Q6_K_PEAKS); i++) {
            vf scale = rounded(clamped(units * (1 / Q6_K_PEAKS[i]), 1, 127));
            vf error = squared_error(&(Levels){scale * signed_unit, .low = -32, 31}, x + 16 * sub, 16);
            best = choose(error < least_error, scale, best);
            least_error = smaller(error, least_error);
        }
        write_codes(codes + 4 * sub, &(Levels){best * signed_unit, .low = -32, 31}, x + 16 * sub, 16);
        vu byte = (vu)nearest(choose(peaks[sub] > 0, -best, best)) & 255;
        words[48 + sub / 4] |= byte << sub % 4 * 8;
    }
    for (int run = 0; run < 8; run++)
        EACH_CODE(c) {
            int half = run / 4, r = run % 4;
            words[16 * half + r % 2 * 8 + c] |= (codes[8 * run + c] & BYTES(15)) << r / 2 * 4;
            words[32 + 8 * half + c] |= (codes[8 * run + c] >> 4 & BYTES(3)) << 2 * r;
        }
}

/* Word 0: the float16 units of scales and mins. 1-3: eight 6-bit pairs of those. 4-11: fifth bits.
 * 12-43: low nibbles. */
static void quantize_Q5_K(vu *words, const vf *x) {
    vf lowest[8], highest[8], widest = {0}, deepest = {0};
    for (int run = 0; run < 8; run++) {
        extremes(x + 32 * run, 32, &lowest[run], &highest[run]);
        lowest[run] = smaller(lowest[run], splat(0)); /* a min is only ever subtracted */
        widest = larger(widest, highest[run] - lowest[run]);
        deepest = larger(deepest, -lowest[run]);
    }
    vu unit_bits = half_above(widest / (30 * 63)), min_unit_bits = half_above(deepest / 62);
    vf unit = from_halves(unit_bits), min_unit = from_halves(min_unit_bits);
    words[0] = unit_bits | min_unit_bits << 16;

    for (int run = 0; run < 8; run++) {
        vf units = (highest[run] - lowest[run]) / unit, middle = (highest[run] + lowest[run]) * 0.5f;
        vf best_scale = splat(1), best_min = {0}, least_error = splat(INFINITY);
        for (int i = 0; i < COUNT(Q5_K_SPANS); i++) {
            vf scale = rounded(clamped(units * (1 / Q5_K_SPANS[i]), 1, 63));
            vf centred = (scale * unit * 15.5f - middle) / min_unit; /* the min that centres the levels */
            UNROLL for (int side = -1; side <= 1; side++) {
                vf min = rounded(clamped(centred + (float)side, 0, 63));
                vf error = squared_error(&(Levels){scale * unit, min * min_unit, 0, 31, true}, x + 32 * run, 32);
                best_scale = choose(error < least_error, scale, best_scale);
                best_min = choose(error < least_error, min, best_min);
                least_error = smaller(error, least_error);
            }
        }
        vu codes[8], scale = (vu)nearest(best_scale), min = (vu)nearest(best_min);
        write_codes(codes, &(Levels){best_scale * unit, best_min * min_unit, 0, 31, true}, x + 32 * run, 32);
        EACH_CODE(c) {
            words[4 + c] |= (codes[c] >> 4 & BYTES(1)) << run;
            words[12 + run / 2 * 8 + c] |= (codes[c] & BYTES(15)) << run % 2 * 4;
        }
        int shift = run % 4 * 8; /* the last four pairs keep their top bits above the first four */
        words[1] |= (run < 4 ? scale : scale >> 4 << 6) << shift;
        words[2] |= (run < 4 ? min : min >> 4 << 6) << shift;
        if (run >= 4) words[3] |= ((scale & 15) | (min & 15) << 4) << shift;
    }
}

/* x[i] becomes value i of the LANES blocks from `first` on. A row of `blocks` is one block. */
static void widen_blocks(vf *x, const View *blocks, i64 first) {
    if (!is_float_kind(blocks->dtype)) {
        Run runs[8 * PANEL_VECTORS];
        int form = DECODERS[blocks->dtype].form;
        DECODERS[blocks->dtype].fill_panel(NULL, blocks, first, 0, 8, runs, &(Prefetch){0});
        for (int word = 0; word < BLOCK / 4; word++) {
            const Run *run = &runs[word / 8 * PANEL_VECTORS];
            vu codes = form & BIASED ? (vu)((vb)run->codes[word % 8] - 32) : run->codes[word % 8] ^ SIGN_FLIP;
            vf scale = run->scale[form & HALVES ? word % 8 / 4 : 0];
            UNROLL for (int i = 0; i < 4; i++) x[4 * word + i] = scale * to_float((vi)(codes << (24 - 8 * i)) >> 24);
        }
        return;
    }
    const uint8_t *rows[LANES];
    point_at_rows(rows, blocks, first);
    for (i64 at = 0; at < blocks->stride; at += 16) {
        vu words[4];
        columns4(words, rows, at);
        UNROLL for (int i = 0; i < 4; i++) {
            if (blocks->dtype == F32) {
                *x++ = (vf)words[i];
                continue;
            }
            *x++ = blocks->dtype == F16 ? from_halves(words[i]) : (vf)(words[i] << 16);
            *x++ = blocks->dtype == F16 ? from_halves(words[i] >> 16) : (vf)(words[i] & 0xFFFF0000);
        }
    }
}

/* Both have a block to a row. `out` may start at or ahead of `source`, in the same memory. */
void QUANTIZE(const View *out, const View *source) {
    for (i64 first = 0; first < source->rows; first += LANES) {
        vf x[BLOCK];
        vu words[53] = {0};
        vi finite = ~(vi){0};
        widen_blocks(x, source, first);
        for (int i = 0; i < BLOCK; i++) finite &= magnitude(x[i]) < INFINITY;
        (out->dtype == Q6_K ? quantize_Q6_K : quantize_Q5_K)(words, x);
        int unit_word = out->dtype == Q6_K ? 52 : 0; /* damage must still show in the logits */
        words[unit_word] = choose_bits(finite, words[unit_word], splat_bits(HALF_NAN));
        for (int lane = 0; lane < least(LANES, source->rows - first); lane++) {
            uint8_t *block = bytes_at(out, first + lane);
            for (int word = 0; word < out->stride / 4; word++) memcpy(block + 4 * word, (uint32_t *)&words[word] + lane, 4);
            if (out->dtype == Q6_K) memcpy(block + 4 * 52, (uint32_t *)&words[52] + lane, 2);
        }
    }
}

/* One decoder for each weight type, from GGUF blocks to runs. Rows are transposed while still
 * packed, which is cheap. */

/* The rows that come next, fetched at the pace these are used: `step` bytes with every run. */
typedef struct { const uint8_t *next; i64 step; } Prefetch;

/* Fetches `most` bytes, a constant that covers the step, so it needs no branch. */
INLINE void prefetch(Prefetch *ahead, int most) {
    UNROLL for (int at = 0; at < most; at += 64) __builtin_prefetch(ahead->next + at, 0, 2);
    ahead->next += ahead->step;
}

/* For a step with no such limit. Most are within one cache line. */
INLINE void prefetch_in_loop(Prefetch *ahead) {
    __builtin_prefetch(ahead->next, 0, 2);
    NO_UNROLL for (i64 at = 64; at < ahead->step; at += 64) __builtin_prefetch(ahead->next + at, 0, 2);
    ahead->next += ahead->step;
}

/* Where decoded runs go. A few tokens meet each run while it is in registers, which keeps the reads
 * from memory steady. Many share a panel of runs. */
typedef struct {
    const Grids *grids;
    int form;
    enum { TO_ONE_TOKEN, TO_FEW_TOKENS, TO_PANEL } target;
    const Packed *x; /* the first token's next run */
    i64 x_stride, tokens;
    vf *totals; /* [tokens] */
    Run *panel;
    Prefetch ahead;
    int most_ahead;
} Sink;

INLINE void multiply_token(Sink *sink, const Run *run, i64 token) {
    vf total[1][TILE_TOKENS] = {{sink->totals[token]}};
    multiply_runs(total, run, sink->x + token * sink->x_stride, 0, sink->form, 1, 1);
    sink->totals[token] = total[0][0];
}

INLINE void emit(Sink *sink, Run *run) {
    if (is_signed_form(sink->form)) UNROLL for (int c = 0; c < 8; c++) run->codes[c] ^= SIGN_FLIP;
    prefetch(&sink->ahead, sink->most_ahead);
    if (sink->target != TO_PANEL) {
        i64 token = 0;
        NO_UNROLL do multiply_token(sink, run, token);
        while (sink->target == TO_FEW_TOKENS && ++token < sink->tokens);
        sink->x++;
        return;
    }
    UNROLL for (int c = 0; c < 8; c++) sink->panel->codes[c] = run->codes[c];
    UNROLL for (int part = 0; part <= (sink->form & HALVES); part++) {
        sink->panel->scale[part] = run->scale[part];
        if (sink->form & MINS) sink->panel->min[part] = run->min[part];
    }
    sink->panel += PANEL_VECTORS;
}

#define BYTES(value) (0x01010101u * (value))
#define EACH_CODE(c) UNROLL for (int c = 0; c < 8; c++)

INLINE void columns(vu *out, int words, Rows rows, i64 at) {
    int i = 0;
#ifdef HAS_COLUMNS8
    UNROLL for (; i + 8 <= words; i += 8) columns8(out + i, rows, at + 4 * i);
#endif
    UNROLL for (; i < words; i += 4) columns4(out + i, rows, at + 4 * i);
}
INLINE vu field(vu word, int shift, int bits) { return word >> shift & ((1u << bits) - 1); }
INLINE vf field_float(vu word, int shift, int bits) { return to_float((vi)field(word, shift, bits)); }
INLINE vu byte_of(const vu *words, int i) { return field(words[i / 4], i % 4 * 8, 8); }
INLINE vu nibble_of(const vu *words, int i) { return field(words[i / 8], i % 8 * 4, 4); }

/* Each byte's `bits` bits from bit `first` on, moved to bit 4. One shift, if `first` is a constant. */
INLINE vu above_nibbles(vu word, int first, int bits) {
    return (first < 4 ? word << (4 - first) : word >> (first - 4)) & BYTES(((1 << bits) - 1) << 4);
}

/* The 32-bit word at byte `at`, for fields that have 12 more bytes of the block after them. */
INLINE vu column(Rows rows, i64 at) {
    vu words[4];
    columns4(words, rows, at);
    return words[0];
}
/* Likewise for the word that ends at byte `end`, with 12 more before it. */
INLINE vu column_before(Rows rows, i64 end) {
    vu words[4];
    columns4(words, rows, end - 16);
    return words[3];
}

INLINE void decode_Q8_0(Sink *sink, Rows rows, i64 at) {
    Run run;
    columns(run.codes, 8, rows, at + 2);
    run.scale[0] = from_halves(column(rows, at));
    emit(sink, &run);
}

/* Q4_0 is a scale and 16 bytes of nibbles, the low ones first: a weight is scale * (code - 8).
 * Q5_0 has a word of fifth bits between the two, and subtracts 16. */
INLINE void decode_centered_nibbles(Sink *sink, Rows rows, i64 at, bool fifth_bit) {
    Run run;
    vu quants[4], high = column(rows, at + 2);
    columns(quants, 4, rows, at + (fifth_bit ? 6 : 2));
    EACH_CODE(c) {
        vu code = quants[c % 4] >> c / 4 * 4 & BYTES(15);
        if (fifth_bit) code |= field(high, 4 * c, 4) * (0x204081 << 4) & BYTES(16); /* a bit to each byte */
        run.codes[c] = (vu)((vb)code - (int8_t)(fifth_bit ? 16 : 8));
    }
    run.scale[0] = from_halves(column(rows, at));
    emit(sink, &run);
}
INLINE void decode_Q4_0(Sink *sink, Rows rows, i64 at) { decode_centered_nibbles(sink, rows, at, false); }
INLINE void decode_Q5_0(Sink *sink, Rows rows, i64 at) { decode_centered_nibbles(sink, rows, at, true); }

INLINE void decode_Q2_K(Sink *sink, Rows rows, i64 at) {
    vu scales[4], quants[8], both = column_before(rows, at + 84);
    vf d = from_halves(both), dmin = -from_halves(both >> 16);
    columns(scales, 4, rows, at);
    for (int half = 0; half < 2; half++) {
        columns(quants, 8, rows, at + 16 + 32 * half);
        UNROLL for (int r = 0; r < 4; r++) {
            Run run;
            EACH_CODE(c) run.codes[c] = quants[c] >> 2 * r & BYTES(3);
            UNROLL for (int part = 0; part < 2; part++) {
                run.scale[part] = d * to_float((vi)nibble_of(scales + 2 * half, 4 * r + 2 * part));
                run.min[part] = dmin * to_float((vi)nibble_of(scales + 2 * half, 4 * r + 2 * part + 1));
            }
            emit(sink, &run);
        }
    }
}

INLINE void decode_Q3_K(Sink *sink, Rows rows, i64 at) {
    vu high[8], quants[16], tail[4]; /* the tail starts two bytes ahead of the scales */
    columns(high, 8, rows, at), columns(quants, 16, rows, at + 32), columns(tail, 4, rows, at + 94);
    vf d = from_halves(tail[3] >> 16);
    for (int r = 0; r < 8; r++) {
        Run run;
        EACH_CODE(c) {
            vu code = (quants[r / 4 * 8 + c] >> r % 4 * 2 & BYTES(3)) | (high[c] >> r & BYTES(1)) << 2;
            run.codes[c] = (vu)((vb)code - 4);
        }
        UNROLL for (int part = 0; part < 2; part++) {
            int i = 2 * r + part;
            vu scale = field(byte_of(tail, 2 + i % 8), i / 8 * 4, 4) | field(byte_of(tail, 10 + i % 4), i / 4 * 2, 2) << 4;
            run.scale[part] = d * to_float((vi)scale - 32);
        }
        emit(sink, &run);
    }
}

INLINE void decode_nibbles_and_mins(Sink *sink, Rows rows, i64 at, bool fifth_bit) {
    vu head[4], high[8], quants[8];
    columns(head, 4, rows, at);
    if (fifth_bit) columns(high, 8, rows, at + 16);
    vf d = from_halves(head[0]), dmin = -from_halves(head[0] >> 16);
    vu scales[] = {head[1] & BYTES(63), (head[3] & BYTES(15)) | (head[1] >> 2 & BYTES(0x30))};
    vu mins[] = {head[2] & BYTES(63), (head[3] >> 4 & BYTES(15)) | (head[2] >> 2 & BYTES(0x30))};
    UNROLL for (int pair = 0; pair < 4; pair++) {
        columns(quants, 8, rows, at + (fifth_bit ? 48 : 16) + 32 * pair);
        UNROLL for (int upper = 0; upper < 2; upper++) {
            Run run;
            int r = 2 * pair + upper;
            EACH_CODE(c) run.codes[c] = quants[c] >> 4 * upper & BYTES(15);
            if (fifth_bit) EACH_CODE(c) run.codes[c] |= above_nibbles(high[c], r, 1);
            run.scale[0] = d * to_float((vi)byte_of(scales, r));
            run.min[0] = dmin * to_float((vi)byte_of(mins, r));
            emit(sink, &run);
        }
    }
}
INLINE void decode_Q4_K(Sink *sink, Rows rows, i64 at) { decode_nibbles_and_mins(sink, rows, at, false); }
INLINE void decode_Q5_K(Sink *sink, Rows rows, i64 at) { decode_nibbles_and_mins(sink, rows, at, true); }

INLINE void decode_Q6_K(Sink *sink, Rows rows, i64 at) {
    vu scales[4], low[16], high[8];
    columns(scales, 4, rows, at + 192);
    vf d = from_halves(column_before(rows, at + 210) >> 16);
    for (int half = 0; half < 2; half++) {
        columns(high, 8, rows, at + 128 + 32 * half);
        UNROLL for (int r = 0; r < 4; r++) {
            Run run;
            if (r < 2) columns(low + 8 * r, 8, rows, at + 64 * half + 32 * r);
            EACH_CODE(c) run.codes[c] = (low[r % 2 * 8 + c] >> r / 2 * 4 & BYTES(15)) | above_nibbles(high[c], 2 * r, 2);
            UNROLL for (int part = 0; part < 2; part++) {
                int byte = (2 * r + part) % 4;
                run.scale[part] = d * to_float((vi)(scales[2 * half + r / 2] << (24 - 8 * byte)) >> 24);
            }
            emit(sink, &run);
        }
    }
}

/* 16 bytes whose nibbles name `values`: the low ones first. */
INLINE void emit_nibbles(Sink *sink, Rows rows, i64 at, const int8_t values[16], vf scale) {
    Run run;
    vu quants[4];
    columns(quants, 4, rows, at);
    EACH_CODE(c) run.codes[c] = lookup16(values, quants[c % 4] >> c / 4 * 4 & BYTES(15));
    run.scale[0] = scale;
    emit(sink, &run);
}

static const int8_t IQ4_VALUES[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
static const int8_t TWICE_E2M1[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

INLINE void decode_IQ4_NL(Sink *sink, Rows rows, i64 at) {
    emit_nibbles(sink, rows, at + 2, IQ4_VALUES, from_halves(column(rows, at)));
}

INLINE void decode_IQ4_XS(Sink *sink, Rows rows, i64 at) {
    vu head[4];
    columns(head, 4, rows, at);
    for (int r = 0; r < 8; r++) {
        vi scale = (vi)(field(head[1], 4 * r, 4) | field(head[0], 16 + 2 * r, 2) << 4) - 32;
        emit_nibbles(sink, rows, at + 8 + 16 * r, IQ4_VALUES, from_halves(head[0]) * to_float(scale));
    }
}

INLINE void decode_MXFP4(Sink *sink, Rows rows, i64 at) {
    vu power = column(rows, at) & 255; /* half of 2^(power - 127), which is subnormal below 2 */
    vf scale = choose(power < 2, (vf)((power + 1) << 21), (vf)((power - 1) << 23));
    emit_nibbles(sink, rows, at + 1, TWICE_E2M1, scale);
}

#include "codebooks.h"

/* Decoders of the IQ types, whose weights are codebook entries with signs. */

/* A nibble is a level number with the sign above it. */
static const int8_t IQ1_LEVELS[16] = {-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7}; /* 8 * (level +- 1/8) */
static const int8_t IQ2_LEVELS[16] = {8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43};
static const int8_t IQ3_XXS_LEVELS[16] = {4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62};
static const int8_t IQ3_S_LEVELS[16] = {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15};

/* Four 7-bit sign fields, each completed to a byte with an even number of minus signs. */
INLINE vu complete_signs(vu fields) {
    static const int8_t PARITY[16] = {0, -128, -128, 0, -128, 0, 0, -128, -128, 0, 0, -128, 0, -128, -128, 0};
    vu halves = (fields & 0x3FFF) | (fields << 2 & 0x3FFF0000);
    vu bytes = halves + (halves & 0x3F803F80); /* doubles the upper field of each half */
    return bytes | lookup16(PARITY, (bytes ^ bytes >> 4) & BYTES(15));
}

/* Four weights, from their level numbers and the c-th nibble of a run's 32 sign bits. */
INLINE vu with_signs(const int8_t levels[16], vu numbers, vu signs, int c) {
    return lookup16(levels, (numbers & BYTES(7)) | (field(signs, 4 * c, 4) * (0x00204081u << 3) & BYTES(8)));
}

INLINE void fill_from_entries(Run *run, const uint32_t *grid, const vu index[4], const int8_t levels[16], vu signs) {
    UNROLL for (int e = 0; e < 4; e++) {
        vu entry = gather(grid, index[e]);
        run->codes[2 * e] = with_signs(levels, entry, signs, 2 * e);
        run->codes[2 * e + 1] = with_signs(levels, entry >> 4, signs, 2 * e + 1);
    }
}

INLINE vf odd_scale(vf unit, vu number) { return unit * to_float((vi)(number * 2 + 1)); }

/* The hot type. A byte of each vector stands for one entry of the run, so nothing moves between
 * bytes: a nibble is made of a level number and its sign, and names IQ2_RAISE plus the weight. */
INLINE void emit_IQ2_XXS(Sink *sink, Run *run, const vu planes[2], vu fields) {
    static const int8_t RAISED[16] = {IQ2_RAISE + 8, IQ2_RAISE + 25, IQ2_RAISE + 43, 0,
                                      IQ2_RAISE - 8, IQ2_RAISE - 25, IQ2_RAISE - 43};
    vu signs = complete_signs(fields);
    UNROLL for (int c = 0; c < 4; c++) {
        vu own_signs = c < 3 ? signs << (2 - c) : signs >> 1;
        vu nibbles = (planes[c / 2] >> c % 2 * 2 & BYTES(0x33)) | (own_signs & BYTES(0x44));
        run->codes[c] = lookup16(RAISED, nibbles), run->codes[c + 4] = lookup16(RAISED, nibbles >> 4);
    }
    run->min[0] = run->scale[0] * -IQ2_RAISE;
    emit(sink, run);
}

INLINE void decode_IQ2_XXS(Sink *sink, Rows rows, i64 at) {
    vf unit = from_halves(column(rows, at)) * 0.125f;
    vu words[16], planes[8][2]; /* a run has a word of indices, and one of signs and its scale */
    columns(words, 16, rows, at + 2);
    NO_UNROLL for (int r = 0; r < 8; r += 2) lookup_planes(planes + r, sink->grids, (vu[]){words[2 * r], words[2 * r + 2]});
    _Pragma("GCC unroll 2") for (int r = 0; r < 8; r++) {
        Run run;
        run.scale[0] = odd_scale(unit, words[2 * r + 1] >> 28);
        emit_IQ2_XXS(sink, &run, planes[r], words[2 * r + 1]);
    }
}

INLINE void decode_IQ2_XS(Sink *sink, Rows rows, i64 at) {
    vf unit = from_halves(column(rows, at)) * 0.125f;
    vu quants[16], tail[4];
    columns(quants, 16, rows, at + 2), columns(tail, 4, rows, at + 58);
    for (int r = 0; r < 8; r++) {
        Run run;
        vu index[4], fields = {0};
        UNROLL for (int e = 0; e < 4; e++) {
            index[e] = field(quants[2 * r + e / 2], e % 2 * 16, 9);
            fields |= field(quants[2 * r + e / 2], e % 2 * 16 + 9, 7) << 7 * e;
        }
        fill_from_entries(&run, sink->grids->iq2_xs, index, IQ2_LEVELS, complete_signs(fields));
        UNROLL for (int part = 0; part < 2; part++) run.scale[part] = odd_scale(unit, nibble_of(tail + 2, 2 * r + part));
        emit(sink, &run);
    }
}

INLINE void decode_IQ2_S(Sink *sink, Rows rows, i64 at) {
    vf unit = from_halves(column(rows, at)) * 0.125f;
    vu words[20], *signs = words + 8, *high = words + 16, *scales = words + 18;
    columns(words, 20, rows, at + 2);
    for (int r = 0; r < 8; r++) {
        Run run;
        vu index[4];
        UNROLL for (int e = 0; e < 4; e++) index[e] = field(words[r], 8 * e, 8) | field(byte_of(high, r), 2 * e, 2) << 8;
        fill_from_entries(&run, sink->grids->iq2_s, index, IQ2_LEVELS, signs[r]);
        UNROLL for (int part = 0; part < 2; part++) run.scale[part] = odd_scale(unit, nibble_of(scales, 2 * r + part));
        emit(sink, &run);
    }
}

INLINE void decode_IQ3_XXS(Sink *sink, Rows rows, i64 at) {
    vf unit = from_halves(column(rows, at)) * 0.25f;
    vu words[24];
    columns(words, 24, rows, at + 2);
    for (int r = 0; r < 8; r++) {
        Run run;
        vu signs = complete_signs(words[16 + r]);
        EACH_CODE(c) run.codes[c] = with_signs(IQ3_XXS_LEVELS, gather(sink->grids->iq3_xxs, byte_of(words + 2 * r, c)), signs, c);
        run.scale[0] = odd_scale(unit, words[16 + r] >> 28);
        emit(sink, &run);
    }
}

INLINE void decode_IQ3_S(Sink *sink, Rows rows, i64 at) {
    vf unit = from_halves(column(rows, at));
    vu quants[16], tail[12], *high = tail + 1, *signs = tail + 3, *scales = tail + 11;
    columns(quants, 16, rows, at + 2), columns(tail, 12, rows, at + 62);
    for (int r = 0; r < 8; r++) {
        Run run;
        EACH_CODE(c) {
            vu index = byte_of(quants + 2 * r, c) | field(byte_of(high, r), c, 1) << 8;
            run.codes[c] = with_signs(IQ3_S_LEVELS, gather(sink->grids->iq3_s, index), signs[r], c);
        }
        run.scale[0] = odd_scale(unit, nibble_of(scales, r));
        emit(sink, &run);
    }
}

INLINE void decode_IQ1_S(Sink *sink, Rows rows, i64 at) {
    vf unit = from_halves(column(rows, at)) * 0.125f;
    vu words[12];
    columns(words, 12, rows, at + 2);
    for (int r = 0; r < 8; r++) {
        Run run;
        vu high = words[8 + r / 2] >> r % 2 * 16, index[4];
        UNROLL for (int e = 0; e < 4; e++) index[e] = field(words[r], 8 * e, 8) | field(high, 3 * e, 3) << 8;
        fill_from_entries(&run, sink->grids->iq1_s, index, IQ1_LEVELS, -field(high, 15, 1));
        run.scale[0] = odd_scale(unit, field(high, 12, 3));
        emit(sink, &run);
    }
}

/* IQ1_S's entries, with a sign of the shift for each entry and a scale for each 16 weights. */
INLINE void decode_IQ1_M(Sink *sink, Rows rows, i64 at) {
    vu indices[8], tail[8]; /* the tail starts eight bytes ahead of the high bits */
    columns(indices, 8, rows, at);
    columns(tail, 8, rows, at + 24);
    const vu *high = tail + 2, *scales = tail + 6;
    /* The block's scale is spread over the top nibbles of the four 16-bit words of scales. */
    vu half = field(scales[0], 12, 4) | field(scales[0], 28, 4) << 4 | field(scales[1], 12, 4) << 8 | field(scales[1], 28, 4) << 12;
    vf unit = from_halves(half) * 0.125f;
    for (int r = 0; r < 8; r++) {
        Run run;
        vu index[4], signs = {0};
        UNROLL for (int e = 0; e < 4; e++) {
            vu nibble = nibble_of(high, 4 * r + e);
            index[e] = field(indices[r], 8 * e, 8) | (nibble & 7) << 8;
            signs |= -(nibble >> 3) & 0xFFu << 8 * e;
        }
        fill_from_entries(&run, sink->grids->iq1_s, index, IQ1_LEVELS, signs);
        vu word = scales[r / 4] >> r / 2 % 2 * 16;
        UNROLL for (int part = 0; part < 2; part++) run.scale[part] = odd_scale(unit, field(word, r % 2 * 6 + 3 * part, 3));
        emit(sink, &run);
    }
}

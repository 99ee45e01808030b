/* Any little-endian processor, through the compiler's own vectors. path_avx2.c explains the names. */
#define KERNELS portable_kernels
#define QUANTIZE portable_quantize
#define LANES 4
#define PANEL_VECTORS 1
#define TILE_TOKENS 2
#define FEW_TOKENS 1
#define FLOAT_ROWS 4
#define FLOAT_TOKENS 2
#define QUERY_ROWS 4
#define SIGN_FLIP 0
#include "vectors.h"

#define EACH_LANE(type, value) \
    ({ type out_; for (int lane = 0; lane < LANES; lane++) out_[lane] = (value); out_; })

INLINE vf fused(vf a, vf b, vf c) { return a * b + c; }
INLINE vf larger(vf a, vf b) { return choose(a > b, a, b); }
INLINE vf smaller(vf a, vf b) { return choose(a < b, a, b); }
INLINE float sum_lanes(vf v) { return (v[0] + v[2]) + (v[1] + v[3]); }
INLINE float max_lanes(vf v) {
    v = larger(v, (vf){v[2], v[3], v[0], v[1]});
    return v[0] > v[1] ? v[0] : v[1];
}
INLINE bool any_above(vf a, vf b) {
    vi above = a > b;
    return above[0] | above[1] | above[2] | above[3];
}
/* Adding 1.5 * 2^23 leaves the rounded integer in the low bits. */
INLINE vi nearest(vf value) { return (vi)((vu)(value + 0x1.8p23f) - (vu)splat(0x1.8p23f)); }

INLINE vu load_bytes(const void *from) { return EACH_LANE(vu, ((const uint8_t *)from)[lane]); }
INLINE vu load_shorts(const void *from) { return EACH_LANE(vu, read16((const char *)from + 2 * lane)); }
INLINE void store_bytes(void *to, vi value) {
    for (int lane = 0; lane < LANES; lane++) ((uint8_t *)to)[lane] = (uint8_t)value[lane];
}

INLINE vf from_halves(vu bits) {
    vu rest = bits & 0x7FFF, moved = rest << 13;
    vf value = choose(rest < 0x400, to_float((vi)rest) * 0x1p-24f, (vf)(moved + (112u << 23)));
    return (vf)((vu)choose(rest >= 0x7C00, (vf)(moved | 0x7F800000), value) | (bits & 0x8000) << 16);
}
INLINE vf load_halves(const void *from) { return from_halves(load_shorts(from)); }

INLINE void store_halves(void *to, vf value) {
    vf size = magnitude(value);
    vu bits = (vu)size, normal = (bits - (112u << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
    vf half = choose(size < 0x1p-14f, (vf)nearest(size * 0x1p24f), (vf)normal);
    half = choose(size != size, (vf)splat_bits(0x7E00), choose(size >= 65520.0f, (vf)splat_bits(0x7C00), half));
    for (int lane = 0; lane < LANES; lane++) {
        uint16_t out = (uint16_t)(((vu)half)[lane] | (((vu)value)[lane] >> 16 & 0x8000));
        memcpy((char *)to + 2 * lane, &out, 2);
    }
}

INLINE vu gather(const uint32_t *table, vu index) { return EACH_LANE(vu, table[index[lane]]); }

static vu lookup16(const int8_t table[16], vu nibbles) {
    vb out, index = (vb)nibbles;
    for (int i = 0; i < 4 * LANES; i++) out[i] = table[index[i] & 15];
    return (vu)out;
}

INLINE void lookup_planes(vu out[2][2], const Grids *grids, const vu indices[2]) {
    for (int r = 0; r < 2; r++)
        for (int p = 0; p < 2; p++) {
            vb bytes;
            for (int i = 0; i < 4 * LANES; i++) bytes[i] = grids->iq2_xxs_planes[p][(uint8_t)((vb)indices[r])[i]];
            out[r][p] = (vu)bytes;
        }
}

typedef int16_t vs __attribute__((vector_size(LANES * 4)));

INLINE vi dot4(vi sum, vu weights, uint32_t x, bool is_signed) {
    vu xs = splat_bits(x);
    vu pairs = (vu)(((vs)(weights << 8) >> 8) * ((vs)(xs << 8) >> 8) + ((vs)weights >> 8) * ((vs)xs >> 8));
    return sum + ((vi)(pairs << 16) >> 16) + ((vi)pairs >> 16);
}

#define HAS_DOT8
INLINE vi dot8(vi sum, const vu weights[2], const uint32_t x[2]) {
    vs fours = {0};
    UNROLL for (int i = 0; i < 2; i++) {
        vu xs = splat_bits(x[i]);
        fours += ((vs)weights[i] & 255) * ((vs)(xs << 8) >> 8) + ((vs)weights[i] >> 8) * ((vs)xs >> 8);
    }
    return sum + ((vi)((vu)fours << 16) >> 16) + ((vi)fours >> 16);
}

INLINE void columns4(vu out[4], Rows rows, i64 at) {
    vu row[LANES];
    UNROLL for (int r = 0; r < LANES; r++) memcpy(&row[r], rows[r] + at, sizeof *row);
    UNROLL for (int i = 0; i < 4; i++) out[i] = (vu){row[0][i], row[1][i], row[2][i], row[3][i]};
}

#include "all_kernels.h"
#include "quantize.h"

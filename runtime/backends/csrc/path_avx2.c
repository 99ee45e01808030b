/* AVX2 with FMA and F16C: Haswell, Zen and later. */
#ifdef __x86_64__
#include <immintrin.h>
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define KERNELS avx2_kernels
#define QUANTIZE avx2_quantize
#define LANES 8
#define PANEL_VECTORS 2 /* the integer tile: this many vectors of rows, by TILE_TOKENS */
#define TILE_TOKENS 3
#define FEW_TOKENS 3    /* up to this many tokens can do without a panel */
#define FLOAT_ROWS 3    /* the float-weight tile: this many rows, by FLOAT_TOKENS */
#define FLOAT_TOKENS 4
#define QUERY_ROWS 4    /* the attention tile: this many queries, by two vectors */
#define SIGN_FLIP 0     /* XORed into signed weights, where dot4 takes only unsigned ones */
#include "vectors.h"

INLINE vf fused(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf larger(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE vf smaller(vf a, vf b) { return _mm256_min_ps(a, b); }
INLINE bool any_above(vf a, vf b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ)); }
INLINE vi nearest(vf value) { return (vi)_mm256_cvtps_epi32(value); }

INLINE float sum_lanes(vf value) {
    __m128 four = _mm256_castps256_ps128(value) + _mm256_extractf128_ps(value, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}
INLINE float max_lanes(vf value) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(value), _mm256_extractf128_ps(value, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_max_ss(two, _mm_movehdup_ps(two))[0];
}

INLINE __m128i narrow(vu value) {
    return _mm_packus_epi32(_mm256_castsi256_si128((__m256i)value), _mm256_extracti128_si256((__m256i)value, 1));
}
INLINE vu load_bytes(const void *from) { return (vu)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from)); }
INLINE vu load_shorts(const void *from) { return (vu)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)); }
INLINE vf load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE vf from_halves(vu bits) { return _mm256_cvtph_ps(narrow(bits & 0xFFFF)); }
INLINE void store_bytes(void *to, vi value) {
    __m128i shorts = narrow((vu)value & 0xFF);
    _mm_storel_epi64(to, _mm_packus_epi16(shorts, shorts));
}
INLINE void store_halves(void *to, vf value) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vu gather(const uint32_t *table, vu index) {
    return (vu)_mm256_i32gather_epi32((const int *)table, (__m256i)index, 4);
}
/* Each byte picks by its low four bits. One with its top bit set gives zero. */
INLINE vu lookup16(const int8_t table[16], vu nibbles) {
    return (vu)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)nibbles);
}

/* Stops the compiler from regrouping what leads up to a vector, which would spill registers. */
#define IN_ORDER(vector) __asm__("" : "+x"(vector))

/* out[run][plane] becomes that plane's byte for each index of two runs. A gather would take three
 * times as long: here an index picks from every sixteen of the steps up to its own, and their XOR
 * is its entry. */
INLINE void lookup_planes(vu out[2][2], const Grids *grids, const vu indices[2]) {
    vu sums[2][4] = {0}, left[2] = {indices[0] & 0x7F7F7F7F, indices[1] & 0x7F7F7F7F};
    __asm__ volatile("" : "+r"(grids)); /* or the tables are copied to the stack */
    UNROLL for (int first = 0; first < 128; first += 16) {
        UNROLL for (int i = 0; i < 4; i++)
            UNROLL for (int r = 0; r < 2; r++) {
                sums[r][i] ^= lookup16((const int8_t *)grids->iq2_xxs_steps[i / 2] + i % 2 * 128 + first, left[r]);
                IN_ORDER(sums[r][i]);
            }
        UNROLL for (int r = 0; r < 2; r++) {
            left[r] = (vu)((vb)left[r] - 16);
            IN_ORDER(left[r]);
        }
    }
    UNROLL for (int r = 0; r < 2; r++)
        UNROLL for (int p = 0; p < 2; p++)
            out[r][p] = (vu)_mm256_blendv_epi8((__m256i)sums[r][2 * p], (__m256i)sums[r][2 * p + 1], (__m256i)indices[r]);
}

/* Without VNNI, products are first added in pairs, to 16-bit sums. */
#define HAS_DOT2
INLINE vw dot2(vu weights, uint32_t x) { return (vw)_mm256_maddubs_epi16((__m256i)weights, (__m256i)splat_bits(x)); }
INLINE vw add_shorts(vw sum, vw pairs) {
    sum += pairs;
    IN_ORDER(sum);
    return sum;
}
INLINE vi add_widened(vi sum, vw pairs) {
    sum += (vi)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
    IN_ORDER(sum);
    return sum;
}

/* A signed weight passes its sign to x, which keeps the 16-bit pair sums from saturating. */
INLINE vi dot4(vi sum, vu weights, uint32_t x, bool is_signed) {
    __m256i w = (__m256i)weights, xs = (__m256i)splat_bits(x);
    if (!is_signed) return add_widened(sum, dot2(weights, x));
    return add_widened(sum, (vw)_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(xs, w)));
}

/* Lane r of out[i] becomes the i-th 32-bit word at byte `at` of row r. */
INLINE void columns4(vu out[4], Rows rows, i64 at) {
    __m256i two[4];
    UNROLL for (int r = 0; r < 4; r++) {
        two[r] = _mm256_castsi128_si256(_mm_loadu_si128((const void *)(rows[r] + at)));
        two[r] = _mm256_inserti128_si256(two[r], _mm_loadu_si128((const void *)(rows[r + 4] + at)), 1);
    }
    __m256i a = _mm256_unpacklo_epi32(two[0], two[1]), b = _mm256_unpacklo_epi32(two[2], two[3]);
    __m256i c = _mm256_unpackhi_epi32(two[0], two[1]), d = _mm256_unpackhi_epi32(two[2], two[3]);
    out[0] = (vu)_mm256_unpacklo_epi64(a, b), out[1] = (vu)_mm256_unpackhi_epi64(a, b);
    out[2] = (vu)_mm256_unpacklo_epi64(c, d), out[3] = (vu)_mm256_unpackhi_epi64(c, d);
}

#define HAS_Q8_BATCH
#include "all_kernels.h"
#include "quantize.h"
#ifdef __clang__
#pragma clang attribute pop
#endif
#endif

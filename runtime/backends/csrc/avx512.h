/* The primitives that both AVX-512 paths share. path_avx2.c explains the names. */
#include "vectors.h"

INLINE vf fused(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf larger(vf a, vf b) { return _mm512_max_ps(a, b); }
INLINE vf smaller(vf a, vf b) { return _mm512_min_ps(a, b); }
INLINE float sum_lanes(vf value) { return _mm512_reduce_add_ps(value); }
INLINE float max_lanes(vf value) { return _mm512_reduce_max_ps(value); }
INLINE bool any_above(vf a, vf b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
INLINE vi nearest(vf value) { return (vi)_mm512_cvtps_epi32(value); }

INLINE vu load_bytes(const void *from) { return (vu)_mm512_cvtepu8_epi32(_mm_loadu_si128(from)); }
INLINE vu load_shorts(const void *from) { return (vu)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)); }
INLINE vf load_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE vf from_halves(vu bits) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)bits)); }
INLINE void store_bytes(void *to, vi value) { _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)value)); }
INLINE void store_halves(void *to, vf value) {
    _mm256_storeu_si256(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vu gather(const uint32_t *table, vu index) {
    return (vu)_mm512_i32gather_epi32((__m512i)index, table, 4);
}
INLINE vu lookup16(const int8_t table[16], vu nibbles) {
    return (vu)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)nibbles);
}

/* Four 4 x 4 matrices of 32-bit words: one in each quarter of the vectors. */
INLINE void transpose4(__m512i out[4], const __m512i four[4]) {
    __m512i a = _mm512_unpacklo_epi32(four[0], four[1]), b = _mm512_unpacklo_epi32(four[2], four[3]);
    __m512i c = _mm512_unpackhi_epi32(four[0], four[1]), d = _mm512_unpackhi_epi32(four[2], four[3]);
    out[0] = _mm512_unpacklo_epi64(a, b), out[1] = _mm512_unpackhi_epi64(a, b);
    out[2] = _mm512_unpacklo_epi64(c, d), out[3] = _mm512_unpackhi_epi64(c, d);
}

/* Lane r of out[i] becomes the i-th 32-bit word at byte `at` of row r. */
INLINE void columns4(vu out[4], Rows rows, i64 at) {
    __m512i four[4];
    UNROLL for (int r = 0; r < 4; r++) {
        four[r] = _mm512_castsi128_si512(_mm_loadu_si128((const void *)(rows[r] + at)));
        four[r] = _mm512_inserti32x4(four[r], _mm_loadu_si128((const void *)(rows[r + 4] + at)), 1);
        four[r] = _mm512_inserti32x4(four[r], _mm_loadu_si128((const void *)(rows[r + 8] + at)), 2);
        four[r] = _mm512_inserti32x4(four[r], _mm_loadu_si128((const void *)(rows[r + 12] + at)), 3);
    }
    __m512i words[4];
    transpose4(words, four);
    UNROLL for (int i = 0; i < 4; i++) out[i] = (vu)words[i];
}

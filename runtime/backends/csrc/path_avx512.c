/* AVX-512 with VNNI and VBMI: Zen 4, Ice Lake and later. path_avx2.c explains the names. */
#ifdef __x86_64__
#include <immintrin.h>
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512dq,avx512vnni,avx512vbmi"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512dq,avx512vnni,avx512vbmi")
#endif

#define KERNELS avx512_kernels
#define LANES 16
#define PANEL_VECTORS 2
#define TILE_TOKENS 6
#define FLOAT_ROWS 4
#define QUERY_ROWS 8
#define SIGN_FLIP 0x80808080u /* VNNI multiplies unsigned by signed bytes, so weights gain 128 */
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

INLINE void lookup_planes(vu out[2], const Grids *grids, vu indices) {
    __m512i index = (__m512i)indices;
    UNROLL for (int p = 0; p < 2; p++) {
        const uint8_t *table = grids->iq2_xxs_planes[p];
        __m512i low = _mm512_permutex2var_epi8(_mm512_loadu_si512(table), index, _mm512_loadu_si512(table + 64));
        __m512i high = _mm512_permutex2var_epi8(_mm512_loadu_si512(table + 128), index, _mm512_loadu_si512(table + 192));
        out[p] = (vu)_mm512_mask_blend_epi8(_mm512_movepi8_mask(index), low, high);
    }
}

INLINE vi dot4(vi sum, vu weights, uint32_t x, bool is_signed) {
    /* As assembly, because GCC 12 copies the accumulator around the intrinsic. */
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(splat_bits(x)));
    return sum;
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
    __m512i a = _mm512_unpacklo_epi32(four[0], four[1]), b = _mm512_unpacklo_epi32(four[2], four[3]);
    __m512i c = _mm512_unpackhi_epi32(four[0], four[1]), d = _mm512_unpackhi_epi32(four[2], four[3]);
    out[0] = (vu)_mm512_unpacklo_epi64(a, b), out[1] = (vu)_mm512_unpackhi_epi64(a, b);
    out[2] = (vu)_mm512_unpacklo_epi64(c, d), out[3] = (vu)_mm512_unpackhi_epi64(c, d);
}

#include "all_kernels.h"
#ifdef __clang__
#pragma clang attribute pop
#endif
#endif

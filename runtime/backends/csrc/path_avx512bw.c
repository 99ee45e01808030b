/* AVX-512 without VNNI or VBMI: Skylake and Cascade Lake servers. path_avx2.c explains the names. */
#ifdef __x86_64__
#include <immintrin.h>
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512dq"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512dq")
#endif

#define KERNELS avx512bw_kernels
#define QUANTIZE avx512bw_quantize
#define LANES 16
#define PANEL_VECTORS 1
#define TILE_TOKENS 4
#define FEW_TOKENS 16
#define FLOAT_ROWS 4
#define FLOAT_TOKENS 4
#define QUERY_ROWS 8
#define SIGN_FLIP 0
#include "avx512.h"

/* The 16-bit entry that the low byte of each word names. One permute covers a quarter of the table. */
INLINE __m512i lookup_words(const uint16_t table[256], __m512i index) {
    __m512i quarters[4];
    UNROLL for (int q = 0; q < 4; q++)
        quarters[q] = _mm512_permutex2var_epi16(_mm512_loadu_si512(table + 64 * q), index, _mm512_loadu_si512(table + 64 * q + 32));
    __mmask32 odd_quarter = _mm512_test_epi16_mask(index, _mm512_set1_epi16(64));
    __mmask32 upper_half = _mm512_test_epi16_mask(index, _mm512_set1_epi16(128));
    return _mm512_mask_blend_epi16(upper_half, _mm512_mask_blend_epi16(odd_quarter, quarters[0], quarters[1]),
                                   _mm512_mask_blend_epi16(odd_quarter, quarters[2], quarters[3]));
}

INLINE void lookup_planes(vu out[2][2], const Grids *grids, const vu indices[2]) {
    const __mmask64 odd_bytes = 0xAAAAAAAAAAAAAAAA;
    UNROLL for (int r = 0; r < 2; r++) {
        __m512i even = lookup_words(grids->iq2_xxs_words, (__m512i)indices[r]);
        __m512i odd = lookup_words(grids->iq2_xxs_words, (__m512i)(indices[r] >> 8));
        out[r][0] = (vu)_mm512_mask_blend_epi8(odd_bytes, even, (__m512i)((vu)odd << 8));
        out[r][1] = (vu)_mm512_mask_blend_epi8(odd_bytes, (__m512i)((vu)even >> 8), odd);
    }
}

#define HAS_DOT2
INLINE vw dot2(vu weights, uint32_t x) { return (vw)_mm512_maddubs_epi16((__m512i)weights, (__m512i)splat_bits(x)); }
INLINE vw add_shorts(vw sum, vw pairs) {
    sum += pairs;
    __asm__("" : "+v"(sum));
    return sum;
}
INLINE vi add_widened(vi sum, vw pairs) {
    __m512i fours = _mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1));
    __asm__("vpaddd %1, %0, %0" : "+v"(sum) : "v"(fours)); /* or the compiler regroups and copies the sums */
    return sum;
}

/* As on AVX2, a signed weight passes its sign to x, here by a masked negation. */
INLINE vi dot4(vi sum, vu weights, uint32_t x, bool is_signed) {
    __m512i w = (__m512i)weights, xs = (__m512i)splat_bits(x);
    if (!is_signed) return add_widened(sum, dot2(weights, x));
    xs = _mm512_mask_sub_epi8(xs, _mm512_movepi8_mask(w), _mm512_setzero_si512(), xs);
    return add_widened(sum, (vw)_mm512_maddubs_epi16(_mm512_abs_epi8(w), xs));
}

/* Two `columns4` in half as many loads, which are what limits these processors. */
#define HAS_COLUMNS8
INLINE void columns8(vu out[8], Rows rows, i64 at) {
    const __m512i low_words = {0, 1, 8, 9, 4, 5, 12, 13}, high_words = {2, 3, 10, 11, 6, 7, 14, 15};
    __m512i fours[2][4];
    UNROLL for (int half = 0; half < 2; half++) {
        __m512i two[4];
        UNROLL for (int r = 0; r < 4; r++) {
            two[r] = _mm512_castsi256_si512(_mm256_loadu_si256((const void *)(rows[4 * half + r] + at)));
            two[r] = _mm512_inserti64x4(two[r], _mm256_loadu_si256((const void *)(rows[4 * half + r + 8] + at)), 1);
        }
        transpose4(fours[half], two);
    }
    UNROLL for (int i = 0; i < 4; i++) {
        out[i] = (vu)_mm512_permutex2var_epi64(fours[0][i], low_words, fours[1][i]);
        out[i + 4] = (vu)_mm512_permutex2var_epi64(fours[0][i], high_words, fours[1][i]);
    }
}

#include "all_kernels.h"
#include "quantize.h"
#ifdef __clang__
#pragma clang attribute pop
#endif
#endif

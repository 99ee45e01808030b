/* AVX-512 with VNNI and VBMI: Zen 4, Ice Lake and later. path_avx2.c explains the names. */
#ifdef __x86_64__
#include <immintrin.h>
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512dq,avx512vnni,avx512vbmi"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512dq,avx512vnni,avx512vbmi")
#endif

#define KERNELS avx512_kernels
#define QUANTIZE avx512_quantize
#define LANES 16
#define PANEL_VECTORS 2
#define TILE_TOKENS 6
#define FEW_TOKENS 3
#define FLOAT_ROWS 4
#define FLOAT_TOKENS 6
#define QUERY_ROWS 8
#define SIGN_FLIP 0x80808080u /* VNNI multiplies unsigned by signed bytes, so weights gain 128 */
#include "avx512.h"

INLINE void lookup_planes(vu out[2][2], const Grids *grids, const vu indices[2]) {
    UNROLL for (int r = 0; r < 2; r++)
        UNROLL for (int p = 0; p < 2; p++) {
            const uint8_t *table = grids->iq2_xxs_planes[p];
            __m512i index = (__m512i)indices[r];
            __m512i low = _mm512_permutex2var_epi8(_mm512_loadu_si512(table), index, _mm512_loadu_si512(table + 64));
            __m512i high = _mm512_permutex2var_epi8(_mm512_loadu_si512(table + 128), index, _mm512_loadu_si512(table + 192));
            out[r][p] = (vu)_mm512_mask_blend_epi8(_mm512_movepi8_mask(index), low, high);
        }
}

INLINE vi dot4(vi sum, vu weights, uint32_t x, bool is_signed) {
    /* As assembly, because GCC 12 copies the accumulator around the intrinsic. */
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(splat_bits(x)));
    return sum;
}

#include "all_kernels.h"
#include "quantize.h"
#ifdef __clang__
#pragma clang attribute pop
#endif
#endif

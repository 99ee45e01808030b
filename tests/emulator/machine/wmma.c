/* Matrix products, D = A B + C, of 16 by 16.
 *
 * Lane n holds row n of A and column n of B, packed along its registers, and lanes 16 to 31 must
 * repeat that. Register r of C and D holds row 2r in the low lanes and row 2r + 1 in the high. */
#include "numbers.h"

enum { N = 16 };

static void check_halves(const Wave *wave, const Step *step, int registers) {
    if (~scalar(wave, EXEC)) fault(wave, "WMMA runs with some lanes off");
    u32 differing = 0;
    for (int r = 0; r < registers; r++) {
        const u32 *a = wave->rows[step->a + r];
        const u32 *b = wave->rows[step->b + r];
        for (int n = 0; n < N; n++) differing |= (a[n] ^ a[n + N]) | (b[n] ^ b[n + N]);
    }
    if (differing) fault(wave, "the halves of the wave hold different WMMA operands");
}

INLINE f32 as_bf16(u32 bits) { return as_f32(bits << 16); }

INLINE void multiply_floats(Wave *wave, const Step *step, f32 (*widen)(u32)) {
    typedef f32 Row __attribute__((vector_size(N * sizeof(f32))));
    check_halves(wave, step, N / 2);
    f32 a[N][N], b[N][N]; /* [k, row] and [k, column] */
    for (int k = 0; k < N; k++) {
#pragma GCC unroll 1 /* or it is unrolled before it can be vectorized */
        for (int n = 0; n < N; n++) {
            a[k][n] = widen(wave->rows[step->a + k / 2][n] >> k % 2 * 16);
            b[k][n] = widen(wave->rows[step->b + k / 2][n] >> k % 2 * 16);
        }
    }
    Row sums[N] = {0};
    for (int k = 0; k < N; k++) {
        Row b_row;
        memcpy(&b_row, b[k], sizeof b_row);
        for (int row = 0; row < N; row++) sums[row] += a[k][row] * b_row;
    }
    const Row *c = (const Row *)wave->rows[step->c];
    for (int row = 0; row < N; row++) sums[row] += c[row];
    memcpy(wave->rows[step->dst], sums, sizeof sums);
}
STEP(V_WMMA_F32_16X16X16_F16) { multiply_floats(wave, step, as_f16); }
STEP(V_WMMA_F32_16X16X16_BF16) { multiply_floats(wave, step, as_bf16); }

/* Bits 0 and 1 of `flags` say whether A and B are signed. */
STEP(V_WMMA_I32_16X16X16_IU8) {
    check_halves(wave, step, N / 4);
    i32 sums[N][N];
    memcpy(sums, wave->rows[step->c], sizeof sums);
    for (int k = 0; k < N; k++) {
        i32 a[N], b[N];
        for (int n = 0; n < N; n++) {
            u8 a_byte = wave->rows[step->a + k / 4][n] >> k % 4 * 8;
            u8 b_byte = wave->rows[step->b + k / 4][n] >> k % 4 * 8;
            a[n] = step->flags & 1 ? (i8)a_byte : a_byte;
            b[n] = step->flags & 2 ? (i8)b_byte : b_byte;
        }
        for (int row = 0; row < N; row++) {
            for (int n = 0; n < N; n++) sums[row][n] += a[row] * b[n];
        }
    }
    memcpy(wave->rows[step->dst], sums, sizeof sums);
}

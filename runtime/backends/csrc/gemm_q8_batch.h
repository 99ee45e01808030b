/* Q8_0 for a decode batch on AVX2, where transposing the weights costs as much as two tokens do.
 *
 * Here the tokens lie across the lanes, so weights are broadcast straight from their blocks.
 * The integer sums are exact and the floats are added in the usual order, so the bits are the same.
 */

#ifdef HAS_Q8_BATCH
#define QUAD 4

/* One run of four tokens. Each 64-bit lane holds eight values of one token.
 *
 * `maddubs` needs one unsigned factor, so it gets |x|. Where x is negative the weight's bits are
 * flipped, which gives -weight - 1, and `shortfall` adds back what the -1 took away. */
typedef struct {
    __m256i size[4], is_negative[4];
    vi shortfall; /* these two are in the order of `add_halves` */
    vf scale;
} Quad;

/* Each token's two lanes added up, for two rows: tokens 0 1 of a, 0 1 of b, 2 3 of a, 2 3 of b. */
INLINE vi add_halves(vi a, vi b) {
    return (vi)_mm256_shuffle_ps((vf)a, (vf)b, 0x88) + (vi)_mm256_shuffle_ps((vf)a, (vf)b, 0xDD);
}

INLINE void pack_quad(Quad *quad, const Packed *const x[QUAD], i64 run) {
    __m256i shortfall = {0};
    UNROLL for (int half = 0; half < 2; half++) {
        __m256i two[2]; /* 16 values of tokens 0 and 2, and of tokens 1 and 3 */
        UNROLL for (int t = 0; t < 2; t++) {
            two[t] = _mm256_castsi128_si256(_mm_loadu_si128((const void *)(x[t][run].codes[0] + 4 * half)));
            two[t] = _mm256_inserti128_si256(two[t], _mm_loadu_si128((const void *)(x[t + 2][run].codes[0] + 4 * half)), 1);
        }
        UNROLL for (int c = 2 * half; c < 2 * half + 2; c++) {
            __m256i codes = c % 2 ? _mm256_unpackhi_epi64(two[0], two[1]) : _mm256_unpacklo_epi64(two[0], two[1]);
            __m256i size = _mm256_abs_epi8(codes), is_negative = (__m256i)((vb)codes < 0);
            quad->size[c] = size, quad->is_negative[c] = is_negative;
            shortfall += _mm256_sad_epu8(size & is_negative, _mm256_setzero_si256());
        }
    }
    quad->shortfall = (vi)_mm256_shuffle_epi32(shortfall, 0x88);
    float scales[] = {x[0][run].scale, x[1][run].scale, x[2][run].scale, x[3][run].scale};
    quad->scale = (vf){scales[0], scales[1], scales[0], scales[1], scales[2], scales[3], scales[2], scales[3]};
}

/* totals[pair][q] += one block of each row, times x[q]. There are 8 / quads rows. */
INLINE void multiply_quads(vf totals[][2], Rows rows, i64 at, const Quad *x, int quads) {
    vi sums[8][2] = {0};
    UNROLL for (int c = 0; c < 4; c++)
        UNROLL for (int r = 0; r < 8 / quads; r++) {
            __m256i weights = _mm256_broadcastq_epi64(_mm_loadl_epi64((const void *)(rows[r] + at + 2 + 8 * c)));
            UNROLL for (int q = 0; q < quads; q++) {
                vw pairs = (vw)_mm256_maddubs_epi16(x[q].size[c], weights ^ x[q].is_negative[c]);
                sums[r][q] = add_widened(sums[r][q], pairs);
            }
        }
    UNROLL for (int r = 0; r < 8 / quads; r += 2) {
        __m128i halves = _mm_blend_epi32(_mm_set1_epi16(read16(rows[r] + at)), _mm_set1_epi16(read16(rows[r + 1] + at)), 10);
        vf scale = _mm256_cvtph_ps(halves);
        UNROLL for (int q = 0; q < quads; q++) {
            vi sum = add_halves(sums[r][q], sums[r + 1][q]) + x[q].shortfall;
            totals[r / 2][q] = fused(to_float(sum), scale * x[q].scale, totals[r / 2][q]);
        }
    }
}

static NO_INLINE void pack_quads(const Gemm *p, i64 token, i64 tokens, Quad *packed) {
    i64 runs = p->weight.cols / 32, quads = tokens / QUAD;
    for (int q = 0; q < quads; q++) {
        const Packed *x[QUAD];
        for (int t = 0; t < QUAD; t++) x[t] = (const Packed *)(p->x + (token + QUAD * q + t) * p->x_stride);
        for (i64 run = 0; run < runs; run++) pack_quad(&packed[run * quads + q], x, run);
    }
}

INLINE void q8_batch_rows(const Gemm *p, i64 row, i64 end, i64 token, const Quad *packed, int quads) {
    i64 runs = p->weight.cols / 32;
    for (int height = 8 / quads; row < end; row += height) {
        const uint8_t *rows[LANES];
        point_at_rows(rows, &p->weight, row);
        Prefetch ahead = {rows_ahead(p, row + 8), height * 34};
        vf totals[4][2] = {0};
        for (i64 run = 0, at = 0; run < runs; run++, at += 34) {
            __asm__("" : "+r"(at)); /* one index for all the rows, not a pointer to advance for each */
            prefetch(&ahead, height * 34);
            multiply_quads(totals, rows, at, packed + run * quads, quads);
        }
        float results[4][2][LANES];
        memcpy(results, totals, sizeof results);
        for (int t = 0; t < QUAD * quads; t++)
            for (i64 r = 0; r < least(height, end - row); r++)
                output_of(p, token + t)[row + r] = results[r / 2][t / QUAD][t % QUAD / 2 * 4 + r % 2 * 2 + t % 2];
    }
}

INLINE bool suits_q8_batch(const Gemm *p, i64 tokens) {
    return p->weight.dtype == Q8_0 && (tokens == QUAD || tokens == 2 * QUAD)
           && p->weight.cols / 32 * 2 * (i64)sizeof(Quad) <= THREAD_SCRATCH;
}

static NO_INLINE void q8_batch_task(const Gemm *p, i64 row, i64 end, i64 token, i64 tokens, const Quad *packed) {
    if (tokens == QUAD) q8_batch_rows(p, row, end, token, packed, 1);
    else q8_batch_rows(p, row, end, token, packed, 2);
}
#endif

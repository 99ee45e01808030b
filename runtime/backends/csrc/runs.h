/* Integer products of decoded weights and int8 activations.
 *
 * A run is 32 adjacent weights of a row, and each vector lane works on one weight row. Every
 * output sums its runs in one order in one lane. So one token and many give the same bits.
 */

/* How a run's integers become weights: `scale * code + min`, with one scale or one for each 16.
 * Codes are signed bytes, or under MINS unsigned ones. BIASED: they are 32 too high, and so unsigned
 * too. CROSSED: vector c holds weights c, c + 8, c + 16 and c + 24. */
enum Form { PLAIN = 0, HALVES = 1, MINS = 2, CROSSED = 4, BIASED = 8 };

INLINE bool is_signed_form(int form) { return !(form & (MINS | BIASED)); }

/* The codes of IQ2_XXS, the one CROSSED type, are its weights plus this, their largest size. */
#define IQ2_RAISE 43

/* 32 weights of each row, four to a vector. */
typedef struct { vu codes[8]; vf scale[2], min[2]; } Run;

/* 32 activations, in plain order and crossed. `sum` meets the mins and `offset` undoes a bias of
 * 128 in the weights: of each half, then of all. */
typedef struct {
    uint32_t codes[2][8];
    float scale, sum[3];
    int32_t offset[3];
    int32_t raised; /* what IQ2_RAISE adds to a run's sum */
#ifdef HAS_DOT2
    uint32_t lowered[4]; /* minus what it adds to each pair of 16-bit sums in `add_short_products` */
#endif
} Packed;

#ifdef HAS_DOT2
/* How many `dot2` fit in a 16-bit sum: 32767 / (2 * 127 * the largest code, or IQ2_RAISE). */
INLINE int short_steps(int form) { return form & CROSSED ? 3 : form & BIASED ? 2 : 4; }

INLINE void pack_lowered(Packed *x) {
    typedef int16_t sixteen __attribute__((vector_size(32)));
    typedef uint16_t two __attribute__((vector_size(4)));
    sixteen bytes;
    memcpy(&bytes, x->codes[1], sizeof bytes);
    sixteen lowered = (((bytes & 255) ^ 128) - 128 + (bytes >> 8)) * -IQ2_RAISE;
    two each[8], sums[4] = {0};
    memcpy(each, &lowered, sizeof each);
    UNROLL for (int c = 0; c < 8; c++) sums[c / short_steps(CROSSED)] += each[c];
    memcpy(x->lowered, sums, sizeof sums);
}
#endif

static void pack_activations(Packed *out, const float *x, i64 count) {
    enum { VECTORS = 32 / LANES };
    for (; count; count -= 32, x += 32, out++) {
        vf top = magnitude(load(x)), halves[2] = {0};
        vu bytes[VECTORS]; /* a code in each lane */
        UNROLL for (int v = 1; v < VECTORS; v++) top = larger(top, magnitude(load(x + v * LANES)));
        float largest = max_lanes(top), scale = largest / 127, inverse = largest > 1e-30f ? 127 / largest : 0;
        UNROLL for (int v = 0; v < VECTORS; v++) {
            vf scaled = load(x + v * LANES) * inverse;
            vi codes = nearest(scaled);
            store_bytes((int8_t *)out->codes[0] + v * LANES, codes);
            bytes[v] = (vu)codes & 255;
            halves[2 * v / VECTORS] += fused(scaled, splat(0), to_float(codes)); /* a NaN survives */
        }
        float sums[3] = {sum_lanes(halves[0]), sum_lanes(halves[1])};
        sums[2] = sums[0] + sums[1];
        bool finite = sums[2] == sums[2];
        out->scale = finite ? scale : NAN;
        UNROLL for (int i = 0; i < 3; i++) out->sum[i] = sums[i] * scale, out->offset[i] = finite ? -128 * (int32_t)sums[i] : 0;
        typedef uint32_t eight __attribute__((vector_size(32)));
        eight quarters[4];
        memcpy(quarters, bytes, sizeof quarters);
        eight crossed = quarters[0] | quarters[1] << 8 | quarters[2] << 16 | quarters[3] << 24;
        memcpy(out->codes[1], &crossed, sizeof crossed);
        out->raised = finite ? IQ2_RAISE * (int32_t)sums[2] : 0;
#ifdef HAS_DOT2
        pack_lowered(out);
#endif
    }
}

#define EACH_IN_TILE(v, t) UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int v = 0; v < vectors; v++)

/* What a sum starts from, so that the bias of its codes drops out. */
INLINE vi first_sum(int32_t offset, int form) {
    if (form & BIASED) return (vi)splat_bits(offset) >> 2;
    return (vi)splat_bits(SIGN_FLIP && is_signed_form(form) ? offset : 0);
}

#ifdef HAS_DOT2
/* `add_products` for unsigned codes. Widening a sum takes a multiplier, so it is done seldom.
 * IQ2_XXS's sums wrap around on the way, and end as those of its signed weights. */
INLINE void add_short_products(vi sum[][TILE_TOKENS], const Run *runs, const Packed *x, i64 x_stride, int first,
                               int end, int form, int vectors, int tokens) {
    int steps = short_steps(form);
    vw pairs[PANEL_VECTORS][TILE_TOKENS];
    if (form & CROSSED) EACH_IN_TILE(v, t) sum[v][t] += x[t * x_stride].raised;
    UNROLL for (int c = first; c < end; c++)
        EACH_IN_TILE(v, t) {
            const Packed *own = &x[t * x_stride];
            vw products = dot2(runs[v].codes[c], own->codes[form & CROSSED ? 1 : 0][c]);
            if (c % steps) pairs[v][t] = add_shorts(pairs[v][t], products);
            else if (form & CROSSED) pairs[v][t] = add_shorts(products, (vw)splat_bits(own->lowered[c / steps]));
            else pairs[v][t] = products;
            if (c % steps == steps - 1 || c == end - 1) sum[v][t] = add_widened(sum[v][t], pairs[v][t]);
        }
}
#endif

/* sum[v][t] += the products of the code vectors from `first` up to `end`. */
INLINE void add_products(vi sum[][TILE_TOKENS], const Run *runs, const Packed *x, i64 x_stride, int first,
                         int end, int form, int vectors, int tokens) {
#ifdef HAS_DOT2
    if (!is_signed_form(form)) return add_short_products(sum, runs, x, x_stride, first, end, form, vectors, tokens);
#endif
    UNROLL for (int c = first; c < end; c++)
        EACH_IN_TILE(v, t) {
            uint32_t codes = x[t * x_stride].codes[form & CROSSED ? 1 : 0][c];
            sum[v][t] = dot4(sum[v][t], runs[v].codes[c], codes, is_signed_form(form));
        }
}

/* total[v][t] += runs[v] . x[t] */
INLINE void multiply_runs(vf total[][TILE_TOKENS], const Run *runs, const Packed *x, i64 x_stride,
                          int form, int vectors, int tokens) {
    int parts = form & HALVES ? 2 : 1;
    UNROLL for (int part = 0; part < parts; part++) {
        int which = form & HALVES ? part : 2;
        vi sum[PANEL_VECTORS][TILE_TOKENS];
        EACH_IN_TILE(v, t) sum[v][t] = first_sum(x[t * x_stride].offset[which], form);
        add_products(sum, runs, x, x_stride, part * 4, part * 4 + 8 / parts, form, vectors, tokens);
        EACH_IN_TILE(v, t) {
            total[v][t] = fused(to_float(sum[v][t]), runs[v].scale[part] * x[t * x_stride].scale, total[v][t]);
            if (form & MINS) total[v][t] = fused(runs[v].min[part], splat(x[t * x_stride].sum[which]), total[v][t]);
        }
    }
}

/* Opcodes that move values between lanes. A row of lanes is 16 of them. */
#include "machine.h"

STEP(V_READLANE_B32) {
    set_scalar(wave, step->dst, wave->rows[step->a][scalar(wave, step->b) % LANES]);
}
STEP(V_WRITELANE_B32) {
    wave->rows[step->dst][scalar(wave, step->b) % LANES] = scalar(wave, step->a);
}

STEP(V_READFIRSTLANE_B32) {
    u32 exec = scalar(wave, EXEC);
    set_scalar(wave, step->dst, wave->rows[step->a][exec ? __builtin_ctz(exec) : 0]);
}

/* A shuffle's `flags`. A source lane is invalid if it is outside the row, or off without
 * FETCH_INACTIVE. Its reader then gets zero with BOUND_CONTROL, and otherwise is not written. */
enum { FETCH_INACTIVE = 1, BOUND_CONTROL = 2, OUTSIDE = LANES };

/* Returns the lanes that are to be written. */
INLINE u32 shuffle(const Wave *wave, int row, const u32 *sources, u32 flags, u32 *result) {
    u32 readable = flags & FETCH_INACTIVE ? ~0u : scalar(wave, EXEC);
    u32 valid = 0;
    EACH_LANE result[lane] = wave->rows[row][sources[lane] % LANES];
    EACH_LANE {
        u32 is_valid = (sources[lane] != OUTSIDE) & readable >> sources[lane] % LANES;
        result[lane] &= -is_valid;
        valid |= is_valid << lane;
    }
    return flags & BOUND_CONTROL ? ~0u : valid;
}

INLINE void permute_rows(Wave *wave, const Step *step, int row_change) {
    u64 selectors = pair(scalar(wave, step->b), scalar(wave, step->c));
    u32 sources[LANES], result[LANES];
    EACH_LANE sources[lane] = ((lane & 16) ^ row_change) | (selectors >> lane % 16 * 4 & 15);
    u32 written = shuffle(wave, step->a, sources, step->flags, result);
    EACH_LANE result[lane] = written >> lane & 1 ? result[lane] : wave->rows[step->dst][lane];
    set_lanes(wave, step->dst, result);
}
STEP(V_PERMLANE16_B32) { permute_rows(wave, step, 0); }
STEP(V_PERMLANEX16_B32) { permute_rows(wave, step, 16); }

INLINE int dpp_source(u32 control, int own) { /* both lanes count within the row */
    int count = control & 15;
    if (control < 0x100) return (own & 12) | (control >> own % 4 * 2 & 3); /* quad_perm */
    if (control < 0x110) return own + count;                               /* row_shl */
    if (control < 0x120) return own - count;                               /* row_shr */
    if (control < 0x130) return (own - count) & 15;                        /* row_ror */
    if (control == 0x140) return own ^ 15;                                 /* row_mirror */
    if (control == 0x141) return own ^ 7;                                  /* row_half_mirror */
    if (control < 0x160) return count;                                     /* row_share */
    return own ^ count;                                                    /* row_xmask */
}

/* Comes before an opcode with DPP, and shuffles its first source. The literal is the DPP word.
 * Lanes that the opcode must not write are switched off in `mask_dst`. */
STEP(SHUFFLE_DPP16) {
    u32 word = step->literal;
    u32 sources[LANES], result[LANES];
    u32 enabled = 0;
    EACH_LANE {
        u32 source = dpp_source(word >> 8 & 0x1ff, lane % 16);
        sources[lane] = source < 16 ? source | (lane & 16) : OUTSIDE;
        u32 row_enabled = word >> (28 + lane / 16);
        u32 bank_enabled = word >> (24 + lane / 4 % 4);
        enabled |= (row_enabled & bank_enabled & 1) << lane;
    }
    u32 written = shuffle(wave, step->a, sources, word >> 18, result);
    set_lanes(wave, step->dst, result);
    set_scalar(wave, step->mask_dst, scalar(wave, EXEC) & written & enabled);
}

STEP(DS_BPERMUTE_B32) {
    u32 sources[LANES], result[LANES];
    EACH_LANE sources[lane] = (wave->rows[step->a][lane] + step->literal) / 4 % LANES;
    shuffle(wave, step->b, sources, BOUND_CONTROL, result);
    set_lanes(wave, step->dst, result);
}

STEP(DS_SWIZZLE_B32) {
    u32 pattern = step->literal;
    if (pattern >= 0xc000) fault(wave, "the emulator lacks this mode of ds_swizzle_b32");
    u32 sources[LANES], result[LANES];
    EACH_LANE {
        u32 in_quad = (lane & ~3) | (pattern >> lane % 4 * 2 & 3);
        u32 by_masks = (((lane & pattern) | pattern >> 5) ^ pattern >> 10) % LANES;
        sources[lane] = pattern & 0x8000 ? in_quad : by_masks;
    }
    shuffle(wave, step->a, sources, BOUND_CONTROL, result);
    set_lanes(wave, step->dst, result);
}

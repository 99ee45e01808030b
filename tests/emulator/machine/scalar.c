/* Scalar opcodes. Each has an expression of its sources `a`, `b` and `c` and of its destination's
 * `old` value, and one for SCC afterwards, which may speak of the `result`. */
#include "numbers.h"

#define SOURCES(type)                          \
    type a = as_##type(scalar(wave, step->a)); \
    type b = as_##type(scalar(wave, step->b)); \
    type c = as_##type(scalar(wave, step->c)); \
    u32 old = scalar(wave, step->dst);         \
    bool scc = wave->scc

#define SCALAR(name, type, expression, new_scc) \
    STEP(name) {                                \
        SOURCES(type);                          \
        i64 result = expression;                \
        wave->scc = new_scc;                    \
        set_scalar(wave, step->dst, result);    \
    }
#define QUIET(name, type, expression) SCALAR(name, type, expression, scc)
#define FLOAT(name, type, expression) QUIET(name, type, bits_f32(expression))
#define LOGIC(name, expression) SCALAR(name, u32, expression, (u32)result != 0)
#define CARRYING(name, expression) SCALAR(name, u32, expression, result != (u32)result)
#define OVERFLOWING(name, expression) SCALAR(name, i32, expression, result != (i32)result)

QUIET(S_MOV_B32, u32, a)
QUIET(S_CMOV_B32, u32, scc ? a : old)
QUIET(S_CSELECT_B32, u32, scc ? a : b)
QUIET(S_BREV_B32, u32, reverse_bits(a))
QUIET(S_BFM_B32, u32, low_bits(a % 32) << b % 32)
QUIET(S_BITSET0_B32, u32, old & ~(1u << a % 32))
QUIET(S_BITSET1_B32, u32, old | 1u << a % 32)
QUIET(S_CLZ_I32_U32, u32, leading_zeros(a))
QUIET(S_CTZ_I32_B32, u32, trailing_zeros(a))
QUIET(S_CLS_I32, u32, leading_signs(a))
QUIET(S_SEXT_I32_I8, u32, (i8)a)
QUIET(S_SEXT_I32_I16, u32, (i16)a)
QUIET(S_PACK_LL_B32_B16, u32, (a & 0xffff) | b << 16)
QUIET(S_PACK_LH_B32_B16, u32, (a & 0xffff) | (b & 0xffff0000))
QUIET(S_PACK_HL_B32_B16, u32, a >> 16 | b << 16)
QUIET(S_PACK_HH_B32_B16, u32, a >> 16 | (b & 0xffff0000))
QUIET(S_MUL_I32, u32, a * b)
QUIET(S_MUL_HI_U32, u32, (u64)a * b >> 32)
QUIET(S_MUL_HI_I32, i32, (i64)a * b >> 32)

LOGIC(S_NOT_B32, ~a)
LOGIC(S_AND_B32, a & b)
LOGIC(S_OR_B32, a | b)
LOGIC(S_XOR_B32, a ^ b)
LOGIC(S_NAND_B32, ~(a & b))
LOGIC(S_NOR_B32, ~(a | b))
LOGIC(S_XNOR_B32, ~(a ^ b))
LOGIC(S_AND_NOT1_B32, a & ~b)
LOGIC(S_OR_NOT1_B32, a | ~b)
LOGIC(S_LSHL_B32, a << b % 32)
LOGIC(S_LSHR_B32, a >> b % 32)
LOGIC(S_ASHR_I32, (i32)a >> b % 32)
LOGIC(S_ABS_I32, (i32)a < 0 ? -a : a)
LOGIC(S_BCNT1_I32_B32, __builtin_popcount(a))
#define FIELD_WIDTH(limit) MIN(b >> 16 & 127, limit)
LOGIC(S_BFE_U32, a >> b % 32 & ((1ull << FIELD_WIDTH(32)) - 1))
LOGIC(S_BFE_I32, sign_extend((i32)a >> b % 32, FIELD_WIDTH(32)))

CARRYING(S_ADD_U32, (i64)a + b)
CARRYING(S_SUB_U32, (i64)a - b)
CARRYING(S_ADDC_U32, (i64)a + b + scc)
CARRYING(S_SUBB_U32, (i64)a - b - scc)
CARRYING(S_LSHL1_ADD_U32, 2ll * a + b)
CARRYING(S_LSHL2_ADD_U32, 4ll * a + b)
CARRYING(S_LSHL3_ADD_U32, 8ll * a + b)
CARRYING(S_LSHL4_ADD_U32, 16ll * a + b)
OVERFLOWING(S_ADD_I32, (i64)a + b)
OVERFLOWING(S_SUB_I32, (i64)a - b)
SCALAR(S_MIN_I32, i32, MIN(a, b), a < b)
SCALAR(S_MIN_U32, u32, MIN(a, b), a < b)
SCALAR(S_MAX_I32, i32, MAX(a, b), a >= b)
SCALAR(S_MAX_U32, u32, MAX(a, b), a >= b)

FLOAT(S_ADD_F32, f32, a + b)
FLOAT(S_SUB_F32, f32, a - b)
FLOAT(S_MUL_F32, f32, a * b)
FLOAT(S_FMA_F32, f32, fmaf(a, b, c))
FLOAT(S_MIN_F32, f32, minimum(a, b))
FLOAT(S_MAX_F32, f32, maximum(a, b))
FLOAT(S_TRUNC_F32, f32, truncf(a))
FLOAT(S_FLOOR_F32, f32, floorf(a))
FLOAT(S_CEIL_F32, f32, ceilf(a))
FLOAT(S_RNDNE_F32, f32, rintf(a))
FLOAT(S_CVT_F32_I32, i32, a)
FLOAT(S_CVT_F32_U32, u32, a)
FLOAT(S_CVT_F32_F16, f16, a)
FLOAT(S_CVT_HI_F32_F16, u32, as_f16(a >> 16))
QUIET(S_CVT_F16_F32, f32, bits_f16(a))
QUIET(S_CVT_I32_F32, f32, to_i32(a))
QUIET(S_CVT_U32_F32, f32, to_u32(a))

#define SCALAR64(name, expression, new_scc)            \
    STEP(name) {                                       \
        u64 a = scalar64(wave, step->a);               \
        u64 b = scalar64(wave, step->b);               \
        bool scc = wave->scc;                          \
        u64 result = expression;                       \
        wave->scc = new_scc;                           \
        set_scalar(wave, step->dst, result);           \
        set_scalar(wave, step->dst + 1, result >> 32); \
    }
#define LOGIC64(name, expression) SCALAR64(name, expression, result != 0)
SCALAR64(S_MOV_B64, a, scc)
SCALAR64(S_CSELECT_B64, scc ? a : b, scc)
LOGIC64(S_NOT_B64, ~a)
LOGIC64(S_AND_B64, a & b)
LOGIC64(S_OR_B64, a | b)
LOGIC64(S_XOR_B64, a ^ b)
LOGIC64(S_LSHL_B64, a << b % 64)
LOGIC64(S_LSHR_B64, a >> b % 64)
LOGIC64(S_ASHR_I64, (i64)a >> b % 64)
INLINE i64 sign_extend64(u64 x, u32 count) {
    return count ? (i64)(x << (64 - count)) >> (64 - count) : 0;
}
LOGIC64(S_BFE_I64, sign_extend64((i64)a >> b % 64, FIELD_WIDTH(64)))

#define SAVE_EXEC(name, expression)          \
    STEP(name) {                             \
        u32 a = scalar(wave, step->a);       \
        u32 exec = scalar(wave, EXEC);       \
        set_scalar(wave, EXEC, expression);  \
        wave->scc = scalar(wave, EXEC) != 0; \
        set_scalar(wave, step->dst, exec);   \
    }
SAVE_EXEC(S_AND_SAVEEXEC_B32, a & exec)
SAVE_EXEC(S_OR_SAVEEXEC_B32, a | exec)
SAVE_EXEC(S_XOR_SAVEEXEC_B32, a ^ exec)
SAVE_EXEC(S_AND_NOT1_SAVEEXEC_B32, a & ~exec)

#define COMPARE(name, type, condition) \
    STEP(name) {                       \
        SOURCES(type);                 \
        wave->scc = condition;         \
    }
ORDERINGS(COMPARE, S_CMP, I32, i32)
ORDERINGS(COMPARE, S_CMP, U32, u32)
FLOAT_COMPARISONS(COMPARE, S_CMP, F32, f32)
COMPARE(S_CMP_LG_I32, u32, a != b)
COMPARE(S_CMP_LG_U32, u32, a != b)
COMPARE(S_CMP_EQ_U64, u32, scalar64(wave, step->a) == scalar64(wave, step->b))
COMPARE(S_CMP_LG_U64, u32, scalar64(wave, step->a) != scalar64(wave, step->b))
COMPARE(S_BITCMP0_B32, u32, !(a >> b % 32 & 1))
COMPARE(S_BITCMP1_B32, u32, a >> b % 32 & 1)

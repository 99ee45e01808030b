/* Vector opcodes on bits and integers. */
#include "vector.h"

VECTOR(V_MOV_B32, u32, a)
VECTOR(V_CNDMASK_B32, u32, c >> lane & 1 ? b : a)
VECTOR(V_NOT_B32, u32, ~a)
VECTOR(V_AND_B32, u32, a & b)
VECTOR(V_OR_B32, u32, a | b)
VECTOR(V_XOR_B32, u32, a ^ b)
VECTOR(V_XNOR_B32, u32, ~(a ^ b))
VECTOR(V_OR3_B32, u32, a | b | c)
VECTOR(V_XOR3_B32, u32, a ^ b ^ c)
VECTOR(V_AND_OR_B32, u32, (a & b) | c)
VECTOR(V_BFI_B32, u32, (a & b) | (~a & c))
VECTOR(V_BFM_B32, u32, low_bits(a % 32) << b % 32)
VECTOR(V_BFE_U32, u32, a >> b % 32 & low_bits(c % 32))
VECTOR(V_BFE_I32, u32, sign_extend((i32)a >> b % 32, c % 32))
VECTOR(V_BFREV_B32, u32, reverse_bits(a))
VECTOR(V_BCNT_U32_B32, u32, __builtin_popcount(a) + b)
VECTOR(V_MBCNT_LO_U32_B32, u32, __builtin_popcount(a & low_bits(lane)) + b)
VECTOR(V_MBCNT_HI_U32_B32, u32, b) /* there are no lanes above 31 */
VECTOR(V_CLZ_I32_U32, u32, leading_zeros(a))
VECTOR(V_CTZ_I32_B32, u32, trailing_zeros(a))
VECTOR(V_CLS_I32, u32, leading_signs(a))

VECTOR(V_LSHLREV_B32, u32, b << a % 32)
VECTOR(V_LSHRREV_B32, u32, b >> a % 32)
VECTOR(V_ASHRREV_I32, u32, (i32)b >> a % 32)
VECTOR(V_LSHL_OR_B32, u32, a << b % 32 | c)
VECTOR(V_LSHL_ADD_U32, u32, (a << b % 32) + c)
VECTOR(V_ADD_LSHL_U32, u32, (a + b) << c % 32)
VECTOR(V_ALIGNBIT_B32, u32, pair(b, a) >> c % 32)
VECTOR(V_ALIGNBYTE_B32, u32, pair(b, a) >> c % 4 * 8)

/* Selectors 0 to 7 pick a byte, 8 to 11 repeat the sign of a half, 12 is 0x00 and the rest 0xff. */
INLINE u32 select_byte(u32 high, u32 low, u32 selector) {
    u32 byte = (selector & 4 ? high : low) >> selector % 4 * 8 & 0xff;
    u32 sign = -((selector & 2 ? high : low) >> (selector % 2 * 16 + 15) & 1) & 0xff;
    u32 constant = selector == 12 ? 0 : 0xff;
    return selector < 8 ? byte : selector < 12 ? sign : constant;
}
#define SELECTED(shift) select_byte(a, b, c >> shift & 0xff) << shift
VECTOR(V_PERM_B32, u32, SELECTED(0) | SELECTED(8) | SELECTED(16) | SELECTED(24))

VECTOR(V_ADD_NC_U32, u32, a + b)
VECTOR(V_SUB_NC_U32, u32, a - b)
VECTOR(V_SUBREV_NC_U32, u32, b - a)
VECTOR(V_ADD_NC_I32, u32, a + b)
VECTOR(V_SUB_NC_I32, u32, a - b)
VECTOR(V_ADD_NC_U32_CLAMP, u32, a + MIN(b, ~a))
VECTOR(V_SUB_NC_U32_CLAMP, u32, a - MIN(a, b))
VECTOR(V_SUBREV_NC_U32_CLAMP, u32, b - MIN(a, b))
VECTOR(V_ADD3_U32, u32, a + b + c)
VECTOR(V_XAD_U32, u32, (a ^ b) + c)
VECTOR(V_MUL_LO_U32, u32, a * b)
VECTOR(V_MUL_HI_U32, u32, (u64)a * b >> 32)
VECTOR(V_MUL_HI_I32, i32, (i64)a * b >> 32)
VECTOR(V_MUL_U32_U24, u32, (a & 0xffffff) * (b & 0xffffff))
VECTOR(V_MAD_U32_U24, u32, (a & 0xffffff) * (b & 0xffffff) + c)
VECTOR(V_MUL_HI_U32_U24, u32, (u64)(a & 0xffffff) * (b & 0xffffff) >> 32)
VECTOR(V_MUL_I32_I24, i32, sign_extend(a, 24) * sign_extend(b, 24))
VECTOR(V_MAD_I32_I24, i32, sign_extend(a, 24) * sign_extend(b, 24) + c)
VECTOR(V_MUL_HI_I32_I24, i32, (i64)sign_extend(a, 24) * sign_extend(b, 24) >> 32)
VECTOR(V_MAD_U32_U16, u32, (a & 0xffff) * (b & 0xffff) + c)
VECTOR(V_MAD_I32_I16, i32, (i16)a * (i16)b + c)

#define EXTREMES(DEFINE, suffix, type)               \
    DEFINE(V_MIN_##suffix, type, MIN(a, b))          \
    DEFINE(V_MAX_##suffix, type, MAX(a, b))          \
    DEFINE(V_MIN3_##suffix, type, MIN(MIN(a, b), c)) \
    DEFINE(V_MAX3_##suffix, type, MAX(MAX(a, b), c)) \
    DEFINE(V_MED3_##suffix, type, MAX(MIN(a, b), MIN(MAX(a, b), c)))
EXTREMES(VECTOR, I32, i32)
EXTREMES(VECTOR, U32, u32)
EXTREMES(VECTOR16, I16, i16)
EXTREMES(VECTOR16, U16, u16)
VECTOR(V_MINMAX_I32, i32, MAX(MIN(a, b), c))
VECTOR(V_MINMAX_U32, u32, MAX(MIN(a, b), c))
VECTOR(V_MAXMIN_I32, i32, MIN(MAX(a, b), c))
VECTOR(V_MAXMIN_U32, u32, MIN(MAX(a, b), c))

VECTOR16(V_MOV_B16, u16, a)
VECTOR16(V_CNDMASK_B16, u16, scalar(wave, step->c) >> lane & 1 ? b : a)
VECTOR16(V_NOT_B16, u16, ~a)
VECTOR16(V_AND_B16, u16, a & b)
VECTOR16(V_OR_B16, u16, a | b)
VECTOR16(V_XOR_B16, u16, a ^ b)
VECTOR16(V_LSHLREV_B16, u16, b << a % 16)
VECTOR16(V_LSHRREV_B16, u16, b >> a % 16)
VECTOR16(V_ASHRREV_I16, u16, (i16)b >> a % 16)
VECTOR16(V_ADD_NC_U16, u16, a + b)
VECTOR16(V_SUB_NC_U16, u16, a - b)
VECTOR16(V_ADD_NC_I16, u16, a + b)
VECTOR16(V_SUB_NC_I16, u16, a - b)
VECTOR16(V_SUB_NC_U16_CLAMP, u16, a - MIN(a, b))
VECTOR16(V_MUL_LO_U16, u16, a * b)
VECTOR16(V_MAD_U16, u16, a * b + c)
VECTOR16(V_MAD_I16, u16, a * b + c)
CONVERT(V_CVT_I32_I16, i32, i16, a)
CONVERT(V_CVT_U32_U16, u32, u16, a)

PACKED(V_PK_LSHLREV_B16, u16, b << a % 16)
PACKED(V_PK_LSHRREV_B16, u16, b >> a % 16)
PACKED(V_PK_ASHRREV_I16, u16, (i16)b >> a % 16)
PACKED(V_PK_ADD_U16, u16, a + b)
PACKED(V_PK_ADD_I16, u16, a + b)
PACKED(V_PK_SUB_U16, u16, a - b)
PACKED(V_PK_SUB_I16, u16, a - b)
PACKED(V_PK_MUL_LO_U16, u16, a * b)
PACKED(V_PK_MAD_U16, u16, a * b + c)
PACKED(V_PK_MIN_U16, u16, MIN(a, b))
PACKED(V_PK_MAX_U16, u16, MAX(a, b))
PACKED(V_PK_MIN_I16, i16, MIN(a, b))
PACKED(V_PK_MAX_I16, i16, MAX(a, b))

/* Dot products of bytes or nibbles. Bits 0 and 1 of `flags` say whether `a` and `b` are signed. */
INLINE i32 element(u32 word, int index, int bits, u32 is_signed) {
    u32 sign = is_signed << (bits - 1);
    return ((word >> index * bits & low_bits(bits)) ^ sign) - sign;
}
INLINE i32 dot(u32 a, u32 b, int bits, u32 signs) {
    i32 sum = 0;
    for (int i = 0; i < 32 / bits; i++)
        sum += element(a, i, bits, signs & 1) * element(b, i, bits, signs >> 1 & 1);
    return sum;
}
VECTOR(V_DOT4_I32_IU8, u32, dot(a, b, 8, step->flags) + c)
VECTOR(V_DOT4_U32_U8, u32, dot(a, b, 8, 0) + c)
VECTOR(V_DOT8_I32_IU4, u32, dot(a, b, 4, step->flags) + c)
VECTOR(V_DOT8_U32_U4, u32, dot(a, b, 4, 0) + c)

/* Bit 32 of the expression goes to the lane's bit of `mask_dst`. */
#define WITH_CARRY(name, expression)                  \
    STEP(name) {                                      \
        u32 result[LANES];                            \
        u32 carries = 0;                              \
        EACH_LANE {                                   \
            SOURCES(u32);                             \
            u64 wide = expression;                    \
            result[lane] = wide;                      \
            carries |= (u32)(wide >> 32 & 1) << lane; \
        }                                             \
        set_lanes(wave, step->dst, result);           \
        set_mask(wave, step->mask_dst, carries);      \
    }
WITH_CARRY(V_ADD_CO_U32, (u64)a + b)
WITH_CARRY(V_SUB_CO_U32, (u64)a - b)
WITH_CARRY(V_SUBREV_CO_U32, (u64)b - a)
WITH_CARRY(V_ADD_CO_CI_U32, (u64)a + b + (c >> lane & 1))
WITH_CARRY(V_SUB_CO_CI_U32, (u64)a - b - (c >> lane & 1))
WITH_CARRY(V_SUBREV_CO_CI_U32, (u64)b - a - (c >> lane & 1))

/* `carry` is bit 64 of the result, and may speak of `wide`, its other bits. */
#define VECTOR64(name, expression, carry)        \
    STEP(name) {                                 \
        u32 low[LANES], high[LANES];             \
        u32 carries = 0;                         \
        EACH_LANE {                              \
            SOURCES(u32);                        \
            u64 wide = expression;               \
            low[lane] = wide;                    \
            high[lane] = wide >> 32;             \
            carries |= (u32)(carry) << lane;     \
        }                                        \
        set_lanes(wave, step->dst, low);         \
        set_lanes(wave, step->dst + 1, high);    \
        set_mask(wave, step->mask_dst, carries); \
    }
VECTOR64(V_LSHLREV_B64, SOURCE64(step->b) << a % 64, 0)
VECTOR64(V_LSHRREV_B64, SOURCE64(step->b) >> a % 64, 0)
VECTOR64(V_ASHRREV_I64, (i64)SOURCE64(step->b) >> a % 64, 0)
VECTOR64(V_MAD_U64_U32, (u64)a * b + SOURCE64(step->c), wide < SOURCE64(step->c))

INLINE bool is_sum_negative(i64 x, i64 y) { return (x >> 1) + (y >> 1) + (x & y & 1) < 0; }
#define SIGNED_PRODUCT ((i64)(i32)a * (i32)b)
VECTOR64(V_MAD_I64_I32, SIGNED_PRODUCT + SOURCE64(step->c),
         is_sum_negative(SIGNED_PRODUCT, SOURCE64(step->c)))

/* Number formats and the arithmetic that scalar and vector opcodes share. It is written without
 * calls or jumps where it can be, so that a loop over lanes becomes a few SIMD instructions. */
#pragma once
#include <math.h>

#include "machine.h"

/* Each type T has `as_T`, from a register's bits, and `bits_T`, back to them. */
typedef float f32;
typedef float f16; /* held widened */

typedef union {
    u32 bits;
    f32 value;
} Float;
INLINE f32 as_f32(u32 bits) { return (Float){.bits = bits}.value; }
INLINE u32 bits_f32(f32 value) { return (Float){.value = value}.bits; }

INLINE f16 as_f16(u32 bits) {
    u32 moved = (bits & 0x7fff) << 13;
    u32 rebias = moved >= 0x1f << 23 ? (255 - 31) << 23 : (127 - 15) << 23;
    u32 subnormal = bits_f32((i32)(bits & 0x3ff) * 0x1p-24f);
    u32 magnitude = moved < 1 << 23 ? subnormal : moved + rebias;
    return as_f32(magnitude | (bits & 0x8000) << 16);
}

INLINE u32 bits_f16(f16 value) { /* to the nearest, ties to even */
    f32 size = fabsf(value);
    u32 bits = bits_f32(size);
    u32 subnormal = bits_f32(size + 0.5f) - bits_f32(0.5f); /* the last place of 0.5 is 2^-24 */
    u32 normal = (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    u32 magnitude = size < 0x1p-14f ? subnormal : MIN(normal, 0x7c00);
    return (size != size ? 0x7e00 : magnitude) | (bits_f32(value) >> 16 & 0x8000);
}

#define INTEGER_TYPE(type, unsigned_type)            \
    INLINE type as_##type(u32 bits) { return bits; } \
    INLINE u32 bits_##type(type value) { return (unsigned_type)value; }
INTEGER_TYPE(u32, u32)
INTEGER_TYPE(i32, u32)
INTEGER_TYPE(u16, u16)
INTEGER_TYPE(i16, u16)

INLINE i32 to_i32(f32 x) { return x != x ? 0 : x >= 0x1p31f ? INT32_MAX : (i32)MAX(x, -0x1p31f); }
INLINE u32 to_u32(f32 x) { return !(x > 0) ? 0 : x >= 0x1p32f ? UINT32_MAX : (u32)x; }
INLINE int exponent(f32 x) { return bits_f32(x) >> 23 & 255; }
INLINE bool is_signalling(f32 x) { return (x != x) & !(bits_f32(x) >> 22 & 1); }

/* As in IEEE mode: a quiet NaN loses, a signalling one wins, and -0 is below +0. */
INLINE f32 choose_number(f32 x, f32 y, f32 choice) {
    f32 number = x != x ? y : y != y ? x : choice;
    return is_signalling(x) | is_signalling(y) ? NAN : number;
}
INLINE f32 minimum(f32 x, f32 y) {
    return choose_number(x, y, x == y ? as_f32(bits_f32(x) | bits_f32(y)) : MIN(x, y));
}
INLINE f32 maximum(f32 x, f32 y) {
    return choose_number(x, y, x == y ? as_f32(bits_f32(x) & bits_f32(y)) : MAX(x, y));
}

INLINE u32 reverse_bits(u32 x) {
    u32 reversed = 0;
    for (int i = 0; i < 32; i++) reversed |= (x >> i & 1) << (31 - i);
    return reversed;
}
INLINE i32 leading_zeros(u32 x) { return x ? __builtin_clz(x) : -1; }
INLINE i32 trailing_zeros(u32 x) { return x ? __builtin_ctz(x) : -1; }
INLINE i32 leading_signs(i32 x) { return leading_zeros(x ^ (x >> 31)); }
INLINE u32 low_bits(u32 count) { return (1u << count) - 1; }
INLINE i32 sign_extend(u32 x, u32 count) {
    return count ? (i32)(x << (32 - count)) >> (32 - count) : 0;
}

/* Each of these calls X(name, type, condition) for every comparison of a type. */
#define ORDERINGS(X, prefix, suffix, type) \
    X(prefix##_LT_##suffix, type, a < b)   \
    X(prefix##_LE_##suffix, type, a <= b)  \
    X(prefix##_EQ_##suffix, type, a == b)  \
    X(prefix##_GE_##suffix, type, a >= b)  \
    X(prefix##_GT_##suffix, type, a > b)
#define FLOAT_COMPARISONS(X, prefix, suffix, type)    \
    ORDERINGS(X, prefix, suffix, type)                \
    X(prefix##_LG_##suffix, type, (a < b) | (a > b))  \
    X(prefix##_O_##suffix, type, (a == a) & (b == b)) \
    X(prefix##_U_##suffix, type, (a != a) | (b != b)) \
    X(prefix##_NLT_##suffix, type, !(a < b))          \
    X(prefix##_NLE_##suffix, type, !(a <= b))         \
    X(prefix##_NEQ_##suffix, type, a != b)            \
    X(prefix##_NGE_##suffix, type, !(a >= b))         \
    X(prefix##_NGT_##suffix, type, !(a > b))          \
    X(prefix##_NLG_##suffix, type, !((a < b) | (a > b)))

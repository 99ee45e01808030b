/* Vector opcodes on floats. Kernels round to the nearest and keep subnormals. */
#include "vector.h"

INLINE f32 median(f32 a, f32 b, f32 c) {
    f32 of_numbers = maximum(minimum(a, b), minimum(maximum(a, b), c));
    return (a != a) | (b != b) | (c != c) ? minimum(minimum(a, b), c) : of_numbers;
}

/* Rounds to odd, so that the rounding to float16 that follows is the only one that counts. */
INLINE f16 fma_f16(f16 a, f16 b, f16 c) {
    double exact = (double)a * b + c;
    f32 nearest = exact;
    u32 towards_zero = bits_f32(nearest) - (fabsf(nearest) > fabs(exact));
    return as_f32(towards_zero | (nearest != exact));
}
INLINE f32 fma_f32(f32 a, f32 b, f32 c) { return fmaf(a, b, c); }

#define ARITHMETIC(DEFINE, suffix, type)              \
    DEFINE(V_ADD_##suffix, type, a + b)               \
    DEFINE(V_SUB_##suffix, type, a - b)               \
    DEFINE(V_SUBREV_##suffix, type, b - a)            \
    DEFINE(V_MUL_##suffix, type, a * b)               \
    DEFINE(V_FMA_##suffix, type, fma_##type(a, b, c)) \
    DEFINE(V_MIN_##suffix, type, minimum(a, b))       \
    DEFINE(V_MAX_##suffix, type, maximum(a, b))       \
    DEFINE(V_TRUNC_##suffix, type, truncf(a))         \
    DEFINE(V_FLOOR_##suffix, type, floorf(a))         \
    DEFINE(V_CEIL_##suffix, type, ceilf(a))           \
    DEFINE(V_RNDNE_##suffix, type, rintf(a))          \
    DEFINE(CLAMP_##suffix, type, a > 0 ? MIN(a, 1.0f) : 0.0f)
ARITHMETIC(VECTOR, F32, f32)
ARITHMETIC(VECTOR16, F16, f16)
VECTOR(V_MIN3_F32, f32, minimum(minimum(a, b), c))
VECTOR(V_MAX3_F32, f32, maximum(maximum(a, b), c))
VECTOR(V_MINMAX_F32, f32, maximum(minimum(a, b), c))
VECTOR(V_MAXMIN_F32, f32, minimum(maximum(a, b), c))
VECTOR(V_MED3_F32, f32, median(a, b, c))
PACKED(V_PK_ADD_F16, f16, a + b)
PACKED(V_PK_MUL_F16, f16, a * b)
PACKED(V_PK_FMA_F16, f16, fma_f16(a, b, c))
PACKED(V_PK_MIN_F16, f16, minimum(a, b))
PACKED(V_PK_MAX_F16, f16, maximum(a, b))
VECTOR(V_PACK_B32_F16, u32, (a & 0xffff) | b << 16)
CONVERT(V_DOT2_F32_F16, f32, u32,
        as_f32(c) + as_f16(a) * as_f16(b) + as_f16(a >> 16) * as_f16(b >> 16))

CONVERT(V_CVT_F32_I32, f32, i32, a)
CONVERT(V_CVT_F32_U32, f32, u32, a)
CONVERT(V_CVT_F32_F16, f32, f16, a)
CONVERT(V_CVT_I32_F32, i32, f32, to_i32(a))
CONVERT(V_CVT_U32_F32, u32, f32, to_u32(a))
CONVERT(V_CVT_FLOOR_I32_F32, i32, f32, to_i32(floorf(a)))
CONVERT(V_CVT_NEAREST_I32_F32, i32, f32, to_i32(floorf(a + 0.5f)))
CONVERT(V_CVT_F32_UBYTE0, f32, i32, a & 0xff)
CONVERT(V_CVT_F32_UBYTE1, f32, i32, a >> 8 & 0xff)
CONVERT(V_CVT_F32_UBYTE2, f32, i32, a >> 16 & 0xff)
CONVERT(V_CVT_F32_UBYTE3, f32, i32, a >> 24 & 0xff)
CONVERT16(V_CVT_F16_F32, f16, f32, a)
CONVERT16(V_CVT_F16_I16, f16, i16, a)
CONVERT16(V_CVT_F16_U16, f16, u16, a)
CONVERT16(V_CVT_I16_F16, i16, f16, MAX(MIN(to_i32(a), INT16_MAX), INT16_MIN))
CONVERT16(V_CVT_U16_F16, u16, f16, MIN(to_u32(a), UINT16_MAX))

INLINE f32 scale(f32 x, i32 power) { /* ldexpf, without the call */
    u64 bits = (u64)(MAX(MIN(power, 400), -400) + 1023) << 52;
    double factor;
    memcpy(&factor, &bits, sizeof factor);
    return x * factor;
}
static f32 mantissa_of(f32 x) { return frexpf(x, &(int){0}); }
static i32 exponent_of(f32 x) { return isfinite(x) && x != 0 ? ilogbf(x) + 1 : 0; }
CONVERT(V_LDEXP_F32, f32, u32, scale(as_f32(a), b))
VECTOR(V_FREXP_MANT_F32, f32, mantissa_of(a))
CONVERT(V_FREXP_EXP_I32_F32, i32, f32, exponent_of(a))

/* The hardware promises these to one unit in the last place, and flushes their subnormals.
 * `ulps` is 0 for the nearest result, 1 to round away from zero, and -1 to round towards it. */
int ulps;
INLINE f32 flush(f32 x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
INLINE f32 approximate(double exact) {
    f32 nearest = exact;
    bool moves = (fabs(exact) - fabsf(nearest)) * ulps > 0 && isnormal(nearest);
    return flush(as_f32(bits_f32(nearest) + (moves ? ulps : 0)));
}
VECTOR(V_RCP_F32, f32, approximate(1.0 / flush(a)))
VECTOR(V_RCP_IFLAG_F32, f32, approximate(1.0 / flush(a)))
VECTOR(V_SQRT_F32, f32, approximate(sqrt(flush(a))))
VECTOR(V_RSQ_F32, f32, approximate(1.0 / sqrt(flush(a))))
VECTOR(V_EXP_F32, f32, approximate(exp2(a)))
VECTOR(V_LOG_F32, f32, approximate(log2(flush(a))))

/* The three parts of an exact division, c / b. DIV_SCALE moves `a`, which is one of the two, away
 * from the ends of the range. It sets the lane's flag if DIV_FMAS must move the quotient back. */
STEP(V_DIV_SCALE_F32) {
    u32 result[LANES];
    u32 flags = 0;
    EACH_LANE {
        SOURCES(f32);
        bool huge_quotient = exponent(c) - exponent(b) >= 96;
        bool tiny_quotient = fabs((double)c / b) < 0x1p-126;
        bool huge_divisor = fabsf(b) > 0x1p126f;
        int power = 0;
        if (huge_quotient) power = a == b ? 64 : 0;
        else if (exponent(b) == 0) power = 64;
        else if (huge_divisor) power = !tiny_quotient || a == b ? -64 : 0;
        else if (tiny_quotient) power = a == c ? 64 : 0;
        else if (exponent(c) <= 23) power = 64;
        result[lane] = bits_f32(b == 0 || c == 0 ? NAN : scale(a, power));
        flags |= (u32)(huge_quotient || (tiny_quotient && exponent(b) != 0)) << lane;
    }
    set_lanes(wave, step->dst, result);
    set_mask(wave, step->mask_dst, flags);
}

INLINE f32 scaled_back(f32 a, f32 b, f32 c) {
    return fma(a, b, c) * (exponent(c) > 127 ? 0x1p64 : 0x1p-64);
}
VECTOR(V_DIV_FMAS_F32, f32, scalar(wave, VCC) >> lane & 1 ? scaled_back(a, b, c) : fmaf(a, b, c))

INLINE f32 fix_quotient(f32 quotient, f32 divisor, f32 dividend) {
    bool special = !isfinite(divisor) || !isfinite(dividend) || divisor == 0 || dividend == 0;
    bool out_of_range = !isfinite(quotient) || exponent(dividend) - exponent(divisor) < -150;
    f32 sign = as_f32(bits_f32(divisor) ^ bits_f32(dividend));
    return special || out_of_range ? dividend / divisor : copysignf(quotient, sign);
}
VECTOR(V_DIV_FIXUP_F32, f32, fix_quotient(a, b, c))

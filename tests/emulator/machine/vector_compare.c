/* Vector comparisons. Each gives a lane mask. */
#include "vector.h"

#define COMPARE(name, type, condition)        \
    STEP(name) {                              \
        u32 mask = 0;                         \
        EACH_LANE {                           \
            SOURCES(type);                    \
            mask |= (u32)(condition) << lane; \
        }                                     \
        set_mask(wave, step->dst, mask);      \
    }
#define COMPARE64(name, type, condition)      \
    STEP(name) {                              \
        u32 mask = 0;                         \
        EACH_LANE {                           \
            type a = SOURCE64(step->a);       \
            type b = SOURCE64(step->b);       \
            mask |= (u32)(condition) << lane; \
        }                                     \
        set_mask(wave, step->dst, mask);      \
    }
#define INTEGER_COMPARISONS(X, suffix, type) \
    ORDERINGS(X, V_CMP, suffix, type)        \
    X(V_CMP_NE_##suffix, type, a != b)

INTEGER_COMPARISONS(COMPARE, I16, i16)
INTEGER_COMPARISONS(COMPARE, U16, u16)
INTEGER_COMPARISONS(COMPARE, I32, i32)
INTEGER_COMPARISONS(COMPARE, U32, u32)
INTEGER_COMPARISONS(COMPARE64, I64, i64)
INTEGER_COMPARISONS(COMPARE64, U64, u64)
FLOAT_COMPARISONS(COMPARE, V_CMP, F16, f16)
FLOAT_COMPARISONS(COMPARE, V_CMP, F32, f32)

/* 0 and 1 are the signalling and quiet NaNs. 2 to 9 run from minus to plus infinity. */
INLINE int class_of(f32 x) {
    int size = (x != 0) + (exponent(x) > 0) + (exponent(x) == 255);
    return x != x ? !is_signalling(x) : bits_f32(x) >> 31 ? 5 - size : 6 + size;
}
COMPARE(V_CMP_CLASS_F32, u32, b >> class_of(as_f32(a)) & 1)

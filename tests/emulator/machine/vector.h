/* How a vector opcode is defined: by its name, its types, and an expression of one lane's sources
 * `a`, `b` and `c`. `steps.py` finds it by that name, and applies any modifiers around it. */
#pragma once
#include "numbers.h"

#define SOURCES(type)                              \
    type a = as_##type(wave->rows[step->a][lane]); \
    type b = as_##type(wave->rows[step->b][lane]); \
    type c = as_##type(wave->rows[step->c][lane])
#define SOURCE64(row) pair(wave->rows[row][lane], wave->rows[(row) + 1][lane])

#define CONVERT(name, result_type, type, expression)       \
    STEP(name) {                                           \
        u32 result[LANES];                                 \
        EACH_LANE {                                        \
            SOURCES(type);                                 \
            result[lane] = bits_##result_type(expression); \
        }                                                  \
        set_lanes(wave, step->dst, result);                \
    }
#define VECTOR(name, type, expression) CONVERT(name, type, type, expression)

/* A 16-bit result leaves the high half of its register alone. */
#define CONVERT16(name, result_type, type, expression) \
    CONVERT(name, u32, type,                           \
            bits_##result_type(expression) | (wave->rows[step->dst][lane] & 0xffff0000))
#define VECTOR16(name, type, expression) CONVERT16(name, type, type, expression)

/* The same expression on both halves. */
#define PACKED(name, type, expression)                                                    \
    INLINE u32 half_of_##name(type a, type b, type c) { return bits_##type(expression); } \
    VECTOR(name, u32,                                                                     \
           half_of_##name(as_##type(a), as_##type(b), as_##type(c)) |                     \
               half_of_##name(as_##type(a >> 16), as_##type(b >> 16), as_##type(c >> 16)) << 16)

/* A lane mask holds zeros for the lanes that are off. */
INLINE void set_mask(Wave *wave, int row, u32 mask) {
    set_scalar(wave, row, mask & scalar(wave, EXEC));
}

/* Vector types of LANES lanes, and what needs no particular instruction set. */
#include <math.h>
#include <string.h>

#include "kernels.h"

#define INLINE static inline __attribute__((always_inline))
#define NO_INLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")

typedef float vf __attribute__((vector_size(LANES * 4)));
typedef int32_t vi __attribute__((vector_size(LANES * 4)));
typedef uint32_t vu __attribute__((vector_size(LANES * 4)));
typedef uint16_t vw __attribute__((vector_size(LANES * 4)));
typedef int8_t vb __attribute__((vector_size(LANES * 4)));
typedef float loose_vf __attribute__((vector_size(LANES * 4), aligned(1), may_alias));

/* One weight or key row for each lane. */
typedef const uint8_t *const Rows[LANES];

INLINE vf load(const float *from) { return *(const loose_vf *)from; }
INLINE void store(float *to, vf value) { *(loose_vf *)to = value; }
INLINE vf splat(float value) { return value - (vf){0}; }
INLINE vu splat_bits(uint32_t value) { return value + (vu){0}; }
INLINE vf to_float(vi value) { return __builtin_convertvector(value, vf); }
INLINE vf choose(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }
INLINE vf magnitude(vf value) { return (vf)((vu)value & 0x7FFFFFFF); }

INLINE vi lane_numbers(void) {
    vi numbers;
    for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

INLINE uint16_t read16(const void *from) {
    uint16_t value;
    memcpy(&value, from, sizeof value);
    return value;
}

/* The first `count` lanes, or all of them; the rest read as zero. */
INLINE vf load_some(const float *from, i64 count) {
    if (count >= LANES) return load(from);
    float some[LANES] = {0};
    memcpy(some, from, count * sizeof *from);
    return load(some);
}

INLINE void store_some(float *to, vf value, i64 count) {
    if (count >= LANES) return store(to, value);
    float all[LANES];
    store(all, value);
    memcpy(to, all, count * sizeof *to);
}

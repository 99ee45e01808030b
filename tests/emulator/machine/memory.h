/* What global memory, scratch and LDS share. A step of theirs first finds each lane's bytes on the
 * host, and checks them; `transfer` then moves them. */
#pragma once
#include "machine.h"

/* A step's `flags`. Its data comes from row `c` and goes to row `dst`. */
enum { LOAD, STORE, ATOMIC_ADD, ACCESS_BITS = 3, SIGNED = 4, WIDE_ADDRESS = 8 };

typedef struct {
    u64 launch_number : 22, group : 20, epoch : 16, wave : 5, atomic : 1;
} Stamp; /* of the last store to a byte */

typedef struct {
    u64 start, size;
    u32 stored_in;       /* the last launch that stored to it */
    u32 *page_stored_in; /* [pages], the same for each page */
    Stamp *stamps;       /* [size] */
} Allocation;

/* allocations.c */
Allocation *find_allocation(const Wave *wave, u64 address, int size);
void watch_global(const Wave *wave, const Step *step, int lane, Allocation *allocation,
                  u64 address);
/* transfer.c. A lane whose pointer is null reads zeros and writes nothing. */
void transfer(Wave *wave, const Step *step, u8 *const *pointers);

INLINE int access_of(const Step *step) { return step->flags & ACCESS_BITS; }

/* Byte `i` of what a lane stores. */
INLINE u8 stored_byte(const Wave *wave, const Step *step, int lane, int i) {
    return wave->rows[step->c + i / 4][lane] >> i % 4 * 8;
}

/* Calls `function(..., size)` with a constant size, so that its loops unroll. */
#define WITH_CONSTANT_SIZE(size, function, ...) \
    switch (size) {                             \
    case 1: function(__VA_ARGS__, 1); break;    \
    case 2: function(__VA_ARGS__, 2); break;    \
    case 4: function(__VA_ARGS__, 4); break;    \
    case 8: function(__VA_ARGS__, 8); break;    \
    case 12: function(__VA_ARGS__, 12); break;  \
    default: function(__VA_ARGS__, 16);         \
    }

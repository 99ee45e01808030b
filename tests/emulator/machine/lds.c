/* A workgroup's shared memory (LDS), with checks of bounds, alignment and races.
 *
 * Each byte keeps marks of who touched it. A mark grows from epoch to epoch, and within an epoch it
 * falls from turn to turn. So a mark above a wave's own is another wave's, of this epoch. */
#include "memory.h"

static u8 lds[LDS_BYTES];
static u16 first_load[LDS_BYTES], last_store[LDS_BYTES], first_atomic[LDS_BYTES];
static u16 epoch_mark;
static u16 first_write; /* to any byte */

void begin_lds_group(void) { memset(lds, 0xff, now.launch->lds_bytes); }

void begin_lds_epoch(void) {
    epoch_mark += MAX_WAVES;
    if (epoch_mark) return;
    memset(first_load, 0, sizeof first_load);
    memset(last_store, 0, sizeof last_store);
    memset(first_atomic, 0, sizeof first_atomic);
    first_write = 0;
}

static u16 own_mark(void) { return epoch_mark + MAX_WAVES - 1 - now.turn; }

INLINE bool by_another(const u16 *marks, u16 own, int size) {
    u16 highest = 0;
    for (int i = 0; i < size; i++) highest = MAX(highest, marks[i]);
    return highest > own;
}

INLINE void keep_first(u16 *marks, u16 own, int size) {
#pragma GCC unroll 1 /* or it is unrolled before it can be vectorized */
    for (int i = 0; i < size; i++) marks[i] = MAX(marks[i], own);
}

static _Noreturn void report_race(const Wave *wave, u32 offset, const char *what) {
    fault(wave, "a race in LDS: another wave %s offset %u, with no barrier since", what, offset);
}

INLINE void watch_loads(const Wave *wave, u8 *const *pointers, int size) {
    u16 own = own_mark();
    bool others_wrote = first_write > own;
    EACH_LANE {
        if (!pointers[lane]) continue;
        u32 offset = pointers[lane] - lds;
        keep_first(first_load + offset, own, size);
        if (!others_wrote) continue;
        if (by_another(last_store + offset, own, size)) report_race(wave, offset, "stored to");
        if (by_another(first_atomic + offset, own, size)) report_race(wave, offset, "added to");
    }
}

INLINE void watch_writes(const Wave *wave, const Step *step, u8 *const *pointers, int size) {
    u16 own = own_mark();
    bool atomic = access_of(step) == ATOMIC_ADD;
    first_write = MAX(first_write, own);
    EACH_LANE {
        if (!pointers[lane]) continue;
        u32 offset = pointers[lane] - lds;
        u16 marks[16];
        for (int i = 0; i < size; i++)
            marks[i] = MAX(first_load[offset + i], last_store[offset + i]);
        for (int i = 0; i < size && !atomic; i++)
            marks[i] = MAX(marks[i], first_atomic[offset + i]);
        if (by_another(marks, own, size)) {
            for (int i = 0; i < size; i++) { /* Triton lets several waves store the same value */
                bool changes = atomic || lds[offset + i] != stored_byte(wave, step, lane, i);
                if (marks[i] > own && changes) report_race(wave, offset + i, "used");
            }
        }
        if (atomic) keep_first(first_atomic + offset, own, size);
        for (int i = 0; i < size && !atomic; i++) last_store[offset + i] = own;
    }
}

STEP(ACCESS_LDS) {
    u32 exec = scalar(wave, EXEC);
    u8 *pointers[LANES];
    u32 highest = 0;
    u32 low_bits = 0;
    EACH_LANE {
        u32 active = exec >> lane & 1;
        u32 offset = (wave->rows[step->a][lane] + step->literal) & -active;
        highest = MAX(highest, offset);
        low_bits |= offset;
        pointers[lane] = (u8 *)((u64)(lds + offset) & -(u64)active);
    }
    u32 bytes = now.launch->lds_bytes;
    if (exec && (u64)highest + step->size > bytes) {
        fault(wave, "offset %u is outside %u bytes of LDS", highest, bytes);
    }
    if (low_bits & (MIN(step->size, 4) - 1)) fault(wave, "a misaligned access to LDS");
    if (access_of(step) == LOAD) {
        WITH_CONSTANT_SIZE(step->size, watch_loads, wave, pointers)
    } else {
        WITH_CONSTANT_SIZE(step->size, watch_writes, wave, step, pointers)
    }
    transfer(wave, step, pointers);
}

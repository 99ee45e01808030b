/* Moves bytes between memory and registers. */
#include "memory.h"

INLINE void load(Wave *wave, const Step *step, u8 *const *pointers, int size) {
    static const u8 zeros[16];
    int words = (size + 3) / 4;
    u32 by_lane[LANES * words]; /* [LANES, words] */
    EACH_LANE {
        const u8 *source = pointers[lane] ? pointers[lane] : zeros;
        if (size >= 4) memcpy(by_lane + lane * words, source, size);
        else by_lane[lane] = size == 1 ? *source : *(const u16 *)source;
    }
    if (size < 4 && step->flags & SIGNED) {
        EACH_LANE by_lane[lane] = size == 1 ? (i8)by_lane[lane] : (i16)by_lane[lane];
    }
    u32 by_word[4][LANES];
    EACH_LANE {
        for (int i = 0; i < words; i++) by_word[i][lane] = by_lane[lane * words + i];
    }
    for (int i = 0; i < words; i++) set_lanes(wave, step->dst + i, by_word[i]);
}

INLINE void store(Wave *wave, const Step *step, u8 *const *pointers, int size) {
    EACH_LANE {
        if (!pointers[lane]) continue;
        for (int i = 0; 4 * i < size; i++) {
            memcpy(pointers[lane] + 4 * i, &wave->rows[step->c + i][lane], MIN(size, 4));
        }
    }
}

static void atomic_add(Wave *wave, const Step *step, u8 *const *pointers) {
    u32 before[LANES] = {0};
    EACH_LANE {
        u32 *word = (u32 *)pointers[lane];
        if (!word) continue;
        before[lane] = *word;
        *word += wave->rows[step->c][lane];
    }
    set_lanes(wave, step->dst, before);
}

void transfer(Wave *wave, const Step *step, u8 *const *pointers) {
    if (access_of(step) == LOAD) {
        WITH_CONSTANT_SIZE(step->size, load, wave, step, pointers)
    } else if (access_of(step) == STORE) {
        WITH_CONSTANT_SIZE(step->size, store, wave, step, pointers)
    } else {
        atomic_add(wave, step, pointers);
    }
}

/* Accesses to global memory and to scratch. Host pointers are device addresses. */
#include "memory.h"

bool miscompiled;

static bool is_within(u64 address, int size, const void *start, u64 bytes) {
    u64 offset = address - (u64)start;
    return offset < bytes && offset + size <= bytes;
}

/* The launch's arguments, and the tables in its binary. */
static bool is_constant(u64 address, int size) {
    const Kernel *kernel = now.launch->kernel;
    return is_within(address, size, now.launch->arguments, ARGUMENT_BYTES) ||
           is_within(address, size, kernel->image, kernel->image_bytes);
}

/* `lanes` has a bit for each address that counts. */
static void access_global(Wave *wave, const Step *step, const u64 *addresses, u32 lanes) {
    if (now.runs && access_of(step) != LOAD) lanes = 0;
    u8 *pointers[LANES];
    u64 lowest = ~0ull;
    u64 highest = 0;
    EACH_LANE {
        u64 counts = -(u64)(lanes >> lane & 1);
        pointers[lane] = (u8 *)(addresses[lane] & counts);
        lowest = MIN(lowest, addresses[lane] | ~counts);
        highest = MAX(highest, addresses[lane] & counts);
    }
    int size = step->size;
    bool loading = access_of(step) == LOAD;
    bool is_table = loading && is_constant(lowest, size) && is_constant(highest, size);
    if (lanes && !is_table) {
        Allocation *allocation = find_allocation(wave, lowest, size);
        bool together = is_within(highest, size, (void *)allocation->start, allocation->size);
        bool untouched = loading && together && allocation->stored_in != now.launch_number;
        for (int lane = 0; lane < LANES && !untouched; lane++) {
            if (!(lanes >> lane & 1)) continue;
            if (!together) allocation = find_allocation(wave, addresses[lane], size);
            watch_global(wave, step, lane, allocation, addresses[lane]);
        }
    }
    transfer(wave, step, pointers);
    if (!miscompiled || access_of(step) != STORE) return;
    EACH_LANE {
        if (pointers[lane]) *pointers[lane] = stored_byte(wave, step, lane, 0) ^ 1;
    }
}

/* Row `a` has each lane's offset or whole address, and `b` the base. */
STEP(ACCESS_GLOBAL) {
    u64 base = scalar64(wave, step->b) + (i32)step->literal;
    u32 has_high = step->flags & WIDE_ADDRESS ? ~0u : 0;
    u32 exec = scalar(wave, EXEC);
    u64 addresses[LANES];
    u32 low_bits = 0;
    EACH_LANE {
        addresses[lane] =
            base + pair(wave->rows[step->a][lane], wave->rows[step->a + 1][lane] & has_high);
        low_bits |= addresses[lane] & -(exec >> lane & 1);
    }
    /* The kernels load words from anywhere on purpose. Any other odd address is a slip. */
    bool exempt = access_of(step) == LOAD && step->size >= 4;
    if (!exempt && low_bits % MIN(step->size, 4))
        fault(wave, "a misaligned access to global memory");
    access_global(wave, step, addresses, exec);
}

/* Row `a` has each lane's offset, `b` the descriptor, and `mask_dst` an offset that is not checked.
 * A lane past the buffer's end reads zeros and writes nothing, which is how Triton masks. */
STEP(ACCESS_BUFFER) {
    bool has_stride = scalar(wave, step->b + 1) >> 16;
    int range_check = scalar(wave, step->b + 3) >> 28 & 3;
    if (has_stride || range_check != 3) fault(wave, "the descriptor is not that of a raw buffer");
    u64 base = scalar64(wave, step->b) + scalar(wave, step->mask_dst);
    u64 buffer_bytes = scalar(wave, step->b + 2);
    u64 addresses[LANES];
    u32 in_range = 0;
    EACH_LANE {
        u64 offset = (u64)wave->rows[step->a][lane] + step->literal;
        addresses[lane] = base + offset;
        in_range |= (u32)(offset + step->size <= buffer_bytes) << lane;
    }
    access_global(wave, step, addresses, in_range & scalar(wave, EXEC));
}

/* Each lane's own memory, for spills. */
STEP(ACCESS_SCRATCH) {
    u32 bytes = now.launch->kernel->scratch_bytes;
    u8 *pointers[LANES] = {0};
    EACH_LANE {
        if (!is_active(wave, lane)) continue;
        u64 offset = wave->rows[step->a][lane] + scalar(wave, step->b) + step->literal;
        if (offset + step->size > bytes)
            fault(wave, "offset %lu is outside %u bytes of scratch", offset, bytes);
        pointers[lane] = wave->scratch + lane * bytes + offset;
    }
    transfer(wave, step, pointers);
}

STEP(LOAD_SCALARS) {
    u64 address = (scalar64(wave, step->a) + scalar(wave, step->b) + (i32)step->literal) & ~3ull;
    if (!is_constant(address, step->size)) {
        watch_global(wave, step, 0, find_allocation(wave, address, step->size), address);
    }
    for (int i = 0; i < step->size / 4; i++) set_scalar(wave, step->dst + i, ((u32 *)address)[i]);
}

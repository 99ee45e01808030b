/* Which host memory the GPU may touch, and who last stored to each byte of it. */
#include <assert.h>
#include <sys/mman.h>

#include "memory.h"

enum { MAX_ALLOCATIONS = 1024, PAGE = 4096 };
static Allocation allocations[MAX_ALLOCATIONS];
static int count;

static void *reserve(size_t size) { /* costs nothing until it is touched */
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void *memory = mmap(0, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    assert(memory != MAP_FAILED);
    return memory;
}

static size_t page_table_bytes(const Allocation *allocation) {
    return (allocation->size / PAGE + 1) * sizeof(u32);
}

void allow(void *start, size_t size) {
    assert(count < MAX_ALLOCATIONS);
    allocations[count++] = (Allocation){.start = (u64)start, .size = size};
}

void forbid(void *start) {
    Allocation *allocation = allocations;
    while (allocation < allocations + count && allocation->start != (u64)start) allocation++;
    assert(allocation < allocations + count);
    if (allocation->stamps) {
        munmap(allocation->stamps, allocation->size * sizeof(Stamp));
        munmap(allocation->page_stored_in, page_table_bytes(allocation));
    }
    *allocation = allocations[--count];
}

Allocation *find_allocation(const Wave *wave, u64 address, int size) {
    for (Allocation *allocation = allocations; allocation < allocations + count; allocation++) {
        u64 offset = address - allocation->start;
        if (offset < allocation->size && offset + size <= allocation->size) return allocation;
    }
    fault(wave, "%d bytes at %#lx are outside every allocation", size, address);
}

static void check_order(const Wave *wave, Stamp last, Stamp access) {
    if (last.group != access.group) {
        fault(wave, "a race in global memory: workgroup %d stored this byte", (int)last.group);
    }
    if (last.wave == access.wave) return;
    if (last.epoch == access.epoch) {
        fault(wave, "a race in global memory: wave %d stored this byte, with no barrier since",
              (int)last.wave);
    }
    if (waves[last.wave].fenced <= last.epoch) {
        fault(wave, "wave %d stored this byte, and did not wait for vscnt before the barrier",
              (int)last.wave);
    }
}

/* Checks one lane's access against this launch's stores, and stamps it if it is one. */
void watch_global(const Wave *wave, const Step *step, int lane, Allocation *allocation,
                  u64 address) {
    int access = access_of(step);
    u64 offset = address - allocation->start;
    if (!allocation->stamps) {
        allocation->stamps = reserve(allocation->size * sizeof(Stamp));
        allocation->page_stored_in = reserve(page_table_bytes(allocation));
    }
    u32 *first_page = allocation->page_stored_in + offset / PAGE;
    u32 *last_page = allocation->page_stored_in + (offset + step->size - 1) / PAGE;
    if (access != LOAD) allocation->stored_in = *first_page = *last_page = now.launch_number;
    if (*first_page != now.launch_number && *last_page != now.launch_number) return;

    Stamp stamp = {now.launch_number, now.group, now.epoch, wave->number, access == ATOMIC_ADD};
    for (int i = 0; i < step->size; i++) {
        Stamp *last = allocation->stamps + offset + i;
        if (last->launch_number == stamp.launch_number) {
            /* Triton lets several waves store the same value. */
            u8 held = ((u8 *)address)[i] ^ (miscompiled && i == 0);
            bool repeats = access == STORE && held == stored_byte(wave, step, lane, i);
            if (!repeats && !(stamp.atomic && last->atomic)) check_order(wave, *last, stamp);
        }
        if (access != LOAD) *last = stamp;
    }
}

/* Runs a launch: its workgroups, their waves, and each wave's steps. */
#include "machine.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { POISON = 0x7fc0dead }; /* a NaN, and no address */

Now now;
Wave waves[MAX_WAVES];
u64 steps_run;
u32 constants[V0 - 128];                                         /* set by hip.py */
void (*on_fault)(const Kernel *, u32 address, const char *what); /* set by hip.py */
static jmp_buf abandon;

void fault(const Wave *wave, const char *format, ...) {
    char what[256];
    va_list values;
    va_start(values, format);
    vsnprintf(what, sizeof what, format, values);
    va_end(values);
    on_fault(now.launch->kernel, wave->next[-1].address, what);
    longjmp(abandon, 1);
}

STEP(S_ENDPGM) { wave->state = ENDED; }
STEP(S_BARRIER) { wave->state = AT_BARRIER; }
STEP(S_TRAP) { fault(wave, "the kernel trapped"); }
STEP(S_CODE_END) { fault(wave, "the wave ran past the end of the code"); }

/* The literal is the number of the step to go to. */
#define BRANCH(name, condition)                                                \
    STEP(name) {                                                               \
        if (condition) wave->next = now.launch->kernel->steps + step->literal; \
    }
BRANCH(S_BRANCH, true)
BRANCH(S_CBRANCH_SCC0, !wave->scc)
BRANCH(S_CBRANCH_SCC1, wave->scc)
BRANCH(S_CBRANCH_VCCZ, !scalar(wave, VCC))
BRANCH(S_CBRANCH_VCCNZ, scalar(wave, VCC))
BRANCH(S_CBRANCH_EXECZ, !scalar(wave, EXEC))
BRANCH(S_CBRANCH_EXECNZ, scalar(wave, EXEC))

STEP(S_GETPC_B64) {
    u64 following = (u64)now.launch->kernel->image + step->address + 4;
    set_scalar(wave, step->dst, following);
    set_scalar(wave, step->dst + 1, following >> 32);
}

STEP(S_SETPC_B64) { /* a branch too far for 16 bits */
    const Kernel *kernel = now.launch->kernel;
    u64 address = scalar64(wave, step->a) - (u64)kernel->image;
    for (u32 i = 0; i < kernel->step_count; i++) {
        if (kernel->steps[i].address >= address) {
            wave->next = kernel->steps + i;
            return;
        }
    }
    fault(wave, "a jump outside the code");
}

static void run_to_barrier(Wave *wave) {
    u64 count = 0;
    for (wave->state = RUNNING; wave->state == RUNNING; count++) {
        const Step *step = wave->next++;
        u64 early = 0;
        for (int i = 0; i < SET_WORDS; i++) early |= step->uses[i] & wave->pending[i];
        if (early) report_missing_wait(wave, step);
        set_scalar(wave, LITERAL, step->literal);
        if (now.runs) now.runs[step - now.launch->kernel->steps]++;
        step->run(wave, step);
    }
    steps_run += count;
}

static void start_wave(Wave *wave, const u32 *group_id) {
    const Kernel *kernel = now.launch->kernel;
    for (int row = 0; row <= VCC + 1; row++) set_scalar(wave, row, POISON);
    for (u32 row = V0; row < V0 + kernel->vgprs; row++) set_scalar(wave, row, POISON);
    u64 arguments = (u64)now.launch->arguments;
    set_scalar(wave, kernel->arguments_sgpr, arguments);
    set_scalar(wave, kernel->arguments_sgpr + 1, arguments >> 32);
    for (int axis = 0; axis < 3; axis++) {
        int sgpr = kernel->group_id_sgprs[axis];
        if (sgpr >= 0) set_scalar(wave, sgpr, group_id[axis]);
    }
    set_scalar(wave, EXEC, ~0u);
    EACH_LANE wave->rows[V0][lane] = LANES * wave->number + lane;
    memset(wave->scratch, 0xff, LANES * kernel->scratch_bytes);
    forget_loads(wave);
    wave->next = kernel->steps;
    wave->state = RUNNING;
    wave->fenced = 0;
}

static void run_group(u32 wave_count, bool backwards) {
    const u32 *grid = now.launch->grid;
    u32 group_id[] = {now.group % grid[0], now.group / grid[0] % grid[1],
                      now.group / grid[0] / grid[1]};
    for (u32 i = 0; i < wave_count; i++) start_wave(waves + i, group_id);
    begin_lds_group();
    bool unfinished = true;
    for (now.epoch = 0; unfinished; now.epoch++) {
        unfinished = false;
        begin_lds_epoch();
        for (now.turn = 0; now.turn < wave_count; now.turn++) {
            Wave *wave = waves + (backwards ? wave_count - 1 - now.turn : now.turn);
            if (wave->state != ENDED) run_to_barrier(wave);
            unfinished |= wave->state != ENDED;
        }
    }
}

static void prepare_wave(u32 number, u32 scratch_bytes) {
    Wave *wave = waves + number;
    wave->number = number;
    wave->scratch = realloc(wave->scratch, LANES * scratch_bytes + 1);
    for (int row = 128; row < V0; row++) set_scalar(wave, row, constants[row - 128]);
}

/* Only stores to global memory leave a trace, so a load and a store that race are seen in just one
 * of the two orders. Unless EMULATOR_ORDER chooses, a kernel's launches take them in turn. */
static bool runs_backwards(Kernel *kernel) {
    const char *order = getenv("EMULATOR_ORDER");
    return order ? !strcmp(order, "backwards") : kernel->launches++ % 2;
}

/* False after a fault. */
bool dispatch(const Launch *launch) {
    now.launch = launch;
    now.launch_number++;
    now.runs = NULL;
    if (setjmp(abandon)) return false;
    bool backwards = runs_backwards(launch->kernel);
    u32 wave_count = launch->threads / LANES;
    for (u32 i = 0; i < wave_count; i++) prepare_wave(i, launch->kernel->scratch_bytes);
    u32 groups = launch->grid[0] * launch->grid[1] * launch->grid[2];
    for (u32 i = 0; i < groups; i++) {
        now.group = backwards ? groups - 1 - i : i;
        run_group(wave_count, backwards);
    }
    return true;
}

/* Runs one workgroup without its stores to global memory, and counts. False after a fault. */
bool rehearse(const Launch *launch, u32 group, u64 *runs) {
    now = (Now){launch, now.launch_number + 1, group, .runs = runs};
    if (setjmp(abandon)) return false;
    u32 wave_count = launch->threads / LANES;
    for (u32 i = 0; i < wave_count; i++) prepare_wave(i, launch->kernel->scratch_bytes);
    run_group(wave_count, false);
    return true;
}

/* Catches a register that is read or written before the wait for its load.
 *
 * A load's data arrives here at once, but on the GPU only s_waitcnt says that it has. Vector loads
 * return in order and count in vmcnt; stores do not count there. LDS accesses, stores too, return
 * in order and count in lgkmcnt. So do scalar loads, but in any order: only lgkmcnt(0) covers
 * one. */
#include "machine.h"

static const char *const COUNTER_NAMES[QUEUES] = {"vmcnt", "lgkmcnt", "lgkmcnt(0)"};

static bool is_pending(const Wave *wave, int reg) {
    return wave->pending[reg / 64] >> reg % 64 & 1;
}

static _Noreturn void report(const Wave *wave, int reg) {
    const char *counter = COUNTER_NAMES[wave->queue_of[reg]];
    char file = reg < V0 ? 's' : 'v';
    fault(wave, "%c%d is used before the wait for its load, %s", file, reg % V0, counter);
}

void report_missing_wait(const Wave *wave, const Step *step) {
    int reg = 0;
    while (!(is_pending(wave, reg) && step->uses[reg / 64] >> reg % 64 & 1)) reg++;
    report(wave, reg);
}

void forget_loads(Wave *wave) {
    memset(wave->pending, 0, sizeof wave->pending);
    for (int i = 0; i < QUEUES; i++) wave->queues[i].retired = wave->queues[i].issued;
}

/* Retires the oldest accesses until `remaining` are left. */
static void retire(Wave *wave, int which, u32 remaining) {
    Queue *queue = wave->queues + which;
    for (; queue->issued - queue->retired > remaining; queue->retired++) {
        const Step *load = queue->steps[queue->retired % QUEUE_DEPTH];
        for (int reg = load->dst; reg < load->dst + load->size; reg++) {
            bool is_latest = wave->ticket[reg] == queue->retired;
            if (is_latest) wave->pending[reg / 64] &= ~(1ull << reg % 64);
        }
    }
}

/* Follows each access that a counter counts. `flags` is its queue. */
STEP(ISSUE) {
    int which = step->flags;
    Queue *queue = wave->queues + which;
    /* A counter has 6 bits, and the wave stalls when it is full. */
    retire(wave, which, QUEUE_DEPTH - 2);
    for (int reg = step->dst; reg < step->dst + step->size; reg++) {
        bool in_order = wave->queue_of[reg] == which && which != SCALAR_LOADS;
        if (is_pending(wave, reg) && !in_order) report(wave, reg);
        wave->pending[reg / 64] |= 1ull << reg % 64;
        wave->queue_of[reg] = which;
        wave->ticket[reg] = queue->issued;
    }
    queue->steps[queue->issued++ % QUEUE_DEPTH] = step;
}

STEP(S_WAITCNT_VMCNT) { retire(wave, VECTOR_LOADS, step->literal); }

STEP(S_WAITCNT_LGKMCNT) {
    retire(wave, LDS_ACCESSES, step->literal);
    if (step->literal == 0) retire(wave, SCALAR_LOADS, 0);
}

STEP(S_WAITCNT_VSCNT) {
    if (step->literal == 0) wave->fenced = now.epoch + 1;
}

/* What the parts of the emulated GPU share. `steps.py` and `binary.py` mirror these layouts. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int8_t i8;
typedef int16_t i16;
typedef int32_t i32;
typedef int64_t i64;

#define INLINE static inline __attribute__((always_inline))
#define MIN(x, y) ((x) < (y) ? (x) : (y))
#define MAX(x, y) ((x) > (y) ? (x) : (y))

enum { LANES = 32, MAX_WAVES = 32, LDS_BYTES = 65536, ARGUMENT_BYTES = 4096 };
#define EACH_LANE for (int lane = 0; lane < LANES; lane++)

/* Registers are numbered as the ISA numbers its operands. A scalar or a constant fills all lanes of
 * its row, so that an opcode reads every operand in the same way. Rows past the VGPRs are ours. */
enum { SGPRS = 106, VCC = 106, EXEC = 126, LITERAL = 255, V0 = 256, OPERANDS = 512, ROWS = 560 };
enum { SET_WORDS = OPERANDS / 64 }; /* of a set of registers, one bit each */

typedef struct Wave Wave;
typedef struct Step Step;

/* An instruction is one step, or a few where it has modifiers. */
struct Step {
    u64 uses[SET_WORDS]; /* the registers that no load may still be filling */
    u32 address;         /* of the instruction, in the binary */
    u32 literal;
    void (*run)(Wave *, const Step *);
    u16 dst, a, b, c; /* rows */
    u16 mask_dst;     /* the row that takes a carry */
    u16 size;         /* bytes a lane moves, or registers a load fills */
    u32 flags;
};
#define STEP(name) void name(Wave *wave, const Step *step)

/* Loads that have been issued and not waited for. */
enum { VECTOR_LOADS, LDS_ACCESSES, SCALAR_LOADS, QUEUES };
enum { QUEUE_DEPTH = 64 };
typedef struct {
    const Step *steps[QUEUE_DEPTH];
    u32 issued, retired;
} Queue;

typedef enum { RUNNING, AT_BARRIER, ENDED } WaveState;
struct __attribute__((aligned(64))) Wave {
    u32 rows[ROWS][LANES];
    u64 pending[SET_WORDS]; /* the registers that a load is filling */
    u32 ticket[OPERANDS];   /* for each of those, its latest load's place in the queue */
    u8 queue_of[OPERANDS];
    Queue queues[QUEUES];
    const Step *next;
    WaveState state;
    bool scc;
    u32 number;
    u32 fenced;  /* its stores before this epoch have reached memory */
    u8 *scratch; /* [LANES, scratch_bytes] */
};

typedef struct {
    const char *name;
    const Step *steps;
    u8 *image;
    const u32 *argument_offsets, *argument_sizes;
    u32 step_count, image_bytes, argument_count;
    u32 vgprs, max_threads, lds_bytes, scratch_bytes;
    u32 arguments_sgpr;
    i32 group_id_sgprs[3]; /* -1 if it is not wanted */
    i32 grid_offset;       /* of the hidden arguments that give the grid, or -1 */
    u32 launches;
} Kernel;

typedef struct {
    Kernel *kernel;
    u32 grid[3], threads, lds_bytes;
    u8 arguments[ARGUMENT_BYTES];
} Launch;

/* Where the machine is. Workgroups run one after another. Within one, each wave runs to its next
 * barrier in turn; the time between two barriers is an epoch. */
typedef struct {
    const Launch *launch;
    u32 launch_number, group, epoch;
    u32 turn; /* how many waves have had their turn in this epoch */
    u64 *runs; /* in a rehearsal: how often each step has run */
} Now;
extern Now now;
extern Wave waves[MAX_WAVES];

/* machine.c */
bool dispatch(const Launch *launch);
_Noreturn void fault(const Wave *wave, const char *format, ...);
/* waits.c */
void forget_loads(Wave *wave);
_Noreturn void report_missing_wait(const Wave *wave, const Step *step);
/* allocations.c */
void allow(void *start, size_t size);
void forbid(void *start);
/* global.c. Each store to global memory then has its lowest bit wrong. */
extern bool miscompiled;
/* lds.c */
void begin_lds_group(void);
void begin_lds_epoch(void);

INLINE u32 scalar(const Wave *wave, int row) { return wave->rows[row][0]; }
INLINE u64 pair(u32 low, u32 high) { return low | (u64)high << 32; }
INLINE u64 scalar64(const Wave *wave, int row) {
    return pair(scalar(wave, row), scalar(wave, row + 1));
}
INLINE void set_scalar(Wave *wave, int row, u32 value) { EACH_LANE wave->rows[row][lane] = value; }
INLINE bool is_active(const Wave *wave, int lane) { return scalar(wave, EXEC) >> lane & 1; }

/* Writes the lanes that EXEC has on. */
INLINE void set_lanes(Wave *wave, int row, const u32 *values) {
    u32 exec = scalar(wave, EXEC);
    u32 *target = wave->rows[row];
    EACH_LANE {
        u32 active = -(exec >> lane & 1);
        target[lane] = (values[lane] & active) | (target[lane] & ~active);
    }
}

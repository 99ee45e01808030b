/* Matmuls, split into tasks for the threads. */

INLINE i64 task_rows(const Gemm *p) { return is_float_kind(p->weight.dtype) ? 12 : TASK_ROWS; }
INLINE i64 task_tokens(const Gemm *p) { return is_float_kind(p->weight.dtype) ? FLOAT_TASK_TOKENS : TASK_TOKENS; }

typedef struct {
    const Gemm *gemms;
    i64 count;
    const Gemm **quads_of; /* [threads]: the matmul whose tokens a thread's scratch still holds */
} Gemms;

static void gemm_task(const Machine *machine, const void *job, i64 index, void *scratch) {
    const Gemms *all = job;
    const Gemm *p = all->gemms;
    for (i64 count = all->count; count > 1; count -= count / 2)
        if (p[count / 2].first_task <= index) p += count / 2;
    index -= p->first_task;
    i64 across = divide_up(p->weight.rows, task_rows(p));
    i64 row = index % across * task_rows(p), end = least(row + task_rows(p), p->weight.rows);
    i64 token = index / across * task_tokens(p), tokens = least(task_tokens(p), p->tokens - token);
#ifdef HAS_Q8_BATCH
    const Gemm **held = &all->quads_of[((uint8_t *)scratch - machine->thread_scratch) / THREAD_SCRATCH];
    if (suits_q8_batch(p, tokens)) {
        if (*held != p) pack_quads(p, token, tokens, scratch), *held = p;
        return q8_batch_task(p, row, end, token, tokens, scratch);
    }
    if (*held) *held = NULL; /* the test keeps threads from taking this cache line in turn */
#endif
    switch (p->weight.dtype) {
    case F32: return float_task_F32(p, row, end, token, tokens);
    case F16: return float_task_F16(p, row, end, token, tokens);
    case BF16: return float_task_BF16(p, row, end, token, tokens);
    default: return quantized_task(machine->grids, p, row, end, token, tokens, scratch);
    }
}

static void run_gemms(const Machine *machine, Gemm *gemms, i64 count) {
    i64 tasks = 0;
    for (Gemm *p = gemms; p < gemms + count; p++) {
        p->first_task = tasks;
        p->next_weight = p + 1 < gemms + count ? p[1].weight.data : bytes_at(&p->weight, p->weight.rows);
        tasks += divide_up(p->weight.rows, task_rows(p)) * divide_up(p->tokens, task_tokens(p));
    }
    const Gemm *quads_of[MAX_THREADS] = {0};
    parallel(machine, gemm_task, &(Gemms){gemms, count, quads_of}, tasks);
}

/* One spare Packed a row keeps the rows of a tile out of each other's cache sets. */
INLINE i64 packed_bytes(i64 cols) { return (cols / 32 + 1) * sizeof(Packed); }

typedef struct { View x; uint8_t *packed; } Packing;

static void pack_task(const Machine *machine, const void *job, i64 row, void *scratch) {
    const Packing *packing = job;
    i64 cols = packing->x.cols;
    pack_activations((Packed *)(packing->packed + row * packed_bytes(cols)), floats_at(&packing->x, row), cols);
}

static const char *run_Matmul(const Machine *machine, const Matmul *op) {
    i64 tokens = op->x.rows, groups = op->groups, rows = op->weight.rows, cols = op->weight.cols;
    REQUIRE(groups > 0 && rows % groups == 0 && is_weight(&op->weight, rows, cols));
    REQUIRE(is_floats(&op->x, tokens, groups * cols) && is_floats(&op->out, tokens, rows));
    bool packs = !is_float_kind(op->weight.dtype);
    Gemm *gemms = (Gemm *)machine->shared_scratch;
    i64 reserved = divide_up(groups * sizeof *gemms, 64) * 64, stride = packed_bytes(groups * cols);
    i64 batch = packs ? least(TASK_TOKENS, (machine->shared_size - reserved) / stride) : most(tokens, 1);
    REQUIRE(reserved <= machine->shared_size && batch > 0);
    for (i64 first = 0; first < tokens; first += batch) {
        i64 count = least(batch, tokens - first);
        Packing packing = {op->x, machine->shared_scratch + reserved};
        packing.x.data = bytes_at(&op->x, first);
        if (packs) parallel(machine, pack_task, &packing, count);
        for (i64 g = 0; g < groups; g++) {
            Gemm *p = &gemms[g];
            *p = (Gemm){op->weight, packing.x.data + g * cols * 4, op->x.stride, count, op->out};
            if (packs) p->x = packing.packed + g * cols / 32 * sizeof(Packed), p->x_stride = stride;
            p->weight.rows = rows / groups, p->weight.data = bytes_at(&op->weight, g * rows / groups);
            p->out.data = bytes_at(&op->out, first) + g * rows / groups * 4;
        }
        run_gemms(machine, gemms, groups);
    }
    return NULL;
}

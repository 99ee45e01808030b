/* The gated FFN, over a batch of routes that are grouped by expert. */

#define BATCH_ROUTES 528 /* keeps a batch's activations in cache between its stages */

typedef struct { uint8_t *weights[3]; i64 first, count; } Group;

typedef struct {
    const View *out, *x, *shapes; /* shapes: gate, up, down */
    float limit;
    i64 routes_per_token, capacity, count, group_count;
    int32_t *routes; /* a route is a row of `out` */
    Group *groups;
    Gemm *gemms;
    uint8_t *x_floats, *x_packed, *hidden_packed;
    View gate, up;
} Batch;

static uint8_t *carve(uint8_t **free, i64 bytes) {
    uint8_t *start = *free;
    *free += divide_up(bytes, 64) * 64;
    return start;
}

/* Lays the batch out in the shared scratch, after `used` bytes. */
static const char *prepare_batch(const Machine *machine, Batch *batch, i64 used) {
    const View *gate = &batch->shapes[0], *up = &batch->shapes[1];
    i64 width = gate->cols, hidden = gate->rows, tokens = batch->x->rows;
    REQUIRE(is_weight(gate, hidden, width) && is_weight(up, hidden, width) && is_weight(&batch->shapes[2], width, hidden));
    REQUIRE(is_floats(batch->x, tokens, width) && is_floats(batch->out, tokens * batch->routes_per_token, width));
    i64 floats = is_float_kind(gate->dtype) || is_float_kind(up->dtype) ? width * 4 : 0;
    i64 packed = is_float_kind(gate->dtype) && is_float_kind(up->dtype) ? 0 : packed_bytes(width);
    i64 pitch = (divide_up(hidden, 16) + 1) * 64;
    i64 each = sizeof(int32_t) + sizeof(Group) + 2 * sizeof(Gemm) + floats + packed + 2 * pitch + packed_bytes(hidden);
    i64 room = batch->capacity = least(least(BATCH_ROUTES, most(batch->out->rows, 1)), (machine->shared_size - used - 1024) / each);
    REQUIRE(room > 0);
    uint8_t *free = machine->shared_scratch;
    carve(&free, used);
    batch->routes = (int32_t *)carve(&free, room * sizeof(int32_t));
    batch->groups = (Group *)carve(&free, room * sizeof(Group));
    batch->gemms = (Gemm *)carve(&free, room * 2 * sizeof(Gemm));
    batch->x_floats = floats ? carve(&free, room * floats) : NULL;
    batch->x_packed = packed ? carve(&free, room * packed) : NULL;
    batch->hidden_packed = carve(&free, room * packed_bytes(hidden));
    batch->gate = (View){.data = carve(&free, room * pitch), .cols = hidden, .stride = pitch};
    batch->up = (View){.data = carve(&free, room * pitch), .cols = hidden, .stride = pitch};
    return NULL;
}

static void gather_task(const Machine *machine, const void *job, i64 i, void *scratch) {
    const Batch *batch = job;
    i64 width = batch->x->cols;
    const float *x = floats_at(batch->x, batch->routes[i] / batch->routes_per_token);
    if (batch->x_floats) memcpy(batch->x_floats + i * width * 4, x, width * 4);
    if (batch->x_packed) pack_activations((Packed *)(batch->x_packed + i * packed_bytes(width)), x, width);
}

static void activate_task(const Machine *machine, const void *job, i64 i, void *scratch) {
    const Batch *batch = job;
    i64 hidden = batch->gate.cols;
    float *gates = floats_at(&batch->gate, i), *ups = floats_at(&batch->up, i);
    vf limit = splat(batch->limit);
    EACH_VECTOR(at, hidden) {
        vf gate = smaller(limit, load_some(gates + at, hidden - at));
        vf up = larger(-limit, smaller(limit, load_some(ups + at, hidden - at)));
        store(gates + at, gate / (1 + exponential(-gate)) * up);
    }
    if (!is_float_kind(batch->shapes[2].dtype))
        pack_activations((Packed *)(batch->hidden_packed + i * packed_bytes(hidden)), gates, hidden);
}

static Gemm gemm_of(const Batch *batch, const Group *group, int part) {
    Gemm p = {.weight = batch->shapes[part], .tokens = group->count};
    bool floats = is_float_kind(p.weight.dtype);
    p.weight.data = group->weights[part];
    if (part == 2) {
        p.x = floats ? batch->gate.data : batch->hidden_packed;
        p.x_stride = floats ? batch->gate.stride : packed_bytes(p.weight.cols);
        p.out = *batch->out, p.out_rows = batch->routes + group->first;
    } else {
        p.x = floats ? batch->x_floats : batch->x_packed;
        p.x_stride = floats ? p.weight.cols * 4 : packed_bytes(p.weight.cols);
        p.out = part ? batch->up : batch->gate, p.out.data += group->first * p.out.stride;
    }
    p.x += group->first * p.x_stride;
    return p;
}

static void run_batch(const Machine *machine, Batch *batch) {
    parallel(machine, gather_task, batch, batch->count);
    for (i64 i = 0; i < 2 * batch->group_count; i++) batch->gemms[i] = gemm_of(batch, &batch->groups[i / 2], i % 2);
    run_gemms(machine, batch->gemms, 2 * batch->group_count);
    parallel(machine, activate_task, batch, batch->count);
    for (i64 i = 0; i < batch->group_count; i++) batch->gemms[i] = gemm_of(batch, &batch->groups[i], 2);
    run_gemms(machine, batch->gemms, batch->group_count);
    batch->count = batch->group_count = 0;
}

/* Queues one expert's routes (0 .. count - 1 if NULL), running the batch whenever it is full. */
static void add_group(const Machine *machine, Batch *batch, Group group, const int32_t *routes, i64 count) {
    for (i64 done = 0; done < count; done += group.count) {
        if (batch->count && batch->count + count - done > batch->capacity) run_batch(machine, batch);
        group.first = batch->count, group.count = least(count - done, batch->capacity);
        for (i64 i = done; i < done + group.count; i++) batch->routes[batch->count++] = routes ? routes[i] : (int32_t)i;
        batch->groups[batch->group_count++] = group;
    }
}

static const char *run_Ffn(const Machine *machine, const Ffn *op) {
    View shapes[] = {op->gate, op->up, op->down};
    Batch batch = {&op->out, &op->x, shapes, op->limit, .routes_per_token = 1};
    const char *failed = prepare_batch(machine, &batch, 0);
    if (failed) return failed;
    add_group(machine, &batch, (Group){{op->gate.data, op->up.data, op->down.data}}, NULL, op->x.rows);
    run_batch(machine, &batch);
    return NULL;
}

static const char *run_RoutedFfn(const Machine *machine, const RoutedFfn *op) {
    REQUIRE(is_ints(&op->experts, op->x.rows) && is_ints(&op->slot_of, 1));
    i64 experts = op->slot_of.cols, per_token = op->experts.cols;
    View shapes[] = {op->gate, op->up, op->down};
    Batch batch = {&op->out, &op->x, shapes, op->limit, per_token};
    const char *failed = prepare_batch(machine, &batch, (experts + 2 + op->out.rows) * sizeof(int32_t));
    if (failed) return failed;

    /* A counting sort, after which expert e has sorted[starts[e] .. starts[e + 1]). */
    int32_t *starts = (int32_t *)machine->shared_scratch, *sorted = starts + experts + 2;
    memset(starts, 0, (experts + 2) * sizeof *starts);
    for (i64 token = 0; token < op->x.rows; token++)
        for (i64 k = 0; k < per_token; k++) {
            int32_t expert = ints_at(&op->experts, token)[k];
            REQUIRE(0 <= expert && expert < experts);
            starts[expert + 2]++;
        }
    for (i64 expert = 0; expert < experts; expert++) starts[expert + 2] += starts[expert + 1];
    for (i64 token = 0; token < op->x.rows; token++)
        for (i64 k = 0; k < per_token; k++) sorted[starts[ints_at(&op->experts, token)[k] + 1]++] = token * per_token + k;

    for (i64 expert = 0; expert < experts; expert++) {
        i64 slot = ints_at(&op->slot_of, 0)[expert], count = starts[expert + 1] - starts[expert];
        if (slot == -1 || !count) continue;
        REQUIRE(0 <= slot && slot < machine->slot_count);
        Group group;
        for (int part = 0; part < 3; part++) {
            i64 offset = machine->slot_table[slot][part];
            REQUIRE(0 <= offset && offset <= machine->space_size[SLOTS] - shapes[part].rows * shapes[part].stride);
            REQUIRE(shapes[part].dtype != F32 || offset % 4 == 0);
            group.weights[part] = machine->space[SLOTS] + offset;
        }
        add_group(machine, &batch, group, sorted + starts[expert], count);
    }
    run_batch(machine, &batch);
    return NULL;
}

/* Index scores, and every choice of the best few: groups, blocks and experts. */

#define SCORE_TASK_KEYS 256
#define MAX_PICKS 32768
#define MAX_INDEX_HEADS 1024

/* How many scores a row has. Its last candidate block is the newest, and may be partial. */
INLINE i64 scored_count(i64 visible, const View *candidates, i64 block) {
    if (!given(candidates)) return visible;
    return visible - most(divide_up(visible, block) - candidates->cols, 0) * block;
}

INLINE i64 group_of(i64 place, const View *candidates, i64 row, i64 block) {
    return given(candidates) ? ints_at(candidates, row)[place / block] * block + place % block : place;
}

typedef struct { const IndexScores *op; i64 ranges, tokens; } ScoreJob;

static void score_task(const Machine *machine, const void *argument, i64 index, void *scratch) {
    const ScoreJob *job = argument;
    const IndexScores *op = job->op;
    i64 token = index / job->ranges * job->tokens, end_token = token + job->tokens, heads = op->weights.cols;
    i64 position = machine->position + op->at, start = index % job->ranges * SCORE_TASK_KEYS;
    i64 end = least(start + SCORE_TASK_KEYS, scored_count((position + end_token) / op->keys.ratio, &op->candidates, op->block));
    uint8_t *free = scratch;
    Chunk chunk = carve_chunk(&free, op->keys.cols);
    float *dots = (float *)free;
    for (i64 first = start; first < end; first += CHUNK) {
        int32_t groups[CHUNK];
        for (int i = 0; i < CHUNK; i++) groups[i] = first + i < end ? group_of(first + i, &op->candidates, token, op->block) : -1;
        for (int i = 0; i < CHUNK; i++) groups[i] = groups[i] < op->keys.rows ? groups[i] : -1;
        unpack_chunk(&chunk, &op->keys, groups, 0);
        for (i64 row = token; row < end_token; row++) {
            score_chunk(&chunk, dots, floats_at(&op->q, row), chunk.width, heads, row == token);
            vf sum[CHUNK / LANES] = {0};
            for (i64 head = 0; head < heads; head++) {
                vf weight = splat(floats_at(&op->weights, row)[head] * (float)op->scale);
                UNROLL for (int v = 0; v < CHUNK / LANES; v++)
                    sum[v] = fused(larger(splat(0), load(dots + head * CHUNK + v * LANES)), weight, sum[v]);
            }
            UNROLL for (int v = 0; v < CHUNK / LANES; v++)
                if (first + v * LANES < end) store_some(floats_at(&op->scores, row) + first + v * LANES, sum[v], end - first - v * LANES);
        }
    }
}

/* The longest row of scores, or -1 if the arguments disagree. */
static i64 checked_count(const Machine *machine, const View *scores, const View *candidates, i64 at, i64 ratio, i64 block) {
    if (!is_position(at) || !is_position(ratio - 1) || !is_position(block - 1)) return -1;
    if (!is_floats(scores, scores->rows, scores->cols) || (given(candidates) && !is_ints(candidates, scores->rows))) return -1;
    i64 visible = (machine->position + at + scores->rows) / ratio;
    i64 longest = given(candidates) ? least(visible, candidates->cols * block) : visible;
    return longest <= scores->cols ? longest : -1;
}

static const char *run_IndexScores(const Machine *machine, const IndexScores *op) {
    i64 rows = op->scores.rows, heads = op->weights.cols;
    i64 longest = checked_count(machine, &op->scores, &op->candidates, op->at, op->keys.ratio, op->block);
    REQUIRE(longest >= 0 && is_cache(&op->keys) && op->keys.cols <= MAX_HEAD_DIM && heads <= MAX_INDEX_HEADS);
    REQUIRE(is_floats(&op->weights, rows, heads) && is_floats(&op->q, rows, heads * op->keys.cols));
    /* Without candidates all rows meet the same keys, which are then unpacked once. */
    ScoreJob job = {op, divide_up(longest, SCORE_TASK_KEYS), given(&op->candidates) ? 1 : most(rows, 1)};
    parallel(machine, score_task, &job, job.ranges * (rows / job.tokens));
    return NULL;
}

typedef struct { uint32_t key; int32_t index; } Entry;

/* Unsigned order equals float order; adding zero makes -0 tie with 0. */
INLINE uint32_t sortable(float score) {
    uint32_t bits = ((vu)splat(score + 0.0f))[0];
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

/* Keep the `want` highest in their order, ties to the earlier. Returns the index of a lowest one. */
static i64 keep_best(Entry *entries, i64 count, i64 want) {
    uint32_t bar = 0;
    i64 ties = want, kept = 0, lowest = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        int32_t histogram[256] = {0}, digit = 255;
        for (i64 i = 0; i < count; i++)
            if ((uint64_t)(entries[i].key ^ bar) >> (shift + 8) == 0) histogram[entries[i].key >> shift & 255]++;
        for (; histogram[digit] < ties; digit--) ties -= histogram[digit];
        bar |= (uint32_t)digit << shift;
    }
    for (i64 i = 0; i < count; i++) {
        if (entries[i].key == bar) lowest = entries[i].index;
        if (entries[i].key > bar || (entries[i].key == bar && ties-- > 0)) entries[kept++] = entries[i];
    }
    return lowest;
}

/* Writes the indices of the `want` best, ascending, and returns how many there are.
 * Whole vectors that cannot beat the best so far are skipped, so a long row costs one pass. */
static i64 pick(int32_t *out, i64 want, const float *scores, i64 count, Entry *entries) {
    if (count <= want || !want) {
        for (i64 i = 0; i < least(count, want); i++) out[i] = i;
        return least(count, want);
    }
    i64 held = 0, room = 2 * want + 64;
    float bar = 0;
    bool has_bar = false;
    EACH_VECTOR(at, count) {
        if (has_bar && !any_above(load_some(scores + at, count - at), splat(bar))) continue;
        for (i64 i = at; i < least(at + LANES, count); i++)
            if (!has_bar || scores[i] > bar) entries[held++] = (Entry){sortable(scores[i]), i};
        if (held >= room) bar = scores[keep_best(entries, held, want)], held = want, has_bar = true;
    }
    keep_best(entries, held, want);
    for (i64 i = 0; i < want; i++) out[i] = entries[i].index;
    return want;
}

static void top_groups_row(const Machine *machine, const void *job, i64 row, void *scratch) {
    const TopGroups *op = job;
    int32_t *out = ints_at(&op->selected, row);
    i64 count = scored_count((machine->position + op->at + row + 1) / op->ratio, &op->candidates, op->block);
    i64 picked = pick(out, op->selected.cols, floats_at(&op->scores, row), count, scratch);
    for (i64 i = 0; i < op->selected.cols; i++) out[i] = i < picked ? group_of(out[i], &op->candidates, row, op->block) : -1;
}

static const char *run_TopGroups(const Machine *machine, const TopGroups *op) {
    REQUIRE(checked_count(machine, &op->scores, &op->candidates, op->at, op->ratio, op->block) >= 0);
    REQUIRE(is_ints(&op->selected, op->scores.rows) && op->selected.cols <= MAX_PICKS);
    parallel(machine, top_groups_row, op, op->scores.rows);
    return NULL;
}

static void top_blocks_row(const Machine *machine, const void *job, i64 row, void *scratch) {
    const TopBlocks *op = job;
    int32_t *out = ints_at(&op->candidates, row);
    float *scores = floats_at(&op->scores, row);
    i64 newest = divide_up((machine->position + op->at + row + 1) / op->ratio, op->block) - 1, picked = 0;
    for (i64 block = 0; block < newest; block++) {
        float best = scores[block * op->block];
        for (i64 i = block * op->block + 1; i < (block + 1) * op->block; i++) best = scores[i] > best ? scores[i] : best;
        scores[block] = best;
    }
    if (newest >= 0) {
        picked = pick(out, op->candidates.cols - 1, scores, newest, scratch);
        out[picked++] = newest;
    }
    while (picked < op->candidates.cols) out[picked++] = -1;
}

static const char *run_TopBlocks(const Machine *machine, const TopBlocks *op) {
    REQUIRE(checked_count(machine, &op->scores, &(View){0}, op->at, op->ratio, op->block) >= 0);
    REQUIRE(is_ints(&op->candidates, op->scores.rows) && op->candidates.cols <= MAX_PICKS);
    parallel(machine, top_blocks_row, op, op->scores.rows);
    return NULL;
}

INLINE float sqrt_softplus(float x) { return sqrtf(x > 20 ? x : log1pf(expf(x))); }

static void route_row(const Machine *machine, const void *job, i64 row, void *scratch) {
    const Route *op = job;
    i64 experts = op->logits.cols, want = op->experts.cols;
    const float *logits = floats_at(&op->logits, row);
    float *ranked = scratch, *weights = floats_at(&op->weights, row), top = -INFINITY, sum = 0;
    int32_t *chosen = ints_at(&op->experts, row);
    bool biased = given(&op->bias), is_softmax = !biased && !given(&op->given);
    if (given(&op->given)) {
        memmove(chosen, ints_at(&op->given, row), want * sizeof *chosen);
    } else {
        for (i64 e = 0; e < experts; e++) {
            ranked[e] = biased ? sqrt_softplus(logits[e]) + floats_at(&op->bias, 0)[e] : logits[e];
            top = logits[e] > top ? logits[e] : top;
        }
        pick(chosen, want, ranked, experts, (Entry *)(ranked + experts));
    }
    for (i64 k = 0; k < want; k++) sum += weights[k] = is_softmax ? expf(logits[chosen[k]] - top) : sqrt_softplus(logits[chosen[k]]);
    for (i64 k = 0; k < want; k++) weights[k] = (float)op->scale * weights[k] / (sum + 1e-20f);
}

static const char *run_Route(const Machine *machine, const Route *op) {
    i64 rows = op->logits.rows, experts = op->logits.cols;
    REQUIRE(is_floats(&op->logits, rows, experts) && experts <= MAX_PICKS && (!given(&op->bias) || is_floats(&op->bias, 1, experts)));
    REQUIRE(is_ints(&op->experts, rows) && op->experts.cols <= experts && is_floats(&op->weights, rows, op->experts.cols));
    REQUIRE(!given(&op->given) || (is_ints(&op->given, rows) && op->given.cols == op->experts.cols));
    for (i64 row = 0; row < op->given.rows; row++)
        for (i64 k = 0; k < op->given.cols; k++) REQUIRE((uint32_t)ints_at(&op->given, row)[k] < experts);
    parallel(machine, route_row, op, rows);
    return NULL;
}

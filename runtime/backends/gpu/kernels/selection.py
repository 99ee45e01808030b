# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, assignment"
"""Top-k selection of key groups, candidate blocks and experts. Ties go to the lower index."""

import triton
import triton.language as tl

from .batch import position_of


@triton.jit
def scored_count(visible, C: tl.constexpr):
    """How many scores a row has. Its last candidate block is the newest, and may be partial."""
    if C.candidates.cols:
        visible -= tl.maximum(tl.cdiv(visible, C.block) - C.candidates.cols, 0) * C.block
    return visible


@triton.jit
def group_of(place, real, candidates, row, C: tl.constexpr):
    """The group whose score lies at `place`, or -1."""
    if C.candidates.cols:
        block = tl.load(candidates + row * C.candidates.stride + place // C.block, real, 0)
        place = block * C.block + place % C.block
    return tl.where(real, place, -1)


@triton.jit
def sortable(scores):
    """Unsigned integers in the order of the floats, where -0 ties with 0."""
    bits = tl.where(scores == 0, 0.0, scores).to(tl.uint32, bitcast=True)
    return bits ^ tl.where(bits >> 31 == 0, 0x80000000, 0xFFFFFFFF).to(tl.uint32)


@triton.jit
def keys_of(scores, first, count, MEMBERS: tl.constexpr, C: tl.constexpr):
    """`[n]` sort keys, each of the best in a run of `MEMBERS` scores. Past `count` they are 0."""
    place = first + tl.arange(0, C.n)
    if MEMBERS == 1:  # a mask that the compiler knows lets a thread load four scores at once
        best = tl.load(scores + place, place < C.scores.cols, 0.0)
    else:
        run = scores + tl.minimum(place, count - 1) * MEMBERS
        best = tl.load(run)
        for member in tl.static_range(1, MEMBERS):
            best = tl.maximum(best, tl.load(run + member))
    return tl.where(place < count, sortable(best), 0)


@triton.jit
def threshold_by_counting(
    scores, count, WANT: tl.constexpr, MEMBERS: tl.constexpr, C: tl.constexpr
):
    """Returns the `WANT`th highest key, and how many are above it. Reads the row for each bit.

    No `tl.histogram`: for AMD, Triton 3.8 folds comparisons of its result into constants.
    """
    threshold = tl.full((), 0, tl.uint32)
    above = tl.full((), 0, tl.int32)
    for done in range(32):
        higher = threshold | tl.full((), 0x80000000, tl.uint32) >> tl.cast(done, tl.uint32)
        reached = tl.full((C.n,), 0, tl.int32)
        for first in range(0, count, C.n):
            reached += (keys_of(scores, first, count, MEMBERS, C) >= higher).to(tl.int32)
        total = tl.sum(reached, 0)
        threshold = tl.where(total >= WANT, higher, threshold)
        above = tl.where(total >= WANT, above, total)  # the last to fail is threshold + 1
    return threshold, above


@triton.jit
def inserted(best, keys):
    """`best` is a tuple of `[n]` keys in descending order. The lowest of each column drops out."""
    merged = (tl.maximum(best[0], keys),)
    for rank in tl.static_range(1, len(best)):
        merged = merged + (tl.maximum(best[rank], tl.minimum(best[rank - 1], keys)),)  # noqa: RUF005
    return merged


@triton.jit
def threshold_in_registers(
    scores, count, WANT: tl.constexpr, MEMBERS: tl.constexpr, C: tl.constexpr
):
    """Like `threshold_by_counting`, from one read: `n` columns each keep their highest keys.

    In the rare row where a column may have dropped a key above the threshold, it falls back.
    """
    SHARE: tl.constexpr = (2 * WANT + C.n - 1) // C.n  # twice a column's mean share of the best
    DEPTH: tl.constexpr = 7 + SHARE if SHARE < 9 else 16
    best = (tl.full((C.n,), 0, tl.uint32),)
    for _ in tl.static_range(1, DEPTH):
        best = best + (tl.full((C.n,), 0, tl.uint32),)  # noqa: RUF005
    for first in range(0, count, C.n):
        best = inserted(best, keys_of(scores, first, count, MEMBERS, C))
    threshold = tl.full((), 0, tl.uint32)
    above = tl.full((), 0, tl.int32)
    for done in range(32):
        higher = threshold | tl.full((), 0x80000000, tl.uint32) >> tl.cast(done, tl.uint32)
        reached = tl.full((C.n,), 0, tl.int32)
        for rank in tl.static_range(DEPTH):
            reached += (best[rank] >= higher).to(tl.int32)
        total = tl.sum(reached, 0)
        threshold = tl.where(total >= WANT, higher, threshold)
        above = tl.where(total >= WANT, above, total)
    if tl.max(best[DEPTH - 1], 0) > threshold:
        threshold, above = threshold_by_counting(scores, count, WANT, MEMBERS, C)
    return threshold, above


@triton.jit
def select(out, scores, candidates, step, at, IN_REGISTERS: tl.constexpr, C: tl.constexpr):
    row = tl.program_id(0)
    out += row * C.out.stride
    scores += row * C.scores.stride
    visible = (position_of(step, at + row, C) + 1) // C.ratio
    MEMBERS: tl.constexpr = C.block if C.of_blocks else 1
    WANT: tl.constexpr = C.out.cols - 1 if C.of_blocks else C.out.cols
    count = tl.cdiv(visible, C.block) - 1 if C.of_blocks else scored_count(visible, C)
    if WANT > 0:
        threshold = tl.full((), 0, tl.uint32)
        ties = tl.maximum(count, 0)  # how many keys that equal the threshold are taken
        if count > WANT:
            if IN_REGISTERS:
                threshold, above = threshold_in_registers(scores, count, WANT, MEMBERS, C)
            else:
                threshold, above = threshold_by_counting(scores, count, WANT, MEMBERS, C)
            ties = WANT - above
        taken = tl.full((), 0, tl.int32)
        for first in range(0, count, C.n):
            place = first + tl.arange(0, C.n)
            keys = keys_of(scores, first, count, MEMBERS, C)
            # One running sum counts the higher keys in its low half, and the ties in its high.
            marks = tl.where(keys > threshold, 1, tl.where(keys == threshold, 1 << 16, 0))
            so_far = tl.cumsum(marks, 0)
            kept = (keys > threshold) | (keys == threshold) & (so_far >> 16 <= ties) & (
                place < count
            )
            rank = taken + (so_far & 0xFFFF) + tl.minimum(so_far >> 16, ties) - 1
            tl.store(out + rank, group_of(place, kept, candidates, row, C), kept)
            total = tl.sum(marks, 0)
            tied = tl.minimum(total >> 16, ties)
            taken += (total & 0xFFFF) + tied
            ties -= tied
    newest = count if C.of_blocks else -1
    filled = tl.minimum(tl.maximum(count, 0), WANT)
    for first in range(filled, C.out.cols, C.n):
        rest = first + tl.arange(0, C.n)
        tl.store(out + rest, tl.where(rest == filled, newest, -1), rest < C.out.cols)


@triton.jit
def top_k(out, scores, candidates, step, at, C: tl.constexpr):
    """The best groups, or under `C.of_blocks` the newest block and the best of the others."""
    select(out, scores, candidates, step, at, True, C)


@triton.jit
def simple_top_k(out, scores, candidates, step, at, C: tl.constexpr):
    """Runs if `top_k` fails the self-check. It gives the same ids, from 33 reads."""
    select(out, scores, candidates, step, at, False, C)


@triton.jit
def sqrt_softplus(x):
    small = tl.exp(tl.minimum(x, 20.0))
    lost = (1.0 + small) - 1.0  # dividing by it undoes the rounding of 1 + small
    soft = tl.where(lost == 0, small, tl.log(1.0 + small) * small / tl.maximum(lost, 1e-30))
    return tl.sqrt_rn(tl.where(x > 20.0, x, soft))


@triton.jit
def route(experts, weights, logits, bias, given, C: tl.constexpr):
    row = tl.program_id(0)
    expert = tl.arange(0, C.n)
    real = expert < C.logits.cols
    logit = tl.load(logits + row * C.logits.stride + expert, real, -1e30)
    if C.bias.cols or C.given.cols:
        shares = sqrt_softplus(logit)
    else:
        shares = tl.exp(logit - tl.max(logit, 0))
    if C.given.cols:
        chosen = expert < 0
        for number in tl.static_range(C.given.cols):
            chosen |= expert == tl.load(given + row * C.given.stride + number)
    else:
        keys = sortable(shares + tl.load(bias + expert, real, 0.0) if C.bias.cols else logit)
        # All different, so that even NaN gives valid experts.
        ranks = tl.where(real, keys.to(tl.int64) * C.n + (C.n - 1 - expert), -1)
        for _ in range(C.experts.cols):
            ranks = tl.where(ranks == tl.max(ranks, 0), -2, ranks)
        chosen = ranks == -2
    place = tl.cumsum(chosen.to(tl.int32), 0) - 1
    total = tl.sum(tl.where(chosen, shares, 0.0), 0) + 1e-20
    tl.store(experts + row * C.experts.stride + place, expert, chosen)
    tl.store(weights + row * C.weights.stride + place, C.scale * shares / total, chosen)

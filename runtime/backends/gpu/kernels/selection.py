# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Every choice of the best few: groups, blocks and experts. Ties go to the lower index."""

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
def keys_of(scores, place, count, MEMBERS: tl.constexpr):
    """Sort keys of runs of `MEMBERS` scores, by the best of each."""
    best = tl.load(scores + place * MEMBERS, place < count, 0.0)
    for member in range(1, MEMBERS):
        best = tl.maximum(best, tl.load(scores + place * MEMBERS + member, place < count, 0.0))
    return sortable(best)


@triton.jit
def find_bar(scores, count, WANT: tl.constexpr, MEMBERS: tl.constexpr, C: tl.constexpr):
    """The lowest key among the `WANT` best, a byte at a time, and how many of it are taken."""
    bar = tl.full((), 0, tl.uint32)
    ties = tl.full((), WANT, tl.int32)
    for done in range(4 if count > WANT else 0):
        shift = tl.cast(24 - 8 * done, tl.uint32)
        counts = tl.full((256,), 0, tl.int32)
        for first in range(0, count, C.n):
            place = first + tl.arange(0, C.n)
            keys = keys_of(scores, place, count, MEMBERS)
            alive = (place < count) & ((keys ^ bar) >> shift < 256)
            # The others land in bin 0, whose count is never used.
            counts += tl.histogram(tl.where(alive, keys >> shift & 255, 0).to(tl.int32), 256)
        above = tl.sum(counts, 0) - tl.cumsum(counts, 0)
        digit = tl.sum((above >= ties).to(tl.int32), 0)
        ties -= tl.sum(tl.where(tl.arange(0, 256) == digit, above, 0), 0)
        bar |= digit.to(tl.uint32) << shift
    return bar, ties


@triton.jit
def top(out, scores, candidates, step, at, C: tl.constexpr):
    """The best groups, or under `C.of_blocks` the newest block and the best of the others."""
    row = tl.program_id(0)
    out += row * C.out.stride
    scores += row * C.scores.stride
    visible = (position_of(step, at + row, C) + 1) // C.ratio
    MEMBERS: tl.constexpr = C.block if C.of_blocks else 1
    WANT: tl.constexpr = C.out.cols - 1 if C.of_blocks else C.out.cols
    count = tl.cdiv(visible, C.block) - 1 if C.of_blocks else scored_count(visible, C)
    taken = tl.full((), 0, tl.int32)
    if WANT > 0:
        bar, ties = find_bar(scores, count, WANT, MEMBERS, C)
        for first in range(0, count, C.n):
            place = first + tl.arange(0, C.n)
            keys = keys_of(scores, place, count, MEMBERS)
            tied = ((place < count) & (keys == bar)).to(tl.int32)
            kept = (place < count) & (keys > bar) | (tied > 0) & (tl.cumsum(tied, 0) <= ties)
            rank = taken + tl.cumsum(kept.to(tl.int32), 0) - 1
            tl.store(out + rank, group_of(place, kept, candidates, row, C), kept)
            ties -= tl.sum(tied, 0)
            taken += tl.sum(kept.to(tl.int32), 0)
    newest = count if C.of_blocks else -1
    for first in range(taken, C.out.cols, C.n):
        rest = first + tl.arange(0, C.n)
        tl.store(out + rest, tl.where(rest == taken, newest, -1), rest < C.out.cols)


@triton.jit
def sqrt_softplus(x):
    small = tl.exp(tl.minimum(x, 20.0))
    lost = (1.0 + small) - 1.0  # dividing by it undoes the rounding of 1 + small
    soft = tl.where(lost == 0, small, tl.log(1.0 + small) * small / tl.maximum(lost, 1e-30))
    return tl.sqrt_rn(tl.where(x > 20.0, x, soft))


@triton.jit
def route(experts, weights, logits, bias, C: tl.constexpr):
    row = tl.program_id(0)
    expert = tl.arange(0, C.n)
    real = expert < C.logits.cols
    logit = tl.load(logits + row * C.logits.stride + expert, real, -1e30)
    if C.bias.cols:
        shares = sqrt_softplus(logit)
        keys = sortable(shares + tl.load(bias + expert, real, 0.0))
    else:
        shares = tl.exp(logit - tl.max(logit, 0))
        keys = sortable(logit)
    # All different, so that even NaN gives valid experts.
    ranks = tl.where(real, keys.to(tl.int64) * C.n + (C.n - 1 - expert), -1)
    for _ in range(C.experts.cols):
        ranks = tl.where(ranks == tl.max(ranks, 0), -2, ranks)
    chosen = ranks == -2
    place = tl.cumsum(chosen.to(tl.int32), 0) - 1
    total = tl.sum(tl.where(chosen, shares, 0.0), 0) + 1e-20
    tl.store(experts + row * C.experts.stride + place, expert, chosen)
    tl.store(weights + row * C.weights.stride + place, C.scale * shares / total, chosen)

"""What a forward pass is made of: an `Op` runs on the backend, a `HostOp` in the model runner.

Rows are tokens. `at` is the index of an operation's first row in the batch. A row's context and
position are bound later, so one compiled program serves any batch of its size. A row of `angles`
holds cosines, then sines: RoPE rotates the last channels of each head, as adjacent pairs. NOTHING
leaves an input out. `csrc/kernels.h` lists the same fields: the views in order, and then the rest.
"""

from typing import Any, NamedTuple

from .views import NOTHING, DType, View
from .wave import Ranges


class Matmul(NamedTuple):
    """`out = weight . x`. With groups, part `g` of `x` meets only part `g` of the weight's rows."""

    out: View
    x: View
    weight: View
    groups: int = 1


class Norm(NamedTuple):
    """RMSNorm of each row of `x`."""

    out: View
    x: View
    weight: View
    eps: float


class Accumulate(NamedTuple):
    """`out += scale * sum_k weights[k] * parts[k]`, where a token's parts are adjacent rows."""

    out: View
    parts: View
    weights: View = NOTHING
    scale: float = 1.0


class ReadStreams(NamedTuple):
    """Hyper-connections, before a sublayer: `out` = the norm of the streams' weighted sum.

    The weights are the first columns of `mixing`, which the previous sublayer left. Given `logits`,
    `mixing` then becomes this sublayer's pre and post weights, and its Sinkhorn matrix `C`.
    With `mix_first` that comes first, so the sum has this sublayer's own weights. Logits for the
    pre weights alone, with one scale, change only those.
    """

    out: View
    mixing: View
    streams: View
    norm: View
    logits: View
    scale: View
    base: View
    iterations: int
    eps: float
    mixing_eps: float
    mix_first: bool = False


class WriteStreams(NamedTuple):
    """After a sublayer: `streams[j] = post[j] * y + sum_i C[i, j] * streams[i]`."""

    streams: View
    y: View
    mixing: View


class EngramGate(NamedTuple):
    """Add the last vector of `keys` to each stream, gated by that stream's match with its key."""

    streams: View
    keys: View
    q_weight: View
    k_weight: View
    eps: float


class WriteCache(NamedTuple):
    """Norm, RoPE and quantize into the cache those rows of `x` whose position ends a group."""

    cache: View
    x: View
    norm: View
    angles: View
    at: int
    head_dim: int
    eps: float
    hadamard: bool = False  # rotate each head after RoPE, which spreads outliers over its channels


class CompressGroup(NamedTuple):
    """Softmax-pool the group that ends at each row, or give zeros. `inputs`: values, gates.

    If those are each twice as wide as `out`, groups overlap: the members are the second halves of
    the group's own rows, and the first halves of the group before it.
    """

    out: View
    inputs: View
    at: int
    ratio: int
    gate_bias: View = NOTHING  # [ratio, gates]: added to the gates, by their place in the group


class Attend(NamedTuple):
    """Replace each head of `q` by one softmax over the window, selected extra rows and a sink.

    With `extra` but no `selected`, every extra row counts whose group has ended.
    Last, after any inverse RoPE, the result is rounded as a cache of type `rounding` (F32 or FP8).
    """

    q: View
    keys: View
    values: View
    angles: View
    sinks: View
    extra: View
    selected: View
    at: int
    head_dim: int
    window: int
    inverse_rope: int  # apply the inverse RoPE to the output
    scale: float
    rounding: DType = DType.F32
    oldest: int = 0  # no window reaches back beyond this position. Only prompts set it
    q_eps: float = 0.0  # unless it is 0, each head of `q` first gets an RMSNorm without weights


class IndexQuery(NamedTuple):
    """Apply RoPE to each head of `q` in place, and round it as a cache of type `rounding` would."""

    q: View
    angles: View
    head_dim: int
    rounding: DType
    hadamard: bool = False  # as in `WriteCache`


class IndexScores(NamedTuple):
    """`scores[j] = scale * sum_head weights[head] * relu(q[head] . keys[j])` for visible `j`.

    Given `candidates`, only their groups are scored, and they are laid end to end.
    """

    scores: View
    q: View
    weights: View
    keys: View
    candidates: View
    at: int
    block: int
    scale: float


class TopGroups(NamedTuple):
    """The best-scoring groups: ascending, padded with -1, ties to the lower index."""

    selected: View
    scores: View
    candidates: View
    at: int
    ratio: int
    block: int


class TopBlocks(NamedTuple):
    """Likewise the newest block and the best others, by their best group. Overwrites `scores`."""

    candidates: View
    scores: View
    at: int
    ratio: int
    block: int


class Route(NamedTuple):
    """Choose experts (ascending; ties to the lower id) and weights that sum to `scale`.

    Scores are `sqrt(softplus(logits))`, ranked with `bias`; with no bias they are a softmax.
    Experts that are `given` need no ranking, and have the first kind of score.
    """

    experts: View
    weights: View
    logits: View
    bias: View
    scale: float
    given: View = NOTHING  # [rows, top_k], ascending


class Ffn(NamedTuple):
    """`down . (silu(min(gate . x, limit)) * clamp(up . x, -limit, limit))`."""

    out: View
    x: View
    gate: View
    up: View
    down: View
    limit: float


class RoutedFfn(NamedTuple):
    """`Ffn` into one row of `out` for each route whose expert has a slot; -1 skips it.

    `gate`, `up` and `down` give shapes and types. Their offsets come from the slot table.
    """

    out: View
    x: View
    experts: View
    slot_of: View
    gate: View
    up: View
    down: View
    limit: float


class Linear(NamedTuple):
    """`out = weight . x + bias`, for float weights and hundreds of rows.

    Unlike `Matmul`, it may round `x` to 16 bits on any backend but `reference`.
    """

    out: View
    x: View
    weight: View
    bias: View = NOTHING


class Activate(NamedTuple):
    """In place: `x = silu(x) * factor`, or `gelu(x)` without a factor."""

    x: View
    factor: View = NOTHING


class AttendAll(NamedTuple):
    """Replace each row of `q`, which is one head, by a softmax over all the keys."""

    q: View
    keys: View
    values: View
    scale: float


VisionOp = Linear | Activate | AttendAll
Op = (
    Matmul
    | Norm
    | Accumulate
    | ReadStreams
    | WriteStreams
    | EngramGate
    | WriteCache
    | CompressGroup
    | Attend
    | IndexQuery
    | IndexScores
    | TopGroups
    | TopBlocks
    | Route
    | Ffn
    | RoutedFfn
    | VisionOp
)

# The operations that need a row's context or position, and their views with a row for each token.
PositionalOp = WriteCache | CompressGroup | Attend | IndexScores | TopGroups | TopBlocks
_TOKEN_VIEWS: dict[type, tuple[str, ...]] = {
    WriteCache: ("x", "angles"),
    CompressGroup: ("out",),
    Attend: ("q", "angles", "selected"),
    IndexScores: ("scores", "q", "weights", "candidates"),
    TopGroups: ("selected", "scores", "candidates"),
    TopBlocks: ("candidates", "scores"),
}


def slice_rows(op: PositionalOp, start: int, count: int) -> PositionalOp | None:
    """The part of `op` within `count` rows of the batch from `start`, as if those were the batch.

    None if it has none of those rows.
    """
    views: dict[str, View] = {name: getattr(op, name) for name in _TOKEN_VIEWS[type(op)]}
    op_rows = max(view.rows for view in views.values())
    first = max(op.at, start)
    end = min(op.at + op_rows, start + count)
    if first >= end:
        return None
    changes: dict[str, Any] = {"at": first - start}
    for name, view in views.items():
        if view.rows:
            changes[name] = view.span(first - op.at, end - first)
    return op._replace(**changes)


# The host operations. Each ends a program, and is done by the model runner.


class NeedRows(NamedTuple):
    """Put the rows of Engram number `table` in `out`, from wave row `at` on."""

    table: int
    out: View
    at: int


class Routed(NamedTuple):
    """The experts of these rows are chosen, so their reads can start."""

    layer: int
    experts: View  # [wave, top_k]
    rows: Ranges


class PrefetchExperts(NamedTuple):
    """A prediction of the experts of a layer that has yet to run. Their reads can start."""

    layer: int
    experts: View  # [wave, top_k]
    rows: Ranges
    weights: View = NOTHING  # [tile, top_k]: the last tile's. Decoding ranks the experts by them


class NeedExperts(NamedTuple):
    """Run `ffns`, one for each range of rows, until every routed expert had a slot."""

    ffns: tuple[RoutedFfn, ...]


class SaveRing(NamedTuple):
    """Copy this window cache for the checkpoint after `end` rows, before it is reused."""

    ring: View
    end: int


class Logits(NamedTuple):
    """Take the logits of the wave's rows from `at` on, before the buffer is reused."""

    rows: View
    at: int


HostOp = NeedRows | Routed | PrefetchExperts | NeedExperts | SaveRing | Logits

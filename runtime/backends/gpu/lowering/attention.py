"""The launches of attention, and of the indexer that scores keys for it."""

from __future__ import annotations

from collections.abc import Iterator

from dsv41_stream.expert_store.memory import round_up
from dsv41_stream.runtime.backends.gpu.kernels import attention
from dsv41_stream.runtime.backends.gpu.kernels.prefill_attention import prefill_attention
from dsv41_stream.runtime.backends.gpu.launch import Argument, Launch, Shape
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import NOTHING, DType, View
from dsv41_stream.runtime.models.base import MAX_TILE

from . import decode_matmul, prefill_matmul
from .arguments import Binder, divide_up, power_of_two

KEY_SPLITS = 16  # programs that share one head's keys
INDEX_SPLITS = 128
MATRIX_UNIT = 16 * 16  # the results of one matrix instruction


def head_tile(head_dim: int) -> int:
    """The width of a tile that holds one whole head."""
    return max(power_of_two(head_dim + head_dim % 2), 32)


def _dot_tile(binder: Binder, heads: int, head_dim: int) -> dict[str, int]:
    return {
        "heads": max(min(binder.tiles.heads, power_of_two(heads)), 16),
        "n": binder.tiles.keys,
        "k": min(binder.tiles.channels, head_tile(head_dim)),
        "head_dim": head_dim,
        **binder.fence(),
    }


def _dot_warps(results: int, most: int = 4) -> int:
    """At most one warp for each matrix instruction: spare ones would race on copies of it."""
    return min(results // MATRIX_UNIT, most)


def index_scores(binder: Binder, op: ops.IndexScores) -> Launch:
    n = 2 * binder.tiles.keys  # the query is converted anew for each tile of keys
    splits = min(divide_up(op.scores.cols, n), INDEX_SPLITS, binder.tiles.programs)
    tile = _dot_tile(binder, op.weights.cols, op.keys.cols) | {"n": n}
    return binder.launch(
        attention.index_scores,
        (splits, op.scores.rows),
        _dot_warps(tile["heads"] * tile["n"], most=8),
        **op._asdict() | {"keys": binder.cache(op.keys)},
        keys_rows=op.keys.rows,
        splits=splits,
        angles=Shape(0, 0),  # the query is rotated already
        **tile,
    )


def _all_rows(op: ops.Attend) -> int:
    """The most extra rows that a token attends to without a selection."""
    return 0 if op.selected.rows else op.extra.rows


def _extra_cache(binder: Binder, op: ops.Attend) -> Argument:
    """The compressed cache. Selected rows are indexed directly, so all ratios share a binary."""
    return binder.cache(op.extra._replace(ratio=1) if op.selected.rows else op.extra)


def _prefill_heads(binder: Binder, op: ops.Attend) -> int:
    """How many heads one program takes, so that its whole output stays in registers."""
    group = op.q.cols // op.keys.cols
    return max(
        min(power_of_two(group), binder.tiles.attention_outputs // head_tile(op.head_dim)), 16
    )


def can_write_fp16(binder: Binder, op: ops.Attend, matmul: ops.Matmul) -> bool:
    """Whether prefill attention can also write its result as float16, for the next `matmul`."""
    return (
        matmul.x == op.q
        and not decode_matmul.is_thin(matmul)
        and op.keys.cols == op.head_dim
        and op.q.cols <= _prefill_heads(binder, op) * op.head_dim  # a row's scale needs all of it
        and max(op.q.rows, MAX_TILE) <= prefill_matmul.fp16_scratch(binder, op.q)[0].rows
    )


def prefill_attend(
    binder: Binder, op: ops.Attend, out_fp16: View = NOTHING, scales: View = NOTHING
) -> Launch:
    assert op.keys._replace(offset=op.values.offset) == op.values, "one layout serves both"
    tiles = binder.tiles
    key_heads = op.keys.cols // op.head_dim
    group = op.q.cols // op.keys.cols  # query heads for each key head
    heads = _prefill_heads(binder, op)
    tile = _dot_tile(binder, group, op.head_dim) | {"heads": heads}
    results = heads * min(tile["n"], tile["k"])  # of the smaller matmul
    return binder.launch(
        prefill_attention,
        (op.q.rows, key_heads * divide_up(group, heads)),
        min(results // MATRIX_UNIT, tiles.attention_warps),
        q=op.q,
        keys=binder.cache(op.keys),
        values=binder.cache(op.values),
        ring_rows=op.keys.rows,
        angles=op.angles,
        sinks=op.sinks,
        extra=_extra_cache(binder, op),
        selected=op.selected,
        all_rows=_all_rows(op),
        out_fp16=out_fp16,
        scales=scales,
        at=op.at,
        oldest=op.oldest,
        window=op.window,
        group=group,
        scale=float(op.scale),
        q_eps=float(op.q_eps),
        inverse_rope=bool(op.inverse_rope),
        rounding=op.rounding.name,
        **tile,
    )


def decode_attend(binder: Binder, op: ops.Attend) -> Iterator[Launch]:
    assert not op.oldest, "only prefill bounds its window"
    heads = op.q.cols // op.head_dim
    key_heads = op.keys.cols // op.head_dim
    tile = _dot_tile(binder, heads // key_heads, op.head_dim)
    selected_at = round_up(op.window, tile["n"])
    pitch = selected_at + round_up(_all_rows(op) or op.selected.cols, tile["n"])
    [scores] = binder.reserved.scratch_views((heads * pitch, DType.F32))  # [tokens, heads * pitch]
    splits = min(pitch // tile["n"], KEY_SPLITS, binder.tiles.programs)
    parts = key_heads * divide_up(heads // key_heads, tile["heads"])
    for first in range(0, op.q.rows, scores.rows):
        rows = min(scores.rows, op.q.rows - first)
        shared: dict[str, object] = {
            "q": op.q.span(first, rows),
            "scores": scores,
            "angles": op.angles.span(first, op.angles.rows),
            "extra": _extra_cache(binder, op),
            "selected": op.selected.span(first, op.selected.rows),
            "all_rows": _all_rows(op),
            "at": op.at + first,
            "window": op.window,
            "selected_at": selected_at,
            "group": heads // key_heads,
            **tile,
        }
        yield binder.launch(
            attention.attention_scores,
            (splits, parts, rows),
            _dot_warps(tile["heads"] * tile["n"]),
            **shared,
            keys=binder.cache(op.keys),
            keys_rows=op.keys.rows,
            scale=float(op.scale),
            q_eps=float(op.q_eps),
            splits=splits,
        )
        yield binder.launch(
            attention.attention_values,
            (divide_up(op.head_dim + op.head_dim % 2, tile["k"]), parts, rows),
            _dot_warps(tile["heads"] * tile["k"]),
            **shared,
            values=binder.cache(op.values),
            values_rows=op.values.rows,
            sinks=op.sinks,
            inverse_rope=bool(op.inverse_rope),
            rounding=op.rounding.name,
        )

"""From a stretch of operations to kernel launches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from dsv41_stream.expert_store.memory import round_up
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import NOTHING, DType, View
from dsv41_stream.runtime.models.base import MAX_TILE

from . import decode_products, products
from .arguments import Binder, divide_up, power_of_two
from .kernels import attention, caches, selection, streams
from .kernels.prompt_attention import prompt_attention
from .launch import Argument, Launch, Shape
from .vision import lower_vision

KEY_SPLITS = 16  # programs that share one head's keys
INDEX_SPLITS = 128
MATRIX_UNIT = 16 * 16  # the results of one matrix instruction


def lower(binder: Binder, stretch: Sequence[ops.Op], *, decoding: bool) -> Iterator[Launch]:
    """Some neighbouring operations share launches. That changes no bit of their results."""
    rest = list(stretch)
    prepared = NOTHING  # the rows that the last launch left converted for a product
    while rest:
        op = rest.pop(0)
        is_prepared = isinstance(op, ops.Matmul) and op.x == prepared
        prepared = NOTHING
        match op, rest:
            case ops.Accumulate(), [ops.WriteStreams() as write, *_] if write.y == op.out:
                yield _write_streams(binder, write, op)
                del rest[0]
            case ops.Norm() | ops.ReadStreams(), [ops.Matmul() as product, *_] if (
                decoding and product.x == op.out and decode_products.is_quantized(product.weight)
            ):
                prepared = product.x
                yield _single(binder, op, decode_products.int8_rows(binder, product.x))
            case ops.Matmul(), [ops.WriteCache() as store, ops.Matmul() as other, *_] if (
                decoding
                and _can_join(op, store, other)
                and decode_products.can_share_launch(binder, op.weight, other.weight)
            ):
                yield from decode_products.matmul(binder, op, other, is_prepared=is_prepared)
                del rest[1]
            case ops.Matmul(), _ if not decoding and decode_products.is_thin(op):
                yield decode_products.thin_matmul(binder, op)
            case ops.Matmul(), [ops.WriteCache() as store, ops.Matmul() as other, *_] if (
                not decoding and _can_join(op, store, other) and not decode_products.is_thin(other)
            ):
                yield from products.prompt_matmul(binder, op, other, is_prepared=is_prepared)
                del rest[1]
            case ops.Matmul(), _ if decoding:
                yield from decode_products.matmul(binder, op, is_prepared=is_prepared)
            case ops.Matmul(), _:
                yield from products.prompt_matmul(binder, op, is_prepared=is_prepared)
            case ops.Ffn(), _ if not decoding:
                yield from products.prompt_ffn(binder, op)
            case ops.Ffn() | ops.RoutedFfn(), _:
                yield from decode_products.ffn(binder, op)
            case ops.Attend(), _ if decoding:
                yield from _attend(binder, op)
            case ops.Linear() | ops.Activate() | ops.AttendAll(), _:
                yield from lower_vision(binder, op)
            case ops.Attend(), [ops.Matmul() as product, *_] if _can_prepare(binder, op, product):
                prepared = product.x
                yield _prompt_attend(binder, op, *products.halves_scratch(binder, product.x))
            case ops.Attend(), _:
                yield _prompt_attend(binder, op)
            case _:
                yield _single(binder, op)


def _can_join(op: ops.Matmul, store: ops.WriteCache, other: ops.Matmul) -> bool:
    """Whether `other` may run with `op`, ahead of the `store` between them."""
    touched = (op.out, op.x, store.cache, store.x, store.angles)
    return (
        other.x == op.x
        and op.groups == other.groups == 1
        and not any(_overlap(other.out, view) for view in touched)
        and not any(_overlap(written, other.x) for written in (op.out, store.cache))
    )


def _overlap(first: View, second: View) -> bool:
    ends = (view.offset + view.rows * view.stride for view in (first, second))
    return first.space is second.space and max(first.offset, second.offset) < min(ends)


def _columns(binder: Binder, cols: int) -> int:
    return min(power_of_two(cols), binder.tiles.columns)


def _head_tile(head_dim: int) -> int:
    return max(power_of_two(head_dim + head_dim % 2), 32)


def _write_streams(binder: Binder, op: ops.WriteStreams, before: ops.Accumulate) -> Launch:
    count = op.streams.cols // op.y.cols
    k = _columns(binder, min(op.y.cols, binder.tiles.columns // 2))
    return binder.launch(
        streams.write_streams,
        (op.y.rows, divide_up(op.y.cols, k)),
        binder.warps(k),
        streams=op.streams,
        y=op.y,
        mixing=op.mixing,
        parts=before.parts,
        weights=before.weights,
        scale=float(before.scale),
        count=count,
        n=power_of_two(count),
        k=k,
    )


def _single(binder: Binder, op: ops.Op, int8: View = NOTHING) -> Launch:
    """A kernel's parameters have the names of the operation's fields. A norm also fills `int8`."""

    def launch(kernel: Any, grid: tuple[int, ...], size: int, **more: object) -> Launch:
        return binder.launch(kernel, grid, binder.warps(size), **op._asdict() | more)

    match op:
        case ops.Norm():
            k = _columns(binder, op.x.cols)
            return launch(streams.norm, (op.x.rows,), k, k=k, int8=int8)
        case ops.Accumulate():
            k = _columns(binder, op.out.cols)
            return launch(streams.accumulate, (op.out.rows, divide_up(op.out.cols, k)), k, k=k)
        case ops.Sinkhorn():
            m = power_of_two(op.height)
            n = power_of_two(op.x.cols // op.height)
            return launch(streams.sinkhorn, (op.x.rows,), m * n, m=m, n=n)
        case ops.ReadStreams():
            k = _columns(binder, op.out.cols)
            count = op.streams.cols // op.out.cols
            n = power_of_two(count)
            grid: tuple[int, ...] = (op.out.rows,)
            return launch(streams.read_streams, grid, k, k=k, count=count, n=n, int8=int8)
        case ops.WriteStreams():
            return _write_streams(binder, op, ops.Accumulate(op.y, NOTHING))
        case ops.EngramGate():
            width = op.keys.cols - op.streams.cols
            k = _columns(binder, width)
            grid = (op.streams.rows, op.streams.cols // width)
            return launch(streams.engram_gate, grid, k, k=k, match_scale=width**-0.5)
        case ops.WriteCache():
            k = _head_tile(op.head_dim)
            grid = (op.x.rows, op.x.cols // op.head_dim)
            cache = binder.cache(op.cache)
            return launch(caches.store, grid, k, k=k, cache=cache, cache_rows=op.cache.rows)
        case ops.CompressGroup():
            k = _columns(binder, op.out.cols)
            grid = (op.out.rows, divide_up(op.out.cols, k))
            ring = binder.cache(op.inputs)
            return launch(caches.pool, grid, k, k=k, inputs=ring, inputs_rows=op.inputs.rows)
        case ops.IndexQuery():
            k = _head_tile(op.head_dim)
            count = op.q.cols // op.head_dim
            heads = min(power_of_two(count), max(binder.tiles.columns // k, 1))
            grid = (op.q.rows, divide_up(count, heads))
            rounding = op.rounding.name
            return launch(caches.index_query, grid, heads * k, k=k, heads=heads, rounding=rounding)
        case ops.IndexScores():
            return _index_scores(binder, op)
        case ops.TopGroups():
            return _top(binder, op, op.selected, op.candidates)
        case ops.TopBlocks():
            return _top(binder, op, op.candidates, NOTHING)
        case ops.Route():
            n = power_of_two(op.logits.cols)
            return launch(selection.route, (op.logits.rows,), n // 4, n=n)
        case _:
            raise TypeError(op)


def _top(binder: Binder, op: ops.TopGroups | ops.TopBlocks, out: View, candidates: View) -> Launch:
    n = max(_columns(binder, op.scores.cols), 256)
    return binder.launch(
        selection.top,
        (out.rows,),
        binder.warps(n),
        out=out,
        scores=op.scores,
        candidates=candidates,
        at=op.at,
        ratio=op.ratio,
        block=op.block,
        of_blocks=isinstance(op, ops.TopBlocks),
        n=n,
    )


def _dot_tile(binder: Binder, heads: int, head_dim: int) -> dict[str, int]:
    return {
        "heads": max(min(binder.tiles.heads, power_of_two(heads)), 16),
        "n": binder.tiles.keys,
        "k": min(binder.tiles.channels, _head_tile(head_dim)),
        "head_dim": head_dim,
        **binder.fence(),
    }


def _dot_warps(results: int, most: int = 4) -> int:
    """Spare warps would hold copies of the results, and race each other when those are summed."""
    return min(results // MATRIX_UNIT, most)


def _index_scores(binder: Binder, op: ops.IndexScores) -> Launch:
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
        angles=Shape(0, 0),  # the query is turned already
        **tile,
    )


def _extra_cache(binder: Binder, op: ops.Attend) -> Argument:
    """Its rows are named outright, so layers of any ratio can share a binary."""
    return binder.cache(op.extra._replace(ratio=1))


def _prompt_heads(binder: Binder, op: ops.Attend) -> int:
    """How many a program takes. Its whole output stays in its registers."""
    group = op.q.cols // op.keys.cols
    return max(
        min(power_of_two(group), binder.tiles.attention_outputs // _head_tile(op.head_dim)), 16
    )


def _can_prepare(binder: Binder, op: ops.Attend, product: ops.Matmul) -> bool:
    """Whether a prompt's attention can leave its result as float16 for `product`."""
    return (
        product.x == op.q
        and not decode_products.is_thin(product)
        and op.keys.cols == op.head_dim
        and op.q.cols <= _prompt_heads(binder, op) * op.head_dim  # a row's scale needs all of it
        and max(op.q.rows, MAX_TILE) <= products.halves_scratch(binder, op.q)[0].rows
    )


def _prompt_attend(
    binder: Binder, op: ops.Attend, halves: View = NOTHING, scales: View = NOTHING
) -> Launch:
    assert op.keys._replace(offset=op.values.offset) == op.values, "one layout serves both"
    tiles = binder.tiles
    key_heads = op.keys.cols // op.head_dim
    group = op.q.cols // op.keys.cols  # query heads for each key head
    heads = _prompt_heads(binder, op)
    tile = _dot_tile(binder, group, op.head_dim) | {"heads": heads}
    results = heads * min(tile["n"], tile["k"])  # of the smaller product
    return binder.launch(
        prompt_attention,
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
        halves=halves,
        scales=scales,
        at=op.at,
        oldest=op.oldest,
        window=op.window,
        group=group,
        scale=float(op.scale),
        turn_back=bool(op.turn_back),
        rounding=op.rounding.name,
        **tile,
    )


def _attend(binder: Binder, op: ops.Attend) -> Iterator[Launch]:
    assert not op.oldest, "only prompts bound their window"
    heads = op.q.cols // op.head_dim
    key_heads = op.keys.cols // op.head_dim
    tile = _dot_tile(binder, heads // key_heads, op.head_dim)
    selected_at = round_up(op.window, tile["n"])
    pitch = selected_at + round_up(op.selected.cols, tile["n"])
    [scores] = binder.reserved.carve((heads * pitch, DType.F32))  # [tokens, heads * pitch]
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
            turn_back=bool(op.turn_back),
            rounding=op.rounding.name,
        )

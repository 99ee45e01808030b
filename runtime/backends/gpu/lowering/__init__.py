"""Lowering: turns a list of operations into kernel launches, fusing some neighbours."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from dsv41_stream.runtime.backends.gpu.kernels import caches, selection, streams
from dsv41_stream.runtime.backends.gpu.launch import Launch
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import NOTHING, View

from . import decode_matmul, prefill_matmul
from .arguments import Binder, divide_up, power_of_two
from .attention import can_write_fp16, decode_attend, head_tile, index_scores, prefill_attend
from .vision import lower_vision


def lower(binder: Binder, program: Sequence[ops.Op], *, decoding: bool) -> Iterator[Launch]:
    """Yields the launches of these operations. Fusing changes no bit of their results."""
    rest = list(program)
    prepared = NOTHING  # the rows that the last launch has already converted for a matmul
    while rest:
        op = rest.pop(0)
        is_prepared = isinstance(op, ops.Matmul) and op.x == prepared
        prepared = NOTHING
        match op, rest:
            case ops.Accumulate(), [ops.WriteStreams() as write, *_] if write.y == op.out:
                yield _write_streams(binder, write, op)
                del rest[0]
            case ops.Norm() | ops.ReadStreams(), [ops.Matmul() as matmul, *_] if (
                decoding and matmul.x == op.out and decode_matmul.is_quantized(matmul.weight)
            ):
                prepared = matmul.x
                yield _lower_one(binder, op, decode_matmul.int8_rows(binder, matmul.x))
            case ops.Matmul(), [ops.WriteCache() as store, ops.Matmul() as other, *_] if (
                decoding
                and _can_fuse(op, store, other)
                and decode_matmul.can_share_launch(binder, op.weight, other.weight)
            ):
                yield from decode_matmul.matmul(binder, op, other, is_prepared=is_prepared)
                del rest[1]
            case ops.Matmul(), _ if not decoding and decode_matmul.is_thin(op):
                yield decode_matmul.thin_matmul(binder, op)
            case ops.Matmul(), [ops.WriteCache() as store, ops.Matmul() as other, *_] if (
                not decoding and _can_fuse(op, store, other) and not decode_matmul.is_thin(other)
            ):
                yield from prefill_matmul.matmul(binder, op, other, is_prepared=is_prepared)
                del rest[1]
            case ops.Matmul(), _ if decoding:
                yield from decode_matmul.matmul(binder, op, is_prepared=is_prepared)
            case ops.Matmul(), _:
                yield from prefill_matmul.matmul(binder, op, is_prepared=is_prepared)
            case ops.Ffn(), _ if not decoding:
                yield from prefill_matmul.ffn(binder, op)
            case ops.Ffn() | ops.RoutedFfn(), _:
                yield from decode_matmul.ffn(binder, op)
            case ops.Attend(), _ if decoding:
                yield from decode_attend(binder, op)
            case ops.Linear() | ops.Activate() | ops.AttendAll(), _:
                yield from lower_vision(binder, op)
            case ops.Attend(), [ops.Matmul() as matmul, *_] if can_write_fp16(binder, op, matmul):
                prepared = matmul.x
                yield prefill_attend(binder, op, *prefill_matmul.fp16_scratch(binder, matmul.x))
            case ops.Attend(), _:
                yield prefill_attend(binder, op)
            case _:
                yield _lower_one(binder, op)


def _can_fuse(op: ops.Matmul, store: ops.WriteCache, other: ops.Matmul) -> bool:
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


def _hadamard(op: ops.WriteCache | ops.IndexQuery) -> dict[str, int]:
    assert not op.hadamard or head_tile(op.head_dim) == op.head_dim
    return {"hadamard_stages": op.head_dim.bit_length() - 1 if op.hadamard else 0}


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


def _lower_one(binder: Binder, op: ops.Op, int8: View = NOTHING) -> Launch:
    """One operation's launch. Its fields go to the kernel by name. A norm also fills `int8`."""

    def launch(kernel: Any, grid: tuple[int, ...], size: int, **more: object) -> Launch:
        return binder.launch(kernel, grid, binder.warps(size), **op._asdict() | more)

    match op:
        case ops.Norm():
            k = _columns(binder, op.x.cols)
            return launch(streams.norm, (op.x.rows,), k, k=k, int8=int8)
        case ops.Accumulate():
            k = _columns(binder, op.out.cols)
            return launch(streams.accumulate, (op.out.rows, divide_up(op.out.cols, k)), k, k=k)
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
            k = head_tile(op.head_dim)
            grid = (op.x.rows, op.x.cols // op.head_dim)
            cache = binder.cache(op.cache)
            store = {"cache": cache, "cache_rows": op.cache.rows, **_hadamard(op)}
            return launch(caches.write_cache, grid, k, k=k, **store)
        case ops.CompressGroup():
            k = _columns(binder, op.out.cols)
            grid = (op.out.rows, divide_up(op.out.cols, k))
            ring = binder.cache(op.inputs)
            return launch(
                caches.compress_group, grid, k, k=k, inputs=ring, inputs_rows=op.inputs.rows
            )
        case ops.IndexQuery():
            k = head_tile(op.head_dim)
            count = op.q.cols // op.head_dim
            heads = min(power_of_two(count), max(binder.tiles.columns // k, 1))
            grid = (op.q.rows, divide_up(count, heads))
            rounding = {"rounding": op.rounding.name, **_hadamard(op)}
            return launch(caches.index_query, grid, heads * k, k=k, heads=heads, **rounding)
        case ops.IndexScores():
            return index_scores(binder, op)
        case ops.TopGroups():
            return _top_k(binder, op, op.selected, op.candidates)
        case ops.TopBlocks():
            return _top_k(binder, op, op.candidates, NOTHING)
        case ops.Route():
            n = power_of_two(op.logits.cols)
            return launch(selection.route, (op.logits.rows,), n // 4, n=n)
        case _:
            raise TypeError(op)


def _top_k(
    binder: Binder, op: ops.TopGroups | ops.TopBlocks, out: View, candidates: View
) -> Launch:
    n = max(_columns(binder, op.scores.cols), 256)
    return binder.launch(
        selection.top_k,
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

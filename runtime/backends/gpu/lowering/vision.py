"""The launches of the image encoder's own operations."""

from __future__ import annotations

from collections.abc import Iterator

from dsv41_stream.runtime.backends.gpu.kernels import streams, vision
from dsv41_stream.runtime.backends.gpu.launch import Launch
from dsv41_stream.runtime.backends.gpu.targets import INTERPRETER
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import NOTHING

from . import prefill_matmul
from .arguments import Binder, divide_up, power_of_two

WARP_QUERIES = 16  # the rows of one matrix instruction
ATTENTION_WARPS = 4
ATTENTION_KEYS = 32  # in one step: more would not stay in registers
INTERPRETED_TILE = 256


def lower_vision(binder: Binder, op: ops.VisionOp) -> Iterator[Launch]:
    match op:
        case ops.Linear():
            yield from prefill_matmul.matmul(binder, ops.Matmul(op.out, op.x, op.weight))
            if op.bias.rows:
                yield _add_bias(binder, op)
        case ops.Activate():
            k = min(power_of_two(op.x.cols), binder.tiles.columns)
            grid = (op.x.rows, divide_up(op.x.cols, k))
            yield binder.launch(vision.activate_rows, grid, binder.warps(k), **op._asdict(), k=k)
        case ops.AttendAll():
            yield _attend_all(binder, op)


def _add_bias(binder: Binder, op: ops.Linear) -> Launch:
    k = min(power_of_two(op.out.cols), binder.tiles.columns)
    grid = (op.out.rows, divide_up(op.out.cols, k))
    for_every_row = op.bias._replace(stride=0)
    adding = ops.Accumulate(op.out, for_every_row, NOTHING)
    return binder.launch(streams.accumulate, grid, binder.warps(k), **adding._asdict(), k=k)


def _attend_all(binder: Binder, op: ops.AttendAll) -> Launch:
    interpreted = binder.target.arch == INTERPRETER.arch
    m = INTERPRETED_TILE if interpreted else ATTENTION_WARPS * WARP_QUERIES
    return binder.launch(
        vision.attend_all,
        (divide_up(op.q.rows, m),),
        ATTENTION_WARPS,
        **op._asdict(),
        queries=op.q.rows,
        key_count=op.keys.rows,
        m=m,
        n=INTERPRETED_TILE if interpreted else ATTENTION_KEYS,
        k=max(power_of_two(op.q.cols), 16),
    )

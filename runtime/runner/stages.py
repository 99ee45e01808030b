"""A forward pass, compiled: the backend's programs, with the host operations between them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dsv41_stream.runtime.backends.base import Backend, Moe, Program
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import View
from dsv41_stream.runtime.graph.wave import Wave
from dsv41_stream.runtime.models.base import Steps

MAX_PROGRAM_OPS = 64  # operations between two chances to pause or cancel
# A GPU fuses these with the next operation. Cut apart, they would need binaries of their own.
_JOINS_THE_NEXT = (ops.Attend, ops.Norm, ops.ReadStreams, ops.Accumulate)


class Bind(NamedTuple):
    """The stages that follow use the context and the positions of this segment of the wave."""

    segment: int


Stage = Program | Moe | Bind | ops.NeedRows | ops.PrefetchExperts | ops.SaveRing | ops.Logits
_Step = ops.Op | ops.HostOp | Bind


def by_segment(steps: Steps, wave: Wave) -> Iterator[_Step]:
    """Binds one prompt of a wave at a time, and counts rows from that prompt's first.

    So a backend sees the very operations that the prompt would give it alone.
    """
    bound = 0
    for step in steps:
        if isinstance(step, ops.PositionalOp):
            segment = wave.segment_of(step.at)
            step = step._replace(at=step.at - wave.starts[segment])
        elif isinstance(step, ops.SaveRing):
            segment = wave.segment_of(step.end - 1)
            step = step._replace(end=step.end - wave.starts[segment])
        else:
            segment = bound
        if segment != bound:
            bound = segment
            yield Bind(segment)
        yield step


def compile_stages(backend: Backend, steps: Iterable[_Step], *, decoding: bool) -> Iterator[Stage]:
    """Compile runs of operations into programs, and group each layer's experts as a `Moe`."""
    items = _compile_programs(backend, steps, decoding)
    guesses: list[View] = []
    for item in items:
        if decoding and isinstance(item, ops.PrefetchExperts):  # the next `Moe` acts on it
            [rows] = item.rows
            guesses = [rows.of(item.experts), rows.of(item.weights)] if item.weights.rows else []
            continue
        if not isinstance(item, ops.Routed):
            assert not isinstance(item, ops.NeedExperts)
            yield item
            continue
        shared = []
        while callable(need := next(items)):
            shared.append(need)
        assert isinstance(need, ops.NeedExperts)
        yield Moe(
            layer=item.layer,
            rows=[row for tile in item.rows for row in range(tile.at, tile.end)],
            routes=[tile.of(item.experts) for tile in item.rows],
            shared=shared,
            routed=[backend.compile([ffn], decoding=decoding) for ffn in need.ffns],
            slot_of=need.ffns[0].slot_of,
            guesses=guesses,
        )
        guesses = []


def _compile_programs(
    backend: Backend, steps: Iterable[_Step], decoding: bool
) -> Iterator[Program | ops.HostOp | Bind]:
    pending: list[ops.Op] = []
    for item in steps:
        if not isinstance(item, ops.HostOp | Bind):
            pending.append(item)
            if len(pending) < MAX_PROGRAM_OPS or isinstance(item, _JOINS_THE_NEXT):
                continue
        if pending:
            yield backend.compile(pending, decoding=decoding)
            pending = []
        if isinstance(item, ops.HostOp | Bind):
            yield item
    if pending:
        yield backend.compile(pending, decoding=decoding)

"""A forward pass, compiled: the backend's programs, with the host operations between them."""

from __future__ import annotations

from collections.abc import Iterator

from dsv41_stream.runtime.backends.base import Backend, Moe, Program
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.models.base import Steps

MAX_PROGRAM_OPS = 64  # operations between two chances to pause or cancel
# A GPU fuses these with the next operation. Cut apart, they would need binaries of their own.
_JOINS_THE_NEXT = (ops.Attend, ops.Norm, ops.ReadStreams, ops.Accumulate)


Stage = Program | Moe | ops.NeedRows | ops.PrefetchExperts | ops.SaveRing | ops.Logits


def compile_stages(backend: Backend, steps: Steps, *, decoding: bool) -> Iterator[Stage]:
    """Compile runs of operations into programs, and group each layer's experts as a `Moe`."""
    items = _compile_programs(backend, steps, decoding)
    for item in items:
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
        )


def _compile_programs(
    backend: Backend, steps: Steps, decoding: bool
) -> Iterator[Program | ops.HostOp]:
    pending: list[ops.Op] = []
    for item in steps:
        if not isinstance(item, ops.HostOp):
            pending.append(item)
            if len(pending) < MAX_PROGRAM_OPS or isinstance(item, _JOINS_THE_NEXT):
                continue
        if pending:
            yield backend.compile(pending, decoding=decoding)
            pending = []
        if isinstance(item, ops.HostOp):
            yield item
    if pending:
        yield backend.compile(pending, decoding=decoding)

"""A forward pass, compiled: the backend's programs, with the hand-offs between them."""

from __future__ import annotations

from collections.abc import Iterator

from dsv41_stream.runtime.backends.base import Backend, Moe, Program
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.models.base import Steps

MAX_STRETCH = 64  # operations between two chances to pause or cancel
# A GPU fuses these with the next operation. Cut apart, they would need binaries of their own.
_JOINS_THE_NEXT = (ops.Attend, ops.Norm, ops.ReadStreams, ops.Accumulate)


Stage = Program | Moe | ops.NeedRows | ops.PrefetchExperts | ops.SaveRing | ops.Logits


def compile_stages(backend: Backend, steps: Steps, *, decoding: bool) -> Iterator[Stage]:
    items = _compile_stretches(backend, steps, decoding)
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


def _compile_stretches(
    backend: Backend, steps: Steps, decoding: bool
) -> Iterator[Program | ops.HostOp]:
    stretch: list[ops.Op] = []
    for item in steps:
        if not isinstance(item, ops.HostOp):
            stretch.append(item)
            if len(stretch) < MAX_STRETCH or isinstance(item, _JOINS_THE_NEXT):
                continue
        if stretch:
            yield backend.compile(stretch, decoding=decoding)
            stretch = []
        if isinstance(item, ops.HostOp):
            yield item
    if stretch:
        yield backend.compile(stretch, decoding=decoding)

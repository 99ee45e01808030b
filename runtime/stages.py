"""A forward pass, compiled: the backend's programs, with the hand-offs between them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from . import ops
from .backends.base import Backend, Program
from .network import Steps
from .views import View

MAX_STRETCH = 64  # operations between two chances to pause or cancel


class Experts(NamedTuple):
    """`NeedExperts`, compiled."""

    programs: list[Program]
    slot_of: View


Stage = Program | ops.NeedRows | ops.Routed | Experts | ops.SaveRing | ops.Logits


def compile_stages(backend: Backend, steps: Steps, *, decoding: bool) -> Iterator[Stage]:
    stretch: list[ops.Op] = []
    for item in steps:
        if not isinstance(item, ops.Handoff):
            stretch.append(item)
            if len(stretch) < MAX_STRETCH:
                continue
        if stretch:
            yield backend.compile(stretch, decoding=decoding)
            stretch = []
        if isinstance(item, ops.NeedExperts):
            programs = [backend.compile([ffn], decoding=decoding) for ffn in item.ffns]
            yield Experts(programs, item.ffns[0].slot_of)
        elif isinstance(item, ops.Handoff):
            yield item
    if stretch:
        yield backend.compile(stretch, decoding=decoding)

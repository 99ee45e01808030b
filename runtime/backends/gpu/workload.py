"""Lists the operations that a model gives the backend, and the binaries that they lower to."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import Space, View
from dsv41_stream.runtime.models.base import MAX_TILE, DraftNetwork, Network, Steps

from .device.slots import slot_alignment
from .launch import Launch, Variant
from .lowering import lower, prefill_matmul
from .lowering.arguments import Binder, Reserved
from .targets import Target

ROWS = 5  # no binary depends on their number. They fill a part of one `gemv` tile
ROUTES = 256  # about what one lease of a long prompt has
LONGEST_FUSION = 8  # operations that `lower` may look at together


class ProgramOps(NamedTuple):
    """The operations of one program: those between two host operations."""

    ops: Sequence[ops.Op]
    decoding: bool


class Unit(NamedTuple):
    """What the self-check tests at once: one operation, or a few that are fused."""

    ops: Sequence[ops.Op]
    decoding: bool
    variants: tuple[Variant, ...]
    context_length: int
    slot_alignment: int
    device_slots: bool = False

    @property
    def name(self) -> str:
        return " + ".join(variant.name for variant in dict.fromkeys(self.variants))


class Workload(NamedTuple):
    """Every program of a model, with what is needed to lower them."""

    programs: Sequence[ProgramOps]
    work: int  # the bytes that the programs address
    state: int
    context_length: int
    slot_alignment: int
    device_slots: bool = False  # the user keeps the slots out of host memory, so the trials do too

    @classmethod
    def of(cls, networks: Sequence[Network], rows: int | None = None) -> Workload:
        """Both phases of one model's networks, its draft and its image encoder."""
        networks = [_in_own_workspace(network, rows or ROWS) for network in networks]
        programs: list[ProgramOps] = []
        for network in networks:
            programs += _cut(_forward(network, rows or ROWS), decoding=True)
            programs += _cut(_forward(network, rows or ROWS), decoding=False)
            if network.draft:
                programs += _cut(_draft(network.draft), decoding=True)
            if network.encoder:
                samples = network.encoder.sample(rows or ROWS)
                programs += [ProgramOps(sample, decoding=False) for sample in samples]
        return cls(
            programs,
            work=max(network.work.size for network in networks),
            state=max(network.state.size for network in networks),
            context_length=networks[0].sizes.context_length,
            slot_alignment=slot_alignment(networks[0].model.experts),
        )

    def launches(self, binder: Binder) -> Iterator[Launch]:
        for program, decoding in self.programs:
            yield from _launches(binder, program, decoding)

    def variants(self, target: Target) -> list[Variant]:
        launches = self.launches(self._binder(target))
        return list(dict.fromkeys(launch.variant for launch in launches))

    def units(self, target: Target) -> list[Unit]:
        """A few short units that together launch every variant, in each phase that uses it."""
        binder = self._binder(target)
        distinct = {_signature(program): program for program in self.programs}
        setting = self.context_length, self.slot_alignment, self.device_slots
        units = []
        seen: dict[bool, set[Variant]] = {True: set(), False: set()}  # by `decoding`
        for program, decoding in distinct.values():
            for joined in _split(binder, program, decoding):
                variants = _variants(binder, joined, decoding)
                if not seen[decoding].issuperset(variants):
                    seen[decoding].update(variants)
                    units.append(Unit(joined, decoding, variants, *setting))
        return units

    def _binder(self, target: Target) -> Binder:
        return Binder(target, Reserved(self.work), dict.fromkeys(Space, 0), self.slot_alignment)


def _in_own_workspace(network: Network, rows: int) -> Network:
    """The network with a small workspace of its own. Borrowing the slots changes no binary."""
    sizes = network.sizes
    if not sizes.borrowed:
        return network
    wave = min(sizes.wave, max(rows, MAX_TILE))
    return network.model.network(sizes._replace(borrowed=False, wave=wave))


def _forward(network: Network, rows: int) -> Steps:
    """A forward pass in which every layer takes every row."""
    rows = min(rows, network.sizes.wave, network.sizes.context_length)
    return network.forward(network.whole_wave(rows))


def _draft(network: DraftNetwork) -> Steps:
    yield from network.forward(network.whole_wave(network.model.block))
    yield from network.head(network.max_blocks, slot=0)


def _cut(steps: Steps, *, decoding: bool) -> list[ProgramOps]:
    pieces: list[list[ops.Op]] = [[]]
    for step in steps:
        if not isinstance(step, ops.HostOp):
            pieces[-1].append(step)
            continue
        if isinstance(step, ops.NeedExperts):
            pieces += [[ffn] for ffn in step.ffns]
        pieces.append([])
    return [ProgramOps(piece, decoding) for piece in pieces if piece]


def _signature(program: ProgramOps) -> tuple[object, ...]:
    """A key that is the same for layers that differ only in where their data lies."""
    parts: list[object] = [program.decoding]
    for op in program.ops:
        parts.append(type(op))
        for field in op:
            if isinstance(field, View) and field.space is not Space.WORK:
                field = field._replace(offset=field.offset % 16)
            parts.append(field)
    return tuple(parts)


def _launches(binder: Binder, program: Sequence[ops.Op], decoding: bool) -> Iterator[Launch]:
    if program and isinstance(program[0], ops.RoutedFfn) and not decoding:
        return prefill_matmul.ffn_batch(binder, program[0], ROUTES)
    return lower(binder, program, decoding=decoding)


def _variants(binder: Binder, program: Sequence[ops.Op], decoding: bool) -> tuple[Variant, ...]:
    return tuple(launch.variant for launch in _launches(binder, program, decoding))


def _split(binder: Binder, program: Sequence[ops.Op], decoding: bool) -> Iterator[Sequence[ops.Op]]:
    """Splits a program wherever that changes no binary, so fused operations stay together."""
    while program:
        ahead = program[:LONGEST_FUSION]
        uncut = _variants(binder, ahead, decoding)
        for count in range(1, len(ahead) + 1):
            before = _variants(binder, ahead[:count], decoding)
            after = _variants(binder, ahead[count:], decoding)
            if before + after == uncut:
                break
        yield program[:count]
        program = program[count:]

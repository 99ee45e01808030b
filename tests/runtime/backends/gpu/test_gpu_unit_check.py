"""Faults that a plain trial passes, and that the self-check must find."""

import pytest
from tiny_trials import experts

from dsv41_stream.errors import StreamError
from dsv41_stream.runtime.backends.gpu.backend import TritonBackend
from dsv41_stream.runtime.backends.gpu.lowering.arguments import Binder
from dsv41_stream.runtime.backends.gpu.selfcheck.unit_check import fault_of
from dsv41_stream.runtime.backends.gpu.selfcheck.unit_trials import unit_trial
from dsv41_stream.runtime.backends.gpu.workload import Unit
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import NOTHING, DType, Layout, Space, View

LOW_32_BITS = 0xFFFFFFFF


def norm():
    add = Layout(Space.WORK).add
    return ops.Norm(add(5, 64), add(5, 64), Layout(Space.DENSE).add(1, 64), 1e-6)


def write_cache():
    cache = Layout(Space.STATE).add(40, 32, DType.F16)
    return ops.WriteCache(cache, Layout(Space.WORK).add(5, 32), NOTHING, NOTHING, 0, 32, 1e-6)


def routed():
    return experts().ops[0]


def short_cache_offsets(monkeypatch):
    cache = Binder.cache

    def cut(self, view):
        return cache(self, view._replace(offset=view.offset & LOW_32_BITS))

    monkeypatch.setattr(Binder, "cache", cut)


def short_expert_offsets(monkeypatch):
    run_experts = TritonBackend.run_experts

    def cut(self, *arguments):
        self.slots.table &= LOW_32_BITS
        run_experts(self, *arguments)

    monkeypatch.setattr(TritonBackend, "run_experts", cut)


def stores_to_the_arena_are_lost(monkeypatch):
    launch = Binder.launch

    def losing(self, kernel, grid, warps, **values):
        if isinstance(out := values.get("out"), View) and out.space is Space.SLOTS:
            values["out"] = out._replace(space=Space.WORK, offset=self.reserved.scratch.offset)
        return launch(self, kernel, grid, warps, **values)

    monkeypatch.setattr(Binder, "launch", losing)


def one_row_rounds_otherwise(monkeypatch):
    launch = Binder.launch

    def rounding(self, kernel, grid, warps, **values):
        if grid == (1,):
            values["eps"] *= 2  # a few units in the last place of the result
        return launch(self, kernel, grid, warps, **values)

    monkeypatch.setattr(Binder, "launch", rounding)


def every_row_takes_the_first_context(monkeypatch):
    bind = TritonBackend.bind
    monkeypatch.setattr(
        TritonBackend, "bind", lambda self, segments: bind(self, list(segments)[:1])
    )


@pytest.mark.parametrize(
    ("plant", "op", "decoding", "words"),
    [
        (short_cache_offsets, write_cache, True, "outside every allocation"),
        (short_expert_offsets, routed, True, "outside every allocation"),
        pytest.param(
            short_expert_offsets, routed, False, "outside every allocation", marks=pytest.mark.slow
        ),
        (stores_to_the_arena_are_lost, norm, False, "a relative error"),
        (one_row_rounds_otherwise, norm, True, "other bits alone than in a batch"),
        (every_row_takes_the_first_context, write_cache, True, "beside another conversation"),
    ],
)
def test_the_check_finds_it(hip, found, findings, monkeypatch, plant, op, decoding, words):
    unit = Unit([op()], decoding, (), context_length=2048, slot_alignment=16)
    assert fault_of(unit, found.backend) is None
    plant(monkeypatch)
    assert unit_trial(unit).mismatch(found.backend) is None
    try:
        fault = fault_of(unit, found.backend)
    except StreamError:
        fault = findings.read_text()
        findings.write_text("")
    assert words in fault

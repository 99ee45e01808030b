"""Choosing the backend, and its self-check."""

import json
import os
import subprocess
import sys
from contextlib import closing
from multiprocessing.connection import Connection

import psutil
import pytest
from tiny_trials import Fatal, two_norms

from dsv41_stream import Engine
from dsv41_stream.errors import InputError
from dsv41_stream.runtime.backends.gpu import discovery, selfcheck
from dsv41_stream.runtime.backends.gpu.selfcheck import process
from dsv41_stream.runtime.backends.gpu.selfcheck.process import Failure
from dsv41_stream.runtime.backends.gpu.selfcheck.record import record_path
from dsv41_stream.runtime.backends.gpu.selfcheck.unit_trials import unit_trial
from dsv41_stream.runtime.backends.gpu.spec import backend_spec
from dsv41_stream.runtime.backends.gpu.workload import ProgramOps, Workload
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import DType, Space, View
from dsv41_stream.runtime.models.base import Sizes
from dsv41_stream.runtime.models.registry import open_model
from dsv41_stream.tools.cli import main

ROUTE_TYPES = DType.I32, DType.F32, DType.F32, DType.F32


def test_without_a_device_node_torch_is_not_imported():
    code = (
        "import sys; from dsv41_stream.runtime.backends.gpu import discovery, spec;"
        "discovery.DEVICE_NODES = ();"
        "assert spec.backend_spec(False) is None; assert not {'torch', 'triton'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_interpreter_is_used_only_when_asked_for(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert backend_spec(required=False) is None
    assert backend_spec(required=True).device == "Triton's interpreter"


def test_no_gpu_is_refused_with_a_remedy(monkeypatch, narrow_granite):
    monkeypatch.setattr(discovery, "DEVICE_NODES", ("/no/such/node",))
    with pytest.raises(InputError, match=r"needs a GPU.*cpu backend"):
        Engine.open(narrow_granite, backend="triton")


def test_a_gpu_that_torch_cannot_see_gives_a_note(monkeypatch, narrow_granite):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with Engine.open(narrow_granite) as engine:
        assert engine.plan.backend == "cpu"
        assert "sees no GPU" in engine.plan.notes[0]


def check_only(monkeypatch, kind, **changes):
    """The check then has one binary to compile."""
    whole = Workload.of

    def of(networks):
        load = whole(networks)
        op = next(op for s in load.programs for op in s.ops if isinstance(op, kind))
        return load._replace(programs=[ProgramOps([op._replace(**changes)], True)])

    monkeypatch.setattr(Workload, "of", of)


@pytest.fixture
def router_only(monkeypatch):
    check_only(monkeypatch, ops.Route)


@pytest.fixture
def children(monkeypatch, unmeasured):
    """Stands in for the child. `fault(binary)` gives a binary's Failure, if it has one."""

    units_of = {}  # lowering a whole model again for each try would take most of the time

    def first_failure(load, target, wanted):
        key = load.context_length, load.device_slots, target.intrinsics
        units_of[key] = units_of.get(key) or load.units(target)
        units = [units_of[key][index] for index in wanted]
        first_failure.asked.append([unit.name for unit in units])
        first_failure.load = load
        first_failure.units = units
        for passed, unit in enumerate(units):
            for variant in unit.variants:
                if failure := first_failure.fault(variant.form_on(target)):
                    return failure._replace(passed=passed)

    first_failure.asked = []
    first_failure.fault = lambda binary: None
    monkeypatch.setattr(process, "first_failure", first_failure)
    return first_failure


def failing(name, when=lambda binary: True, **how):
    failure = Failure(f"the kernel `{name}` failed its check", **how)
    return lambda binary: failure if binary.kernel.__name__ == name and when(binary) else None


def has_assembly(binary):
    return "v_dot4" in str(binary.constants)


def notes_of(path, context_length=64, **options):
    with Engine.open(path, context_length=context_length, **options) as engine:
        return engine.plan.backend, " ".join(engine.plan.notes)


def test_only_new_binaries_are_checked(children, narrow_granite):
    for length in (64, 64, 128):
        assert notes_of(narrow_granite, length)[0] == "triton"
    [first, later] = children.asked
    assert len(first) > 10
    assert later and all("attention" in name for name in later)


@pytest.mark.parametrize(
    ("name", "when"),
    [
        ("top_k", lambda binary: True),
        ("gemv", lambda binary: has_assembly(binary) and "routed" in binary.name),  # among others
        pytest.param(
            "scale_to_fp16", lambda binary: binary.aligned, marks=pytest.mark.slow
        ),  # no assembly
    ],
)
def test_only_the_bad_kernel_is_replaced_and_is_remembered(children, small, found, name, when):
    children.fault = failing(name, when)
    backend, notes = notes_of(small)
    assert backend == "triton" and f"a slower form that passed: `{name}" in notes
    target = selfcheck.remembered(found).target
    assert target.intrinsics
    for variant in children.load.variants(target):
        assert not children.fault(variant.form_on(target))
        assert (variant.form_on(target) != variant) == bool(children.fault(variant))

    children.asked.clear()
    assert notes_of(small) == (backend, notes) and not children.asked
    children.fault = lambda binary: None
    selfcheck.forget_verdicts(found)
    assert "slower" not in notes_of(small)[1]


def test_after_a_few_hangs_every_kernel_does_without_intrinsics(children, narrow_granite, found):
    hangs = []
    hanging = failing("gemv", has_assembly, hung=True)

    def fault(binary):
        hangs.append(hanging(binary))
        return hangs[-1]

    children.fault = fault
    backend, notes = notes_of(narrow_granite)
    assert backend == "triton" and "slower ones are in use" in notes
    assert not selfcheck.remembered(found).target.intrinsics
    assert sum(map(bool, hangs)) <= selfcheck.MOST_HANGS + 1


def test_a_failure_is_remembered_until_linux_changes(children, narrow_granite, monkeypatch):
    children.fault = failing("gemv")
    backend, notes = notes_of(narrow_granite)
    assert backend == "cpu" and "the kernel `gemv` failed" in notes
    children.asked.clear()
    with pytest.raises(discovery.Unusable, match="at an earlier start, the kernel `gemv`"):
        notes_of(narrow_granite, backend="triton")
    assert not children.asked
    children.fault = lambda binary: None
    monkeypatch.setattr("platform.release", lambda: "9.9")
    assert notes_of(narrow_granite)[0] == "triton"


def test_a_transient_failure_is_not_remembered(children, narrow_granite):
    children.fault = lambda binary: Failure("no space left", lasting=False)
    assert notes_of(narrow_granite)[0] == "cpu"
    children.fault = lambda binary: None
    backend, notes = notes_of(narrow_granite)
    assert backend == "triton" and "slower" not in notes and len(children.asked) == 2


def test_slots_on_the_device_are_checked_there_and_prove_nothing_of_host_memory(
    children, narrow_granite
):
    def trial_memory(slot_memory):
        children.asked.clear()
        assert notes_of(narrow_granite, slot_memory=slot_memory)[0] == "triton"
        assert children.asked
        return unit_trial(children.units[0]).slot_memory

    assert [trial_memory(option) for option in ("device", "host")] == ["device", "auto"]


def test_a_time_limit_that_is_no_number_is_refused(narrow_granite, monkeypatch):
    monkeypatch.setenv("DSV41_CHECK_SECONDS", "soon")
    with pytest.raises(InputError, match="DSV41_CHECK_SECONDS"):
        notes_of(narrow_granite)


@pytest.mark.slow
def test_a_miscompiled_selection_costs_only_its_speed(hip, small, found, monkeypatch):
    check_only(monkeypatch, ops.TopGroups)
    monkeypatch.setenv("EMULATOR_KERNELS", "miscompile:top_k")
    backend, notes = notes_of(small, 2048)
    assert backend == "triton" and "a slower form that passed: `top_k`" in notes
    record = selfcheck.read_record(found)
    [reason] = record.avoided.values()
    assert "should be exact differ" in reason and len(record.passed) == 1


@pytest.mark.slow
def test_a_crash_of_the_compiler_is_traced_to_its_kernel(found):
    route = ops.Route(*(View(Space.WORK, dtype, 0, 1, 8, 32) for dtype in ROUTE_TYPES), Fatal())
    load = Workload([ProgramOps(two_norms().ops, True), ProgramOps([route], True)], 1024, 0, 64, 16)
    failure = process.first_failure(load, found.target, [0, 1])
    assert failure.reason.startswith("the kernel `route` ended its process")
    assert failure.lasting and failure.passed == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("skip", "the kernel `route` failed its check: a relative error"),
        ("abort", "the kernel `route` ended its process (Aborted"),
        ("hang", "the kernel `route` did not finish in"),
    ],
)
def test_a_faulty_gpu_becomes_a_message_and_the_cpu(
    hip, router_only, narrow_granite, monkeypatch, capsys, fault, words
):
    monkeypatch.setenv("EMULATOR_KERNELS", f"{fault}:route")
    if fault == "hang":  # a short limit for the kernel alone, or a busy machine would fail earlier
        recv = Connection.recv
        poll = Connection.poll

        def receive(self):
            self.last = recv(self)
            return self.last

        def wait(self, seconds):
            return poll(self, 2 if "`route`" in str(getattr(self, "last", "")) else seconds)

        monkeypatch.setattr(Connection, "recv", receive)
        monkeypatch.setattr(Connection, "poll", wait)
    others = set(psutil.Process().children())
    assert main(["run", str(narrow_granite), "-p", "Hi", "-n", "2", "--context-length", "64"]) == 0
    said = capsys.readouterr().err
    assert f"Running on the CPU. On Emulator, {words}" in said
    assert "Device: CPU. Backend: cpu." in said
    assert set(psutil.Process().children()) <= others


@pytest.mark.parametrize("version", [1, 2, 3])
def test_stored_records_open_unless_they_are_damaged(found, request, version):
    sample = (request.path.parents[3] / "samples" / f"gpu-check-v{version}.json").read_text()
    path = record_path(found)
    os.makedirs(path.parent)
    path.write_text(sample)
    record = selfcheck.read_record(found)
    assert selfcheck.remembered(found).target.tiles.gemv_depth == 8
    assert (len(record.passed), len(record.failed)) == ((0, 0) if version == 1 else (2, 1))
    assert len(selfcheck.remembered(found).target.avoided) == (version == 3)
    stored = json.loads(sample)
    odd_tiles = stored["tiles"] | {"keys": 48}
    for damaged in ([], stored | {"version": 4}, stored | {"tiles": odd_tiles}):
        for text in (json.dumps(damaged), sample[:-9]):
            path.write_text(text)
            assert selfcheck.read_record(found) == selfcheck.Record(found.target.tiles)


@pytest.mark.parametrize("context_length", [1, 2048])
def test_the_trials_launch_a_models_own_binaries(found, small, context_length):
    with closing(open_model(small)) as model:
        load = Workload.of(model.networks(Sizes("q8_0", context_length, 8)))
    launched = set()
    for unit in load.units(found.target):
        tried = load._replace(programs=[(unit_trial(unit).ops, unit.decoding)])
        launched.update(tried.variants(found.target))
    assert launched == set(load.variants(found.target))

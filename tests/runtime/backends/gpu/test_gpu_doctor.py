"""`doctor` on the stand-in HIP library. Kernels are launched and compute nothing."""

import json

import pytest

from dsv41_stream.runtime.backends.gpu import selfcheck
from dsv41_stream.runtime.backends.gpu.profiling import timing
from dsv41_stream.runtime.backends.gpu.selfcheck import process
from dsv41_stream.runtime.backends.gpu.selfcheck.process import Failure
from dsv41_stream.runtime.backends.gpu.workload import ProgramOps
from dsv41_stream.runtime.graph import ops
from dsv41_stream.tools.cli import main
from dsv41_stream.tools.doctor import gpu as doctor_gpu

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("hip")]


@pytest.fixture(autouse=True)
def only_the_experts(monkeypatch):
    whole = doctor_gpu.workload()

    def workload(decoding=(True, False), rows=None):
        routed = {s.decoding: s.ops for s in whole.programs if type(s.ops[0]) is ops.RoutedFfn}
        return whole._replace(programs=[ProgramOps(routed[phase], phase) for phase in decoding])

    monkeypatch.setattr(doctor_gpu, "workload", workload)
    monkeypatch.setattr(timing.open_bench.__wrapped__, "__defaults__", (1 << 20,))
    monkeypatch.setenv("EMULATOR_KERNELS", "skip")


def test_it_times_kernels_tries_the_arena_and_remembers_tiles(found, small, monkeypatch, capsys):
    monkeypatch.setattr(process, "first_failure", lambda *_: None)
    monkeypatch.setattr(timing, "CHOICES", {"gemv_depth": (2, 4)})
    monkeypatch.setattr(timing, "WORTHWHILE", 1e9)  # so the other tile always wins
    assert main(["doctor", str(small), "--tune", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["gpu"]["tiles"]["gemv_depth"] == 2
    assert selfcheck.remembered(found).target.tiles.gemv_depth == 2
    assert all(time > 0 for time in report["gpu"]["microseconds"].values())
    matmuls = [kernel for kernel in report["kernels"] if "gem" in kernel["name"]]
    assert {kernel["phase"] for kernel in matmuls} == {"decode", "prompt"}
    for kernel in matmuls:  # the emulator's memory reads 1 GB/s
        assert kernel["bandwidth_share"] == pytest.approx(kernel["gb_s"], abs=0.06)
    assert (report["arena"]["slots"], report["arena"]["memory"]) == (96, "host")
    assert all(kernel["modelled_microseconds"] > 1.75 for kernel in report["kernels"])
    for kernel in matmuls:  # nothing reads its weights faster than the model's memory allows
        weight_bytes = kernel["gb_s"] * kernel["microseconds"] * 1e3
        assert kernel["modelled_microseconds"] > 0.9 * weight_bytes / 220e3
    text = "\n".join(doctor_gpu.describe(report))
    assert "of limit" in text and "launch in graph" in text and "GPU arena: " in text
    assert "time, us   modelled" in text and text.count("ms in the model of a Strix Halo") == 2


def test_it_times_and_models_the_form_that_passed(monkeypatch, capsys):
    def first_failure(load, target, wanted):
        for passed, index in enumerate(wanted):
            forms = [variant.form_on(target) for variant in load.units(target)[index].variants]
            if any("IQ2_XXS" in form.name and "v_dot4" in str(form.constants) for form in forms):
                return Failure("a dot product is wrong", passed=passed)

    monkeypatch.setattr(process, "first_failure", first_failure)
    monkeypatch.setattr(doctor_gpu, "_try_arena", lambda *_: {})
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    [name] = report["gpu"]["simplified"]
    [kernel] = [kernel for kernel in report["kernels"] if kernel["name"] == name]
    assert kernel["microseconds"] and kernel["modelled_microseconds"]
    text = "\n".join(doctor_gpu.describe(report))
    assert f"in a simpler form: {name}\n  a dot product is wrong" in text


def test_after_a_failed_check_it_launches_nothing(hip, monkeypatch, capsys):
    monkeypatch.setattr(process, "first_failure", lambda *_: Failure("`gemv` hung"))
    with hip.recording() as launches:
        assert main(["doctor"]) == 0
    assert "GPU kernels: On Emulator, `gemv` hung" in capsys.readouterr().out
    assert not launches

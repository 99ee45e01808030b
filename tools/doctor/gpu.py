"""The GPU's part of `doctor`: check and time the kernels, or compile them for a named target."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

from dsv41_stream import EngineConfig, InputError, StreamError
from dsv41_stream.common.sizes import format_size
from dsv41_stream.memory import host
from dsv41_stream.memory.plan import make_plan
from dsv41_stream.runtime.backends import choose_backend
from dsv41_stream.runtime.backends.gpu import discovery
from dsv41_stream.runtime.backends.gpu.discovery import Found
from dsv41_stream.runtime.backends.gpu.targets import Target
from dsv41_stream.runtime.models.base import MAX_TILE
from dsv41_stream.runtime.models.registry import open_model
from dsv41_stream.tools.common.console import Progress, notice
from dsv41_stream.tools.synth.published_geometry import published_model, workload

if TYPE_CHECKING:
    from dsv41_stream.runtime.backends.gpu.workload import Workload

Report = dict[str, Any]


def _inspected(target: Target, load: Workload) -> list[Report]:
    from dsv41_stream.runtime.backends.gpu.device.driver import COMPILERS
    from dsv41_stream.runtime.backends.gpu.profiling.inspection import inspect

    variants = load.variants(target)
    kernels = []
    threads = min(len(os.sched_getaffinity(0)), COMPILERS)
    with Progress("Compiling", "kernels") as progress, ThreadPoolExecutor(threads) as pool:
        for kernel in pool.map(partial(inspect, target), variants):
            kernels.append(kernel)
            progress(len(kernels), len(variants))
    return kernels


def compiled_report(name: str) -> Report:
    target = Target.named(name)
    discovery.require_triton()
    os.environ.pop("TRITON_INTERPRET", None)  # the interpreter cannot compile
    import triton

    try:
        kernels = _inspected(target, workload(everything=True))
    except (RuntimeError, triton.TritonError) as error:
        raise StreamError(
            f"Triton {triton.__version__} could not compile for {target.arch} "
            f"({str(error).strip()[:200]}). Check the name, or try gfx1151 or sm_90."
        ) from error
    return {"target": target.arch, "triton": triton.__version__, "kernels": kernels}


def _timed_workload(decoding: bool) -> Workload:
    """One decoded token, or one tile of a prompt."""
    return workload(decoding=[decoding], rows=1 if decoding else MAX_TILE)


def _tuned(found: Found) -> Found:
    from dsv41_stream.runtime.backends.gpu.profiling import timing

    notice("Timing other tiles. Each is compiled first, so this takes several minutes.")
    with (
        timing.open_bench(found, _timed_workload(True)) as decode,
        timing.open_bench(found, _timed_workload(False)) as prompt,
    ):

        def cost(target: Target) -> float:
            """The two phases' times multiplied, so that 1% counts the same in either."""
            return timing.total(decode.timings(target)) * timing.total(prompt.timings(target))

        return found._replace(target=timing.fastest(found.target, cost))


def _time_kernels(found: Found, decoding: bool, report: Report) -> None:
    from dsv41_stream.runtime.backends.gpu.profiling import timing
    from dsv41_stream.runtime.backends.gpu.profiling.modelled_times import modelled_seconds

    load = _timed_workload(decoding)
    modelled = modelled_seconds(found.target, load, timing.POSITION)
    kernels = _inspected(found.target, load)
    with timing.open_bench(found, load) as bench:
        limit = bench.read_speed()
        timings = bench.timings(found.target)
        latencies = bench.latencies()
    for kernel, (variant, taken) in zip(kernels, timings.items(), strict=True):
        kernel["phase"] = "decode" if decoding else "prompt"
        kernel["uses"] = taken.uses
        kernel["microseconds"] = round(taken.seconds * 1e6, 1)
        if variant in modelled:
            kernel["modelled_microseconds"] = round(modelled[variant] * 1e6, 1)
        if taken.weight_bytes:
            kernel["gb_s"] = round(taken.weight_bytes / taken.seconds / 1e9, 1)
            kernel["bandwidth_share"] = round(taken.weight_bytes / taken.seconds / limit, 2)
    report["kernels"] += kernels
    report["gpu"]["read_gb_s"] = round(limit / 1e9, 1)
    report["gpu"]["microseconds"] = {
        name: seconds and round(seconds * 1e6, 1) for name, seconds in latencies.items()
    }


def _try_arena(found: Found, model_path: Path | None, budget: str | None) -> Report:
    """Allocates, pins and maps the slots that the model would get, with no fallback."""
    from dsv41_stream.runtime.backends.gpu.device.slots import PROBE_BYTES, Arena

    with closing(open_model(model_path)) if model_path else published_model() as model:
        spec = choose_backend("triton", 1)
        plan = make_plan(model, EngineConfig(mem_budget=budget), spec, host.probe(gpu=True))
    size = plan.parts["slots"]
    notice(f"Trying an arena of {format_size(size)}.")
    with ExitStack() as stack:
        device = stack.enter_context(closing(found.open(found.target)))
        baseline = device.allocate(min(size, PROBE_BYTES))
        stack.callback(baseline.free)
        began = perf_counter()
        arena = Arena(device, size, plan.slot_memory, baseline)
        stack.callback(arena.buffer.free)
        device.wait()
        return {
            "bytes": size,
            "slots": plan.slots,
            "memory": plan.slot_memory,
            "seconds": round(perf_counter() - began, 1),
            "read_gb_s": round(device.read_speed(arena.buffer.address, baseline.size) / 1e9, 1),
            "evicted_ms": host.evicted_ms(),
            "notes": arena.notes,
        }


def stages(model: Path | None, budget: str | None, tune: bool = False) -> Iterator[Report]:
    """The report so far, after each step. The kernels are those of the published geometry."""
    if tune and discovery.interpreting():
        raise InputError("--tune times a real GPU. Unset TRITON_INTERPRET.")
    try:
        found = discovery.find()
    except InputError as error:
        if tune:
            raise
        problem = {"name": None, "problem": str(error)}
        yield {"gpu": problem if discovery.has_device_node() else None, "kernels": []}
        return
    import torch
    import triton

    from dsv41_stream.runtime.backends.gpu import selfcheck
    from dsv41_stream.runtime.backends.gpu.selfcheck.record import read_record

    gpu: Report = {"name": found.name, "arch": found.target.arch}
    gpu |= {"torch": torch.__version__, "triton": triton.__version__}
    report: Report = {"gpu": gpu, "kernels": []}
    if discovery.interpreting():
        gpu["problem"] = "the interpreter has no binaries to check."
    yield report
    if discovery.interpreting():
        return
    try:
        selfcheck.forget_verdicts(found)
        found = selfcheck.check(selfcheck.remembered(found), workload(), notice)
        if tune:
            found = selfcheck.check(_tuned(found), workload(), notice)
        gpu["intrinsics"] = found.target.intrinsics
        gpu["tiles"] = found.target.tiles._asdict()
        gpu["simplified"] = selfcheck.simplified(found.target, workload())
        record = read_record(found)
        gpu["failures"] = list(dict.fromkeys([*record.failed.values(), *record.avoided.values()]))
        for decoding in (True, False):
            yield report
            _time_kernels(found, decoding, report)
    except StreamError as error:
        gpu["problem"] = str(error)
        yield report
        return  # a GPU that faults must not run in this process
    yield report
    try:
        report["arena"] = _try_arena(found, model, budget)
    except StreamError as error:
        report["arena"] = {"notes": [str(error)]}
    yield report


_COLUMNS = {
    "vgprs": "registers",
    "spills": "spills",
    "lds": "LDS",
    "per_weight": "per weight",
    "per_further_row": "next row",
    "per_weight_limit": "its limit",
    "microseconds": "time, us",
    "modelled_microseconds": "modelled",
    "gb_s": "GB/s",
    "bandwidth_share": "of limit",
}


def _describe_device(gpu: Report) -> Iterator[str]:
    if gpu["name"]:
        yield "GPU: {name} ({arch}), torch {torch}, Triton {triton}".format_map(gpu)
    yield f"GPU kernels: {gpu.get('problem', 'all agree with the reference')}"
    if "tiles" in gpu:
        yield f"GPU intrinsics: {'on' if gpu['intrinsics'] else 'off'}"
        if gpu.get("simplified"):
            yield f"GPU kernels in a simpler form: {', '.join(gpu['simplified'])}"
        yield from (f"  {failure}" for failure in gpu["failures"])
        yield "GPU tiles: " + " ".join(f"{name}={n}" for name, n in gpu["tiles"].items())
    if "read_gb_s" in gpu:
        times = (f"{name.replace('_', ' ')} {us}" for name, us in gpu["microseconds"].items())
        yield f"GPU times, us: {', '.join(times)}"
        yield f"GPU memory: reads {gpu['read_gb_s']} GB/s, the limit for the kernels below"


def _describe_totals(kernels: list[Report]) -> Iterator[str]:
    """How far the model of a Strix Halo is from this GPU, over all the launches of a pass."""
    for phase, what in (("decode", "a decoded token"), ("prompt", f"{MAX_TILE} prompt tokens")):
        if timed := [
            k for k in kernels if k.get("phase") == phase and "modelled_microseconds" in k
        ]:
            measured, modelled = (
                sum(kernel[key] * kernel["uses"] for kernel in timed) / 1e3
                for key in ("microseconds", "modelled_microseconds")
            )
            yield (
                f"GPU kernels of {what}: {measured:.1f} ms measured, {modelled:.1f} ms in the "
                "model of a Strix Halo"
            )


def describe(report: Report) -> Iterator[str]:
    kernels = report["kernels"]
    if "target" in report:
        yield f"{len(kernels)} kernels for {report['target']}, from Triton {report['triton']}"
    elif report["gpu"]:
        yield from _describe_device(report["gpu"])
    else:
        yield "GPU: none found"
    if kernels:
        shown = {key: title for key, title in _COLUMNS.items() if any(key in k for k in kernels)}
        width = max(len(kernel["name"]) for kernel in kernels)
        for row in ({"name": "kernel"} | shown, *kernels):
            cells = "".join(f"{row.get(key, ''):>11}" for key in shown)
            yield f"  {row['name']:<{width}}{cells}".rstrip()
    yield from _describe_totals(kernels)
    arena = report.get("arena", {})
    if "bytes" in arena:
        yield (
            f"GPU arena: {format_size(arena['bytes'])} of {arena['memory']} memory, ready in "
            f"{arena['seconds']} s, read at {arena['read_gb_s']} GB/s"
        )
    yield from (f"GPU arena: {note}" for note in arena.get("notes", ()))


if __name__ == "__main__":  # the child of `doctor --report`
    for so_far in stages(Path(sys.argv[1]) if sys.argv[1] else None, sys.argv[2] or None):
        print(json.dumps(so_far), flush=True)

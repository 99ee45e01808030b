"""The GPU's part of `doctor`: check and time the kernels, or compile them for a named target."""

from __future__ import annotations

import argparse
import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dsv41_stream.errors import InputError, StreamError
from dsv41_stream.runtime import ops
from dsv41_stream.runtime.backends.gpu import discovery
from dsv41_stream.runtime.backends.gpu.targets import Target
from dsv41_stream.runtime.models.registry import open_model
from dsv41_stream.runtime.network import KV_FORMATS, MAX_TILE, Network, Sizes, Wave
from dsv41_stream.runtime.views import WEIGHT_DTYPES, DType, Space, View, row_bytes

from .gguf_writer import Entry, write_gguf
from .options import Progress, notice
from .synth import PROFILES, ds4, vocabulary

if TYPE_CHECKING:
    from dsv41_stream.runtime.backends.gpu.timing import Workload

VOCABULARY, CONTEXT = 129280, 131072
Stretches = list[tuple[Sequence[ops.Op], bool]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--target",
        help="only compile the GPU kernels, for gfx1151, sm_90 or the like; needs no GPU",
    )
    group.add_argument(
        "--tune", action="store_true", help="time other GPU tiles, and remember the best"
    )


def published_networks() -> list[Network]:
    """The published file's forward pass in each cache format, from a file that is all holes."""
    toy, profile = vocabulary.toy_vocabulary(), PROFILES["full"]
    more = range(len(toy.tokens), VOCABULARY)
    vocab = replace(
        toy,
        tokens=[*toy.tokens, *map(str, more)],
        types=toy.types + [1] * len(more),
        engram_map=toy.engram_map + [0] * len(more),
    )
    entries = [Entry(t.name, t.shape, t.type, ()) for t in ds4.tensors(profile, VOCABULARY)]
    try:
        with tempfile.NamedTemporaryFile() as file:
            with open(file.name, "wb") as out:
                write_gguf(out, ds4.metadata(profile, "full", vocab), entries)
            with closing(open_model(Path(file.name))) as model:
                return [model.network(Sizes(kv, CONTEXT, MAX_TILE)) for kv in KV_FORMATS]
    except OSError as error:
        raise StreamError(
            f"{tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a folder that takes large "
            "sparse files."
        ) from error


def stretches(network: Network, *, decoding: bool) -> Stretches:
    """One decoded token, or one tile of a prompt."""
    size = 1 if decoding else MAX_TILE
    wave = Wave(size, (0,) * (len(network.tails()) + 1), size - 1)
    cut: list[list[ops.Op]] = [[]]
    for item in network.forward(wave):
        if not isinstance(item, ops.Handoff):
            cut[-1].append(_at_start(item))
        else:
            cut += [[item.ffn], []] if isinstance(item, ops.NeedExperts) else [[]]
    return [(stretch, decoding) for stretch in cut if stretch]


def _at_start(op: Any) -> Any:
    dense = (isinstance(field, View) and field.space is Space.DENSE for field in op)
    return op._make(
        f._replace(offset=0) if moved else f for f, moved in zip(op, dense, strict=True)
    )


def _retyped(view: View, kind: DType) -> View:
    return view._replace(dtype=kind, stride=row_bytes(kind, view.cols))


def workload(*, decoding: Sequence[bool] = (True, False), everything: bool = False) -> Workload:
    """The published file as it usually runs, or also in every cache format and weight type."""
    from dsv41_stream.runtime.backends.gpu.timing import Workload

    networks = published_networks()[: None if everything else 1]
    found = [s for net in networks for phase in decoding for s in stretches(net, decoding=phase)]
    if everything:
        routed = {phase: s[0] for s, phase in found if isinstance(s[0], ops.RoutedFfn)}
        shared = {phase: s[0] for s, phase in found if isinstance(s[0], ops.Ffn)}
        for kind, phase in ((kind, phase) for kind in WEIGHT_DTYPES for phase in decoding):
            ffn, dense = routed[phase], shared[phase]
            gate, up, down = (_retyped(view, kind) for view in (ffn.gate, ffn.up, ffn.down))
            square = _retyped(dense.gate, kind)._replace(rows=dense.out.cols)
            found.append(([ffn._replace(gate=gate, up=up, down=down)], phase))
            found.append(([ops.Matmul(dense.out, dense.x, square)], phase))
        found.append(([ops.Sinkhorn(networks[0].logits.columns(0, 16), 4, 20, 1e-6)], True))
        found.append(([ops.Accumulate(shared[True].out, shared[True].x)], True))
    return Workload(found, networks[0].work.size, networks[0].state.size)


def _inspected(target: Target, load: Workload) -> list[dict[str, Any]]:
    from dsv41_stream.runtime.backends.gpu.inspection import inspect

    variants, kernels = load.variants(target), []
    threads = min(len(os.sched_getaffinity(0)), 8)
    with Progress("Compiling", "kernels") as progress, ThreadPoolExecutor(threads) as pool:
        for kernel in pool.map(partial(inspect, target), variants):
            kernels.append(kernel)
            progress(len(kernels), len(variants))
    return kernels


def _compiled_report(name: str) -> dict[str, Any]:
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


def _tuned(found: discovery.Found) -> discovery.Found:
    from dsv41_stream.runtime.backends.gpu import timing

    notice("Timing other tiles. Each is compiled first, so this takes several minutes.")
    with (
        timing.rigged(found, workload(decoding=[True])) as decode,
        timing.rigged(found, workload(decoding=[False])) as prompt,
    ):

        def cost(target: Target) -> float:
            """A product, so that a per cent counts the same in either phase."""
            return timing.total(decode.timings(target)) * timing.total(prompt.timings(target))

        return found._replace(target=timing.fastest(found.target, cost))


def _device_report(found: discovery.Found, tune: bool) -> dict[str, Any]:
    import torch
    import triton

    from dsv41_stream.runtime.backends.gpu import selfcheck, timing

    gpu: dict[str, Any] = {"name": found.name, "arch": found.target.arch}
    gpu |= {"torch": torch.__version__, "triton": triton.__version__}
    notice(f"Checking each kernel on {found.name}. The first time takes a few minutes.")
    tiles = (selfcheck.remembered(found) or found).target.tiles
    try:
        found = selfcheck.check(found._replace(target=found.target._replace(tiles=tiles)))
    except discovery.Unusable as error:
        return {"gpu": gpu | {"problem": str(error)}, "kernels": []}
    if discovery.interpreting():
        return {"gpu": gpu, "kernels": []}
    found = selfcheck.check(_tuned(found)) if tune else found
    target, load = found.target, workload()
    kernels = _inspected(target, load)
    with timing.rigged(found, load) as rig:
        gpu["read_gb_s"] = round(rig.read_speed() / 1e9, 1)
        for kernel, taken in zip(kernels, rig.timings(target).values(), strict=True):
            kernel["microseconds"] = round(taken.seconds * 1e6, 1)
            if taken.weight_bytes:
                kernel["gb_s"] = round(taken.weight_bytes / taken.seconds / 1e9, 1)
    gpu |= {"intrinsics": target.intrinsics, "tiles": target.tiles._asdict()}
    return {"gpu": gpu, "kernels": kernels}


def report(args: argparse.Namespace) -> dict[str, Any]:
    if args.target is not None:
        return _compiled_report(args.target)
    if args.tune and discovery.interpreting():
        raise InputError("--tune times a real GPU. Unset TRITON_INTERPRET.")
    try:
        found = discovery.find()
    except InputError as error:
        if args.tune:
            raise
        problem = {"name": None, "problem": str(error)}
        return {"gpu": problem if discovery.has_device_node() else None, "kernels": []}
    return _device_report(found, args.tune)


_COLUMNS = {
    "vgprs": "registers",
    "spills": "spills",
    "lds": "LDS",
    "per_weight": "per weight",
    "per_weight_limit": "its limit",
    "microseconds": "time, us",
    "gb_s": "GB/s",
}


def describe(report: dict[str, Any]) -> Iterator[str]:
    gpu, kernels = report.get("gpu"), report["kernels"]
    if "target" in report:
        yield f"{len(kernels)} kernels for {report['target']}, from Triton {report['triton']}"
    elif not gpu:
        yield "GPU: none found"
    else:
        if gpu["name"]:
            yield "GPU: {name} ({arch}), torch {torch}, Triton {triton}".format_map(gpu)
        yield f"GPU kernels: {gpu.get('problem', 'all agree with the reference')}"
        if "tiles" in gpu:
            yield f"GPU memory: reads {gpu['read_gb_s']} GB/s, the limit for the kernels below"
            yield f"GPU intrinsics: {'on' if gpu['intrinsics'] else 'off, after a failed check'}"
            yield "GPU tiles: " + " ".join(f"{name}={n}" for name, n in gpu["tiles"].items())
    if kernels:
        shown = {key: title for key, title in _COLUMNS.items() if any(key in k for k in kernels)}
        width = max(len(kernel["name"]) for kernel in kernels)
        for row in ({"name": "kernel"} | shown, *kernels):
            cells = "".join(f"{row.get(key, ''):>11}" for key in shown)
            yield f"  {row['name']:<{width}}{cells}".rstrip()

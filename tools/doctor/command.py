"""`dsv41-stream doctor`: checks the host, the disk and the kernels, and says what to change."""

import argparse
import json
import os
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from time import monotonic
from typing import Any

from dsv41_stream import InputError
from dsv41_stream.common.outputs import check_output
from dsv41_stream.common.published import locate
from dsv41_stream.common.sizes import format_size, parse_size
from dsv41_stream.expert_store.files import ModelFile
from dsv41_stream.memory import host
from dsv41_stream.runtime.backends.cpu import vector_path
from dsv41_stream.runtime.backends.gpu.discovery import has_device_node
from dsv41_stream.runtime.models.base import Model
from dsv41_stream.runtime.models.registry import open_model
from dsv41_stream.runtime.weights.store import streamed_tables
from dsv41_stream.tools.common import drive
from dsv41_stream.tools.common.console import Progress, notice
from dsv41_stream.tools.common.flags import add_model
from dsv41_stream.tools.demo import demo_path
from dsv41_stream.tools.plan import describe_limits
from dsv41_stream.tools.published import pulled_model

from . import bug_report, gpu, system

SLOW_EXPERT_READS = 2 << 30  # bytes a second; any NVMe drive on four PCIe 3 lanes is faster
SLOW_ROW_READS = 5000  # a second: the 48 Engram rows of a token then take 10 ms
ADVISED_MEMORY = 96 << 30
_DIRECT_READS = {
    "refused": (
        "This file system refuses direct reads, so the slower mmap reader is used.",
        "Move the model to ext4 or XFS.",
    ),
    "buffered": (
        "Direct reads pass through the page cache, as on compressed btrfs or fscrypt.",
        "Copy the model to a folder with neither (`chattr +m` on btrfs), or use --io mmap.",
    ),
    "unknown": (
        "Direct reads cannot be tested: the file stays in the page cache, or Linux hides that.",
        "Keep the model on a drive and not on tmpfs, and run this as the file's owner.",
    ),
}
Report = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(
        parser,
        "the model whose drive is measured (default: $DSV41_MODEL, then the model that "
        "`pull` fetched, then the demo if it is there)",
    )
    parser.add_argument("--sha256", metavar="HEX", help="verify that the file has this digest")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--mem-budget",
        metavar="SIZE",
        help="test allocating the GPU's expert cache for this budget",
    )
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--target",
        help="only compile the GPU kernels, for gfx1151, sm_90 or the like; needs no GPU",
    )
    group.add_argument(
        "--tune", action="store_true", help="time other GPU tile sizes, and remember the fastest"
    )
    group.add_argument(
        "--report",
        metavar="FILE",
        help="also run a short benchmark and `verify`, and write it all to a file that names no "
        "user or path",
    )
    parser.add_argument(
        "--answers", metavar="FOLDER", help="reference answers for --report, as in `verify`"
    )
    parser.add_argument(
        "--force", action="store_true", help="replace FILE even if it is another kind of file"
    )


def run(args: argparse.Namespace) -> None:
    named = args.model if args.model is not None else os.environ.get("DSV41_MODEL") or None
    model = pulled_model() if named is None else locate(named)
    if args.mem_budget is not None:
        parse_size(args.mem_budget, host.probe(gpu=False).total)  # refuse it before the long part
    if args.target is not None:
        report = gpu.compiled_report(args.target)
    elif args.report is not None:
        report = _write_report(args, model)
    else:
        report = _examine(args, model)
        report |= list(gpu.stages(model, args.mem_budget, args.tune))[-1]
    if args.json:
        print(json.dumps(report))
        return
    if args.target is None:
        print(*_describe(report), sep="\n")
    print(*gpu.describe(report), sep="\n")
    if verified := report.get("verify"):
        print(f"{'verify':<18}{verified.get('explanation') or verified['problem']}")
    for finding in report.get("findings", ()):
        print(f"\n{finding['problem']}\n  Fix: {finding['fix']}")


def _write_report(args: argparse.Namespace, model: Path | None) -> Report:
    deadline = monotonic() + bug_report.SECONDS
    path = Path(os.path.expanduser(args.report))
    if args.sha256 is not None:
        raise InputError("--sha256 can take longer than a report may. Run the two separately.")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"The report cannot be written to {path}. Name a file in your own folder.")
    if path.suffix.lower() == ".gguf":
        raise InputError(f"--report would overwrite {path}. Give it a name such as report.json.")
    check_output(path, bug_report.REPORT, force=args.force, inputs=[model] if model else [])
    report = _examine(args, model)
    notice("Checking and timing the GPU, if there is one. The report takes up to ten minutes.")
    report |= bug_report.gpu_part(model, args.mem_budget, deadline)
    options = {"--mem-budget": args.mem_budget, "--config": args.config}
    flags = [f"{flag}={value}" for flag, value in options.items() if value]
    report["bench"] = bug_report.bench_part(model, flags, deadline)
    report["verify"] = bug_report.verify_part(model, flags, args.answers)
    bug_report.write(path, report, model, args.force)
    return report


def _examine(args: argparse.Namespace, named: Path | None) -> Report:
    path = named or (demo_path() if demo_path().is_file() else None)
    report: Report = {"findings": []}
    if args.sha256 is not None:
        report["sha256"] = _check_sha256(path, args.sha256)
    _examine_host(report)
    report["drive"] = None
    if path:
        model = open_model(path)
        with closing(model.files):
            _examine_drive(report, model)
    return report


def _add_finding(report: Report, problem: str, fix: str) -> None:
    report["findings"].append({"problem": problem, "fix": fix})


def _check_sha256(path: Path | None, typed: str) -> str:
    wanted = re.fullmatch(r"(?:sha256:)?\s*([0-9a-f]{64})(?:\s.*)?", typed.strip().lower())
    if not wanted:
        raise InputError("--sha256 takes 64 hexadecimal digits. Copy them from the model's page.")
    if not path:
        raise InputError("There is no model to verify. Name its file, or set DSV41_MODEL.")
    with closing(ModelFile(path)) as file, Progress("Verifying") as progress:
        found = drive.sha256(file, progress)
    if found != wanted[1]:
        raise InputError(f"{path} has the sha256 {found}, not {wanted[1]}. Download it again.")
    return found


def _examine_host(report: Report) -> None:
    machine = host.probe(gpu=has_device_node())
    report |= {
        "memory_bytes": machine.total,
        "limits": list(map(vars, machine.limits)),
        "binding": machine.binding.name,
    }
    for limit in machine.limits:
        if limit.bytes < ADVISED_MEMORY:
            _add_finding(
                report,
                f"The {limit.name} leaves {format_size(limit.bytes)}. A large model reads more "
                f"experts from disk the further that is below {format_size(ADVISED_MEMORY)}.",
                limit.remedy,
            )
    report["system"] = system.facts()
    for problem, fix in system.findings(report["system"], machine.total):
        _add_finding(report, problem, fix)
    huge_pages = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if huge_pages.exists() and "[never]" in huge_pages.read_text():
        _add_finding(
            report,
            "Huge pages are off, which slows the expert cache and the kernels that read it.",
            f"As root: echo madvise > {huge_pages}",
        )
    report["cpu_kernels"] = vector_path()


def _examine_drive(report: Report, model: Model) -> None:
    tensor = model.experts.layers[0][0]
    direct = drive.direct_reads(tensor.part(0, min(tensor.size, 4 << 20)))
    table = (*streamed_tables(model), model.embedding)[0]
    experts = drive.expert_speed(model.experts)
    rows = drive.row_speed(table)
    report["drive"] = {
        "model": str(model.files.path),
        "direct_reads": direct,
        "expert_bytes_per_second": experts,
        "rows_per_second": rows,
    }
    if direct != "direct":
        _add_finding(report, *_DIRECT_READS[direct])
    if any(os.fstat(file.fd).st_blocks * 512 < file.size // 2 for file in model.files.files):
        _add_finding(
            report,
            "Most of the file is holes, which read as zeros without the drive's help.",
            "Unless it comes from `synth`, finish its download and verify it with --sha256.",
        )
    elif experts < SLOW_EXPERT_READS or rows < SLOW_ROW_READS:
        _add_finding(
            report,
            "The drive is slow or busy, and every expert or row that is not cached waits for it.",
            "Keep the model on an internal NVMe drive, and stop other programs that use it.",
        )


def _describe(report: Report) -> Iterator[str]:
    yield from system.describe(report["system"])
    yield f"{'memory':<18}{format_size(report['memory_bytes']):>10}"
    yield from describe_limits([host.Limit(**limit) for limit in report["limits"]])
    yield f"{'cpu kernels':<18}{report['cpu_kernels']:>10}"
    if "sha256" in report:
        yield f"{'sha256':<18}{'matches':>10}"
    if not (measured := report["drive"]):
        yield f"{'drive':<18}not measured: name a model"
        return
    yield f"{'model':<18}{measured['model']}"
    yield f"{'direct reads':<18}{measured['direct_reads']:>10}"
    yield f"{'expert reads':<18}{format_size(measured['expert_bytes_per_second']):>10} a second"
    yield f"{'row reads':<18}{measured['rows_per_second']:>10,.0f} a second"

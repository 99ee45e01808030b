"""Peak memory against the plan and the budget, over budgets, contexts, cache formats and readers.

    python benchmarks/memory_grid.py demo.gguf --budgets 600M 900M 2G --lengths 512 2048

Each case is a process of its own that fills everything its plan allows. Exits 1 if a peak passes
its budget, or is further from the plan than 5% and 64 MiB.
"""

import argparse
import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from dsv41_stream import Engine
from dsv41_stream.expert_store.files import Extent, ModelFile
from dsv41_stream.tools.common.drive import cached_bytes

MIB = 1 << 20
FORMATS, READERS = ("native", "q8_0", "f16", "f32"), ("direct", "mmap")


def _kibibytes(status, name):
    return int(match[1]) << 10 if (match := re.search(rf"{name}:\s*(\d+)", status)) else 0


def measure(command, model):
    """Runs `command`. Returns its stdout, and the sum of three peaks: resident memory, page
    tables, and the model's pages in the page cache. Nothing else may be reading the model."""
    peaks = np.zeros(3, np.int64)
    with closing(ModelFile(Path(model))) as file, tempfile.TemporaryFile("w+") as out:
        file.drop_pages(0, file.size)
        cached, count_at = 0, time.monotonic() + file.size / 1e11
        with subprocess.Popen(command, stdout=out) as process:
            while process.poll() is None:
                if time.monotonic() >= count_at:  # counting the pages of a large file is slow
                    cached = cached_bytes(Extent(file, 0, file.size))
                    count_at = time.monotonic() + file.size / 1e11
                status = Path(f"/proc/{process.pid}/status").read_text()
                now = [_kibibytes(status, "VmHWM"), _kibibytes(status, "VmPTE"), cached]
                peaks = np.maximum(peaks, now)
                time.sleep(0.02)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        out.seek(0)
        return out.read(), int(peaks.sum())


def fill(path, options):
    """Chats, fills every context to its end with checkpoints on the way, and saves one."""
    with Engine.open(path, **options) as engine, tempfile.TemporaryDirectory() as folder:
        plan = engine.plan
        list(engine.chat([{"role": "user", "content": "Hello"}], max_tokens=2))
        engine.preload()
        first, length = engine.context(), plan.context_length - 4
        vocabulary = len(first.feed([5]))
        tokens = np.random.default_rng(0).integers(vocabulary, size=length - 1).tolist()
        first.feed(tokens, checkpoints=range(length - 70, length, 10))
        contexts = [first, *(first.fork() for _ in range(plan.contexts - 1))]
        for context in contexts:
            list(context.generate(max_tokens=4, top_p=0.9, seed=0, ignore_eos=True))
        first.save(Path(folder, "context"))
        first.reset()
        first.load(Path(folder, "context"))
        in_use = plan.total_bytes - plan.parts.get("grammars", 0)  # no chat here has one
        print(json.dumps([plan.budget_bytes, in_use, plan.slots]))


def run_case(model, **options):
    """The budget, the plan's total, its slots, and the peak."""
    command = [sys.executable, __file__, str(model), "--fill", json.dumps(options)]
    printed, peak = measure(command, model)
    return *json.loads(printed), peak


def holds(budget, planned, peak):
    return peak <= budget and abs(planned - peak) <= max(0.05 * peak, 64 * MIB)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--budgets", nargs="+", default=["2G"])
    parser.add_argument("--lengths", nargs="+", type=int, default=[512, 2048])
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--all", action="store_true", help="every format and reader in each cell")
    parser.add_argument("--fill", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.fill:
        return fill(args.model, args.fill)
    ways = [(FORMATS[i % 4], READERS[(i + i // 2 + i // 4) % 2]) for i in range(8)]
    cells = list(itertools.product(args.budgets, args.lengths))
    cases = itertools.product(cells, ways) if args.all else zip(cells, itertools.cycle(ways))
    print("| Budget | Context | Format | Reader | Slots | Plan, MiB | Peak, MiB | Holds |")
    print("|---" * 8 + "|")
    failed = False
    for (asked, length), (kv, io) in cases:
        budget, planned, slots, peak = run_case(
            args.model, mem_budget=asked, context_length=length, kv=kv, io=io, backend=args.backend
        )
        failed |= not (good := holds(budget, planned, peak))
        row = asked, length, kv, io, slots, planned // MIB, peak // MIB, "yes" if good else "NO"
        print("|", " | ".join(map(str, row)), "|", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

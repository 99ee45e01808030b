"""What `dense` costs at the start and gains in decoding. The formats take turns.

python benchmarks/dense_formats.py wide.gguf
python benchmarks/dense_formats.py full.gguf --tokens 0    # only the starts

The quantized weights are kept beside the model until it ends.
"""

import argparse
import os
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from time import perf_counter

from dsv41_stream import Engine
from dsv41_stream.runtime.gguf.tensors import DENSE_FORMATS
from dsv41_stream.tools.bench.workload import Workload


def decode_speed(engine: Engine, tokens: int) -> float:
    engine.preload()
    workload = Workload(engine, parallel=None, prompt_tokens=1, text=None)
    workload.decode(2)
    run = workload.decode(tokens)
    return run.tokens / run.seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=Path(args.model).resolve().parent) as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        compare(args)


def compare(args: argparse.Namespace) -> None:
    options = {"context_length": args.tokens + 8, "draft": None, "warm_start": False}
    sizes = {}
    starts = defaultdict(list)
    speeds = defaultdict(list)
    for _ in range(1 + args.repeats):
        for dense in DENSE_FORMATS:
            began = perf_counter()
            with Engine.open(args.model, dense=dense, **options) as engine:
                starts[dense].append(perf_counter() - began)
                sizes[dense] = engine.plan.parts["dense weights"]
                if args.tokens:
                    speeds[dense].append(decode_speed(engine, args.tokens))
    for dense in DENSE_FORMATS:
        first, *later = starts[dense]
        line = f"{dense}: {sizes[dense] / 1e9:.2f} GB of dense weights, opens in {first:.2f} s"
        line += f" at first and {statistics.median(later):.2f} s later"
        if args.tokens:
            ratios = [own / file for own, file in zip(speeds[dense], speeds["file"], strict=True)]
            speed = statistics.median(speeds[dense])
            line += f", decodes {speed:.1f} tokens/s ({statistics.median(ratios):.2f} times file)"
        print(line)


if __name__ == "__main__":
    main()

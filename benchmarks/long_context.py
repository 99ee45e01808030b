"""Time and peak memory of long prompts, on a narrow model with the published attention sizes.

    python benchmarks/long_context.py --lengths 4000 40000 400000
    python benchmarks/long_context.py --v4 --kv q8_0

Exits 1 if a peak passes its plan.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from time import perf_counter

import numpy as np
from memory_grid import MIB, measure

from dsv41_stream import Engine
from dsv41_stream.tools.synth import PROFILES, Profile, write_model

DECODED = 32
_PUBLISHED = ("sliding_window", "index_topk", "candidate_topk_blocks", "candidate_block_size")
NARROW = replace(
    PROFILES["small"],
    **{name: getattr(Profile(), name) for name in _PUBLISHED},
    index_n_heads=4,  # scoring is quadratic in the context, and linear in these
    num_experts_per_tok=2,
)
NARROW_V4 = replace(
    PROFILES["v4-small"],
    **{name: getattr(PROFILES["v4-flash"], name) for name in ("sliding_window", "index_topk")},
    compress_ratios=(0, 4, 128, 4),  # the last layer only compresses
    head_dim=128,
    index_head_dim=64,
    index_n_heads=4,
    num_experts_per_tok=2,
)


def read_and_decode(path, length, threads, kv):
    options = {"context_length": length + DECODED, "contexts": 1, "threads": threads, "kv": kv}
    with Engine.open(path, mem_budget="1G", backend="cpu", draft="off", **options) as engine:
        context, began = engine.context(), perf_counter()
        context.feed(np.random.default_rng(0).integers(512, size=length))
        read = perf_counter()
        tokens = list(context.generate(max_tokens=DECODED, temperature=0, ignore_eos=True))
        speed = len(tokens) / (perf_counter() - read)
        print(json.dumps([read - began, speed, len(context.tokens), engine.plan.total_bytes]))


def run_case(model, length, threads=None, kv="native"):
    """Seconds to read, tokens a second after it, tokens held, the plan's total, and the peak."""
    command = [sys.executable, __file__, "--child", json.dumps([str(model), length, threads, kv])]
    printed, peak = measure(command, model)
    return *json.loads(printed), peak


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--lengths", nargs="+", type=int, default=[4000, 40_000, 400_000])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--kv", default="native")
    parser.add_argument("--v4", action="store_true", help="DeepSeek-V4 in place of V4.1")
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return read_and_decode(*args.child)
    print("| Tokens | Reading, s | Decoding after it, tokens/s | Plan, MiB | Peak, MiB |")
    print("|---" * 5 + "|")
    failed = False
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:  # /tmp may be memory
        model = write_model(Path(folder, "narrow.gguf"), NARROW_V4 if args.v4 else NARROW)
        for length in args.lengths:
            seconds, speed, _, planned, peak = run_case(model, length, args.threads, args.kv)
            failed |= peak > planned
            print(
                f"| {length:,} | {seconds:.1f} | {speed:.0f} | {planned // MIB} | {peak // MIB} |",
                flush=True,
            )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

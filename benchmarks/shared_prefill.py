"""50 short prompts under a tight budget: `complete_batch` against 8 threads that call `chat`.

Usage: python benchmarks/shared_prefill.py [MODEL] [--against OTHER_CHECKOUT/src] [--check]
The threads run on the other checkout, if one is given. Each side has a process of its own.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

from dsv41_stream import Engine
from dsv41_stream.tools.demo import demo_model

ASKS = [
    "Say in one sentence why people care about {}.",
    "Give one surprising fact about {}.",
    "Write a title for a children's book about {}.",
    "What is the most common mistake about {}?",
    "Name one thing that a beginner should learn about {}.",
]
TOPICS = "tides bread chess volcanoes jazz taxes bees Python sleep glaciers".split()  # noqa: SIM905
CONVERSATIONS = [[{"role": "user", "content": ask.format(t)}] for t in TOPICS for ask in ASKS]


def measure(args):
    options = {"temperature": 0, "max_tokens": args.tokens}
    with Engine.open(args.model, mem_budget=args.mem_budget, backend="cpu") as engine:
        before = engine.stats().bytes_read
        began = perf_counter()
        if args.side == "batch":
            results = engine.complete_batch(CONVERSATIONS, **options)
        else:
            with ThreadPoolExecutor(8 if args.side == "threads" else 1) as pool:
                results = list(
                    pool.map(lambda each: [*engine.chat(each, **options)][-1], CONVERSATIONS)
                )
        seconds = perf_counter() - began
        gib = (engine.stats().bytes_read - before) / 2**30
        print(f"{args.side}: {gib:.2f} GiB in {seconds:.1f} s", file=sys.stderr)
    print(json.dumps([gib, seconds, [result.tokens for result in results]]))


def run_side(args, side, source=None):
    command = [sys.executable, __file__, args.model, "--side", side]
    command += ["--mem-budget", args.mem_budget, "--tokens", str(args.tokens)]
    environment = os.environ | ({"PYTHONPATH": source} if source else {})
    return json.loads(subprocess.check_output(command, env=environment))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--against", help="the src folder of another checkout, built in place")
    parser.add_argument("--mem-budget", default="900M")
    parser.add_argument("--tokens", type=int, default=8, help="of each answer")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--check", action="store_true", help="compare with each prompt alone")
    parser.add_argument("--side", choices=["batch", "threads", "alone"], help="run only this")
    args = parser.parse_args()
    args.model = args.model or str(demo_model())
    if args.side:
        return measure(args)
    for _ in range(args.rounds):
        old_gib, old_seconds, _ = run_side(args, "threads", args.against)
        gib, seconds, answers = run_side(args, "batch")
        print(f"{gib / old_gib:.2f} of the bytes, and {seconds / old_seconds:.2f} of the time")
    if args.check and answers != run_side(args, "alone")[2]:
        sys.exit("An answer in the batch differs from that prompt's alone.")


if __name__ == "__main__":
    main()

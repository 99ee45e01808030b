"""How long `Engine.open` takes, beside another checkout of the engine. Exits 1 past the limit.

    dsv41-stream synth full full.gguf
    python benchmarks/open_time.py full.gguf --against OTHER/src

The two take turns, each in a new process. The other checkout must have its C built in place.
"""

import argparse
import os
import statistics
import subprocess
import sys

OPEN = """
import sys, time
from dsv41_stream import Engine

began = time.perf_counter()
with Engine.open(sys.argv[1], backend="cpu", mem_budget=sys.argv[2], context_length=2048):
    print(time.perf_counter() - began)
"""


def seconds_to_open(model: str, budget: str, source: str | None) -> float:
    environment = os.environ | ({"PYTHONPATH": source} if source else {})
    command = [sys.executable, "-P", "-c", OPEN, model, budget]
    return float(subprocess.check_output(command, env=environment))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--against", required=True, help="the other checkout's src folder")
    parser.add_argument("--mem-budget", default="12G")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--limit", type=float, default=2.0, help="seconds that this one may add")
    args = parser.parse_args()
    if not os.path.isdir(os.path.join(args.against, "dsv41_stream")):
        parser.error(f"{args.against} has no dsv41_stream folder")
    added = []
    for _ in range(args.rounds):
        other = seconds_to_open(args.model, args.mem_budget, args.against)
        ours = seconds_to_open(args.model, args.mem_budget, None)
        print(f"This checkout {ours:.2f} s, the other {other:.2f} s")
        added.append(ours - other)
    median = statistics.median(added)
    print(f"{median:+.2f} s in the median.")
    return int(median > args.limit)


if __name__ == "__main__":
    sys.exit(main())

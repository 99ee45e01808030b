"""Decoding of several conversations on one rank and on two, each with one core and the same budget.

The budget is the least with which each of two ranks holds its half of the experts.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
from pathlib import Path

from dsv41_stream.tools.demo import demo_model

COMMAND = [sys.executable, "-m", "dsv41_stream"]
MIB = 1 << 20


def budget_for_half(model: Path, flags: list[str]) -> int:
    """In MiB. With plenty of memory, a plan's total is what its rank needs."""
    words = [*COMMAND, "plan", str(model), "--ranks", "2", "--json", *flags]
    ranks = json.loads(subprocess.run(words, check=True, capture_output=True).stdout)["ranks"]
    return int(max(rank["total_bytes"] for rank in ranks)) // MIB + 2


def bench(words: list[str], size: int) -> dict[str, float]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    cores = sorted(os.sched_getaffinity(0))
    processes = []
    for rank in range(size):
        world = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        pinned = ["taskset", "--cpu-list", str(cores[rank % len(cores)])]
        process = subprocess.Popen(
            [*pinned, *COMMAND, "bench", *words, "--distributed"],
            env=os.environ | {name: str(value) for name, value in world.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        processes.append(process)
    outputs = [process.communicate() for process in processes]
    if any(process.returncode for process in processes):
        sys.exit("".join(log for _, log in outputs))
    report = json.loads(outputs[0][0])
    return {"speed": report["decode_tok_s"], "read": report["decode"]["bytes_read_per_token"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--parallel", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    model = args.model or demo_model()
    flags = ["--backend", "cpu", "--threads", "1", "--contexts", str(args.parallel)]
    flags += ["--context-length", str(args.tokens + 32), "--wave", "32"]
    budget = budget_for_half(model, flags)
    words = [str(model), *flags, "--mem-budget", f"{budget}M", "--json", "-p", "16", "-r", "1"]
    words += ["-n", str(args.tokens), "--parallel", str(args.parallel)]
    print(f"{args.parallel} conversations, {budget} MiB for each rank")
    ratios = []
    for _ in range(args.rounds):
        one = bench(words, 1)
        two = bench(words, 2)
        ratios.append(two["speed"] / one["speed"])
        print(
            f"one rank {one['speed']:.1f} tokens/s, reading {one['read'] / MIB:.1f} MiB a token; "
            f"two ranks {two['speed']:.1f} tokens/s, reading {two['read'] / MIB:.1f} MiB a token"
        )
    print(f"Two ranks are {statistics.median(ratios):.2f} times as fast, in the median.")


if __name__ == "__main__":
    main()

"""Whether a prompt keeps the drive and the processor busy together.

    python benchmarks/overlap.py stream.gguf

It times the prompt with every expert in memory. Then it slows the drive until the experts that a
cold cache needs take just as long to read, and times the prompt again. Taking turns would cost
twice as much as either. Exits 1 above 1.2 times.
"""

import argparse
import random
import statistics
import sys
import threading
from contextlib import contextmanager
from time import perf_counter, sleep
from unittest import mock

from dsv41_stream import Engine
from dsv41_stream.expert_store.readers import FileReader

TARGET = 1.2


@contextmanager
def drive_of(bytes_per_second):
    """Reads end one after another, as a drive of that speed would end them."""
    read = FileReader.read
    lock = threading.Lock()
    busy_until = 0.0

    def slow_read(reader, extent, room):
        nonlocal busy_until
        with lock:
            busy_until = max(busy_until, perf_counter()) + extent.size / bytes_per_second
            ends = busy_until
        read(reader, extent, room)
        sleep(max(ends - perf_counter(), 0))

    with mock.patch.multiple(FileReader, read=slow_read, in_c=False):
        yield


def seconds_for(engine, prompt):
    with engine.context() as context:
        began = perf_counter()
        context.feed(prompt)
        return perf_counter() - began


def measure(model, prompt, mem_budget, options):
    """Prints one round, and returns the time of both together over that of either alone."""
    header = []
    with Engine.open(model, on_record=header.append, **options):
        [expert_bytes] = set(header[0]["model"]["expert_bytes"])
    with Engine.open(model, **options) as engine:
        seconds_for(engine, prompt)  # which reads each expert that it needs, once
        needed = engine.stats().expert_misses
        compute = seconds_for(engine, prompt)
        if engine.stats().expert_misses > needed:
            sys.exit("This machine cannot hold all the experts that the prompt needs.")

    speed = needed * expert_bytes / compute
    with Engine.open(model, mem_budget=mem_budget, **options) as engine:
        with drive_of(speed):
            both = seconds_for(engine, prompt)
        waited = engine.stats().expert_wait_seconds
        slots = engine.plan.slots
    print(
        f"Compute alone {compute:.2f} s, as are {needed} experts at {speed / 1e6:.0f} MB/s. "
        f"Together in {slots} slots {both:.2f} s, with {waited:.2f} s of waiting for experts: "
        f"{both / compute:.2f} times."
    )
    return both / compute


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--mem-budget", default="4G", help="of the cold run")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    options = {"context_length": args.tokens, "contexts": 1, "threads": args.threads}
    prompt = random.Random(0).choices(range(3, 500), k=args.tokens)
    ratios = [measure(args.model, prompt, args.mem_budget, options) for _ in range(args.rounds)]
    ratio = statistics.median(ratios)
    print(f"{ratio:.2f} times the larger, in the median.")
    return int(ratio > TARGET)


if __name__ == "__main__":
    sys.exit(main())

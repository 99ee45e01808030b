"""Decode speed beside a Python thread that never sleeps, as a share of the speed alone.

Usage: python benchmarks/busy_thread.py [MODEL] [--mem-budget 900M]. It needs two free cores.
"""

import argparse
import statistics
import threading
from contextlib import contextmanager, nullcontext
from time import perf_counter

from dsv41_stream import Engine
from dsv41_stream.tools.demo import demo_model

SAMPLING = {"greedy": {"temperature": 0}, "default": {}, "top_p 0.95": {"top_p": 0.95}}


@contextmanager
def busy_thread():
    stopped = []

    def spin():
        while not stopped:
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        stopped.append(True)
        thread.join()


def speed(engine, tokens, company, sampling):
    context = engine.context()
    context.feed(engine.prefix + engine.encode("The history of the lighthouse begins"))
    with company():
        began = perf_counter()
        list(context.generate(max_tokens=tokens, seed=0, ignore_eos=True, **sampling))
        seconds = perf_counter() - began
    context.close()
    return tokens / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--mem-budget")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    options = {"backend": "cpu", "threads": 1, "mem_budget": args.mem_budget}
    with Engine.open(args.model or demo_model(), **options) as engine:
        engine.preload()
        for name, sampling in SAMPLING.items():
            rounds = [
                [speed(engine, args.tokens, each, sampling) for each in (nullcontext, busy_thread)]
                for _ in range(args.rounds)
            ]
            alone = statistics.median(quiet for quiet, _ in rounds)
            share = statistics.median(busy / quiet for quiet, busy in rounds)
            print(f"{name}: {alone:.1f} tokens/s alone, and {share:.0%} of that beside the thread")


if __name__ == "__main__":
    main()

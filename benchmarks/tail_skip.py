"""A long prompt with the tail skip and without, in alternating runs."""

import argparse
import statistics
from time import perf_counter

import numpy as np

from dsv41_stream import Engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    tokens = np.random.default_rng(0).integers(512, size=args.tokens)
    with Engine.open(args.model, context_length=args.tokens) as engine:
        engine.preload()
        runner = engine._core.executor.workers[0].runner
        skipping, ratios = runner.tails, []
        for _ in range(args.repeats):
            seconds, logits = [], []
            for runner.tails in (skipping, [None] * len(skipping)):
                with engine.context() as context:
                    began = perf_counter()
                    logits.append(context.feed(tokens))
                    seconds.append(perf_counter() - began)
            assert np.array_equal(*logits)
            ratios.append(seconds[1] / seconds[0])
            print(f"{seconds[0]:.1f} s with the skip, {seconds[1]:.1f} s without")
    print(f"{statistics.median(ratios):.2f} times as fast")


if __name__ == "__main__":
    main()

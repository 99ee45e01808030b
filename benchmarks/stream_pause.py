"""The longest pause of a running stream while another context reads a long prompt."""

import argparse
import itertools
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import numpy as np

from dsv41_stream import Context, Engine


def timed_feed(context: Context, tokens: list[int]) -> float:
    context.reset()
    began = perf_counter()
    context.feed(tokens)
    return perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    prompt = np.random.default_rng(0).integers(500, size=args.tokens).tolist()
    with Engine.open(args.model, context_length=2 * args.tokens, contexts=2, draft="off") as engine:
        engine.preload()
        reader = engine.context()
        writer = engine.context()
        alone = timed_feed(reader, prompt)
        for _ in range(args.repeats):
            timed_feed(writer, prompt[:16])
            stream = writer.generate(seed=0, ignore_eos=True)
            next(stream)
            times = [perf_counter()]
            with ThreadPoolExecutor(1) as pool:
                feeding = pool.submit(timed_feed, reader, prompt)
                while not feeding.done() and next(stream, None) is not None:
                    times.append(perf_counter())
            stream.close()
            longest = max(after - before for before, after in itertools.pairwise(times))
            print(
                f"Longest pause {longest:.3f} s: {longest / alone:.1%} of the prompt's "
                f"{alone:.1f} s alone. Beside {len(times)} tokens it took {feeding.result():.1f} s."
            )


if __name__ == "__main__":
    main()

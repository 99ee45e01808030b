"""The cache's own processor time at V4.1's geometry, with no model and no reads."""

import argparse
from time import process_time

import numpy as np

from dsv41_stream.expert_store.arena import SlotLayout
from dsv41_stream.expert_store.cache import ExpertCache
from dsv41_stream.expert_store.fetch import ExpertFetch
from dsv41_stream.expert_store.policies import POLICIES

LAYERS, PER_LAYER, PER_TOKEN = 40, 384, 6


def run(cache: ExpertCache, tokens: list[list[list[int]]]) -> float:
    counts = [1] * PER_TOKEN
    began = process_time()
    for token in tokens:
        for layer, experts in enumerate(token):
            if not cache.use_if_resident(layer, experts):
                list(ExpertFetch(cache, layer, experts, counts, 1, decoding=True))
    return process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slots", type=int, default=10_000)
    parser.add_argument("--tokens", type=int, default=500)
    args = parser.parse_args()
    draws = np.random.default_rng(0).random((args.tokens, LAYERS, PER_LAYER))
    tokens = np.sort(draws.argsort()[..., :PER_TOKEN]).tolist()
    layout = SlotLayout.of([1] * LAYERS, PER_LAYER, PER_TOKEN, args.slots)
    print("| Policy | A layer with no miss | Each eviction |\n|---|---|---|")
    for name, policy in POLICIES.items():
        cache = ExpertCache(layout, PER_LAYER, policy(LAYERS * PER_LAYER, PER_LAYER), lambda *_: ())
        for layer in range(LAYERS):
            cache.load(layer, range(args.slots // LAYERS), "preload")
        missing, evictions = run(cache, tokens), cache.evictions
        hitting = run(cache, tokens[-1:] * args.tokens)
        visit, eviction = hitting / args.tokens / LAYERS, (missing - hitting) / evictions
        print(f"| `{name}` | {visit * 1e6:.1f} µs | {eviction * 1e6:.0f} µs |")


if __name__ == "__main__":
    main()

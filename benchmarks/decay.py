"""Compares `frequency` with its earlier forms and other half-lives, by decoding's hit rate.

    python benchmarks/decay.py [RECORDING ...]

The first columns are the seeded routing of the model of the machine: agents that take turns, each
with a prompt and then an answer. Recordings, as policies.py makes them, get half of their experts.
"""

import argparse
from pathlib import Path

import numpy as np
from machine.routing import EXPERTS, LAYERS, TOP_K, routes

from dsv41_stream.expert_store.arena import SlotLayout
from dsv41_stream.expert_store.cache import ExpertCache
from dsv41_stream.expert_store.fetch import ExpertFetch
from dsv41_stream.expert_store.policies import POLICIES, FirstFrequency, Frequency, SecondFrequency
from dsv41_stream.tools.telemetry.reading import read
from dsv41_stream.tools.telemetry.replay import layout_of, replay

PROMPT_TOKENS = 1024
ANSWER_TOKENS = 96
TURNS = 6  # of which the first two only warm the cache
AGENTS = 2


def seeded_visits():
    """(layer, experts, counts, tokens, whether it is judged)"""
    rng = np.random.default_rng(0)
    visits = []
    for turn in range(TURNS):
        agent = turn % AGENTS
        start = turn // AGENTS * (PROMPT_TOKENS + ANSWER_TOKENS)
        answers = []
        for layer in range(LAYERS):
            chosen = routes(rng, agent, layer, start, PROMPT_TOKENS + ANSWER_TOKENS)
            experts, counts = np.unique(chosen[:PROMPT_TOKENS], return_counts=True)
            visits.append((layer, experts.tolist(), counts.tolist(), PROMPT_TOKENS, False))
            answers.append(chosen[PROMPT_TOKENS:].tolist())
        for token in zip(*answers, strict=True):
            for layer, experts in enumerate(token):
                visits.append((layer, experts, [1] * TOP_K, 1, turn >= AGENTS))
    return visits


def seeded_hit_rate(visits, policy, slots):
    layout = SlotLayout.of([1] * LAYERS, EXPERTS, TOP_K, slots)
    cache = ExpertCache(layout, EXPERTS, policy(LAYERS * EXPERTS, EXPERTS), lambda *_: ())
    misses = []
    for layer, experts, counts, tokens, judged in visits:
        fetch = ExpertFetch(cache, layer, experts, counts, tokens, decoding=tokens == 1)
        for _ in fetch:
            pass
        if judged:
            misses.append(len(fetch.missed))
    return 1 - np.mean(misses) / TOP_K


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recordings", type=Path, nargs="*")
    parser.add_argument("--slots", type=int, nargs="*", default=[4000, 9300])
    parser.add_argument("--scales", type=float, nargs="+", default=[0.5, 1, 2])
    args = parser.parse_args()
    policies = {"version 1": FirstFrequency, "version 2": SecondFrequency}
    for scale in args.scales:
        averages = [each._replace(half_life=each.half_life * scale) for each in Frequency.AVERAGES]
        policies[f"half-lives x {scale}"] = type("Trial", (Frequency,), {"AVERAGES": averages})
    POLICIES.update(policies)
    visits = seeded_visits() if args.slots else []
    recordings = [read(path) for path in args.recordings]

    columns = [f"{slots:,} slots" for slots in args.slots] + [path.name for path in args.recordings]
    print("| Policy |", " | ".join(columns), "|")
    print("|---" * (len(columns) + 1) + "|")
    for name, policy in policies.items():
        rates = [seeded_hit_rate(visits, policy, slots) for slots in args.slots]
        for recording in recordings:
            layout = layout_of(recording, sum(recording.per_layer) // 2)
            rates.append(replay(recording, layout, name).decode_hit_rate)
        print(f"| {name} |", " | ".join(f"{rate:.2%}" for rate in rates), "|", flush=True)


if __name__ == "__main__":
    main()

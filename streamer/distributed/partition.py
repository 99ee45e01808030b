"""Which rank runs which layers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

Stages = list[range]  # the layers of each stage, in the order that a batch visits them


def stages_of(rank: int, num_ranks: int) -> list[int]:
    """Return a rank's stages: one on the way down and one back up, but one on the last rank."""
    return sorted({rank, 2 * (num_ranks - 1) - rank})


def rank_of(stage: int, num_ranks: int) -> int:
    return min(stage, 2 * (num_ranks - 1) - stage)


def layer_counts(rooms: Sequence[int], layers: int, layer_bytes: int, least: int) -> list[int]:
    """Return how many layers each rank runs: as even as `rooms`, their free bytes, allow.

    Layers that fit nowhere are shared in proportion to the rooms. Rank 0 gets at least `least`
    layers, and the others one.
    """
    counts = [least] + [1] * (len(rooms) - 1)

    def cost_of_one_more(rank: int) -> tuple[float, int, int]:
        fill = (counts[rank] + 1) * layer_bytes / max(rooms[rank], 1)
        return max(fill, 1.0), counts[rank], -rank  # rank 0 also has the logits to compute

    while sum(counts) < layers:
        counts[min(range(len(rooms)), key=cost_of_one_more)] += 1
    return counts


def choose_stages(counts: Sequence[int], early_layers: int, last_layers: int) -> Stages:
    """Split each rank's count of layers between its two stages.

    Prefill runs every token through only the first `early_layers`, so each rank gets its share of
    those. The last stage has at least `last_layers`.
    """
    layers = sum(counts)
    down = [0]  # where each stage on the way down begins
    up = [layers]  # where each stage on the way back ends
    for rank, held in enumerate(itertools.accumulate(counts[:-1])):
        early = (held * early_layers + layers // 2) // layers - down[-1]
        most = counts[rank] - (last_layers if rank == 0 else 0)
        early = max(min(early, most), 0)
        down.append(down[-1] + early)
        up.append(up[-1] - (counts[rank] - early))
    return [range(start, end) for start, end in itertools.pairwise([*down, *reversed(up)])]

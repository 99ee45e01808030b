"""Seeded routing in place of the real router's, whose weights a sparse file does not have.

An expert's chance is a popularity that all text shares, times a weight for the topic. Each
conversation has its own topics, and drifts from one to the next. Run this file to see the fit.
"""

import math
from collections import OrderedDict
from functools import lru_cache

import numpy as np

LAYERS = 40
EXPERTS = 384
TOP_K = 6

# Plain LRU on a mixed trace of the real model, by slots (0xBakeer/deepseek-v41-flash-spark).
PUBLISHED_HIT_RATES = {2000: 0.72, 4000: 0.86, 6000: 0.92, 8000: 0.95}

SKEW = 1.55  # the spread of log popularity. This and the next are fitted
TOPIC_WEIGHT = 1.7  # the spread of a topic's log weights
TOPIC_TOKENS = 512  # from one topic to the next
PASSAGE_TOKENS = 32  # that share their chances
MIXED_TOKENS = 256  # of each conversation in a mixed trace


def _normal(experts, *seed):
    return np.random.default_rng(seed).standard_normal(experts, np.float32)


@lru_cache(maxsize=1024)
def _chances(conversation, layer, passage, experts):
    """[experts], not normalized."""
    topic, share = divmod(passage * PASSAGE_TOKENS / TOPIC_TOKENS, 1)
    last = _normal(experts, 1, layer, conversation, int(topic))
    following = _normal(experts, 1, layer, conversation, int(topic) + 1)
    blend = math.cos(share * math.pi / 2) * last + math.sin(share * math.pi / 2) * following
    return np.exp(SKEW * _normal(experts, 0, layer) + TOPIC_WEIGHT * blend)


def routes(rng, conversation, layer, position, tokens, experts=EXPERTS, top_k=TOP_K):
    """[tokens, top_k], ascending: drawn by their chances, without repeats."""
    waits = rng.standard_exponential((tokens, experts), np.float32)  # the first to arrive win
    for passage in range(position // PASSAGE_TOKENS, (position + tokens - 1) // PASSAGE_TOKENS + 1):
        start = passage * PASSAGE_TOKENS - position
        chances = _chances(conversation, layer, passage, experts)
        waits[max(start, 0) : start + PASSAGE_TOKENS] /= chances
    return np.sort(waits.argpartition(top_k)[:, :top_k]).astype(np.int32)


def hashed_table(model, tensor, reader):
    """[vocab, top_k]: a hashed layer's experts for each token, all equally popular."""
    rng = np.random.default_rng(tensor.extent.offset)
    top_k = model.experts.per_token
    spare = model.experts.per_layer - top_k
    draws = rng.integers(spare + 1, size=(model.vocab_size, top_k), dtype=np.int32)
    return np.sort(draws) + np.arange(top_k, dtype=np.int32)  # which keeps them distinct


def mixed_trace(conversations, layers=LAYERS, experts=EXPERTS):
    """[tokens, layers, top_k]: a piece of each conversation in turn."""
    rng = np.random.default_rng(0)
    pieces = []
    for conversation in conversations:
        each = [routes(rng, conversation, n, 0, MIXED_TOKENS, experts) for n in range(layers)]
        pieces.append(np.stack(each, axis=1))
    return np.concatenate(pieces)


def lru_hit_rate(trace, slots):
    """Over the second half, when the cache is full."""
    uses = (trace + EXPERTS * np.arange(LAYERS)[:, None]).ravel().tolist()
    resident = OrderedDict()
    hits = []
    for expert in uses:
        hits.append(resident.pop(expert, False))
        resident[expert] = True
        if len(resident) > slots:
            resident.popitem(last=False)
    return np.mean(hits[len(hits) // 2 :])


def fitted_hit_rates():
    trace = mixed_trace(range(8))
    return {slots: lru_hit_rate(trace, slots) for slots in PUBLISHED_HIT_RATES}


if __name__ == "__main__":
    for slots, rate in fitted_hit_rates().items():
        print(f"LRU, {slots} slots: {rate:.1%} hits; published {PUBLISHED_HIT_RATES[slots]:.0%}")

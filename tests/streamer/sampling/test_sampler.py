"""The sampler's shortcuts, against a plain sort of the whole vocabulary."""

import numpy as np
import pytest

from dsv41_stream import InputError
from dsv41_stream.sampling.params import SamplingParams
from dsv41_stream.sampling.ranking import top_tokens
from dsv41_stream.sampling.sampler import Sampler

NOISE = np.random.default_rng(0).standard_normal(12_345, np.float32)
LOGITS = {
    "flat": NOISE,
    "spread": 2.5 * NOISE,
    "peaked": (-1.2 * np.log(NOISE.argsort().argsort() + 1)).astype(np.float32),
    "tied": np.round(NOISE * 2),
    "equal": np.zeros_like(NOISE),
    "masked": np.where(NOISE[::-1] > 2, NOISE, -np.inf),
    "few": NOISE[:9],
}
SETTINGS = [
    {},
    {"temperature": 0.3},
    {"min_p": 0.05},
    {"top_k": 1},
    {"top_k": 40, "top_p": 0.8},
    {"top_k": 500, "min_p": 0.2},
    {"top_k": 6000},
    {"top_k": 6000, "top_p": 0.9, "temperature": 4},
    {"top_k": 10**6},
    {"top_p": 0},
    {"top_p": 0.4999},
    {"top_p": 0.9499},
    {"top_p": 0.9499, "min_p": 0.01, "temperature": 0.7},
]


def plain_candidates(logits, temperature=1, top_k=0, top_p=1, min_p=0):
    """The tokens in the order that released seeds draw them in, and their running weights."""
    weights = np.exp((logits - logits.max()).astype(np.float64) / temperature)
    ids = np.flatnonzero((weights >= min_p) & (weights > 0))
    if 0 < top_k < len(ids) or top_p < 1:
        ids = ids[np.argsort(-weights[ids], kind="stable")][: top_k or None]
    sums = weights[ids].cumsum()
    kept = np.searchsorted(sums, top_p * sums[-1]) + 1
    return ids[:kept], sums[:kept] / sums[:kept][-1]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_a_seed_draws_what_a_plain_sort_would(settings):
    for name, logits in LOGITS.items():
        ids, sums = plain_candidates(logits, **settings)
        sampler = Sampler(SamplingParams(seed=5, **settings))
        for draw in np.random.default_rng(5).random(100):
            first, last = sums[:-1].searchsorted([draw - 3e-7, draw + 3e-7])  # float32's rounding
            assert sampler.sample(logits) in ids[first : last + 1], (name, draw)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1, 8, 2, 4, 1]),
        ({"temperature": 0.5}, [1, 64, 4, 16, 1]),
        ({"top_k": 4}, [1, 8, 2, 4, 0]),
        ({"top_p": 0.7}, [0, 8, 0, 4, 0]),
        ({"min_p": 0.2}, [0, 8, 2, 4, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e300}, [1, 1, 1, 1, 1]),
    ],
)
def test_tokens_come_as_often_as_they_should(settings, expected):
    logits = np.log(np.array([1, 8, 2, 4, 1], np.float32))
    sampler = Sampler(SamplingParams(seed=0, **settings))
    counts = np.bincount([sampler.sample(logits) for _ in range(2000)], minlength=5)
    mean = 2000 * np.array(expected) / sum(expected)
    assert np.all(np.abs(counts - mean) <= 4 * np.sqrt(mean))


@pytest.mark.parametrize("count", [0, 1, 20, 2000])
def test_the_top_tokens_are_ranked_with_ties_to_the_lower_id(count):
    for logits in (LOGITS["tied"], LOGITS["equal"], LOGITS["few"]):
        expected = np.argsort(-logits, kind="stable")[:count]
        assert top_tokens(logits, count).tolist() == expected.tolist()


@pytest.mark.parametrize("size", [1, 255, 256, 257, 1003])
def test_greedy_takes_the_first_highest_and_refuses_any_nan(size):
    sampler, rng = Sampler(SamplingParams(temperature=0)), np.random.default_rng(size)
    for values in ([-np.inf, -2, -1], [-1, -0.0, 0.0], [0, 1e-45, 3e38]):
        for rarity in (0.3, 0.003):
            logits = rng.choice(values, size, p=[1 - 2 * rarity, rarity, rarity]).astype(np.float32)
            logits[-1] = values[1]
            assert sampler.sample(logits) == logits.argmax()
    for nan in (np.nan, -np.nan):
        logits[-1] = nan
        with pytest.raises(InputError, match="NaN"):
            sampler.sample(logits)

"""The controller on made-up machines, against the best fixed number of tokens to verify."""

import random

import pytest

from dsv41_stream.speculative.controller import Acceptance, DraftController, DraftToken

BLOCK = [DraftToken(1, 0.55)] * 5


def simulate(right, row, wait, draft, stalls=(), seed=0):
    """Returns tokens a second. A plain step computes for 1, and each row waits for about `wait`."""
    controller, acceptance, luck = DraftController(), Acceptance(), random.Random(seed)
    total_seconds = total_tokens = 0
    for step in range(2000):
        block = BLOCK * controller.should_draft()
        chances = acceptance.chances(block)
        count = controller.choose(chances)
        if block:
            controller.account_pass(draft, chances[:count])
        sampled = []
        while len(sampled) <= count and 0 not in sampled:
            sampled.append(int(luck.random() < right))
        acceptance.judge(block, sampled)
        waited = sum(wait * luck.expovariate(1) for _ in range(1 + count))
        seconds = (1 + row * count) * luck.uniform(0.97, 1.03) + waited
        controller.account_step(1 + count, len(sampled), seconds + 9 * (step in stalls), waited)
        total_seconds += seconds + draft * bool(block)
        total_tokens += len(sampled)
    return total_tokens / total_seconds


def best_speed(right, row, wait, draft):
    return max(
        sum(right**n for n in range(count + 1))
        / (1 + wait + (row + wait) * count + draft * bool(count))
        for count in range(6)
    )


@pytest.mark.parametrize(
    "right, row, wait, draft, share",
    [
        (0.65, 0.1, 0, 0.15, 0.95),
        (0.65, 0.1, 0.2, 0.15, 0.95),  # misses make the last rows too dear
        (0.65, 0.1, 4, 0.15, 0.95),  # and here all of them
        (0.98, 0.3, 0, 0.15, 0.95),
        (0.98, 1.0, 0, 0.15, 0.98),
        (0, 0.2, 0, 0.3, 0.98),
        (0.25, 0.5, 0, 0, 0.99),  # copies in prose
    ],
)
def test_it_verifies_what_pays(right, row, wait, draft, share):
    slowest = min(simulate(right, row, wait, draft, seed=seed) for seed in range(2))
    assert slowest >= share * best_speed(right, row, wait, draft)


@pytest.mark.parametrize("stalls", [range(0, 40, 2), range(1, 40, 2), range(30)])
def test_it_recovers_from_slow_steps(stalls):
    machine = (0.65, 0.1, 0.1, 0.15)
    assert simulate(*machine, stalls) >= 0.95 * best_speed(*machine)


@pytest.mark.parametrize("seed", range(3))
def test_it_stops_drafting_where_only_the_first_misses_are_hidden(seed):
    """Four requests on a GPU. Its reads hide behind a plain step, but not behind a longer one."""
    controller, luck = DraftController(4), random.Random(seed)
    total_seconds = total_tokens = 0
    for _ in range(1000):
        chances = []
        if controller.should_draft():
            block = [0.68, 0.46, 0.31]
            chances = 4 * block[: controller.choose(block)]
            controller.account_pass(0.028, chances)
            total_seconds += 0.028
        waited = (0.024 + 0.014 * len(chances)) * luck.uniform(0.8, 1.2)
        seconds = 0.088 + 0.001 * len(chances) + waited
        controller.account_step(4 + len(chances), 4 + sum(chances), seconds, waited)
        total_seconds += seconds
        total_tokens += 4 + sum(chances)
    assert total_tokens / total_seconds >= 0.98 * 4 / 0.112

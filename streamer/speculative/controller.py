"""Guesses at the next tokens, and how many of them are worth verifying."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from dsv41_stream.expert_store.telemetry import StepRecord
from dsv41_stream.runtime.draft_runner import DraftRunner
from dsv41_stream.runtime.model_runner import ModelRunner, Poll, Step
from dsv41_stream.runtime.models.deepseek_v41.draft import DraftedNetwork
from dsv41_stream.runtime.network import SPARE_ROWS

MAX_GUESSES = SPARE_ROWS - 1
COPY_WINDOW = 1 << 17  # tokens searched
COPY_MATCHES = (8, 4, 2)
MEMORY = 0.9  # how much of a running average each new sample leaves
PROBING_SHARE = 0.02  # of decoding time, that may go to drafts which have not been paying


class DraftToken(NamedTuple):
    token: int
    chance: (
        float  # that it is right if those before it are. One of a few values, each corrected by use
    )


def copied(tokens: array[int]) -> list[DraftToken]:
    """What followed the last few tokens the previous time that they appeared."""
    recent, size = tokens[-COPY_WINDOW:], tokens.itemsize
    text = recent.tobytes()
    for length in COPY_MATCHES:
        ending, end = text[-length * size :], len(text) - size
        while (at := text.rfind(ending, 0, end)) > 0 and at % size:
            end = at + len(ending) - 1
        if at >= 0:
            following = recent[at // size + length :][:MAX_GUESSES]
            matched = (min(length + i, COPY_MATCHES[0] + 1) for i in range(len(following)))
            return [DraftToken(t, n / (n + 2)) for t, n in zip(following, matched, strict=True)]
    return []


class DraftController:
    """Learns what a step costs and how often guesses are right, from the steps that it sees."""

    def __init__(self) -> None:
        self._right: dict[float, float] = {}
        self._plain_seconds = 0.0
        self._extra_share = 0.4  # of a plain step, for each further row
        self._credit = self._draft_seconds = 0.0

    def should_draft(self) -> bool:
        return self._plain_seconds > 0 and self._credit >= 0

    def choose(self, guesses: Sequence[DraftToken]) -> int:
        """How many to verify: each must save more time than it adds."""
        chance = 1.0
        for count, guess in enumerate(guesses):
            chance *= self._right.get(guess.chance, guess.chance)
            if chance <= self._extra_share:
                return count
        return len(guesses)

    def judge(self, guesses: Sequence[DraftToken], chosen: Sequence[int]) -> None:
        """A step always judges one guess more than it verified, at no cost."""
        for guess, token in zip(guesses, chosen, strict=False):
            before = self._right.get(guess.chance, guess.chance)
            self._right[guess.chance] = before + (1 - MEMORY) * ((guess.token == token) - before)

    def account(
        self, draft_seconds: float, step_seconds: float, verified: int, accepted: int
    ) -> None:
        """Drafting runs on credit, which grows with the time it saves and slowly without."""
        plain = self._plain_seconds or step_seconds
        saved = -draft_seconds
        if verified:
            share = min(max((step_seconds / plain - 1) / verified, 0), 1)
            self._extra_share += (1 - MEMORY) * (share - self._extra_share)
            saved += plain * (1 + accepted) - step_seconds
        else:
            # A first step may compile or find the cache cold: believe faster ones at once.
            self._plain_seconds = min(
                plain + (1 - MEMORY) * (step_seconds - plain), 2 * step_seconds
            )
            self._extra_share *= 0.995  # or one bad measurement would never be corrected
        self._credit = min(self._credit + saved + PROBING_SHARE * plain, 4 * plain)


class Proposer:
    """One engine's source of guesses: its DSpark draft, or else copies."""

    def __init__(self, runner: ModelRunner) -> None:
        network, self.pacer = runner.network, DraftController()
        self.model = (
            DraftRunner(runner, network.block) if isinstance(network, DraftedNetwork) else None
        )

    def guess(
        self, tokens: array[int], state: object, context: int, poll: Poll
    ) -> list[DraftToken]:
        if not self.model or len(tokens) < 2:
            return copied(tokens)
        record = StepRecord(context, "draft", len(tokens) - 1, self.model.size)
        block = self.model.guess(Step(state, tokens, record, poll))
        eighths = [4 + 4 * math.tanh(c / 2) if math.isfinite(c) else 0 for c in block.confidence]
        return [
            DraftToken(t, (min(int(e), 7) + 0.5) / 8)
            for t, e in zip(block.tokens, eighths, strict=True)
        ]

"""Turns the scores into a verdict in plain words."""

from __future__ import annotations

from typing import NamedTuple

from .scoring import Totals


class Threshold(NamedTuple):
    """The limits for passing. They are relative to the service, so any text will do."""

    extra_nll: float  # at most this above the service's own
    top_token_agreement: float
    overlap: float  # as a share of the probability that the compared tokens hold

    def is_met(self, totals: Totals) -> bool:
        return (
            totals.nll - totals.service_nll <= self.extra_nll * totals.tokens
            and totals.top_agreed >= self.top_token_agreement * totals.top_tokens
            and totals.overlap >= self.overlap * totals.larger_mass
        )


TWO_BITS = Threshold(0.25, 0.86, 0.87)  # DeepSeek's: a little below what ds4 scores with Q2
EIGHT_BITS = Threshold(0.05, 0.88, 0.95)  # other models, such as the demo in Q8_0
WORKING = Threshold(1.5, 0.5, 0.5)  # any working model, on another revision's answers


class Verdict(NamedTuple):
    name: str
    passed: bool
    explanation: str


def judge(totals: Totals, revision: str | None, answers_revision: str | None) -> Verdict:
    """The verdict on these scores. `revision` is the model's, or None for the demo."""
    other_revision = ""
    if revision and answers_revision and revision != answers_revision:
        other_revision = (
            f"The answers are of another revision ({answers_revision}) than this model "
            f"({revision}), so they show only whether the engine is broken. "
        )
    if not WORKING.is_met(totals):
        return Verdict(
            "broken",
            False,
            f"{other_revision}The engine is broken with this file and these options: it does not "
            "predict the service's text. Check the file with `doctor --sha256`, and try "
            "`--backend cpu` to see whether the GPU is at fault.",
        )
    if other_revision:
        return Verdict(
            "not broken", True, f"{other_revision}It is not: it predicts their text well."
        )
    threshold, file = (TWO_BITS, "a 2-bit file") if revision else (EIGHT_BITS, "an 8-bit file")
    if threshold.is_met(totals):
        return Verdict(
            "right", True, f"The engine is right: it is as close to the service as {file} gets."
        )
    if revision and totals.service_nll == 0:  # as in the sets for V4
        return Verdict(
            "not broken",
            True,
            "The service gave these answers at temperature 0, with no probabilities, so they show "
            "only whether the engine is broken. It is not: it predicts their text well.",
        )
    return Verdict(
        "degraded",
        False,
        f"The engine is further from the service than {file} should be. A smaller file, --dense "
        "or --tail can cause that. Otherwise something is wrong: check the file with "
        "`doctor --sha256`, and compare with `--backend cpu`.",
    )

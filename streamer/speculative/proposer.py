"""An engine's source of draft tokens: copies from the context, and its DSpark draft if any."""

from __future__ import annotations

import functools
from array import array
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter

from dsv41_stream.errors import ReadError
from dsv41_stream.runtime.graph.batch import Batch
from dsv41_stream.runtime.models.base import Block
from dsv41_stream.runtime.runner.draft_runner import Anchor

from .controller import Acceptance, DraftController, DraftToken
from .dspark import draft_tokens
from .ngram import Copier

RunDraft = Callable[[Sequence[Anchor]], list[Block]]
SURE_COPY = 0.9  # a copy whose first token is this likely saves the draft model's pass
AGREEMENT_LEVELS = 32
RETRY_SECONDS = 300  # for a draft model that could not be read: each try may wait for a timeout


class Proposer:
    """Call `propose` for a batch, and `observe` once that has run.

    `total_wait` gives the seconds that the engine has waited for experts so far.
    """

    def __init__(
        self, run_draft: RunDraft | None, total_wait: Callable[[], float] = lambda: 0.0
    ) -> None:
        self._total_wait = total_wait
        self._run_draft = run_draft
        self._acceptance = Acceptance()
        self._controller = functools.cache(DraftController)  # one for each batch size
        self._copiers: dict[int, Copier] = defaultdict(Copier)  # by kv_id
        self._drafts: dict[int, list[DraftToken]] = {}  # by kv_id
        self._retry_at = 0.0

    def propose(
        self,
        contexts: Mapping[int, array[int]],
        max_drafted: Mapping[int, int],
        spare_rows: int,
        batch_size: int,
    ) -> dict[int, list[int]]:
        """Returns draft tokens by `kv_id`. The likeliest to be accepted get the spare rows."""
        controller = self._controller(batch_size)
        drafts = {kv_id: self.guess(kv_id, tokens) for kv_id, tokens in contexts.items()}
        may_run_model = (
            self._run_draft and controller.should_draft() and perf_counter() >= self._retry_at
        )
        anchors = self._anchors(drafts, contexts)[:spare_rows] if may_run_model else []
        if not anchors and not any(drafts.values()):  # most steps of prose
            return {}
        waited_before = self._total_wait()
        seconds = self._add_model_drafts(drafts, anchors) if anchors else 0.0
        self._drafts.update(drafts)

        ranked = []
        for kv_id, draft in drafts.items():
            chances = self._acceptance.chances(draft[: max_drafted[kv_id]])
            for index, chance in enumerate(chances[: controller.choose(chances)]):
                ranked.append((-chance, index, kv_id))
        ranked = sorted(ranked)[:spare_rows]
        if anchors:
            chances = [-negated for negated, _, _ in ranked]
            controller.account_pass(seconds, chances, self._total_wait() - waited_before)
        proposed: dict[int, list[int]] = {}
        for _, index, kv_id in ranked:
            proposed.setdefault(kv_id, []).append(drafts[kv_id][index].token)
        return proposed

    def guess(self, kv_id: int, tokens: array[int]) -> list[DraftToken]:
        """The draft that needs no model: a copy from the context."""
        return self._copiers[kv_id].guess(tokens)

    def _anchors(
        self, copies: Mapping[int, list[DraftToken]], contexts: Mapping[int, array[int]]
    ) -> list[Anchor]:
        """The contexts for which the draft model might do better than their copies."""
        return [
            Anchor(kv_id, len(tokens) - 1, tokens[-1])
            for kv_id, tokens in contexts.items()
            if len(tokens) > 1 and sum(self._acceptance.chances(copies[kv_id][:1])) < SURE_COPY
        ]

    def _add_model_drafts(
        self, drafts: dict[int, list[DraftToken]], anchors: Sequence[Anchor]
    ) -> float:
        """Run the draft model, and return the seconds that it took."""
        assert self._run_draft
        began = perf_counter()
        try:
            for anchor, block in zip(anchors, self._run_draft(anchors), strict=True):
                copy = drafts[anchor.kv_id]
                drafts[anchor.kv_id] = merged(copy, draft_tokens(block), self._acceptance)
        except ReadError:  # its file may have been damaged, or its drive unplugged
            self._retry_at = perf_counter() + RETRY_SECONDS
        return perf_counter() - began

    def observe(
        self, batch: Batch, sampled: Mapping[int, Sequence[int]], seconds: float, waited: float
    ) -> None:
        """Learn from a step's new tokens, by `kv_id`. Of its `seconds`, it `waited` for experts."""
        for kv_id, tokens in sampled.items():
            if draft := self._drafts.pop(kv_id, None):
                self._acceptance.judge(draft, tokens)
        num_tokens = sum(map(len, sampled.values()))
        controller = self._controller(len(batch.segments))
        controller.account_step(batch.num_rows, num_tokens, seconds, waited)

    def forget(self, kv_id: int) -> None:
        """The request has stopped running, so its context's tokens may change."""
        self._drafts.pop(kv_id, None)
        self._copiers.pop(kv_id, None)


def merged(
    one: Sequence[DraftToken], other: Sequence[DraftToken], acceptance: Acceptance
) -> list[DraftToken]:
    """Combine two drafts: their common prefix, with higher chances, then the better rest."""
    draft = []
    for ours, theirs in zip(one, other, strict=False):
        if ours.token != theirs.token:
            break
        both_wrong = (1 - ours.chance) * (1 - theirs.chance)
        level = int((1 - both_wrong) * AGREEMENT_LEVELS)
        draft.append(DraftToken(ours.token, chance=level / AGREEMENT_LEVELS))
    rests = [one[len(draft) :], other[len(draft) :]]
    return [*draft, *max(rests, key=lambda rest: sum(acceptance.chances(rest)))]

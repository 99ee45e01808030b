"""An engine's source of draft tokens: copies from the context, and its DSpark draft if any."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter

from dsv41_stream.runtime.graph.batch import Batch
from dsv41_stream.runtime.models.base import Block
from dsv41_stream.runtime.runner.draft_runner import Anchor

from .controller import DraftController, DraftToken
from .dspark import draft_tokens
from .ngram import copied

RunDraft = Callable[[Sequence[Anchor]], list[Block]]
SURE_COPY = 0.9  # a copy whose first token is this likely saves the draft model's pass
AGREEMENT_LEVELS = 32


class Proposer:
    """Call `propose` for a batch, and `observe` once that has run."""

    def __init__(self, run_draft: RunDraft | None) -> None:
        self._run_draft = run_draft
        self._controller = functools.cache(DraftController)  # one for each batch size
        self._drafts: dict[int, list[DraftToken]] = {}  # by kv_id
        self._seconds = 0.0

    def propose(
        self,
        contexts: Mapping[int, array[int]],
        max_drafted: Mapping[int, int],
        spare_rows: int,
        batch_size: int,
    ) -> dict[int, list[int]]:
        """Returns draft tokens by `kv_id`. The likeliest to be accepted get the spare rows."""
        controller = self._controller(batch_size)
        if not controller.should_draft():
            return {}
        began = perf_counter()
        drafts = {kv_id: self.guess(kv_id, tokens) for kv_id, tokens in contexts.items()}
        self._add_model_drafts(drafts, contexts, spare_rows, controller)
        self._drafts.update(drafts)
        self._seconds += perf_counter() - began

        ranked = []
        for kv_id, draft in drafts.items():
            worth_verifying = draft[: min(controller.choose(draft), max_drafted[kv_id])]
            for index, chance in enumerate(controller.chances(worth_verifying)):
                ranked.append((-chance, index, kv_id))
        proposed: dict[int, list[int]] = {}
        for _, index, kv_id in sorted(ranked)[:spare_rows]:
            proposed.setdefault(kv_id, []).append(drafts[kv_id][index].token)
        return proposed

    def guess(self, kv_id: int, tokens: array[int]) -> list[DraftToken]:
        """The draft that needs no model: a copy from the context."""
        return copied(tokens)

    def _add_model_drafts(
        self,
        drafts: dict[int, list[DraftToken]],
        contexts: Mapping[int, array[int]],
        spare_rows: int,
        controller: DraftController,
    ) -> None:
        if self._run_draft is None:
            return
        anchors = [
            Anchor(kv_id, len(tokens) - 1, tokens[-1])
            for kv_id, tokens in contexts.items()
            if len(tokens) > 1 and max(controller.chances(drafts[kv_id]), default=0) < SURE_COPY
        ][:spare_rows]
        blocks = self._run_draft(anchors) if anchors else []
        for anchor, block in zip(anchors, blocks, strict=True):
            drafts[anchor.kv_id] = merged(drafts[anchor.kv_id], draft_tokens(block), controller)

    def observe(self, batch: Batch, seconds: float, sampled: Mapping[int, Sequence[int]]) -> None:
        """Learn from a step that took `seconds`. `sampled` has each `kv_id`'s new tokens."""
        controller = self._controller(len(batch.segments))
        for kv_id, tokens in sampled.items():
            controller.judge(self._drafts.pop(kv_id, ()), tokens)
        verified = sum(segment.num_draft_tokens for segment in batch.segments)
        accepted = sum(max(len(tokens) - 1, 0) for tokens in sampled.values())
        controller.account(self._seconds, seconds, verified, accepted)
        self._seconds = 0.0

    def forget(self, kv_id: int) -> None:
        self._drafts.pop(kv_id, None)


def merged(
    one: Sequence[DraftToken], other: Sequence[DraftToken], controller: DraftController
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
    return [*draft, *max(rests, key=lambda rest: sum(controller.chances(rest)))]

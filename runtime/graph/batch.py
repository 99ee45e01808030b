"""What one step computes. It holds ids and lengths, and no tensors."""

from __future__ import annotations

from collections.abc import Sequence
from enum import StrEnum
from typing import Any, NamedTuple

MAX_DECODE_ROWS = 16  # of all the contexts in a decode step
CHECKPOINT_SPACING = 16384  # each multiple is a checkpoint, and no wave crosses one


class Phase(StrEnum):
    """A batch has one phase, by which `triton` picks its kernels."""

    PREFILL = "prefill"
    DECODE = "decode"
    DRAFT = "draft"


class Segment(NamedTuple):
    """One context's tokens in a batch."""

    kv_id: int
    position: int  # of the first row
    token_ids: Sequence[int]  # one for each row; negative at an image position
    earlier_ids: Sequence[int] = ()  # the few before them, for Engram's n-grams
    num_draft_tokens: int = 0  # the last rows, which are only guesses
    # The rest is for prefill, and its positions may lie in later waves. Decode rows all get logits.
    logits_from: int = 0  # the first position whose logits are wanted
    checkpoints: tuple[int, ...] = ()  # lengths to keep the state at; the last is the prompt's
    tail_start: int = 0  # with a bounded tail, the late layers begin at this position
    next_ids: Sequence[int] = ()  # of the next wave, whose Engram rows can be prefetched
    image_rows: Sequence[Any] = ()  # float32 [hidden] for each negative id, in order

    @property
    def end(self) -> int:
        return self.position + len(self.token_ids)

    def is_whole(self, length: int) -> bool:
        """Whether the checkpoint at `length` has every layer's window, despite a bounded tail."""
        return not self.tail_start or length > self.logits_from


class Batch(NamedTuple):
    """The work of one step."""

    phase: Phase
    segments: tuple[Segment, ...]

    @property
    def num_rows(self) -> int:
        rows = 0
        for segment in self.segments:  # quicker than `sum`, and a step asks a dozen times
            rows += len(segment.token_ids)
        return rows

    def is_same(self, other: Batch) -> bool:
        """Equality without the image rows, which their token ids already identify."""
        if self is other:
            return True
        ours = [segment._replace(image_rows=()) for segment in self.segments]
        theirs = [segment._replace(image_rows=()) for segment in other.segments]
        return self.phase is other.phase and ours == theirs

    @property
    def can_pause(self) -> bool:
        """True for a long prefill, which has its own workspace. All else uses the decode one."""
        return self.num_rows > MAX_DECODE_ROWS

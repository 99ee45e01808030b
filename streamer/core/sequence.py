"""A context as the engine sees it: its tokens, and the id of its KV cache."""

from __future__ import annotations

import itertools
from array import array

from dsv41_stream.common.options import whole_number
from dsv41_stream.common.types import Floats
from dsv41_stream.errors import InputError
from dsv41_stream.executor import Executor
from dsv41_stream.vision.placement import Placed, cut


class SequenceState:
    """The tokens of one context.

    Its KV cache may hold fewer positions than that, or more. Each request first lines the two up.

    The engine thread never changes a caller's `tokens` in place: it assigns a new array. So the
    reader of `generate`, who alone appends, can tell that another call has changed the context.
    """

    def __init__(self, kv_ids: itertools.count[int]) -> None:
        self.kv_id = next(kv_ids)
        self.tokens = array("i")
        self.images: Placed = ()  # kept for a `Context`, whose rewind may prefill them again
        self.prompt_end = 0  # later tokens were generated
        self.prompt_logits: Floats | None = None  # [vocab], of the prompt's last token
        self.closed = False

    @property
    def last_logits(self) -> Floats | None:
        return self.prompt_logits if len(self.tokens) == self.prompt_end else None

    def check_open(self) -> None:
        if self.closed:
            raise InputError("The context is closed. Open another.")

    def reusable(self, executor: Executor, length: int) -> int:
        """How many of the first `length` tokens need not be computed again."""
        return executor.reusable(self.kv_id, min(length, len(self.tokens)))

    def rewind(self, executor: Executor, length: int) -> None:
        length = whole_number("The length to rewind to", length, 0, len(self.tokens))
        executor.truncate(self.kv_id, length)
        if length < len(self.tokens):
            self.tokens = self.tokens[:length]
            self.images = cut(self.images, length)
            self.prompt_end = min(self.prompt_end, length)
            self.prompt_logits = None

    def rewind_bounded(self, executor: Executor, length: int, tail_window: int) -> None:
        """Rewind with `tail=bounded`. The next step prefills the last window, like a new prompt.

        Continuing from the ring buffers would give other logits, and how far back they reach
        depends on timing and on drafts.
        """
        before = len(self.tokens)
        self.rewind(executor, length)
        if len(self.tokens) < before:
            self.prompt_end = len(self.tokens)
            executor.truncate(self.kv_id, max(self.prompt_end - tail_window, 0))

    def copy_from(self, executor: Executor, source: SequenceState, length: int) -> None:
        """Become a fork of the first `length` tokens of `source`."""
        executor.copy(source.kv_id, self.kv_id, length)
        self.tokens = source.tokens[:length]
        self.images = cut(source.images, length)
        self.prompt_end = min(source.prompt_end, length)
        self.prompt_logits = source.prompt_logits if length >= source.prompt_end else None

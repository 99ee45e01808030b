"""A context's tokens and attention state, and the transaction in which a step changes them."""

from __future__ import annotations

import threading
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dsv41_stream.engram.tables import Floats
from dsv41_stream.errors import Cancelled, InputError
from dsv41_stream.kv_cache.cache import KVCache
from dsv41_stream.runtime.model_runner import Step

from .engine_core import EngineCore

Cancel = threading.Event | Callable[[], object] | None


class SequenceState:
    """The state may lag behind the tokens, or run ahead on guesses. Each step first lines it up."""

    def __init__(self, core: EngineCore) -> None:
        self.core, self.number = core, next(core.context_numbers)
        self.tokens = array("i")
        self.logits: Floats | None = None  # of the last token, if it has been run
        self.prompt_end = 0  # later tokens were generated
        self.closed = False
        self._state: KVCache | None = None

    def state(self) -> KVCache:
        """Allocated by the first turn that needs it."""
        self._state = self._state or KVCache(self.core.network, self.core.backend)
        return self._state

    def reusable(self, length: int) -> int:
        state = self._state
        return state.nearest(min(length, len(self.tokens))) if state else 0

    def replace(self, tokens: array[int], logits: Floats | None, prompt_end: int) -> None:
        self.tokens, self.logits, self.prompt_end = tokens, logits, prompt_end

    @contextmanager
    def turn(self, cancel: Cancel = None) -> Iterator[KVCache]:
        self.check_open()
        with self.core.turns.take(lambda: self.poll(cancel)):
            self.check_open()
            try:
                yield self.state()
            finally:
                self.core.backend.bind([])
                if self.closed:
                    self.close()

    def run(self, state: KVCache, step: Step) -> None:
        end = step.record.position + step.record.tokens
        state.begin(end)
        self.core.runner.run(step)
        state.length = end

    def poll(self, cancel: Cancel) -> None:
        asked = cancel is not None and (cancel() if callable(cancel) else cancel.is_set())
        if asked or self.closed or self.core.closed:
            raise Cancelled("The step was cancelled.")

    def check_open(self) -> None:
        if self.closed or self.core.closed:
            what = "engine" if self.core.closed else "context"
            raise InputError(f"The {what} is closed. Open another.")

    def check_not_empty(self) -> None:
        if not self.tokens:
            raise InputError("The context is empty. Feed it a prompt before generating.")

    def check_room(self, count: int) -> None:
        self.check_open()
        if len(self.tokens) + count > (limit := self.core.plan.context_length):
            raise InputError(
                f"{len(self.tokens) + count:,} tokens do not fit a context length of {limit:,}. "
                "Shorten the text, or raise the context length (--context-length)."
            )

    def close(self) -> None:
        self.closed, self._state, self.logits = True, None, None

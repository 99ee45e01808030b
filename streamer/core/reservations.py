"""The contexts that callers hold open as `Context` objects. They outlast a sleep."""

from __future__ import annotations

import itertools

from dsv41_stream.errors import InputError

from .sequence import SequenceState


class Reservations:
    """Hands out at most `capacity` contexts. Each gets its KV cache with its first job."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.kv_ids = itertools.count()  # chats take theirs from here too
        self.sequences: list[SequenceState] = []  # empty only until the first. Some may be closed

    def reserve(self) -> SequenceState:
        """A new, empty context. Call it under the API's lock."""
        self.check_not_all_reserved()
        sequence = SequenceState(self.kv_ids)
        self.sequences = [*(each for each in self.sequences if not each.closed), sequence]
        return sequence

    def check_not_all_reserved(self) -> None:
        if sum(not sequence.closed for sequence in self.sequences) >= self.capacity:
            raise InputError(
                f"All {self.capacity} contexts that the plan has room for are open. "
                "Close one, or open the engine with more `contexts`."
            )

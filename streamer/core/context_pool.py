"""The one pool of contexts, which is also the prefix cache in memory.

A context is either reserved, for a `Context` object of the caller's, or holds a conversation: a
chat that is running, or one that is kept for its next turn.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dsv41_stream.chat.prompts import Prompt, shared_length
from dsv41_stream.executor import Executor

from .background.operations import Operation
from .context_room import ContextRoom
from .disk.prefix_cache import StateFolder
from .reservations import Reservations
from .sequence import SequenceState


class PartialPrefill(NamedTuple):
    """How far a prefill had got when it was cancelled. A retry resumes there."""

    num_computed: int
    checkpoints: tuple[int, ...]


@dataclass(eq=False)
class Conversation:
    """A context that chats use."""

    sequence: SequenceState
    prompt: Prompt  # its latest
    room: int = 0  # the tokens that it may grow to
    size: int = 0  # the bytes of the plan that those take
    busy: bool = False  # a request is using it
    partial_prefill: PartialPrefill | None = None
    priority: int = 0  # the lowest is evicted first
    is_dirty: bool = False  # it has changed since it was last saved

    def shared_length(self, prompt: Prompt) -> int:
        """The length of the common prefix, less the prompt's last token: that gives logits."""
        if prompt.salt != self.prompt.salt:
            return 0
        return shared_length(np.array(self.sequence.tokens, np.int32), prompt.tokens[:-1])

    def has_same_prompt(self, prompt: Prompt) -> bool:
        return prompt.salt == self.prompt.salt and np.array_equal(prompt.tokens, self.prompt.tokens)

    def is_continued_by(self, prompt: Prompt) -> bool:
        """Whether it is idle, and the prompt is its next turn."""
        repeated = shared_length(self.prompt.tokens, prompt.tokens)
        return not self.busy and repeated >= self.prompt.reusable_length


class ContextPool:
    """Hands out the plan's contexts. Short conversations may share the room of one.

    It evicts by GreedyDual. A conversation's priority is the tokens that a new prefill would cost,
    on top of a floor that rises with each eviction. So a long one outlives many short ones, until
    prefilling those again has cost as much as it would.

    Methods that may touch the state folder are `Operation`s. Start none while `is_busy`.
    """

    def __init__(
        self,
        executor: Executor,
        room: ContextRoom,
        reservations: Reservations,
        folder: StateFolder | None,
    ) -> None:
        self.reservations = reservations
        self.is_busy = False
        self._executor = executor
        self.room = room
        self._kv_ids = reservations.kv_ids
        self._folder = folder
        self._allocated: set[int] = set()  # the kv_ids of reserved contexts that have a KV cache
        self._conversations: dict[int, Conversation] = {}  # by kv_id, least recently used first
        self._floor = 0

    @property
    def available_bytes(self) -> int:
        """The room that is free, or that holds idle conversations."""
        return self._free_bytes + sum(conversation.size for conversation in self._idle())

    # Reserved contexts

    def unallocated(self, sequences: Iterable[SequenceState]) -> list[SequenceState]:
        return [sequence for sequence in sequences if sequence.kv_id not in self._allocated]

    def allocate_reserved(self, sequence: SequenceState) -> Operation[None]:
        """Give it a KV cache, evicting a conversation if need be. Needs `available_bytes`."""
        with self._exclusive():
            yield from self._make_room(self.room.whole_bytes)
            self._executor.allocate(sequence.kv_id)
            self._allocated.add(sequence.kv_id)

    def free_reserved(self, sequence: SequenceState) -> None:
        if sequence.kv_id in self._allocated:
            self._allocated.remove(sequence.kv_id)
            self._executor.free(sequence.kv_id)

    # Conversations

    def acquire(
        self, prompt: Prompt, room: int, reuse: bool, has_twin: bool
    ) -> Operation[Conversation]:
        """A context with the longest cached prefix, and room for `room` tokens.

        With `has_twin`, that may be the whole prompt, with its logits. Needs `available_bytes`.
        """
        length = len(prompt.tokens)
        twin = self._twin_of(prompt) if has_twin else None
        logits = twin.sequence.prompt_logits if twin else None
        with self._exclusive():
            if twin:
                conversation = yield from self._take_or_fork(twin, length, prompt, room)
            elif reuse:
                conversation = yield from self._reuse(prompt, room)
            else:
                conversation = yield from self._new_conversation(prompt, room)
            yield from self._make_room(self.room.bytes_of(room) - conversation.size, conversation)
        sequence = conversation.sequence
        if twin:
            sequence.rewind(self._executor, length)
            sequence.prompt_logits = logits
        elif not conversation.partial_prefill:
            sequence.rewind(self._executor, conversation.shared_length(prompt))
        self._resize(conversation, room)
        conversation.prompt = prompt
        conversation.busy = True
        conversation.is_dirty = True
        return conversation

    def grow(self, kv_id: int, room: int) -> int:
        """Give a running chat room for more tokens, and return those. Needs `available_bytes`."""
        conversation = self._conversations[kv_id]
        for _ in self._make_room(self.room.bytes_of(room) - conversation.size):
            raise AssertionError("only a state folder makes an eviction wait")
        self._resize(conversation, room)
        return conversation.room

    def cached_length(self, prompt: Prompt) -> int:
        """How many of the prompt's tokens the conversations in memory could spare it."""
        return self._best_source(prompt)[0]

    def release(self, kv_id: int, partial_prefill: PartialPrefill | None = None) -> None:
        conversation = self._conversations[kv_id] = self._conversations.pop(kv_id)
        conversation.busy = False
        conversation.partial_prefill = partial_prefill
        sequence = conversation.sequence
        cost = sequence.reusable(self._executor, len(sequence.tokens))
        conversation.priority = self._floor + (
            partial_prefill.num_computed if partial_prefill else cost
        )

    def next_unsaved(self) -> Conversation | None:
        """An idle conversation to save. Saving a partial prefill would lose its finished waves."""
        idle = self._idle() if self._folder else []
        return next((each for each in idle if each.is_dirty and not each.partial_prefill), None)

    def save_all(self) -> Operation[None]:
        return self.save(list(self._conversations.values()))

    def save(self, conversations: list[Conversation]) -> Operation[None]:
        with self._exclusive():
            for conversation in conversations:
                yield from self._save(conversation)

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        assert not self.is_busy
        self.is_busy = True
        try:
            yield
        finally:
            self.is_busy = False

    @property
    def _free_bytes(self) -> int:
        taken = sum(conversation.size for conversation in self._conversations.values())
        return self.room.total_bytes - len(self._allocated) * self.room.whole_bytes - taken

    def _resize(self, conversation: Conversation, room: int) -> None:
        room = self.room.length_for(room)
        if room < conversation.room:
            self._executor.trim(conversation.sequence.kv_id, room)
        conversation.room = room
        conversation.size = self.room.bytes_of(room)

    def _idle(self) -> list[Conversation]:
        return [each for each in self._conversations.values() if not each.busy]

    def _twin_of(self, prompt: Prompt) -> Conversation | None:
        """A conversation that has the state and the logits at the end of this very prompt."""
        length = len(prompt.tokens)
        for conversation in self._conversations.values():
            sequence = conversation.sequence
            has_logits = sequence.prompt_end == length and sequence.prompt_logits is not None
            if has_logits and conversation.has_same_prompt(prompt):
                return conversation if sequence.reusable(self._executor, length) == length else None
        return None

    def _reuse(self, prompt: Prompt, room: int) -> Operation[Conversation]:
        for conversation in self._idle():
            if conversation.partial_prefill and conversation.has_same_prompt(prompt):
                return conversation
        if self._folder and (loaded := (yield from self._from_disk(self._folder, prompt, room))):
            return loaded
        _, source = self._best_source(prompt)
        if not source:
            return (yield from self._new_conversation(prompt, room))
        return (yield from self._take_or_fork(source, source.shared_length(prompt), prompt, room))

    def _from_disk(
        self, folder: StateFolder, prompt: Prompt, room: int
    ) -> Operation[Conversation | None]:
        """Load the file with the longest prefix, if that beats every conversation in memory."""
        tried = set()
        while path := (yield from folder.find(prompt, self._best_source(prompt)[0])):
            if path in tried:
                break
            tried.add(path)
            conversation = yield from self._new_conversation(prompt, room)
            is_loaded = None
            try:
                is_loaded = yield from folder.load(path, conversation.sequence)
            finally:
                if not is_loaded:
                    self._discard(conversation)
            if is_loaded:
                return conversation
        return None

    def _best_source(self, prompt: Prompt) -> tuple[int, Conversation | None]:
        """The most tokens that can be reused, and from which conversation, busy or not."""
        best = (0, False)
        source = None
        for conversation in self._conversations.values():
            saved = conversation.sequence.reusable(
                self._executor, conversation.shared_length(prompt)
            )
            if saved and (rank := (saved, conversation.is_continued_by(prompt))) > best:
                best = rank
                source = conversation
        return best[0], source

    def _take_or_fork(
        self, source: Conversation, length: int, prompt: Prompt, room: int
    ) -> Operation[Conversation]:
        """Take `source` for its own next turn, or if it would be evicted next. Else fork it."""
        saved = source.sequence.reusable(self._executor, length)
        size = self.room.bytes_of(room)

        def loss(conversation: Conversation) -> int:
            return conversation.priority - (saved if conversation is source else 0)

        if not source.is_continued_by(prompt):
            while self._free_bytes < size and (victim := min(self._idle(), key=loss)) is not source:
                yield from self._evict(victim)
            if self._free_bytes >= size:
                copy = yield from self._new_conversation(prompt, room)
                copy.sequence.copy_from(self._executor, source.sequence, length)
                return copy
            self._floor = max(self._floor, loss(source))
            yield from self._save(source)
        source.partial_prefill = None
        return source

    def _new_conversation(self, prompt: Prompt, room: int) -> Operation[Conversation]:
        yield from self._make_room(self.room.bytes_of(room))
        conversation = Conversation(SequenceState(self._kv_ids), prompt)
        self._executor.allocate(conversation.sequence.kv_id)
        self._conversations[conversation.sequence.kv_id] = conversation
        self._resize(conversation, room)
        return conversation

    def _make_room(self, size: int, kept: Conversation | None = None) -> Operation[None]:
        while self._free_bytes < size:
            others = (each for each in self._idle() if each is not kept)
            yield from self._evict(min(others, key=lambda each: each.priority))

    def _evict(self, conversation: Conversation) -> Operation[None]:
        self._floor = max(self._floor, conversation.priority)
        yield from self._save(conversation)
        self._discard(conversation)

    def _discard(self, conversation: Conversation) -> None:
        del self._conversations[conversation.sequence.kv_id]
        self._executor.free(conversation.sequence.kv_id)

    def _save(self, conversation: Conversation) -> Operation[None]:
        """Saves a clean one too, since its file may have been deleted to make room."""
        if self._folder:
            conversation.is_dirty = False
            conversation.partial_prefill = (
                None  # a save takes the cache back to its last checkpoint
            )
            yield from self._folder.save(conversation.sequence, conversation.prompt)

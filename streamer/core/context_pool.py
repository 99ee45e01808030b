"""The one pool of contexts: the host's own, and conversations kept for their next turn."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dsv41_stream.chat.prompts import Prompt, shared_length
from dsv41_stream.errors import InputError
from dsv41_stream.executor import Executor

from .disk.context_files import Operation
from .sequence import SequenceState
from .state_folder import StateFolder


class UnfinishedPrompt(NamedTuple):
    """How far a prompt had got when its client left."""

    num_computed: int
    checkpoints: tuple[int, ...]


@dataclass(eq=False)
class Conversation:
    sequence: SequenceState
    prompt: Prompt  # the last one that it was given
    busy: bool = False
    unfinished: UnfinishedPrompt | None = None
    priority: int = 0  # the lowest is evicted first
    has_changed: bool = False  # since it was last given to the state folder

    def shared_with(self, prompt: Prompt) -> int:
        """The prompt's last token is always read, for its logits."""
        if prompt.salt != self.prompt.salt:
            return 0
        return shared_length(np.array(self.sequence.tokens, np.int32), prompt.tokens[:-1])

    def has_same(self, prompt: Prompt) -> bool:
        return prompt.salt == self.prompt.salt and np.array_equal(prompt.tokens, self.prompt.tokens)

    def continues_as(self, prompt: Prompt) -> bool:
        repeated = shared_length(self.prompt.tokens, prompt.tokens)
        return not self.busy and repeated >= self.prompt.stem


class ContextPool:
    """Hands out the plan's contexts, and is the prefix cache.

    Evicts by GreedyDual. A conversation's priority is the tokens that it would cost to read again,
    on top of a floor that rises with each eviction. So a long one outlives many short ones, until
    reading those again has cost as much as it would.

    What may touch the state folder is an `Operation`. Only one runs at a time: see `is_busy`.
    """

    def __init__(
        self,
        executor: Executor,
        capacity: int,
        kv_ids: itertools.count[int],
        folder: StateFolder | None,
    ) -> None:
        self.is_busy = False
        self._executor = executor
        self._capacity = capacity
        self._kv_ids = kv_ids
        self._folder = folder
        self._reserved: list[SequenceState] = []  # the host's, with or without a KV cache
        self._host_ids: set[int] = set()  # those that have one
        self._conversations: dict[int, Conversation] = {}  # by kv_id, least recently used first
        self._floor = 0

    @property
    def num_available(self) -> int:
        """Contexts that are free, or that hold an idle conversation."""
        num_busy = sum(conversation.busy for conversation in self._conversations.values())
        return self._capacity - len(self._host_ids) - num_busy

    # The host's contexts

    def reserve(self) -> SequenceState:
        """A new context, which gets its KV cache at its first job. Called under the API's lock."""
        self.check_host_leaves_one()
        sequence = SequenceState(self._kv_ids)
        self._reserved = [*(each for each in self._reserved if not each.closed), sequence]
        return sequence

    def check_host_leaves_one(self) -> None:
        if sum(not sequence.closed for sequence in self._reserved) >= self._capacity:
            raise InputError(
                f"All {self._capacity} contexts that the plan has room for are open. "
                "Close one, or open the engine with more `contexts`."
            )

    def without_cache(self, sequences: Iterable[SequenceState]) -> list[SequenceState]:
        return [sequence for sequence in sequences if sequence.kv_id not in self._host_ids]

    def open_for_host(self, sequence: SequenceState) -> Operation[None]:
        """Give it a KV cache. A context must be available."""
        with self._exclusive():
            yield from self._make_room()
            self._executor.allocate(sequence.kv_id)
            self._host_ids.add(sequence.kv_id)

    def close_for_host(self, sequence: SequenceState) -> None:
        if sequence.kv_id in self._host_ids:
            self._host_ids.remove(sequence.kv_id)
            self._executor.free(sequence.kv_id)

    # Conversations

    def acquire(self, prompt: Prompt, reuse: bool) -> Operation[Conversation]:
        """A context that holds a start of the prompt. One must be available."""
        with self._exclusive():
            conversation = yield from (self._resume(prompt) if reuse else self._empty(prompt))
        if not conversation.unfinished:
            conversation.sequence.rewind(self._executor, conversation.shared_with(prompt))
        conversation.prompt = prompt
        conversation.busy = True
        conversation.has_changed = True
        return conversation

    def release(self, kv_id: int, unfinished: UnfinishedPrompt | None = None) -> None:
        conversation = self._conversations[kv_id] = self._conversations.pop(kv_id)
        conversation.busy = False
        conversation.unfinished = unfinished
        sequence = conversation.sequence
        cost = sequence.reusable(self._executor, len(sequence.tokens))
        conversation.priority = self._floor + (unfinished.num_computed if unfinished else cost)

    def next_idle_save(self) -> Operation[None] | None:
        """Saves one changed conversation. Saving an unfinished prompt would lose its waves."""
        for conversation in self._idle() if self._folder else ():
            if conversation.has_changed and not conversation.unfinished:
                return self._save_each([conversation])
        return None

    def save_all(self) -> Operation[None]:
        return self._save_each(list(self._conversations.values()))

    def _save_each(self, conversations: list[Conversation]) -> Operation[None]:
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
    def _full(self) -> bool:
        return len(self._host_ids) + len(self._conversations) >= self._capacity

    def _idle(self) -> list[Conversation]:
        return [each for each in self._conversations.values() if not each.busy]

    def _resume(self, prompt: Prompt) -> Operation[Conversation]:
        for conversation in self._idle():
            if conversation.unfinished and conversation.has_same(prompt):
                return conversation
        if self._folder and (loaded := (yield from self._from_disk(self._folder, prompt))):
            return loaded
        saved, source = self._best_source(prompt)
        return (yield from (self._branch(source, saved, prompt) if source else self._empty(prompt)))

    def _from_disk(self, folder: StateFolder, prompt: Prompt) -> Operation[Conversation | None]:
        """None unless a file saves more tokens than any conversation in memory."""
        tried = set()
        while path := (yield from folder.find(prompt, self._best_source(prompt)[0])):
            if path in tried:
                break
            tried.add(path)
            conversation = yield from self._empty(prompt)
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
        """The conversation that saves the most tokens, busy or not, and how many."""
        best = (0, False)
        source = None
        for conversation in self._conversations.values():
            saved = conversation.sequence.reusable(self._executor, conversation.shared_with(prompt))
            if saved and (rank := (saved, conversation.continues_as(prompt))) > best:
                best = rank
                source = conversation
        return best[0], source

    def _branch(self, source: Conversation, saved: int, prompt: Prompt) -> Operation[Conversation]:
        """The source itself for its own next turn, or if it is the next to go. Else a copy."""

        def loss(conversation: Conversation) -> int:
            return conversation.priority - (saved if conversation is source else 0)

        if not source.continues_as(prompt):
            victim = min(self._idle(), key=loss) if self._full else None
            if victim is not source:
                if victim:
                    yield from self._evict(victim)
                copy = yield from self._empty(prompt)
                copy.sequence.copy_from(self._executor, source.sequence, source.shared_with(prompt))
                return copy
            self._floor = max(self._floor, loss(source))
            yield from self._save(source)
        source.unfinished = None
        return source

    def _empty(self, prompt: Prompt) -> Operation[Conversation]:
        yield from self._make_room()
        conversation = Conversation(SequenceState(self._kv_ids), prompt)
        self._executor.allocate(conversation.sequence.kv_id)
        self._conversations[conversation.sequence.kv_id] = conversation
        return conversation

    def _make_room(self) -> Operation[None]:
        if self._full:
            yield from self._evict(min(self._idle(), key=lambda each: each.priority))

    def _evict(self, conversation: Conversation) -> Operation[None]:
        self._floor = max(self._floor, conversation.priority)
        yield from self._save(conversation)
        self._discard(conversation)

    def _discard(self, conversation: Conversation) -> None:
        del self._conversations[conversation.sequence.kv_id]
        self._executor.free(conversation.sequence.kv_id)

    def _save(self, conversation: Conversation) -> Operation[None]:
        """Also one that has not changed, since its file may have been deleted to make room."""
        if self._folder:
            conversation.has_changed = False
            conversation.unfinished = None  # a save takes the cache back to its last checkpoint
            yield from self._folder.save(conversation.sequence, conversation.prompt)

"""Who has the plan's contexts: the host's own, and conversations kept for their next turn."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dsv41_stream.chat.prompts import Prompt, shared_length
from dsv41_stream.executor.base import Executor

from .disk_cache import DiskPrefixCache
from .sequence import SequenceState


class PausedPrompt(NamedTuple):
    """How far a prompt had got when its client left."""

    num_computed: int
    checkpoints: tuple[int, ...]


@dataclass(eq=False)
class Conversation:
    sequence: SequenceState
    prompt: Prompt  # the last one that it was given
    busy: bool = True
    paused: PausedPrompt | None = None
    priority: int = 0  # the lowest is evicted first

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


class PrefixCache:
    """Evicts by GreedyDual. A conversation's priority is the tokens that it would cost to read
    again, on top of a floor that rises with each eviction. So a long one outlives many short ones,
    until reading those again has cost as much as it would.
    """

    def __init__(
        self,
        executor: Executor,
        capacity: int,
        kv_ids: itertools.count[int],
        disk: DiskPrefixCache | None,
    ) -> None:
        self._executor = executor
        self._capacity = capacity
        self._kv_ids = kv_ids
        self._disk = disk
        self._host_ids: set[int] = set()
        self._conversations: dict[int, Conversation] = {}  # by kv_id, least recently used first
        self._floor = 0

    def open_for_host(self, sequence: SequenceState) -> bool:
        """Gives it a KV cache, unless it has one. False while running chats use them all."""
        if sequence.kv_id not in self._host_ids:
            if not self._make_room():
                return False
            self._executor.allocate(sequence.kv_id)
            self._host_ids.add(sequence.kv_id)
        return True

    def close_for_host(self, sequence: SequenceState) -> None:
        if sequence.kv_id in self._host_ids:
            self._host_ids.remove(sequence.kv_id)
            self._executor.free(sequence.kv_id)

    def acquire(self, prompt: Prompt, reuse: bool) -> Conversation | None:
        """A context that holds a start of the prompt. None while running chats use them all."""
        if self._full and not self._idle():
            return None
        conversation = self._resume(prompt) if reuse else self._empty(prompt)
        conversation.prompt = prompt
        conversation.busy = True
        if not conversation.paused:
            conversation.sequence.rewind(self._executor, conversation.shared_with(prompt))
        return conversation

    def release(self, kv_id: int, paused: PausedPrompt | None = None) -> None:
        conversation = self._conversations[kv_id] = self._conversations.pop(kv_id)
        conversation.busy = False
        conversation.paused = paused
        sequence = conversation.sequence
        cost = sequence.reusable(self._executor, len(sequence.tokens))
        conversation.priority = self._floor + (paused.num_computed if paused else cost)

    def save_all(self) -> None:
        for conversation in self._conversations.values():
            self._save(conversation)

    @property
    def _full(self) -> bool:
        return len(self._host_ids) + len(self._conversations) >= self._capacity

    def _idle(self) -> list[Conversation]:
        return [each for each in self._conversations.values() if not each.busy]

    def _resume(self, prompt: Prompt) -> Conversation:
        for conversation in self._idle():
            if conversation.paused and conversation.has_same(prompt):
                return conversation
        saved, source = self._best_source(prompt)
        disk = None if prompt.salt else self._disk
        while disk and (path := disk.find(prompt.tokens[:-1], longer_than=saved)):
            conversation = self._empty(prompt)
            if disk.load(path, conversation.sequence):
                return conversation
            self._discard(conversation)
            saved, source = self._best_source(prompt)
        return self._branch(source, saved, prompt) if source else self._empty(prompt)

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

    def _branch(self, source: Conversation, saved: int, prompt: Prompt) -> Conversation:
        """The source itself for its own next turn, or if it is the next to go. Else a copy."""

        def loss(conversation: Conversation) -> int:
            return conversation.priority - (saved if conversation is source else 0)

        if not source.continues_as(prompt):
            victim = min(self._idle(), key=loss) if self._full else None
            if victim is not source:
                if victim:
                    self._evict(victim)
                copy = self._empty(prompt)
                copy.sequence.copy_from(self._executor, source.sequence, source.shared_with(prompt))
                return copy
            self._floor = max(self._floor, loss(source))
            self._save(source)
        source.paused = None
        return source

    def _empty(self, prompt: Prompt) -> Conversation:
        self._make_room()
        conversation = Conversation(SequenceState(self._kv_ids), prompt, busy=False)
        self._executor.allocate(conversation.sequence.kv_id)
        self._conversations[conversation.sequence.kv_id] = conversation
        return conversation

    def _make_room(self) -> bool:
        if self._full and (idle := self._idle()):
            self._evict(min(idle, key=lambda conversation: conversation.priority))
        return not self._full

    def _evict(self, conversation: Conversation) -> None:
        self._floor = max(self._floor, conversation.priority)
        self._save(conversation)
        self._discard(conversation)

    def _discard(self, conversation: Conversation) -> None:
        del self._conversations[conversation.sequence.kv_id]
        self._executor.free(conversation.sequence.kv_id)

    def _save(self, conversation: Conversation) -> None:
        if self._disk and not conversation.prompt.salt:
            self._disk.save(conversation.sequence, conversation.prompt)

"""Prefix reuse: which context reads a prompt, and which conversation makes room for it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dsv41_stream.chat.prompts import Prompt, shared_length
from dsv41_stream.errors import Cancelled, InputError

from .disk_cache import DiskPrefixCache

if TYPE_CHECKING:
    from dsv41_stream.api.context import Context
    from dsv41_stream.api.engine import Engine

_POLL_SECONDS = 0.05


@dataclass(eq=False)
class _Entry:
    context: Context
    prompt: Prompt  # the last one that it was given
    thread: int | None  # who is answering on it


def _shared(context: Context, prompt: Prompt) -> int:
    """The prompt's last token is always read, for its logits."""
    return shared_length(np.array(context.tokens, np.int32), prompt.tokens[:-1])


class PrefixCache:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.shelf: DiskPrefixCache | None = None
        self._entries: list[_Entry] = []  # least recently used first
        # The engine calls `release_idle` under its own lock, so this one is never held while
        # calling the engine. One thread at a time chooses a context, outside it.
        self._changed = threading.Condition()
        self._choosing = False
        self._source: _Entry | None = None  # being copied, and so not to be closed

    @contextlib.contextmanager
    def lease(
        self, prompt: Prompt, reuse: bool, cancelled: Callable[[], bool]
    ) -> Iterator[Context]:
        """A context that holds a start of the prompt. Waits while other chats use them all."""
        entry = None
        while entry is None:
            entry = self._try_lease(prompt, reuse, cancelled)
        try:
            yield entry.context
        finally:
            empty = not entry.context.reusable(len(prompt.tokens))  # cancelled early: first to go
            with self._changed:
                entry.thread = None
                if entry in self._entries:
                    self._entries.remove(entry)
                    self._entries.insert(0 if empty else len(self._entries), entry)
                self._changed.notify_all()

    def release_idle(self) -> bool:
        with self._changed:
            idle = [entry for entry in self._idle() if entry is not self._source]
            if not idle:
                return False
            self._entries.remove(idle[0])
        self._retire(idle[0])
        return True

    def close(self) -> None:
        with self._changed:
            entries, self._entries = self._entries, []
            self._changed.notify_all()
        for entry in entries:
            self._retire(entry)

    def _idle(self) -> list[_Entry]:
        return [entry for entry in self._entries if entry.thread is None]

    def _retire(self, entry: _Entry) -> None:
        with contextlib.closing(entry.context):
            self._shelve(entry)

    def _shelve(self, entry: _Entry) -> None:
        if self.shelf:
            self.shelf.save(entry.context, entry.prompt)

    def _try_lease(
        self, prompt: Prompt, reuse: bool, cancelled: Callable[[], bool]
    ) -> _Entry | None:
        if cancelled():
            raise Cancelled("The chat was cancelled while it waited for a context.")
        with self._changed:
            if self._choosing:
                self._changed.wait(_POLL_SECONDS)
                return None
            self._choosing = True
        try:
            return self._choose(prompt, reuse)
        except _NoRoom as full:
            with self._changed:
                # Waiting for the host's contexts, or for this thread's own chats, would never end.
                if all(entry.thread == threading.get_ident() for entry in self._entries):
                    raise full.error from None
        finally:
            with self._changed:
                self._choosing, self._source = False, None
        with self._changed:
            self._changed.wait_for(self._idle, _POLL_SECONDS)
        return None

    def _choose(self, prompt: Prompt, reuse: bool) -> _Entry:
        saved, source = self._best(prompt) if reuse else (0, None)
        shelved, path = self.shelf.find(prompt.tokens[:-1]) if reuse and self.shelf else (0, None)
        if self.shelf and path and shelved > saved:
            self._source = None
            context = self._open(self._engine.context)
            with _closed_on_failure(context):
                self.shelf.load(path, context)
        elif source:
            context = self._branch(source, prompt)
        else:
            context = self._open(self._engine.context)
        with _closed_on_failure(context):
            context.rewind(_shared(context, prompt))
        entry = _Entry(context, prompt, threading.get_ident())
        with self._changed:
            self._entries.append(entry)
        return entry

    def _best(self, prompt: Prompt) -> tuple[int, _Entry | None]:
        """The conversation that saves the most tokens, busy or not. It is left as `_source`."""
        with self._changed:
            entries = list(self._entries)
        best, source = (0, False), None
        for entry in entries:
            saved = entry.context.reusable(_shared(entry.context, prompt))
            if saved and (rank := (saved, _continues(entry, prompt))) > best:
                best, source = rank, entry
        with self._changed:
            self._source = source if source in self._entries else None
            return (best[0], source) if self._source else (0, None)

    def _branch(self, source: _Entry, prompt: Prompt) -> Context:
        """The source itself for its own next turn, or if it is the next to go. Else a copy."""
        if not _continues(source, prompt):
            with self._changed:
                full = len(self._entries) >= self._engine.plan.contexts
                next_to_go = full and self._idle()[:1] == [source]
            try:
                if not next_to_go:
                    return self._open(source.context.fork)
            except _NoRoom:
                if source.thread is not None:
                    raise
            self._shelve(source)
        with self._changed:
            if source in self._entries:
                self._entries.remove(source)
        return source.context

    def _open(self, make: Callable[[], Context]) -> Context:
        try:
            return make()
        except InputError as error:
            raise _NoRoom(error) from error


class _NoRoom(Exception):
    def __init__(self, error: InputError) -> None:
        self.error = error


def _continues(entry: _Entry, prompt: Prompt) -> bool:
    repeated = shared_length(entry.prompt.tokens, prompt.tokens)
    return entry.thread is None and repeated >= entry.prompt.stem


@contextlib.contextmanager
def _closed_on_failure(context: Context) -> Iterator[None]:
    try:
        yield
    except BaseException:
        context.close()
        raise

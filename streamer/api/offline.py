"""Runs many conversations to their ends, as `Engine.complete_batch` does."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from dsv41_stream.chat.events import Finished
from dsv41_stream.common.types import Progress
from dsv41_stream.core.engine_thread import EngineThread
from dsv41_stream.core.generation import Generation
from dsv41_stream.core.job import Cancel, Wake, check_cancel
from dsv41_stream.core.request import ChatRequest
from dsv41_stream.errors import InputError

from .waiting import WAIT, Stream, outputs_of

Messages = Sequence[Mapping[str, Any]]
Result = Finished | Exception

MAX_SUBMITTED = 64  # chats that the engine holds at once. The others are not tokenized yet


def list_of_conversations(conversations: Iterable[Messages]) -> list[Messages]:
    """Raises InputError for the common slip of giving one conversation, or plain texts."""
    listed: list[Any] = list(conversations) if isinstance(conversations, Iterable) else [""]
    if listed and all(isinstance(each, str | Mapping) for each in listed):
        raise InputError(
            "Give a list of conversations, each a list of messages: "
            '[[{"role": "user", "content": "Hello"}]].'
        )
    return listed


class OfflineBatch:
    """Submits conversations in sorted order, so that those with a common prefix run together.

    `prepare` tokenizes one. Submitted prompts hold about `max_tokens` tokens and `max_image_bytes`
    of image files at most, so the memory does not grow with the number of conversations.
    """

    def __init__(
        self,
        thread: EngineThread,
        conversations: Sequence[Messages],
        prepare: Callable[[Messages], Generation],
        max_tokens: int,
        max_image_bytes: int,
    ) -> None:
        self._thread = thread
        self._conversations = conversations
        self._prepare = prepare
        self._max_tokens = max_tokens
        self._max_image_bytes = max_image_bytes
        order = sorted(range(len(conversations)), key=lambda i: _texts(conversations[i]))
        self._unsubmitted = deque(order)
        self._streams: dict[int, Stream[Any]] = {}  # by index, as are the next three
        self._prompt_lengths: dict[int, int] = {}
        self._image_bytes: dict[int, int] = {}
        self._results: dict[int, Result] = {}

    def run(self, cancel: Cancel, progress: Progress | None, wake: Wake) -> Stream[Result]:
        """Yields a result for each conversation, in the caller's order, once all have ended."""
        total = len(self._conversations)
        reported = 0
        try:
            while reported < total:
                self._submit(cancel, wake)
                for index in list(self._streams):
                    self._read(index)
                check_cancel(cancel)
                ended = total - len(self._unsubmitted) - len(self._streams)
                if ended == reported:
                    yield WAIT
                    continue
                reported = ended
                if progress:
                    progress(reported, total)
        finally:
            for stream in self._streams.values():
                stream.close()
        yield from (self._results[index] for index in range(total))

    def _submit(self, cancel: Cancel, wake: Wake) -> None:
        """Tokenize all that there is room for. They reach the engine together, in `_read`."""
        if len(self._streams) > MAX_SUBMITTED - MAX_SUBMITTED // 4:
            return  # prompts that came one by one would each read the experts again
        while self._unsubmitted and self._has_room():
            check_cancel(cancel)
            index = self._unsubmitted.popleft()
            with self._keeping_error(index):
                generation = self._prepare(self._conversations[index])
                generation.release_grammar()  # the plan has room for one in each context
                request = ChatRequest(generation, None, None, offline=True)
                self._streams[index] = outputs_of(self._thread, request, wake)
                self._prompt_lengths[index] = len(generation.prompt.tokens)
                self._image_bytes[index] = sum(len(each.data) for each in generation.prompt.images)

    def _has_room(self) -> bool:
        return (
            len(self._streams) < MAX_SUBMITTED
            and sum(self._prompt_lengths.values()) < self._max_tokens
            and sum(self._image_bytes.values()) < self._max_image_bytes
        )

    def _read(self, index: int) -> None:
        """Take a chat's new events, of which only the last is kept."""
        with self._keeping_error(index):
            for event in self._streams[index]:
                if event is WAIT:
                    return
                if isinstance(event, Finished):
                    self._results[index] = event
        del self._streams[index], self._prompt_lengths[index], self._image_bytes[index]

    @contextlib.contextmanager
    def _keeping_error(self, index: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._results[index] = error.with_traceback(None)  # its frames hold the request


def _texts(messages: Any) -> list[str]:
    """A conversation's texts in order. Sorting by them puts common prefixes side by side."""
    if isinstance(messages, str):
        return [messages]
    if isinstance(messages, Mapping):
        return _texts(
            [messages.get(key) for key in ("role", "content", "text", "image_url", "url")]
        )
    if isinstance(messages, list | tuple):
        return [text for each in messages for text in _texts(each)]
    return []

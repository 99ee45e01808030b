"""`Engine`: a model opened under a memory budget."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, Unpack

from dsv41_stream.chat.events import Event
from dsv41_stream.config import EngineConfig, checked_tokens
from dsv41_stream.core.engine_core import EngineCore
from dsv41_stream.core.generation import Generation
from dsv41_stream.core.sequence import SequenceState
from dsv41_stream.errors import InputError
from dsv41_stream.expert_store.policies import DEFAULT_POLICY
from dsv41_stream.expert_store.telemetry import OnRecord, Stats
from dsv41_stream.memory.plan import Plan
from dsv41_stream.runtime.weight_store import Progress
from dsv41_stream.tokenizer import Tokenizer

from .chats import Cancel, Chats
from .context import Context
from .frontend import Frontend
from .options import ChatOptions, split_chat_options


def _silent(done: int, total: int) -> None:
    pass


class Engine:
    """Made by `Engine.open`. Steps from several threads take turns."""

    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._transcripts: weakref.WeakSet[SequenceState] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._text: Frontend | None = None
        self._conversations: Chats | None = None

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        *,
        mem_budget: str | int | None = None,
        context_length: int | None = None,
        contexts: int | None = None,
        kv: str = "native",
        backend: str = "auto",
        cache_slots: int | None = None,
        wave: int | None = None,
        policy: str = DEFAULT_POLICY,
        io: str = "auto",
        threads: int | None = None,
        telemetry: str | os.PathLike[str] | None = None,
        warm_start: bool = False,
        draft: str | os.PathLike[str] | None = None,
        revision: str = "auto",
        slot_memory: str = "auto",
        progress: Progress | None = None,
        on_record: OnRecord | None = None,
    ) -> Self:
        """Validate the file, plan the memory, and load the dense weights."""
        options = EngineConfig(
            mem_budget=mem_budget,
            context_length=context_length,
            contexts=contexts,
            kv=kv,
            backend=backend,
            cache_slots=cache_slots,
            wave=wave,
            policy=policy,
            io=io,
            threads=threads,
            telemetry=telemetry,
            warm_start=warm_start,
            draft=draft,
            revision=revision,
            slot_memory=slot_memory,
        )
        if not (telemetry is None or isinstance(telemetry, str | os.PathLike)):
            raise InputError("telemetry is the name of a file. Give a callback as on_record.")
        if not (on_record is None or callable(on_record)):
            raise InputError("on_record cannot be called. Give a function that takes a record.")
        return cls(EngineCore(path, options, progress or _silent, on_record))

    @property
    def plan(self) -> Plan:
        return self._core.plan

    def stats(self) -> Stats:
        """A snapshot of the counters. It never waits for a step."""
        return replace(self._core.recorder.stats, bytes_read=self._core.reader.bytes_read)

    @property
    def telemetry_error(self) -> str | None:
        """Why recording stopped early, if it did. A full disk or a callback ends no step."""
        return self._core.recorder.error

    def preload(self, progress: Progress | None = None) -> bool:
        """Read every expert now, if all of them fit. Says whether they do."""
        core = self._core
        with core.turns.take():
            self._check_open()
            if fits := self.plan.slots == core.model.experts.count:
                core.store.load_experts(core.guarded(progress or _silent))
        return fits

    def context(self) -> Context:
        """A new, empty context."""
        while True:
            with self._lock:
                self._check_open()
                if sum(not other.closed for other in self._transcripts) < self.plan.contexts:
                    transcript = SequenceState(self._core)
                    self._transcripts.add(transcript)
                    return Context(transcript, self.context)
            if not (self._conversations and self._conversations.release_idle()):
                raise InputError(
                    f"All {self.plan.contexts} contexts that the plan has room for are open. "
                    "Close one, or open the engine with more `contexts`."
                )

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with nothing added. A marker such as `<think>` is its one token."""
        if not isinstance(text, str):
            raise InputError(f"Only text can be encoded, and this is {type(text).__name__}.")
        return self._tokenizer.encode(text)

    @property
    def prefix(self) -> list[int]:
        """What the model expects ahead of plain text: its beginning-of-sentence token, if any."""
        return [] if (bos := self._tokenizer.bos) is None else [bos]

    def decode(self, tokens: Iterable[int]) -> str:
        return self._tokenizer.decode(checked_tokens(tokens, self._core.model.vocab_size))

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        cancel: Cancel = None,
        progress: Progress | None = None,
        **options: Unpack[ChatOptions],
    ) -> Iterator[Event]:
        """Answer a conversation, reading only what no earlier one has read."""
        for_prompt, params = split_chat_options(options)
        request = self._frontend.read_chat(messages, **for_prompt)
        return self._answer(self._frontend.chat(request, params), cancel, progress)

    def _answer(
        self, generation: Generation, cancel: Cancel = None, progress: Progress | None = None
    ) -> Generator[Event, None, None]:
        return self.chats.answer(generation, cancel, progress)

    def close(self) -> None:
        """Cancel any running step, and free every thread, descriptor and buffer."""
        with self._lock:
            chats, self._conversations = self._conversations, None
        try:
            if chats:
                chats.close()
        finally:
            self._core.close()
            with self._lock:
                self._text = None
                for transcript in self._transcripts:
                    transcript.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._core.closed:
            raise InputError("The engine is closed. Open another.")

    @property
    def _tokenizer(self) -> Tokenizer:
        return self._frontend.tokenizer

    @property
    def _frontend(self) -> Frontend:
        with self._lock:
            self._check_open()
            self._text = self._text or Frontend(self._core.model, self.plan.context_length)
            return self._text

    @property
    def chats(self) -> Chats:
        with self._lock:
            self._check_open()
            self._conversations = self._conversations or Chats(self, self._core.model)
            return self._conversations

"""Runs generations on the contexts of the prefix cache."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator
from pathlib import Path
from typing import TYPE_CHECKING

from dsv41_stream.chat.events import Event
from dsv41_stream.config import UNLIMITED
from dsv41_stream.core.decode import Decoder
from dsv41_stream.core.disk_cache import DiskPrefixCache
from dsv41_stream.core.generation import Generation
from dsv41_stream.core.prefix_cache import PrefixCache
from dsv41_stream.engram.tables import Floats
from dsv41_stream.runtime.network import Model

if TYPE_CHECKING:
    from .engine import Engine

Cancel = threading.Event | Callable[[], bool] | None
Progress = Callable[[int, int], object] | None


class Chats:
    def __init__(self, engine: Engine, model: Model) -> None:
        self._engine, self._model = engine, model
        self._pool = PrefixCache(engine)

    def answer(
        self, generation: Generation, cancel: Cancel = None, progress: Progress = None
    ) -> Generator[Event, None, None]:
        cancelled = cancel.is_set if isinstance(cancel, threading.Event) else cancel or bool
        prompt, params, output = generation.prompt, generation.params, generation.output
        take = generation.take_prompt_logits
        with self._pool.lease(prompt, params.reuse and not take, cancelled) as context:
            kept = len(context.tokens)
            cached = context.reusable(kept)
            logits = context.feed(
                prompt.tokens[kept:].tolist(),
                all_logits=bool(take),
                cancel=cancel,
                progress=progress,
                checkpoints=[length for length in prompt.checkpoints if length > cached],
            )
            if take:
                take(logits)
            rows: list[Floats] = []

            def sample(row: Floats) -> int:
                rows.append(row)
                return generation.sampler.sample(row)

            decoder = Decoder(context._transcript, sample, frozenset(), cancel)
            count = UNLIMITED if params.max_tokens is None else params.max_tokens
            for token in decoder.generate(count):
                yield from output.push(token, rows.pop(0))
                if output.done:
                    break
        yield from output.finish(len(prompt.tokens), cached)

    def keep_on_disk(self, folder: Path, cap: int, warn: Callable[[str], None]) -> None:
        """From now on, a conversation that leaves memory is saved, and found again there."""
        files, plan = self._model.files, self._engine.plan
        owner = f"{files.path.name} {files.files[0].size} {plan.kv} {plan.backend}"
        self._pool.shelf = DiskPrefixCache(folder, cap, owner, warn)

    def release_idle(self) -> bool:
        return self._pool.release_idle()

    def close(self) -> None:
        self._pool.close()

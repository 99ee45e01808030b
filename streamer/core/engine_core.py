"""An open engine's parts, which all of its contexts share."""

from __future__ import annotations

import itertools
import os
from contextlib import ExitStack
from functools import cached_property

from dsv41_stream.config import EngineConfig
from dsv41_stream.expert_store.telemetry import OnRecord
from dsv41_stream.kv_cache.serialization import fingerprint
from dsv41_stream.runtime.backends.base import Announce
from dsv41_stream.runtime.model_runner import ModelRunner
from dsv41_stream.runtime.weight_store import Progress
from dsv41_stream.speculative.controller import Proposer
from dsv41_stream.tokenizer import end_tokens

from .loading import LoadedModel
from .turns import Turns
from .warm_start import WarmStart


class EngineCore:
    def __init__(
        self,
        path: str | os.PathLike[str],
        options: EngineConfig,
        progress: Progress,
        on_record: OnRecord | None = None,
        announce: Announce | None = None,
    ) -> None:
        self.turns, self.closed = Turns(), False
        self.context_numbers = itertools.count()
        with ExitStack() as stack:
            loaded = LoadedModel(path, options, progress, on_record, announce)
            stack.callback(loaded.close)
            self.model = model = loaded.model
            self.end_tokens = end_tokens(model)
            self.plan, self.network, self.recorder = loaded.plan, loaded.network, loaded.recorder
            self.reader, self.backend, self.store = loaded.reader, loaded.backend, loaded.store
            self.guarded = loaded.guarded
            self.runner = ModelRunner(self.network, self.backend, self.store, self.recorder)
            self.drafting = Proposer(self.runner) if options.draft is not None else None
            self._warm: WarmStart | None = None
            if options.warm_start:
                self._warm = WarmStart(
                    model.experts, self.store.experts, self.turns, loaded.check_room
                )
                stack.callback(self._warm.remember)
            self._stack = stack.pop_all()

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.model)

    def close(self) -> None:
        """Drops every part, so that a caller who keeps the engine keeps none of its memory."""
        was_closed, self.closed = self.closed, True
        if not was_closed:
            if self._warm:
                self._warm.stop()
            with self.turns.take():
                self._stack.close()
                self._warm = None
                del self.guarded
                del self.runner, self.store, self.backend, self.network, self.model, self.drafting

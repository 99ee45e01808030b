"""Whether the model can be read and run."""

from __future__ import annotations

import asyncio
import contextlib
import random

from dsv41_stream.errors import StreamError
from dsv41_stream.sampling.params import SamplingParams

from .exchange import Exchanges

_PROBE_WAIT_SECONDS = 0.5  # a slower probe goes on, and the next check has its result
_BYTE_TOKENS = 256  # every vocabulary has at least these


class Health:
    def __init__(self, exchanges: Exchanges) -> None:
        self._exchanges = exchanges
        self._engine = exchanges.engine.engine
        self._probe: asyncio.Task[None] | None = None

    async def problem(self) -> str | None:
        """A balancer sends no request to a failed server, so this tries a step of its own."""
        try:
            await asyncio.to_thread(self._check_files)  # a failing drive can be slow
        except (StreamError, OSError) as error:
            return str(error)
        if self._engine._health() and not self._exchanges.active:
            if self._probe is None or self._probe.done():
                self._probe = asyncio.create_task(self._step())
            await asyncio.wait([self._probe], timeout=_PROBE_WAIT_SECONDS)
        return self._engine._health()

    def _check_files(self) -> None:
        for file in self._engine._core.loaded.model.files.files:
            file.check_unchanged()

    async def _step(self) -> None:
        """Tokens that differ each time, so that their experts are seldom in memory."""
        tokens = random.sample(range(_BYTE_TOKENS), 2)
        with contextlib.suppress(StreamError):
            params = SamplingParams(max_tokens=1, reuse=False)
            generation = self._engine._frontend.completion(tokens, params)
            async for _ in self._exchanges.engine._answer(generation):
                pass

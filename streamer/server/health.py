"""Whether the model can be read and run."""

from __future__ import annotations

import asyncio
import contextlib
import os
import random
import threading
from concurrent.futures import Future

from dsv41_stream.errors import StreamError
from dsv41_stream.sampling.params import SamplingParams

from .exchange import Exchanges

DRIVE_SECONDS = 2.0  # a drive that takes longer for one page counts as hung
_STEP_WAIT_SECONDS = 0.5  # a slower step goes on, and the next check has its result
_BYTE_TOKENS = 256  # every vocabulary has at least these


class Health:
    def __init__(self, exchanges: Exchanges) -> None:
        self._exchanges = exchanges
        self._engine = exchanges.engine.engine
        self._files = self._engine._core.loaded.model.files.files
        self._step: asyncio.Task[None] | None = None
        self._reading: asyncio.Future[str | None] | None = None
        self._reading_since = 0.0

    async def problem(self) -> str | None:
        """A balancer sends no request to a failed server, so this tries a step of its own."""
        if problem := self._engine.failure or await self._problem_of_drive():
            return problem
        if self._engine._last_problem() and not self._exchanges.active:
            if self._step is None or self._step.done():
                self._step = asyncio.create_task(self._try_a_step())
            await asyncio.wait([self._step], timeout=_STEP_WAIT_SECONDS)
        return self._engine._last_problem()

    async def _problem_of_drive(self) -> str | None:
        """All checks share one read, on a thread that neither they nor the exit wait for."""
        clock = asyncio.get_running_loop().time
        if self._reading is None or self._reading.done():
            result: Future[str | None] = Future()
            threading.Thread(target=self._read, args=[result], name="health", daemon=True).start()
            self._reading = asyncio.wrap_future(result)
            self._reading_since = clock()
        reading, since = self._reading, self._reading_since
        await asyncio.wait([reading], timeout=max(since + DRIVE_SECONDS - clock(), 0))
        if reading.done():
            return reading.result()
        return f"The model's drive has not answered a read for {clock() - since:.0f} s."

    def _read(self, result: Future[str | None]) -> None:
        """Reads one byte of each file, where no cache is likely to have it."""
        problem = None
        try:
            for file in self._files:
                offset = random.randrange(file.size)
                os.pread(file.fd, 1, offset)
                file.drop_pages(offset, 1)
                file.check_unchanged()
        except StreamError as error:
            problem = str(error)
        except OSError as error:
            problem = f"The model cannot be read: {error.strerror}. Check the drive and its cable."
        finally:
            result.set_result(problem)

    async def _try_a_step(self) -> None:
        """Tokens that differ each time, so that their experts are seldom in memory."""
        tokens = random.sample(range(_BYTE_TOKENS), 2)
        with contextlib.suppress(StreamError):
            params = SamplingParams(max_tokens=1, reuse=False)
            generation = self._engine._frontend.completion(tokens, params)
            async for _ in self._exchanges.engine._answer(generation):
                pass

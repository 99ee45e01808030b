"""The prompts and answers that `bench` times."""

from __future__ import annotations

import random
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter, thread_time
from typing import NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from dsv41_stream import Context, Engine
from dsv41_stream.api.waiting import run
from dsv41_stream.common.types import Floats
from dsv41_stream.core.job import Command
from dsv41_stream.core.request import check_fits
from dsv41_stream.executor.local import LocalExecutor
from dsv41_stream.expert_store.telemetry import Stats
from dsv41_stream.runtime.backends.base import Backend
from dsv41_stream.sampling.params import SamplingParams

from .breakdown import TimedBackend, Timers

T = TypeVar("T")
CERTAIN = 1e30  # a logit that beats every other


class Run(NamedTuple):
    tokens: int
    seconds: float
    waiting: float  # for the disk
    on_core: float  # the engine thread's processor time
    bytes_read: int
    rows_per_step: float


class Reading(NamedTuple):
    clock: float
    on_core: float
    stats: Stats


class Workload:
    """Random tokens as llama.cpp's benchmarks feed them, or else the answer to `text`.

    Without `parallel`, random decoding starts from an empty context, as in llama-bench. With it,
    each conversation goes on from its prompt, as in llama-batched-bench.
    """

    def __init__(
        self, engine: Engine, parallel: int | None, prompt_tokens: int, text: str | None
    ) -> None:
        self._engine = engine
        self._random = random.Random(0)
        self._vocab_size = engine._core.loaded.model.vocab_size
        self._decodes_after_prompt = parallel is not None or text is not None
        self._prompt: list[int] = []
        if text is not None:
            request = engine._frontend.read_chat([{"role": "user", "content": text}], think="off")
            self._prompt = list(engine._frontend.chat(request, SamplingParams()).prompt.tokens)
        self.prompt_length = len(self._prompt) or prompt_tokens
        self.contexts = [engine.context() for _ in range(parallel or 1)]
        self._timers: Timers | None = None
        self._start: Reading
        self._drawn = 0  # tokens since `_start`

    def prefill(self) -> Run:
        prompts = [self._prompt or self._random_tokens(self.prompt_length) for _ in self.contexts]
        for context in self.contexts:
            context.reset()
        self._on_engine_thread(self._start_clock)
        for context, prompt in zip(self.contexts, prompts, strict=True):
            context.feed(prompt)
        return self._stop_clock(self.prompt_length * len(prompts))

    def decode(self, count: int) -> Run:
        """`count` tokens each, after the first, which the prompt's logits give."""
        for context in self.contexts:
            if self._decodes_after_prompt:
                context.rewind(self.prompt_length)
            else:
                context.reset()
                context.feed(self._random_tokens(1))
            check_fits(len(context.tokens) + count + 1, self._engine.plan.context_length)
        together = threading.Barrier(len(self.contexts))
        interrupted = threading.Event()

        def answer(context: Context) -> list[int]:
            tokens = context.generate(
                max_tokens=count + 1,
                temperature=0,
                ignore_eos=True,
                logits_processors=[self._draw],
                cancel=interrupted,
            )
            together.wait()
            return list(tokens)

        with ThreadPoolExecutor(len(self.contexts)) as pool:
            try:
                list(pool.map(answer, self.contexts))
            finally:
                interrupted.set()
                together.abort()
        return self._stop_clock(self._drawn)

    def breakdown(self, count: int) -> Iterator[tuple[str, dict[str, float]]]:
        """Each phase's shares of time. The engine stays slowed by the timers, so it comes last."""
        executor = self._engine._core.executor
        if not isinstance(executor, LocalExecutor):
            return  # other machines run a part of each step
        runner = executor.runner
        read_timers = self._on_engine_thread(runner.backend.start_timers)
        if not read_timers:
            stand_in = TimedBackend(runner.backend)
            runner.backend = cast(Backend, stand_in)
            runner._decode_stages.clear()
            read_timers = stand_in.read_timers
        timed = self._timers = Timers(read_timers)
        run = self.prefill()
        yield "prefill", timed.shares(run.seconds, run.waiting, run.on_core)
        self.decode(1)  # compiles
        run = self.decode(count)
        yield "decode", timed.shares(run.seconds, run.waiting, run.on_core)

    def device_read_speed(self) -> float | None:
        return self._on_engine_thread(self._engine._core.loaded.backend.read_speed)

    def _random_tokens(self, count: int) -> list[int]:
        return [self._random.randrange(self._vocab_size) for _ in range(count)]

    def _draw(self, generated: NDArray[np.int32], logits: Floats) -> Floats:
        """A logits processor. The clock runs from the moment the last conversation joins."""
        self._drawn += 1
        if not len(generated):
            self._start_clock()
        if not self._prompt:
            logits[self._random_tokens(1)] = CERTAIN
        return logits

    def _read_clock(self) -> Reading:
        return Reading(perf_counter(), thread_time(), self._engine.stats())

    def _start_clock(self) -> None:
        if self._timers:
            self._timers.clear()
        self._drawn = 0
        self._start = self._read_clock()

    def _stop_clock(self, tokens: int) -> Run:
        start = self._start
        end = self._on_engine_thread(self._read_clock)

        def growth(counter: str) -> float:
            return float(getattr(end.stats, counter) - getattr(start.stats, counter))

        return Run(
            tokens=tokens,
            seconds=end.clock - start.clock,
            waiting=growth("expert_wait_seconds") + growth("row_wait_seconds"),
            on_core=end.on_core - start.on_core,
            bytes_read=int(growth("bytes_read")),
            rows_per_step=growth("decode_rows") / max(growth("decode_steps"), 1),
        )

    def _on_engine_thread(self, function: Callable[[], T]) -> T:
        results: list[T] = []
        run(self._engine._thread, Command(lambda _: results.append(function())))
        return results[0]

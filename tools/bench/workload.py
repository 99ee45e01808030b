"""The prompts and answers that `bench` times."""

from __future__ import annotations

import random
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsv41_stream import Context, Engine, InputError
from dsv41_stream.common.types import Floats

CERTAIN = 1e30  # a logit that beats every other


class Run(NamedTuple):
    """The measurements of one prefill or decode."""

    tokens: int
    seconds: float
    bytes_read: int
    rows_per_step: float  # the mean batch size
    shares: dict[str, float]  # of the time, as `Snapshot.shares_since` splits it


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
        self._vocab_size = engine.vocab_size
        self._decodes_after_prompt = parallel is not None or text is not None
        self._prompt: list[int] = []
        if text is not None:
            self._prompt = engine.encode_chat([{"role": "user", "content": text}], think="off")
        self.prompt_length = len(self._prompt) or prompt_tokens
        self.contexts = [engine.context() for _ in range(parallel or 1)]
        self.profiler = engine.profiler()
        self._start = self.profiler.snapshot()
        self._drawn = 0  # tokens since `_start`

    def prefill(self) -> Run:
        """Prefill each conversation's prompt from the start."""
        prompts = [self._prompt or self._random_tokens(self.prompt_length) for _ in self.contexts]
        for context in self.contexts:
            context.reset()
        self._start_clock()
        for context, prompt in zip(self.contexts, prompts, strict=True):
            context.feed(prompt)
        return self._stop_clock(self.prompt_length * len(prompts))

    def decode(self, count: int) -> Run:
        """Decode `count` tokens in each conversation, after the one that the prefill gives."""
        for context in self.contexts:
            if self._decodes_after_prompt:
                context.rewind(self.prompt_length)
            else:
                context.reset()
                context.feed(self._random_tokens(1))
            if (needed := len(context.tokens) + count + 1) > self._engine.plan.context_length:
                raise InputError(f"This run needs {needed:,} tokens. Raise --context-length.")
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
        """Yield each phase's shares of time. Call it last: the timers slow the engine for good."""
        if self.profiler.time_kernels():
            yield "prefill", self.prefill().shares
            self.decode(1)  # compiles
            yield "decode", self.decode(count).shares

    def _random_tokens(self, count: int) -> list[int]:
        return [self._random.randrange(self._vocab_size) for _ in range(count)]

    def _draw(self, generated: NDArray[np.int32], logits: Floats) -> Floats:
        """A logits processor that forces random tokens. The last to join starts the clock."""
        self._drawn += 1
        if not len(generated):
            self._start_clock()
        if not self._prompt:
            logits[self._random_tokens(1)] = CERTAIN
        return logits

    def _start_clock(self) -> None:
        self._drawn = 0
        self._start = self.profiler.snapshot()

    def _stop_clock(self, tokens: int) -> Run:
        start, end = self._start, self.profiler.snapshot()
        steps = end.stats.decode_steps - start.stats.decode_steps
        return Run(
            tokens=tokens,
            seconds=end.seconds - start.seconds,
            bytes_read=end.stats.bytes_read - start.stats.bytes_read,
            rows_per_step=(end.stats.decode_rows - start.stats.decode_rows) / max(steps, 1),
            shares=end.shares_since(start),
        )

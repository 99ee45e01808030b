"""`Context`: a sequence of tokens and its KV cache."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Self

from dsv41_stream.common.types import Floats, Progress
from dsv41_stream.core.job import Cancel
from dsv41_stream.sampling.params import LogitsFunction, SamplingParams
from dsv41_stream.vision.images import Image

from .context_jobs import ContextJobs
from .waiting import blocking, run


class Context:
    """`Engine.context` makes one. Contexts that generate at the same time share their steps."""

    def __init__(self, jobs: ContextJobs) -> None:
        self._jobs = jobs
        self._thread = jobs.thread

    @property
    def tokens(self) -> list[int]:
        """Every token fed or generated so far. Each position of an image shows the image token."""
        return self._jobs.tokens()

    def feed(
        self,
        tokens: Iterable[int | Image],
        all_logits: bool = False,
        *,
        cancel: Cancel = None,
        progress: Progress | None = None,
        checkpoints: Iterable[int] = (),
    ) -> Floats:
        """Append tokens and images, and return the last one's logits: [vocab].

        With `all_logits`, return those of every position: [tokens, vocab].
        """
        request, logits = self._jobs.feed(tokens, all_logits, cancel, progress, checkpoints)
        run(self._thread, request)
        return logits

    def score(
        self,
        tokens: Iterable[int | Image],
        *,
        cancel: Cancel = None,
        progress: Progress | None = None,
    ) -> Floats:
        """Append tokens, and return the log probability of each but the first. Images get NaN."""
        request, scores = self._jobs.score(tokens, cancel, progress)
        run(self._thread, request)
        return scores

    def stream_logits(
        self,
        tokens: Iterable[int | Image],
        on_rows: Callable[[Floats], object],
        *,
        last: int | None = None,
        cancel: Cancel = None,
        progress: Progress | None = None,
    ) -> None:
        """Append tokens, and give `on_rows` their logits in order, [a few rows, vocab] at a time.

        It is `feed(all_logits=True)` for a text whose logits would not fit in memory. `last` keeps
        it to that many of the last positions. The step waits for `on_rows`, for up to 15 s.
        """
        run(self._thread, self._jobs.stream_logits(tokens, on_rows, last, cancel, progress))

    def generate(
        self,
        *,
        max_tokens: int | None = None,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        min_p: float = 0.0,
        seed: int | None = None,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
        logits_processors: Sequence[LogitsFunction] = (),
        ignore_eos: bool = False,
        cancel: Cancel = None,
    ) -> Iterator[int]:
        """Yield tokens, each already appended, up to an end-of-sentence token or a full context."""
        params = SamplingParams(
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            min_p=min_p,
            seed=seed,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            logit_bias=logit_bias,
            logits_processors=logits_processors,
            ignore_eos=ignore_eos,
        )
        return blocking(self._thread, self._jobs.generate(params, cancel))

    def reusable(self, length: int) -> int:
        """How many of the first `length` tokens a rewind to `length` would not compute again.

        While the engine sleeps it is 0, which may be too few.
        """
        return self._jobs.reusable(length)

    def rewind(self, length: int) -> None:
        """Keep the first `length` tokens."""
        run(self._thread, self._jobs.rewind(length))

    def reset(self) -> None:
        """Forget every token."""
        self.rewind(0)

    def fork(self) -> Context:
        """An independent copy, which counts as one more open context."""
        command, copy = self._jobs.fork()
        try:
            run(self._thread, command)
        except BaseException:
            copy.close()
            raise
        return Context(copy)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the tokens and their state, replacing `path` only once all is on disk."""
        run(self._thread, self._jobs.save(path))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Fill an empty context from a file that the same model and cache format saved."""
        run(self._thread, self._jobs.load(path))

    def close(self) -> None:
        """Free its memory. A step that another thread is running on it is cancelled."""
        self._jobs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

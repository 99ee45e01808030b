"""`Context`: the public face of a transcript."""

from __future__ import annotations

import os
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import Self

import numpy as np

from dsv41_stream.config import UNLIMITED, checked_tokens, whole_number
from dsv41_stream.core.decode import Decoder
from dsv41_stream.core.prefill import Prefill
from dsv41_stream.core.sequence import Cancel, SequenceState
from dsv41_stream.engram.tables import Floats
from dsv41_stream.errors import InputError
from dsv41_stream.kv_cache import serialization
from dsv41_stream.runtime.weight_store import Progress
from dsv41_stream.sampling.params import SamplingParams
from dsv41_stream.sampling.sampler import Sampler


class Context:
    """A sequence of tokens that can go on without being read again. `Engine.context` makes one."""

    def __init__(self, transcript: SequenceState, open_another: Callable[[], Context]) -> None:
        self._transcript, self._open_another = transcript, open_another

    @property
    def tokens(self) -> list[int]:
        """Every token fed or generated so far."""
        return self._transcript.tokens.tolist()

    def feed(
        self,
        tokens: Iterable[int],
        all_logits: bool = False,
        *,
        cancel: Cancel = None,
        progress: Progress | None = None,
        checkpoints: Iterable[int] = (),
    ) -> Floats:
        """Append tokens, and return the last one's logits, or everyone's."""
        new, filled = self._checked(tokens), 0
        marks = [whole_number("A checkpoint", mark, 0) for mark in checkpoints]
        shape = len(new) if all_logits else 1, self._transcript.core.model.vocab_size
        logits = np.empty(shape, np.float32)

        def keep(rows: Floats) -> None:
            nonlocal filled
            logits[filled : filled + len(rows)] = rows
            filled += len(rows)

        Prefill(self._transcript, new, cancel, progress).run(len(logits), keep, marks)
        return logits if all_logits else logits[0]

    def score(
        self, tokens: Iterable[int], *, cancel: Cancel = None, progress: Progress | None = None
    ) -> Floats:
        """Append tokens, and return the log probability of each but the first."""
        new, scores = self._checked(tokens), array("f")

        def keep(rows: Floats) -> None:
            at = len(scores) + 1
            for row, token in zip(rows, new[at : at + len(rows)], strict=False):
                shifted = row - row.max()
                scores.append(shifted[token] - np.log(np.exp(shifted).sum(dtype=np.float64)))

        Prefill(self._transcript, new, cancel, progress).run(len(new), keep)
        return np.array(scores, np.float32)

    def generate(
        self,
        *,
        max_tokens: int | None = None,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        min_p: float = 0.0,
        seed: int | None = None,
        ignore_eos: bool = False,
        cancel: Cancel = None,
    ) -> Iterator[int]:
        """Yield tokens, each already appended, up to an end-of-sentence token or a full context."""
        sampler = Sampler(SamplingParams(None, temperature, top_p, top_k, min_p, seed)).sample
        count = UNLIMITED if max_tokens is None else whole_number("max_tokens", max_tokens, 0)
        self._transcript.check_room(min(count, 1))
        self._transcript.check_not_empty()
        stops = frozenset() if ignore_eos else self._transcript.core.end_tokens
        return Decoder(self._transcript, sampler, stops, cancel).generate(count)

    def reusable(self, length: int) -> int:
        """How many of the first `length` tokens a rewind to `length` would not compute again."""
        return self._transcript.reusable(length)

    def rewind(self, length: int) -> None:
        """Keep the first `length` tokens."""
        own = self._transcript
        with own.turn() as state:
            length = whole_number("The length to rewind to", length, 0, len(own.tokens))
            state.go_back(length)
            if length < len(own.tokens):
                own.replace(own.tokens[:length], None, min(own.prompt_end, length))

    def reset(self) -> None:
        """Forget every token."""
        self.rewind(0)

    def fork(self) -> Context:
        """An independent copy, which counts as one more open context."""
        own = self._transcript
        own.check_open()
        copy = self._open_another()
        try:
            with own.turn() as state:
                state.go_back(len(own.tokens))
                copy._transcript.state().copy_from(state)
                copy._transcript.replace(own.tokens[:], own.logits, own.prompt_end)
        except BaseException:
            copy.close()
            raise
        return copy

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the tokens and their state, replacing `path` only once all is on disk."""
        own = self._transcript
        with own.turn() as state:
            state.go_back(len(own.tokens))
            serialization.write(path, own.core.fingerprint, own.tokens[:], own.prompt_end, state)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Fill an empty context from a file that the same model and cache format saved."""
        own = self._transcript
        with own.turn() as state:
            if own.tokens:
                raise InputError("Only an empty context can load. Reset it, or open another.")
            tokens, prompt_end = serialization.read(path, own.core.fingerprint, state)
            own.replace(tokens, None, prompt_end)

    def close(self) -> None:
        """Free its memory. A step that another thread is running on it is cancelled."""
        self._transcript.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _checked(self, tokens: Iterable[int]) -> array[int]:
        self._transcript.check_open()
        new = checked_tokens(tokens, self._transcript.core.model.vocab_size)
        if not new:
            raise InputError("There is nothing to feed. Give at least one token.")
        self._transcript.check_room(len(new))
        return new

"""Turns a context's calls into engine jobs. `Context` and `AsyncContext` share this code."""

from __future__ import annotations

import contextlib
import os
import weakref
from array import array
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from dsv41_stream.common.options import UNLIMITED, whole_number
from dsv41_stream.common.types import FilePath, Floats, Progress
from dsv41_stream.core.disk.context_files import load_context, save_context
from dsv41_stream.core.engine_thread import EngineThread
from dsv41_stream.core.job import Cancel, Command, FileCommand, Wake
from dsv41_stream.core.request import FeedRequest, GenerateRequest, check_fits
from dsv41_stream.core.sequence import SequenceState
from dsv41_stream.errors import InputError
from dsv41_stream.sampling.params import SamplingParams
from dsv41_stream.sampling.processors import make_processors
from dsv41_stream.sampling.sampler import Sampler
from dsv41_stream.tokenizer import end_tokens
from dsv41_stream.vision.images import Image, no_encoder
from dsv41_stream.vision.placement import Placed, cut, expand

from .waiting import Stream, Wait, outputs_of


class ContextJobs:
    """Bad input raises here, on the caller's thread. Dropping this object closes the context."""

    def __init__(
        self, thread: EngineThread, sequence: SequenceState, open_another: Callable[[], ContextJobs]
    ) -> None:
        self.thread = thread
        self.sequence = sequence
        self.open_another = open_another  # it also keeps the engine alive
        self.close = weakref.finalize(self, _close, thread, sequence)
        opened = thread.life.opened
        model = opened.model
        self._vocab_size = model.vocab_size
        self._context_length = opened.plan.context_length
        self._tail_window = model.tail_window
        self._end_tokens = end_tokens(model)
        self._image_token = model.encoder.token_id if model.encoder else 0

    def tokens(self) -> list[int]:
        return [self._image_token if token < 0 else token for token in self.sequence.tokens]

    def reusable(self, length: int) -> int:
        if self._tail_window and length < len(self.sequence.tokens):
            length = max(length - self._tail_window, 0)  # as in `rewind_bounded`
        with contextlib.suppress(InputError):  # a closed engine keeps nothing
            if core := self.thread.life.core:  # asleep, only a file knows its checkpoints
                return self.sequence.reusable(core.executor, length)
        return 0

    def feed(
        self,
        tokens: Iterable[int | Image],
        all_logits: bool,
        cancel: Cancel,
        progress: Progress | None,
        checkpoints: Iterable[int],
    ) -> tuple[FeedRequest, Floats]:
        """Returns the request, and the array that it fills with logits."""
        new, images = self._checked(tokens)
        logits = np.empty((len(new) if all_logits else 1, self._vocab_size), np.float32)
        filled = 0

        def take(rows: Floats) -> None:
            nonlocal filled
            logits[filled : filled + len(rows)] = rows
            filled += len(rows)

        request = FeedRequest(self.sequence, new, len(logits), take, cancel, progress, images)
        request.requested_checkpoints = {
            whole_number("A checkpoint", mark, 0) for mark in checkpoints
        }
        return request, logits if all_logits else logits[0]

    def score(
        self, tokens: Iterable[int | Image], cancel: Cancel, progress: Progress | None
    ) -> tuple[FeedRequest, Floats]:
        new, images = self._checked(tokens)
        scores = np.empty(len(new) - 1, np.float32)
        places = iter(range(len(scores)))

        def take(rows: Floats) -> None:
            for row, place in zip(rows, places, strict=False):
                shifted = row - row.max()
                log_total = np.log(np.exp(shifted).sum(dtype=np.float64))
                token = new[place + 1]
                scores[place] = np.nan if token < 0 else shifted[token] - log_total

        request = FeedRequest(self.sequence, new, len(new), take, cancel, progress, images)
        return request, scores

    def stream_logits(
        self,
        tokens: Iterable[int | Image],
        on_rows: Callable[[Floats], object],
        last: int | None,
        cancel: Cancel,
        progress: Progress | None,
    ) -> FeedRequest:
        new, images = self._checked(tokens)
        count = len(new) if last is None else whole_number("last", last, 1, len(new))
        if not callable(on_rows):
            raise InputError("on_rows must be a function that takes an array of logits.")

        def take(rows: Floats) -> None:
            request.call_and_wait(partial(on_rows, rows.copy()))  # the backend reuses its own

        request = FeedRequest(self.sequence, new, count, take, cancel, progress, images)
        return request

    def generate(self, params: SamplingParams, cancel: Cancel) -> Callable[[Wake], Stream[int]]:
        self._check_open()
        check_fits(len(self.sequence.tokens) + (params.max_tokens != 0), self._context_length)
        self._check_not_empty()
        make_processors(params, (), self._vocab_size)  # refuses a bias for a token that is not one
        return partial(self._generated, params, cancel)

    def _generated(self, params: SamplingParams, cancel: Cancel, wake: Wake) -> Stream[int]:
        """Yield tokens. If another call on the context ends the request, submit a new one."""
        sequence = self.sequence
        limit = UNLIMITED if params.max_tokens is None else params.max_tokens
        stops = frozenset() if params.ignore_eos else self._end_tokens
        has_processors = bool(params.logits_processors)
        generated = array("i")
        while len(generated) < limit and len(sequence.tokens) < self._context_length:
            self._check_open()
            self._check_not_empty()
            tokens = sequence.tokens  # another call that changes them makes a new array
            length = len(tokens)
            sampler = self._sampler(params, generated)
            request = GenerateRequest(
                sequence, sampler, limit - len(generated), stops, cancel, has_processors
            )
            with contextlib.closing(outputs_of(self.thread, request, wake)) as outputs:
                for token in outputs:
                    if isinstance(token, Wait):
                        yield token
                        continue
                    if sequence.tokens is not tokens or len(tokens) != length:
                        break  # the context has changed since this token was sampled
                    tokens.append(token)
                    generated.append(token)
                    length += 1
                    request.num_read += 1
                    self.thread.wake()
                    yield token
                    if token in stops or len(generated) == limit:
                        return
                    self._check_open()
                    if length == self._context_length:
                        break

    def _sampler(self, params: SamplingParams, generated: array[int]) -> Sampler:
        """A sampler that has seen only the tokens that were yielded, not those sampled ahead."""
        prompt = array("i", (token for token in self.sequence.tokens if token >= 0))
        sampler = Sampler(params, make_processors(params, prompt, self._vocab_size))
        for token in generated:
            sampler.accept(token)
        return sampler

    def rewind(self, length: int) -> Command:
        self._check_open()
        sequence = self.sequence
        if window := self._tail_window:
            return Command(
                lambda executor: sequence.rewind_bounded(executor, length, window), sequence
            )
        return Command(lambda executor: sequence.rewind(executor, length), sequence)

    def fork(self) -> tuple[Command, ContextJobs]:
        self._check_open()
        copy = self.open_another()
        source = self.sequence
        target = copy.sequence
        command = Command(
            lambda executor: target.copy_from(executor, source, len(source.tokens)), source, target
        )
        return command, copy

    def save(self, path: FilePath) -> FileCommand:
        self._check_open()
        save = partial(save_context, sequence=self.sequence, path=_checked_path(path))
        return FileCommand(save, self.sequence)

    def load(self, path: FilePath) -> FileCommand:
        self._check_open()
        reader = self.thread.life.kept.images
        load = partial(
            load_context, sequence=self.sequence, path=_checked_path(path), reader=reader
        )
        return FileCommand(load, self.sequence)

    def _checked(self, tokens: Iterable[int | Image]) -> tuple[array[int], Placed]:
        self._check_open()
        new, images = expand(tokens, self._vocab_size)
        if not new:
            raise InputError("There is nothing to feed. Give at least one token.")
        check_fits(len(self.sequence.tokens) + len(new), self._context_length)
        if images:
            reader = self.thread.life.kept.images
            if reader is None:
                raise no_encoder()
            held = cut(self.sequence.images, len(self.sequence.tokens))
            reader.check_amount([placed.image for placed in held + images])
        return new, images

    def _check_open(self) -> None:
        self.thread.check_open()
        self.sequence.check_open()

    def _check_not_empty(self) -> None:
        if not self.sequence.tokens:
            raise InputError("The context is empty. Feed it a prompt before generating.")


def _checked_path(path: FilePath) -> str:
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(name, str) or not name or "\0" in name:
        raise InputError(f"{repr(path)[:60]} is not the name of a file. Give a str or a Path.")
    return name


def _close(thread: EngineThread, sequence: SequenceState) -> None:
    sequence.closed = True
    thread.post(sequence)

"""The jobs that need forward passes: `feed`, `generate` and chats."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Collection, Sequence
from time import perf_counter
from typing import Any

from dsv41_stream.config import UNLIMITED
from dsv41_stream.engram.tables import Floats
from dsv41_stream.errors import Cancelled, InputError
from dsv41_stream.runtime.wave import SPARE_ROWS
from dsv41_stream.runtime.weight_store import Progress
from dsv41_stream.sampling.sampler import Sampler
from dsv41_stream.vision.encoder_cache import EncoderCache
from dsv41_stream.vision.placement import Placed, cut, locate, shifted

from .generation import Generation
from .job import Cancel, Job
from .scheduler import Schedulable
from .sequence import SequenceState


def check_fits(count: int, context_length: int) -> None:
    if count > context_length:
        raise InputError(
            f"{count:,} tokens do not fit a context length of {context_length:,}. "
            "Shorten the text, or raise the context length (--context-length)."
        )


class Request(Job, Schedulable):
    """It waits for a context, reads its prompt, decodes, and then finishes or fails."""

    sequence: SequenceState  # from its start on
    sampler: Sampler

    def __init__(
        self, sequences: tuple[SequenceState, ...], cancel: Cancel, progress: Progress | None
    ) -> None:
        Job.__init__(self, sequences, cancel)
        Schedulable.__init__(self)
        self.marks: Collection[int] = ()  # the checkpoints that the caller asked for
        self.vision: EncoderCache | None = None  # the engine's, set by whoever posts the request
        self.images: Placed = ()  # among `tokens`
        self.num_cached = 0  # of the prompt's tokens, those that did not have to be read
        self.num_generated = 0
        self.max_tokens = 0
        self.is_decoding = False  # its prompt has been read
        self.ended = False  # it wants no more tokens
        self.last_logits: Floats | None = None  # the latest row of its prompt
        self.unpublished: list[Any] = []  # until their step has been committed
        self._progress = progress
        self._reported = 0

    @property
    def room(self) -> int:
        return 0 if self.ended else self.max_tokens - self.num_generated

    @property
    def complete(self) -> bool:
        return self.is_decoding and self.ended

    @property
    def is_stale(self) -> bool:
        """Whether the context that it was made for has changed while it waited."""
        return False

    def start(self, sequence: SequenceState, context_length: int) -> None:
        """Subclasses first set `tokens` and `logits_from`."""
        check_fits(len(self.tokens), context_length)
        self.sequence = sequence
        self.kv_id = sequence.kv_id
        self.max_tokens = min(self.max_tokens, context_length - len(self.tokens))
        self.ended = self.max_tokens <= 0

    def prepare_images(self, start: int, end: int) -> bool:
        """One short slice of encoding. True once `image_rows` has these positions."""
        if not self.vision:
            return True
        return self.vision.prepare(self.images, start, end, is_abandoned=lambda: self.finished)

    def image_rows(self, start: int, end: int) -> Sequence[Floats]:
        """[hidden] for each image position among these."""
        return self.vision.rows(self.images, start, end) if self.vision else ()

    def take_prompt_logits(self, rows: Floats) -> None:
        """Those from `logits_from` on, in order: [a few rows, vocab] at a time."""

    def report(self, position: int) -> None:
        """The prompt has been read up to about here."""
        done = position - self.num_cached
        if self._progress and done > self._reported:
            self._reported = done
            with self.guarded():
                self._progress(done, self.checkpoints[-1] - self.num_cached)

    def prompt_read(self) -> None:
        pass

    def sample(self, logits: Floats) -> int:
        token = self.sampler.sample(logits)
        stops = self._emit(token, logits)
        self.tokens.append(token)
        self.num_generated += 1
        self.ended = stops or self.num_generated == self.max_tokens
        return token

    def _emit(self, token: int, logits: Floats) -> bool:
        """Makes the outputs of a token, and says whether it ends the answer."""
        raise NotImplementedError

    def publish(self) -> None:
        if self.unpublished:
            self.outputs.extend(self.unpublished)
            self.unpublished.clear()
            self.wake()


class FeedRequest(Request):
    """Appends `new`. `take` gets the logits of its last `num_logits` tokens."""

    def __init__(
        self,
        sequence: SequenceState,
        new: array[int],
        num_logits: int,
        take: Callable[[Floats], object],
        cancel: Cancel,
        progress: Progress | None,
        new_images: Placed = (),
    ) -> None:
        super().__init__((sequence,), cancel, progress)
        self._new = new
        self._new_images = new_images
        self._num_logits = num_logits
        self._take = take

    def start(self, sequence: SequenceState, context_length: int) -> None:
        known = len(sequence.tokens)
        self.tokens = sequence.tokens + self._new
        self.images = cut(sequence.images, known) + shifted(self._new_images, known)
        sequence.images = self.images  # ahead of its tokens, which follow at each checkpoint
        self.logits_from = len(self.tokens) - self._num_logits
        super().start(sequence, context_length)

    def take_prompt_logits(self, rows: Floats) -> None:
        self._take(rows)


class GenerateRequest(Request):
    """Outputs ids, a few ahead of its reader. It lasts until the reader or another job ends it."""

    def __init__(
        self,
        sequence: SequenceState,
        sampler: Sampler,
        max_tokens: int,
        stops: frozenset[int],
        cancel: Cancel,
    ) -> None:
        super().__init__((sequence,), cancel, None)
        self.sampler = sampler
        self.max_tokens = max_tokens
        self.follows = sequence.tokens  # the array that its reader appends to
        self.num_read = 0  # by the reader
        self._stops = stops

    @property
    def room(self) -> int:
        return super().room if self.num_generated - self.num_read < SPARE_ROWS else 0

    @property
    def is_active(self) -> bool:
        return not self.is_decoding or self.room > 0

    @property
    def complete(self) -> bool:
        return False

    @property
    def is_stale(self) -> bool:
        return self.sequences[0].tokens is not self.follows

    def start(self, sequence: SequenceState, context_length: int) -> None:
        self.tokens = self.follows[:]
        self.images = sequence.images = cut(sequence.images, len(self.tokens))
        self.logits_from = len(self.tokens) - 1
        super().start(sequence, context_length)

    def _emit(self, token: int, logits: Floats) -> bool:
        self.unpublished.append(token)
        return token in self._stops


class ChatRequest(Request):
    """Outputs events. It takes a context of the prefix cache, and runs on whether read or not."""

    def __init__(self, generation: Generation, cancel: Cancel, progress: Progress | None) -> None:
        super().__init__((), cancel, progress)
        self.generation = generation
        self.sampler = generation.sampler
        self.marks = generation.prompt.checkpoints
        self.reuse = generation.params.reuse and not generation.take_prompt_logits
        limit = generation.params.max_tokens
        self.max_tokens = UNLIMITED if limit is None else limit
        self._clock = perf_counter()

    @property
    def can_be_taken_over(self) -> bool:
        """Whether its client left in mid-prompt, so that a retry may go on from there."""
        return isinstance(self.error, Cancelled) and not self.is_decoding

    def start(self, sequence: SequenceState, context_length: int) -> None:
        self.tokens = array("i", self.generation.prompt.tokens.tobytes())
        self.images = locate(self.generation.prompt.images, self.tokens)
        self.logits_from = 0 if self.generation.take_prompt_logits else len(self.tokens) - 1
        super().start(sequence, context_length)
        self.generation.timings.queue_seconds = self._lap()

    def take_prompt_logits(self, rows: Floats) -> None:
        if self.generation.take_prompt_logits:
            self.generation.take_prompt_logits(rows)

    def report(self, position: int) -> None:
        self.generation.timings.cached_tokens = self.num_cached
        super().report(position)

    def prompt_read(self) -> None:
        self.sequence.tokens = self.tokens  # nobody else sees this context, so it grows with them
        self.generation.timings.prefill_seconds = self._lap()
        self._finish_if(self.ended)

    def sample(self, logits: Floats) -> int:
        token = super().sample(logits)
        self.generation.timings.decode_seconds += self._lap()
        self._finish_if(self.ended)
        return token

    def _emit(self, token: int, logits: Floats) -> bool:
        self.unpublished += self.generation.output.push(token, logits)
        return self.generation.output.done

    def _finish_if(self, ended: bool) -> None:
        if ended:
            prompt_tokens = len(self.generation.prompt.tokens)
            self.unpublished += self.generation.output.finish(prompt_tokens, self.num_cached)

    def _lap(self) -> float:
        before = self._clock
        self._clock = perf_counter()
        return self._clock - before

"""The jobs that need forward passes: `feed`, `generate` and chats."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Collection, Sequence
from functools import partial
from time import perf_counter
from typing import Any

from dsv41_stream.common.options import UNLIMITED
from dsv41_stream.common.types import Floats, Progress
from dsv41_stream.errors import InputError
from dsv41_stream.runtime.graph.wave import SPARE_ROWS
from dsv41_stream.sampling.sampler import Sampler
from dsv41_stream.vision.encoder_cache import EncoderCache
from dsv41_stream.vision.placement import Placed, cut, locate, shifted

from .generation import Generation
from .job import Cancel, Job
from .scheduler import Schedulable
from .sequence import SequenceState
from .status import Status

FAR_AHEAD = 32  # unread events. A chat may always have this many, whatever other chats have
STALLED_SECONDS = 0.25  # after this long, a chat that cannot decode gives its context to another
EVENT_BYTES = 256
LOGPROB_BYTES = 128  # of each alternative in a `TokenLogprobs`
FINISHED_BYTES_PER_TOKEN = 64


def check_fits(count: int, context_length: int) -> None:
    if count > context_length:
        raise InputError(
            f"{count:,} tokens do not fit a context length of {context_length:,}. "
            "Shorten the text, or raise the context length (--context-length)."
        )


class Request(Job, Schedulable):
    """A job that prefills a prompt, and then decodes."""

    sequence: SequenceState  # from its start on
    sampler: Sampler

    def __init__(
        self, sequences: tuple[SequenceState, ...], cancel: Cancel, progress: Progress | None
    ) -> None:
        Job.__init__(self, sequences, cancel)
        Schedulable.__init__(self)
        if not (progress is None or callable(progress)):
            raise InputError("progress must be a function of (done, total).")
        self.marks: Collection[int] = ()  # the checkpoints that the caller asked for
        self.vision: EncoderCache | None = None  # the engine's, set by whoever posts the request
        self.images: Placed = ()  # among `tokens`
        self.num_cached = 0  # of the prompt's tokens, those that did not have to be read
        self.num_generated = 0
        self.max_tokens = 0
        self.has_logits_processors = False  # the caller's code, so `sampler` runs on a helper
        self.last_logits: Floats | None = None  # the latest row of its prompt
        self.unpublished: list[Any] = []  # until their step has been committed
        self._progress = progress
        self._reported = 0

    @property
    def room(self) -> int:
        can_decode = self.status is Status.DECODING and not self.calls
        return self.max_tokens - self.num_generated if can_decode else 0

    @property
    def is_stale(self) -> bool:
        """Whether the context that it was made for has changed while it waited."""
        return False

    def start(self, sequence: SequenceState, context_length: int) -> None:
        """Attach the request to a context. Raises InputError if the prompt does not fit.

        A subclass sets `tokens` and `logits_from` before it calls this.
        """
        check_fits(len(self.tokens), context_length)
        self.sequence = sequence
        self.kv_id = sequence.kv_id
        self.max_tokens = min(self.max_tokens, context_length - len(self.tokens))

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
        """Tell `progress` that the prompt has been read up to about here."""
        done = position - self.num_cached
        total = self.checkpoints[-1] - self.num_cached
        # A slow callback holds up no prefill. It only misses some reports, and never the last.
        if self._progress and done > self._reported and (done == total or not self.calls):
            self._reported = done
            self.call(partial(self._progress, done, total))

    def begin_decoding(self, logits: Floats | None) -> None:
        """The prompt has been read. `logits` are its last token's, if a step has run that."""
        if self.max_tokens <= 0:
            self._end_answer()
        elif logits is not None:
            self.sample(logits)

    def sample(self, logits: Floats) -> None:
        """Append the next token. If a logits processor is slow, a later `collect` does."""
        if self.has_logits_processors:
            logits = logits.copy()  # the backend reuses its own
            self.call(partial(self.sampler.sample, logits), partial(self._append, logits=logits))
        else:
            self._append(self.sampler.sample(logits), logits)

    def _append(self, token: int, logits: Floats) -> None:
        stops = self._emit(token, logits)
        self.tokens.append(token)
        self.num_generated += 1
        if stops or self.num_generated == self.max_tokens:
            self._end_answer()

    def _emit(self, token: int, logits: Floats) -> bool:
        """Makes the outputs of a token, and says whether it ends the answer."""
        raise NotImplementedError

    def _end_answer(self) -> None:
        self.move_to(Status.COMPLETE)

    def collect(self) -> None:
        super().collect()
        self.publish()

    def publish(self) -> None:
        """Give the caller its new outputs, which never overtake a `progress` call."""
        if self.unpublished and not self.calls:
            self.outputs.extend(self.unpublished)
            self.unpublished.clear()
            self.notify()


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
    """A `Context.generate` call.

    It decodes a few tokens ahead of its reader, so that several readers share batches. It lasts
    until the reader or another call on the context ends it.
    """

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
        if self.status is Status.DECODING:
            return bool(self.room or self.calls)
        return self.status is not Status.DRAINING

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

    def _end_answer(self) -> None:
        self.move_to(Status.DRAINING)

    def give_way(self) -> None:
        """End for another call on the context. The reader then makes a new request."""
        self.calls.clear()
        self.publish()
        if not self.has_ended:
            self.move_to(Status.COMPLETE)


class ChatRequest(Request):
    """A chat or a completion. It takes a context from the pool, and outputs events.

    It runs ahead of its reader while the plan has room for the events. If it stalls, on its reader
    or on a callback, it may be preempted. It later prefills its prompt again, and replays its
    answer in decode steps, so that no bit changes.
    """

    def __init__(self, generation: Generation, cancel: Cancel, progress: Progress | None) -> None:
        super().__init__((), cancel, progress)
        params = generation.params
        self.generation = generation
        self.sampler = generation.sampler
        self.has_logits_processors = bool(params.logits_processors)
        self.reuse = params.reuse and not generation.take_prompt_logits
        self.max_tokens = UNLIMITED if params.max_tokens is None else params.max_tokens
        self.waits_for_reader = False
        self._event_bytes = EVENT_BYTES + LOGPROB_BYTES * (params.logprobs or 0)
        self._replayed = array("i")  # its answer so far, while it prefills after a preemption
        self._clock = perf_counter()

    @property
    def room(self) -> int:
        return 0 if self.waits_for_reader else super().room

    @property
    def is_active(self) -> bool:
        if self.calls:
            return True
        if self.status is Status.PREEMPTED:
            return not self.is_far_ahead
        return not (self.status is Status.DECODING and self.waits_for_reader)

    @property
    def is_far_ahead(self) -> bool:
        return len(self.outputs) >= FAR_AHEAD

    @property
    def unread_bytes(self) -> int:
        """About what its unread events take. `Finished` has the whole answer."""
        size = len(self.outputs) * self._event_bytes
        return size and size + FINISHED_BYTES_PER_TOKEN * self.num_generated

    @property
    def has_stalled(self) -> bool:
        is_blocked = self.status is Status.DECODING and not self.room
        return is_blocked and perf_counter() - self._clock > STALLED_SECONDS

    def preempt(self) -> None:
        """The pool has taken its context back."""
        if self.status is Status.DECODING:  # its last step may have ended it
            self.move_to(Status.PREEMPTED)
        self.tokens = self.tokens[:]  # the conversation keeps the old array
        self.waits_for_reader = False
        del self.sequence

    def start(self, sequence: SequenceState, context_length: int) -> None:
        prompt = self.generation.prompt
        self._replayed = self.tokens[len(prompt.tokens) :]
        self.tokens = array("i", prompt.tokens.tobytes())
        self.images = locate(prompt.images, self.tokens)
        self.marks = prompt.checkpoints
        wants_all = self.generation.take_prompt_logits and not self._replayed
        self.logits_from = 0 if wants_all else len(self.tokens) - 1
        super().start(sequence, context_length)
        self.generation.timings.queue_seconds += self._lap()

    def take_prompt_logits(self, rows: Floats) -> None:
        if self.generation.take_prompt_logits and not self._replayed:
            self.generation.take_prompt_logits(rows)

    def report(self, position: int) -> None:
        if not self._replayed:
            self.generation.timings.cached_tokens = self.num_cached
            super().report(position)

    def begin_decoding(self, logits: Floats | None) -> None:
        self.sequence.tokens = self.tokens  # nobody else sees this context, so it grows with them
        self.generation.timings.prefill_seconds += self._lap()
        if self._replayed:
            self.tokens.extend(self._replayed)
        else:
            super().begin_decoding(logits)

    def _emit(self, token: int, logits: Floats) -> bool:
        self.unpublished += self.generation.output.push(token, logits)
        self.generation.timings.decode_seconds += self._lap()
        return self.generation.output.done

    def _end_answer(self) -> None:
        generation = self.generation
        cached_tokens = generation.timings.cached_tokens
        self.unpublished += generation.output.finish(len(generation.prompt.tokens), cached_tokens)
        super()._end_answer()

    def finish(self, error: BaseException | None = None) -> None:
        """An iterator that nobody reads keeps this request, so it keeps only the events."""
        for name in ("generation", "sampler", "sequence"):
            vars(self).pop(name, None)
        self.tokens = self._replayed = array("i")
        self.images = ()
        self.last_logits = None
        super().finish(error)

    def _lap(self) -> float:
        before = self._clock
        self._clock = perf_counter()
        return self._clock - before

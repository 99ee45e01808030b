"""Requests are the jobs that run the model: `feed`, `generate` and chats."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Collection, Sequence
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from dsv41_stream.common.options import UNLIMITED
from dsv41_stream.common.types import Floats, Progress
from dsv41_stream.errors import InputError
from dsv41_stream.runtime.graph.wave import SPARE_ROWS
from dsv41_stream.sampling.sampler import Sampler
from dsv41_stream.vision.encoder_cache import EncoderCache
from dsv41_stream.vision.placement import Placed, cut, locate, shifted

from .generation import Generation
from .job import Cancel, Job, Status
from .sequence import SequenceState

BACKLOG_BYTES = 8192  # of unread events, that a chat may have whatever other chats have
STALLED_SECONDS = 0.25  # a chat that could not decode for this long may be preempted
MIN_HEADROOM = 32  # tokens of its answer that a chat asks room for at first. Then it doubles them

# Estimates of the memory that unread events take.
EVENT_BYTES = 256
LOGPROB_BYTES = 128  # for each alternative in a `TokenLogprobs`
FINISHED_BYTES_PER_TOKEN = 64


def check_fits(count: int, context_length: int) -> None:
    if count > context_length:
        raise InputError(
            f"{count:,} tokens do not fit a context length of {context_length:,}. "
            "Shorten the text, or raise the context length (--context-length)."
        )


class Request(Job):
    """A job that prefills a prompt, and then decodes."""

    sequence: SequenceState  # set by `start`
    sampler: Sampler

    def __init__(
        self,
        sequences: tuple[SequenceState, ...],
        cancel: Cancel,
        progress: Progress | None,
        has_logits_processors: bool = False,
    ) -> None:
        super().__init__(sequences, cancel)
        if not (progress is None or callable(progress)):
            raise InputError("progress must be a function of (done, total).")
        self.kv_id = -1
        self.tokens = array("i")  # the prompt, and then what has been generated
        self.images: Placed = ()  # with their positions in `tokens`
        self.vision: EncoderCache | None = None  # set when the engine receives the request

        self.num_computed = 0  # tokens that are in the KV cache
        self.num_cached = 0  # prompt tokens that needed no prefill
        self.num_generated = 0
        self.max_tokens = 0

        # The plan of its prefill. `Segment` describes these.
        self.logits_from = 0
        self.requested_checkpoints: Collection[int] = ()
        self.checkpoints: tuple[int, ...] = ()  # ascending; the last is the prompt's end
        self.tail_start = 0
        self.runs_alone = False  # a wave that it shared has failed
        self.num_prompt_logits = 0  # rows that it has taken, which a restarted wave gives again

        self.last_logits: Floats | None = None  # [vocab], of the latest prefilled token
        self.unpublished: list[Any] = []  # outputs whose step has not been committed yet
        self._has_logits_processors = has_logits_processors  # callbacks, so sample on a helper
        self._progress = progress
        self._reported = 0

    @property
    def tokens_allowed(self) -> int:
        """How many tokens it may decode now. The scheduler skips it at 0."""
        can_decode = self.status is Status.DECODING and not self.callbacks
        return self.max_tokens - self.num_generated if can_decode else 0

    @property
    def is_stale(self) -> bool:
        """Whether its context has changed while it waited, so that it must not start."""
        return False

    def start(self, sequence: SequenceState, context_length: int) -> None:
        """Attach the request to a context. Raises InputError if the prompt does not fit.

        A subclass sets `tokens` and `logits_from` before it calls this.
        """
        check_fits(len(self.tokens), context_length)
        self.sequence = sequence
        self.kv_id = sequence.kv_id
        self.num_prompt_logits = 0
        self.max_tokens = min(self.max_tokens, context_length - len(self.tokens))

    def prepare_images(self, start: int, end: int) -> bool:
        """Run a slice of the image encoder. Returns whether these positions are now encoded."""
        if not self.vision:
            return True
        return self.vision.prepare(self.images, start, end, is_abandoned=lambda: self.finished)

    def image_rows(self, start: int, end: int) -> Sequence[Floats]:
        """The embedding, [hidden], of each image position from `start` to `end`."""
        return self.vision.rows(self.images, start, end) if self.vision else ()

    def take_prompt_logits(self, rows: Floats) -> None:
        """Receive the logits from `logits_from` on, in order: [a few rows, vocab] at a time."""

    def report_progress(self, position: int) -> None:
        """Tell `progress` that the prefill has reached about this position."""
        done = position - self.num_cached
        total = self.checkpoints[-1] - self.num_cached
        # A slow callback holds up no prefill. It only misses some reports, and never the last.
        if self._progress and done > self._reported and (done == total or not self.callbacks):
            self._reported = done
            self.call(partial(self._progress, done, total))

    def begin_decoding(self, logits: Floats | None) -> None:
        """Called after the prefill. `logits` are the last token's, if a step has run it."""
        if self.max_tokens <= 0:
            self._end_answer()
        elif logits is not None:
            self.sample(logits)

    def sample(self, logits: Floats) -> None:
        """Append the next token. If a logits processor is slow, a later `poll_callbacks` does."""
        if self._has_logits_processors:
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
        """Make the outputs for a token. Returns whether it ends the answer."""
        raise NotImplementedError

    def _end_answer(self) -> None:
        self.move_to(Status.COMPLETE)

    def poll_callbacks(self) -> None:
        super().poll_callbacks()
        self.publish()

    def publish(self) -> None:
        """Give the caller its new outputs, which never overtake a `progress` call."""
        if self.unpublished and not self.callbacks:
            self.outputs.extend(self.unpublished)
            self.unpublished.clear()
            self.notify()


class FeedRequest(Request):
    """A `Context.feed` or `score` call. `take` gets the logits of the last `num_logits` tokens."""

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
        sequence.images = self.images  # its tokens follow later, at each checkpoint
        self.logits_from = len(self.tokens) - self._num_logits
        super().start(sequence, context_length)

    def take_prompt_logits(self, rows: Floats) -> None:
        self._take(rows)


class GenerateRequest(Request):
    """A `Context.generate` call.

    It decodes up to 8 tokens ahead of the caller that reads them, so that callers share batches.
    It lasts until that reader, or another call on the context, ends it.
    """

    def __init__(
        self,
        sequence: SequenceState,
        sampler: Sampler,
        max_tokens: int,
        stops: frozenset[int],
        cancel: Cancel,
        has_logits_processors: bool = False,
    ) -> None:
        super().__init__((sequence,), cancel, None, has_logits_processors)
        self.sampler = sampler
        self.max_tokens = max_tokens
        self.context_tokens = sequence.tokens  # the array that its reader appends to
        self.num_read = 0  # by the reader
        self._stops = stops

    @property
    def tokens_allowed(self) -> int:
        return super().tokens_allowed if self.num_generated - self.num_read < SPARE_ROWS else 0

    @property
    def needs_polling(self) -> bool:
        if self.status is Status.DECODING:
            return bool(self.tokens_allowed or self.callbacks)
        return self.status is not Status.DRAINING

    @property
    def is_stale(self) -> bool:
        return self.sequences[0].tokens is not self.context_tokens

    def start(self, sequence: SequenceState, context_length: int) -> None:
        self.tokens = self.context_tokens[:]
        self.images = sequence.images = cut(sequence.images, len(self.tokens))
        self.logits_from = len(self.tokens) - 1
        super().start(sequence, context_length)

    def _emit(self, token: int, logits: Floats) -> bool:
        self.unpublished.append(token)
        return token in self._stops

    def _end_answer(self) -> None:
        self.move_to(Status.DRAINING)

    def interrupt(self) -> None:
        """End early, for another call on the context. The reader then makes a new request."""
        self.callbacks.clear()
        self.publish()
        if not self.has_ended:
            self.move_to(Status.COMPLETE)


class Leader(NamedTuple):
    """A chat whose prefill will put the first `length` tokens of another's prompt in the cache."""

    chat: ChatRequest
    length: int

    @property
    def is_on_its_way(self) -> bool:
        return self.chat.status is Status.PREFILLING and self.chat.num_computed < self.length


class ChatRequest(Request):
    """A chat or a completion. It takes a context from the pool, and outputs events.

    It decodes ahead of its reader while the plan has room for the unread events. If it stalls, on
    its reader or on a callback, it may be preempted. So it may if an older chat needs its room. It
    then prefills its prompt again later, and recomputes its answer so far in decode steps, which
    gives the same logits as before.

    An `offline` chat is one of many whose caller wants throughput. It may wait for a fuller wave.
    """

    def __init__(
        self,
        generation: Generation,
        cancel: Cancel,
        progress: Progress | None,
        offline: bool = False,
    ) -> None:
        params = generation.params
        super().__init__((), cancel, progress, bool(params.logits_processors))
        self.generation = generation
        self.sampler = generation.sampler
        self.reuse = params.reuse and not generation.take_prompt_logits
        self.max_tokens = UNLIMITED if params.max_tokens is None else params.max_tokens
        self._event_bytes = EVENT_BYTES + LOGPROB_BYTES * (params.logprobs or 0)
        self.backlog_limit = max(BACKLOG_BYTES // self._event_bytes, 2)
        self._answer_so_far = array("i")  # empty unless it has been preempted
        self._clock = perf_counter()
        self.offline = offline
        self.room = 0  # the tokens that its context has room for
        # While it waits for a context. `shared_prefix.py` sets these.
        self.leader: Leader | None = None
        self.has_twin = False  # a leader had the very same prompt, so its logits serve too
        self.compared_at = 0  # `Stepper.num_prompts` when it last looked for a leader

    @property
    def tokens_allowed(self) -> int:
        return min(super().tokens_allowed, self.room - len(self.tokens))

    @property
    def room_wanted(self) -> int:
        """The tokens to ask room for. The plan has images and a grammar for whole contexts only."""
        generation = self.generation
        constraint = generation.constraint
        if generation.prompt.images or (constraint and constraint.has_grammar):
            return UNLIMITED
        answer = self.num_generated + max(self.num_generated, MIN_HEADROOM)
        return len(generation.prompt.tokens) + min(answer, self.max_tokens)

    @property
    def needs_room(self) -> bool:
        next_step = min(self.max_tokens - self.num_generated, SPARE_ROWS)
        return self.status is Status.DECODING and len(self.tokens) + next_step > self.room

    @property
    def needs_polling(self) -> bool:
        if self.callbacks:
            return True
        if self.status is Status.PREEMPTED:
            return not self.has_backlog
        return self.status is not Status.WAITING_FOR_READER

    @property
    def has_backlog(self) -> bool:
        return len(self.outputs) >= self.backlog_limit

    @property
    def unread_bytes(self) -> int:
        """An estimate of the memory in its unread events. `Finished` has the whole answer."""
        size = len(self.outputs) * self._event_bytes
        return size and size + FINISHED_BYTES_PER_TOKEN * self.num_generated

    @property
    def has_stalled(self) -> bool:
        """Whether its reader or a callback has kept it from decoding for a while."""
        in_callback = self.status is Status.DECODING and bool(self.callbacks)
        is_blocked = in_callback or self.status is Status.WAITING_FOR_READER
        return is_blocked and perf_counter() - self._clock > STALLED_SECONDS

    def preempt(self) -> None:
        """Called once the pool has taken its context back."""
        if not self.has_ended:  # its last step may have ended it
            self.move_to(Status.PREEMPTED)
        # Any number of chats may be preempted, so each keeps only what it cannot compute again.
        self.tokens = self.tokens[len(self.generation.prompt.tokens) :]
        self.last_logits = None
        del self.sequence
        self._release_idle_grammar()

    def poll_callbacks(self) -> None:
        super().poll_callbacks()
        self._release_idle_grammar()

    def _release_idle_grammar(self) -> None:
        """The plan has room for one grammar per context. A pending callback may be using it."""
        if self.status is Status.PREEMPTED and not self.callbacks:
            self.generation.release_grammar()

    def start(self, sequence: SequenceState, context_length: int) -> None:
        prompt = self.generation.prompt
        self._answer_so_far = self.tokens  # as `preempt` left them
        self.tokens = array("i", prompt.tokens.tobytes())
        self.images = locate(prompt.images, self.tokens)
        self.requested_checkpoints = prompt.checkpoints
        wants_all = self.generation.take_prompt_logits and not self._answer_so_far
        self.logits_from = 0 if wants_all else len(self.tokens) - 1
        super().start(sequence, context_length)
        self.generation.timings.queue_seconds += self._lap()

    def take_prompt_logits(self, rows: Floats) -> None:
        if self.generation.take_prompt_logits and not self._answer_so_far:
            self.generation.take_prompt_logits(rows)

    def report_progress(self, position: int) -> None:
        if not self._answer_so_far:
            self.generation.timings.cached_tokens = self.num_cached
            super().report_progress(position)

    def begin_decoding(self, logits: Floats | None) -> None:
        self.sequence.tokens = self.tokens  # shared, since no caller sees this context
        self.generation.timings.prefill_seconds += self._lap()
        if self._answer_so_far:
            self.tokens.extend(self._answer_so_far)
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
        """Drop all but the events: an iterator that nobody reads keeps this request alive."""
        if not self.finished:
            self.generation.release_grammar()  # a server keeps the generation until it has replied
        for name in ("generation", "sampler", "sequence"):
            vars(self).pop(name, None)
        self.tokens = self._answer_so_far = array("i")
        self.images = ()
        self.last_logits = self.leader = None
        super().finish(error)

    def _lap(self) -> float:
        """Seconds since the previous call."""
        before = self._clock
        self._clock = perf_counter()
        return self._clock - before

"""One step of the running requests: schedule, execute, sample, commit, publish."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import NamedTuple

from dsv41_stream.common.types import Floats
from dsv41_stream.errors import Cancelled, StreamError
from dsv41_stream.executor import Executor
from dsv41_stream.kv_cache.cache import REACH
from dsv41_stream.runtime.graph.batch import MAX_DECODE_ROWS, Batch, Phase, Segment
from dsv41_stream.runtime.graph.wave import SPARE_ROWS
from dsv41_stream.runtime.models.base import Network
from dsv41_stream.runtime.runner.step import TakeLogits
from dsv41_stream.sampling.sampler import all_finite
from dsv41_stream.speculative.proposer import Proposer

from .background.threads import FATAL
from .context_pool import PartialPrefill
from .job import Status
from .request import ChatRequest, GenerateRequest, Request
from .scheduler import Scheduler, prompt_checkpoints

MIN_SHARED_TOKENS = 16  # a shorter common prefix is not worth a wait or a checkpoint


class _InFlight(NamedTuple):
    """A decode batch that other machines are running."""

    batch: Batch
    began: float


class Stepper:
    """Runs the scheduler's batches. A request's error fails it alone. What this raises is fatal."""

    def __init__(
        self,
        executor: Executor,
        network: Network,
        proposer: Proposer | None,
        closing: Callable[[], bool],
    ) -> None:
        self.running: dict[int, Request] = {}  # by kv_id
        self.last_error: str | None = None  # why the latest step could not run, if it could not
        self.num_prompts = 0  # whose prefill has been planned
        self._executor = executor
        self._proposer = proposer
        self._closing = closing
        self._model_path = network.model.files.path
        self._tail_window = network.model.tail_window
        self._has_rings = any(cache.window for cache in network.caches)
        self._longest_tail = max(tail or 0 for tail in network.tails())
        lookback = max((len(e.hash.multipliers) - 1 for e in network.model.engrams), default=0)
        # By a weak reference: a cycle would keep the executor until a garbage collection.
        propose = partial(Stepper._propose, weakref.proxy(self)) if proposer else None
        self._scheduler = Scheduler(executor, lookback, propose, executor.depth)
        self._in_flight: deque[_InFlight] = deque()  # oldest first

    def add(self, request: Request, partial_prefill: PartialPrefill | None = None) -> None:
        """Plan the prefill of a request that has its context, and give it to the scheduler."""
        self.running[request.kv_id] = request
        if partial_prefill:
            request.num_computed = partial_prefill.num_computed
            request.checkpoints = partial_prefill.checkpoints
            request.tail_start = self._tail_start(request)
        elif self._needs_no_prefill(request):
            request.move_to(Status.DECODING)
            if isinstance(request, ChatRequest):  # it counts like any other prompt that is cached
                request.num_cached = request.logits_from
                request.checkpoints = (len(request.tokens),)
                request.report_progress(len(request.tokens))
            self._begin_decoding(request, request.sequence.last_logits)
            return
        else:
            self._plan_prefill(request)
        request.num_cached = request.num_computed
        request.move_to(Status.PREFILLING)
        self._scheduler.add_prompt(request)
        self.num_prompts += 1

    def reusable_length(self, prompt_length: int) -> int:
        """The longest prefix that a chat can take from the cache. It has to run the rest."""
        return prompt_length - max(self._tail_window, 1)

    def keep_prefix(self, request: Request, length: int, cached: int) -> int:
        """Return how many of its first `length` tokens a fork can take once the prefill has them.

        It adds a checkpoint if that is worth it, to a fork that could take `cached` tokens now.
        """
        if not self._has_rings:
            return length
        if self._tail_window:
            length = min(length, request.tail_start)
        serving = [min(end, length) for end in request.checkpoints if end - SPARE_ROWS <= length]
        kept = max(serving, default=0)
        start = request.num_computed
        gain = length - max(kept, cached, start)
        # In earlier waves, the late layers have skipped the rows that no checkpoint needed then.
        has_its_rows = (
            length - REACH - self._longest_tail >= start
            or self._executor.reusable(request.kv_id, start) == start
        )
        if gain < MIN_SHARED_TOKENS or not has_its_rows:
            return kept
        if not self._scheduler.replan(request, max_lost_rows=gain):
            return kept
        request.checkpoints = tuple(sorted({*request.checkpoints, length}))
        return length

    def finish_in_flight(self, request: Request) -> None:
        """Finish the request's decode step, if other machines are running one."""
        while any(
            request.kv_id == s.kv_id for each in self._in_flight for s in each.batch.segments
        ):
            self._run(*self._in_flight.popleft())

    def remove(self, request: Request) -> None:
        del self.running[request.kv_id]
        self._scheduler.remove(request)
        if self._proposer:
            self._proposer.forget(request.kv_id)

    def step(self) -> bool:
        """Run a batch, or a wave up to its next pause. Returns False if there was no work."""
        if self._in_flight and self._executor.is_back(self._in_flight[0].batch):
            self._run(*self._in_flight.popleft())
            return True
        batch = self._scheduler.schedule()
        if batch is None and not self._in_flight:
            return self._executor.advance()
        if batch is None:
            self._executor.wait()
        elif batch.phase is Phase.DECODE and self._executor.depth > 1:
            self._in_flight.append(_InFlight(batch, perf_counter()))
            self._executor.start(batch)
        else:
            self._run(batch, perf_counter())
        return True

    def _run(self, batch: Batch, began: float) -> None:
        share_done = 1.0
        if batch.phase is Phase.PREFILL:
            share_done = self._prefill(batch)
        else:
            self._decode(batch, began)
        self._scheduler.update(batch, perf_counter() - began, share_done)

    def _execute(self, batch: Batch, requests: Sequence[Request], take_logits: TakeLogits) -> float:
        can_pause = batch.can_pause
        is_prefill = batch.phase is Phase.PREFILL

        def poll() -> None:
            # A cancelled wave runs to its next pause, so that a retry can resume it.
            # It stops at once only if a read hangs.
            may_stop = not can_pause or self._executor.has_stuck_read()
            nobody_left = may_stop and all(each.poll_cancel(is_prefill) for each in requests)
            if nobody_left or self._closing():
                raise Cancelled("The step was cancelled.")

        try:
            fraction_done = self._executor.execute(batch, poll, take_logits)
        except StreamError as error:
            if not isinstance(error, Cancelled):
                self.last_error = str(error)
            raise
        self.last_error = None
        return fraction_done

    def _check_finite(self, logits: Floats) -> None:
        if not all_finite(logits):
            raise StreamError(
                f"{self._model_path} gave logits that are not finite. The file may be "
                "damaged: check it with `dsv41-stream doctor --sha256`."
            )

    # Prefill

    def _needs_no_prefill(self, request: Request) -> bool:
        """Whether the cache lacks only a few generated tokens, which decode steps can compute.

        A chat needs none if it has its twin's whole prompt, and the logits after it.
        """
        sequence = request.sequence
        length = len(request.tokens)
        is_twin = isinstance(request, ChatRequest) and len(sequence.tokens) == length
        if not (is_twin or isinstance(request, GenerateRequest)):
            return False
        if sequence.last_logits is None:
            request.num_computed = self._executor.truncate(request.kv_id, length - 1)
            enough = max(sequence.prompt_end, length - 1 - MAX_DECODE_ROWS)
        else:
            request.num_computed = self._executor.truncate(request.kv_id, length)
            enough = length
        return request.num_computed >= enough and self._executor.is_whole(request.kv_id)

    def _plan_prefill(self, request: Request) -> None:
        known = min(len(request.sequence.tokens), request.logits_from)
        request.num_computed = self._executor.truncate(request.kv_id, known)
        if self._tail_window:
            self._plan_bounded_tail(request)
        start = request.num_computed
        if start in request.requested_checkpoints:
            self._executor.checkpoint(request.kv_id)
        # A model without sliding windows can rewind to any length, so it needs no checkpoints.
        requested = request.requested_checkpoints if self._has_rings else ()
        request.checkpoints = prompt_checkpoints(start, len(request.tokens), requested)

    def _tail_start(self, request: Request) -> int:
        """Where a bounded tail begins: one window before the first wanted logits."""
        return max(request.logits_from + 1 - self._tail_window, 0) if self._tail_window else 0

    def _plan_bounded_tail(self, request: Request) -> None:
        """With `tail=bounded`, the late layers run on the prompt's last window only.

        The early layers are exact, so the prefill may start anywhere up to that window. A few
        tokens that are fed to a `Context` continue from its cached windows. A chat never does: its
        answer would depend on what happened to be cached.
        """
        tail_start = self._tail_start(request)
        sequence = request.sequence
        # Timing decides how far the cache lags behind generated tokens, so that must not count.
        held = request.num_computed
        if held >= sequence.prompt_end:
            held = max(held, len(sequence.tokens) - 1)
        can_continue = held > tail_start and self._executor.is_whole(request.kv_id)
        if can_continue and not isinstance(request, ChatRequest):
            return
        if request.num_computed > tail_start:
            request.num_computed = self._executor.truncate(request.kv_id, tail_start)
        request.tail_start = tail_start
        # Resuming at a length means running the window before it again.
        earlier = (length - self._tail_window for length in request.requested_checkpoints)
        request.requested_checkpoints = {tail_start, *earlier}

    def _prefill(self, batch: Batch) -> float:
        """Run a wave up to its next pause. Returns the share of it that is done, or 1 if over."""
        owners = self._scheduler.requests_of(batch)
        requests = [request for request in owners if request]

        def take_logits(row: int, logits: Floats) -> None:
            for request, segment in zip(owners, batch.segments, strict=True):
                size = len(segment.token_ids)  # `row` counts from this segment's first
                own = logits[max(-row, 0) : max(size - row, 0)]
                if request and len(own):
                    self._take_prompt_logits(request, segment.position + max(row, 0), own)
                row -= size

        with_images = self._with_images(batch, owners)
        if not with_images:
            return 0.0
        try:
            share_done = self._execute(with_images, requests, take_logits)
        except FATAL:
            raise
        except BaseException as error:
            for request in requests:
                request.runs_alone = True  # to find whose failure it is
                if len(owners) == 1:
                    request.fail(error)
            return 1.0
        if share_done < 1:
            for owner, segment in zip(owners, batch.segments, strict=True):
                if owner:
                    rows_done = int(share_done * len(segment.token_ids))
                    owner.report_progress(segment.position + rows_done)
        else:
            self._commit_wave(batch, owners)
        return share_done

    def _commit_wave(self, batch: Batch, owners: Sequence[Request | None]) -> None:
        lengths: list[int | None] = []
        for request, segment in zip(owners, batch.segments, strict=True):
            if request and request.sequences and request.is_abandoned:
                request.fail(Cancelled("The step was cancelled."))  # its caller may have gone
            lengths.append(segment.end if request and not request.error else None)
        self._executor.commit(lengths)
        for request, segment in zip(owners, batch.segments, strict=True):
            if request and not request.error:
                with request.contained():
                    self._end_wave(request, segment)

    def _with_images(self, batch: Batch, owners: Sequence[Request | None]) -> Batch | None:
        """The batch with its images' embeddings, or None after a slice of encoding them."""
        if not any(request and request.images for request in owners):
            return batch
        segments = []
        for request, segment in zip(owners, batch.segments, strict=True):
            if request:
                is_ready = False
                with request.contained():
                    is_ready = request.prepare_images(segment.position, segment.end)
                if not is_ready:
                    return None
                rows = request.image_rows(segment.position, segment.end)
                segment = segment._replace(image_rows=rows)
            segments.append(segment)
        return Batch(batch.phase, tuple(segments))

    def _take_prompt_logits(self, request: Request, position: int, logits: Floats) -> None:
        """`logits` is [rows from `position` on, vocab]."""
        with request.contained(fatal=()):
            self._check_finite(logits)
            request.last_logits = logits[-1].copy()
            wanted = logits[max(request.logits_from + request.num_prompt_logits - position, 0) :]
            if len(wanted) and not request.error:
                request.num_prompt_logits += len(wanted)
                request.take_prompt_logits(wanted)

    def _end_wave(self, request: Request, segment: Segment) -> None:
        """After a committed wave. The context's tokens advance to the last checkpoint passed."""
        sequence = request.sequence
        prompt_end = segment.checkpoints[-1]
        request.num_computed = segment.end
        passed = max((length for length in segment.checkpoints if length <= segment.end), default=0)
        if isinstance(request, ChatRequest) and not self._has_rings:
            passed = segment.end  # another chat can fork at any length
        if passed and passed >= len(sequence.tokens):
            if passed > len(sequence.tokens):
                sequence.tokens = request.tokens[:passed]
            sequence.prompt_end = passed
            sequence.prompt_logits = request.last_logits if passed == prompt_end else None
        is_long = prompt_end - request.num_cached > SPARE_ROWS
        is_wanted = is_long or passed in request.requested_checkpoints or passed < prompt_end
        if passed == segment.end and is_wanted:
            self._executor.checkpoint(request.kv_id)
        if segment.end == prompt_end:
            request.move_to(Status.DECODING)
        request.report_progress(segment.end)
        if request.status is Status.DECODING:
            self._begin_decoding(request, request.last_logits)

    # Decode

    def _begin_decoding(self, request: Request, logits: Floats | None) -> None:
        """`logits` are those of the last token, if a prefill has run it."""
        self._scheduler.add_decode(request)
        if logits is not None and request.max_tokens > 0:
            self._executor.checkpoint(request.kv_id)
        with request.contained(fatal=()):
            request.begin_decoding(logits)
        request.publish()

    def _propose(
        self, max_drafted: Mapping[int, int], spare_rows: int, batch_size: int
    ) -> dict[int, list[int]]:
        assert self._proposer
        contexts = {kv_id: self.running[kv_id].tokens for kv_id in max_drafted}
        try:
            drafts = self._proposer.propose(contexts, max_drafted, spare_rows, batch_size)
        except FATAL:
            raise
        except Exception:
            return {}  # a draft that fails costs only speed
        allowed = {}
        for kv_id, draft in drafts.items():
            request = self.running[kv_id]
            with request.contained(fatal=()):
                allowed[kv_id] = draft[: request.sampler.num_allowed(draft)]
        return allowed

    def _decode(self, batch: Batch, began: float) -> None:
        requests = [self.running[segment.kv_id] for segment in batch.segments]
        sampled: dict[int, list[int]] = {}

        def take_logits(row: int, logits: Floats) -> None:
            for segment, request in zip(batch.segments, requests, strict=True):
                rows = len(segment.token_ids)
                sampled[segment.kv_id] = self._sample(request, segment, logits[row : row + rows])
                row += rows

        try:
            self._execute(batch, requests, take_logits)
        except FATAL:
            raise
        except Exception as error:
            if len(requests) == 1:
                requests[0].fail(error)
                return
            for segment, request in zip(batch.segments, requests, strict=True):
                if not request.poll_cancel():  # each runs alone, to find whose failure it is
                    self._decode(Batch(Phase.DECODE, (segment,)), perf_counter())
            return
        if self._proposer:
            waited = self._executor.expert_wait_seconds()
            self._proposer.observe(batch, sampled, perf_counter() - began, waited)

        lengths: list[int | None] = []
        for segment, request in zip(batch.segments, requests, strict=True):
            length = min(segment.end, len(request.tokens) - 1)
            lengths.append(length if length > request.num_computed else None)
            request.num_computed = length
        self._executor.commit(lengths)
        for request in requests:
            request.publish()

    def _sample(self, request: Request, segment: Segment, logits: Floats) -> list[int]:
        """Sample row by row, for as long as the draft tokens match. Returns the new tokens."""
        known = len(request.tokens)
        newest = known - 1 - segment.position  # the row of the newest token
        if request.status is not Status.DECODING:
            return []
        with request.contained(fatal=()):
            for row in range(newest, len(logits)):
                self._check_finite(logits[row])
                request.sample(logits[row])
                if request.status is not Status.DECODING or request.callbacks:
                    break
                if request.tokens[-1] not in segment.token_ids[row + 1 : row + 2]:
                    break
        return request.tokens[known:].tolist()

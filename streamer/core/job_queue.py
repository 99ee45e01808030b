"""Admission: which waiting job gets a context, and how stalled and ended jobs give theirs back."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from time import monotonic

from dsv41_stream.common.options import UNLIMITED
from dsv41_stream.errors import Cancelled
from dsv41_stream.executor import Executor
from dsv41_stream.memory.parts import UNREAD_EVENT_BYTES
from dsv41_stream.runtime.graph.batch import MAX_DECODE_ROWS

from .background.operations import Operation, result_of
from .background.threads import HelperPool
from .context_pool import ContextPool, PartialPrefill
from .job import BackgroundSave, Command, FileCommand, Job, Status
from .request import ChatRequest, GenerateRequest, Request
from .sequence import SequenceState
from .shared_prefix import waits_for_leader
from .stepper import Stepper

FILE_QUIET_SECONDS = 0.02  # how long the engine waits for a file operation to ask for more
FILE_SLICE_SECONDS = 0.1  # the most time that one file operation gets between two steps
# Offline chats that found no room wait until only this share still runs, and then share a wave.
REFILL_SHARE = 0.75

_QUEUED = (Status.WAITING, Status.STARTING, Status.PREEMPTED)
_COMPUTING = (Status.PREFILLING, Status.DECODING)
_ANSWERING = (Status.DECODING, Status.WAITING_FOR_READER)


class JobQueue:
    """Holds every job from its arrival until it is FINISHED. First come, first served."""

    def __init__(
        self,
        executor: Executor,
        stepper: Stepper,
        pool: ContextPool,
        helpers: HelperPool,
        closing: Callable[[], bool],
        context_length: int,
    ) -> None:
        self.num_changes = 0  # starts and ends so far. After one, another job may be able to start
        self._executor = executor
        self._stepper = stepper
        self._pool = pool
        self._helpers = helpers
        self._closing = closing
        self._context_length = context_length
        self._jobs: list[Job] = []
        self._refill_at = UNLIMITED  # while more offline chats run, no other one starts
        self._chats: weakref.WeakSet[ChatRequest] = weakref.WeakSet()  # also finished, unread ones

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def num_running(self) -> int:
        """Requests that have a context. Safe on any thread."""
        return len(self._stepper.running)

    @property
    def num_waiting(self) -> int:
        """Requests that wait for a context. Safe on any thread."""
        return sum(isinstance(job, Request) and job.status in _QUEUED for job in self._jobs[:])

    @property
    def needs_polling(self) -> bool:
        """Whether some job has a `cancel` or a time limit that only the engine checks."""
        return any(job.needs_polling for job in self._jobs)

    @property
    def has_work(self) -> bool:
        """Whether some caller's job is going on, and does not just wait for its reader."""
        return any(job.needs_polling and not isinstance(job, BackgroundSave) for job in self._jobs)

    def receive(self, job: Job) -> None:
        """Queue a new job, or end one that its caller has aborted."""
        if job.finished:
            return
        if job.aborted:
            job.fail(Cancelled("The step was cancelled."))
            self._end(job)
            return
        job.helpers = self._helpers
        job.closing = self._closing
        self._jobs.append(job)
        if isinstance(job, ChatRequest):
            self._chats.add(job)

    def save_in_background(self, operation: Operation[None]) -> None:
        job = BackgroundSave(operation)
        self.receive(job)
        self._resume(job)
        self.remove_ended()

    def close_context(self, sequence: SequenceState) -> None:
        for job in self._jobs:
            if sequence in job.sequences:
                job.fail(Cancelled("The context was closed."))
        self.remove_ended()
        self._pool.free_reserved(sequence)

    def update(self) -> None:
        """Before a step: poll callbacks, `cancel` and file operations, then admit waiting jobs."""
        for job in self._jobs:
            if job.callbacks:
                job.poll_callbacks()
            if job.needs_polling:
                job.poll_cancel(every_time=job.status in _COMPUTING and not job.callbacks)
            if job.operation and not job.has_ended:
                self._resume(job)
        self.remove_ended()
        self._apply_backpressure()
        self._admit(has_room=self._grow_chats())

    def remove_ended(self) -> None:
        for job in [job for job in self._jobs if job.has_ended]:
            self._end(job)

    def fail_all(self, error: Callable[[], BaseException], keep_saves: bool) -> None:
        """At shutdown. Contexts are not given back to the pool, since no other job will start."""
        self._stepper.running.clear()
        for job in self._jobs[:]:
            is_save = isinstance(job, FileCommand | BackgroundSave) and job.operation
            if not (keep_saves and is_save):
                self._jobs.remove(job)
                with contextlib.suppress(Exception):  # the device may have failed
                    self._cancel_operation(job)
                job.finish(error())

    def take_stalled(self) -> list[Job]:
        """Before a sleep, when all jobs wait for their readers. Returns the chats, preempted."""
        for job in self._jobs[:]:
            if isinstance(job, GenerateRequest):
                job.interrupt()
            elif isinstance(job, ChatRequest) and job.status is not Status.PREEMPTED:
                self._release_context(job)
                job.preempt()
        self.remove_ended()
        chats, self._jobs = self._jobs, []
        return chats

    def _apply_backpressure(self) -> None:
        """Once unread events fill their part of the plan, chats with many wait for a reader."""
        chats = [each for each in self._stepper.running.values() if isinstance(each, ChatRequest)]
        is_full = any(chat.has_backlog for chat in chats) and (
            sum(chat.unread_bytes for chat in self._chats) > UNREAD_EVENT_BYTES
        )
        for chat in chats:
            must_wait = is_full and chat.has_backlog
            if must_wait and chat.status is Status.DECODING:
                chat.move_to(Status.WAITING_FOR_READER)
            elif not must_wait and chat.status is Status.WAITING_FOR_READER:
                chat.move_to(Status.DECODING)

    # Starting

    def _admit(self, has_room: bool) -> None:
        """Start the jobs that can start. Free contexts go to jobs in their order of arrival."""
        if self._refill_at != UNLIMITED and self._num_offline() <= self._refill_at:
            self._refill_at = UNLIMITED
        held = 0  # the bytes of chats that wait for a leader, and keep their place in line
        for job in self._jobs[:]:
            if not self._wants_to_start(job):
                continue
            is_offline = isinstance(job, ChatRequest) and job.offline
            with job.contained():
                if isinstance(job, ChatRequest):
                    self._pool.reservations.check_not_all_reserved()  # it might wait for ever
                    if is_offline and self._refill_at != UNLIMITED:
                        continue
                    needed = self._pool.room.bytes_of(job.room_wanted) if has_room else 1
                    if waits_for_leader(job, self._stepper, self._pool):
                        held += needed
                        continue
                elif all(map(self._take_over, job.sequences)):
                    unallocated = self._pool.unallocated(job.sequences)
                    needed = len(unallocated) * self._pool.room.whole_bytes
                else:
                    continue
                if needed and not (has_room and self._make_available(held + needed)):
                    has_room = False
                    if is_offline and not (held or self._pool.is_busy):
                        still_running = int(REFILL_SHARE * self._num_offline())
                        self._refill_at = min(still_running, MAX_DECODE_ROWS)
                    continue
                job.move_to(Status.STARTING)
                job.operation = self._start(job)
                self._resume(job)
            if job.has_ended:
                self._end(job)

    def _num_offline(self) -> int:
        running = self._stepper.running.values()
        return sum(isinstance(request, ChatRequest) and request.offline for request in running)

    def _wants_to_start(self, job: Job) -> bool:
        if isinstance(job, ChatRequest) and job.status is Status.PREEMPTED:
            return not (job.callbacks or job.has_backlog)
        return job.status is Status.WAITING

    def _take_over(self, sequence: SequenceState) -> bool:
        """Returns whether a caller's context is free. Interrupts a `generate` that has begun."""
        for owner in self._jobs:
            if sequence in owner.sequences and owner.status is not Status.WAITING:
                if not (isinstance(owner, GenerateRequest) and owner.num_generated):
                    return False
                owner.interrupt()
                self._end(owner)
                break
        return True

    def _make_available(self, needed: int) -> bool:
        """Returns whether the pool has that many bytes, after preempting stalled chats."""
        if self._pool.is_busy:
            return False
        for request in list(self._stepper.running.values()):
            has_stalled = isinstance(request, ChatRequest) and request.has_stalled
            if has_stalled and self._pool.available_bytes < needed:
                self._preempt(request)
        return self._pool.available_bytes >= needed

    def _preempt(self, chat: Request) -> None:
        assert isinstance(chat, ChatRequest)
        self._release_context(chat)
        chat.preempt()

    def _grow_chats(self) -> bool:
        """Give room to the chats that have outgrown theirs. Returns False if one has to wait.

        The oldest goes first, and preempts the newest if it must. So each ends in its turn.
        """
        chats = [job for job in self._jobs if isinstance(job, ChatRequest)]
        room = self._pool.room
        for age, chat in enumerate(chats):
            if not chat.needs_room:
                continue
            needed = room.bytes_of(chat.room_wanted) - room.bytes_of(chat.room)
            newer = [other for other in chats[age + 1 :] if other.status in _ANSWERING]
            while not self._make_available(needed):
                if not newer:
                    return False
                if (newest := newer.pop()).status in _ANSWERING:
                    self._preempt(newest)
            chat.room = self._pool.grow(chat.kv_id, chat.room_wanted)
        return True

    def _start(self, job: Job) -> Operation[None]:
        """Get the job its context. Then run a command, or give a request to the stepper."""
        if isinstance(job, ChatRequest):
            conversation = yield from self._pool.acquire(
                job.generation.prompt, job.room_wanted, job.reuse, job.has_twin
            )
            job.room = conversation.room
            try:
                job.start(conversation.sequence, self._context_length)
            except BaseException:
                self._pool.release(conversation.sequence.kv_id, conversation.partial_prefill)
                raise
            self._stepper.add(job, conversation.partial_prefill)
            return
        for sequence in self._pool.unallocated(job.sequences):
            yield from self._pool.allocate_reserved(sequence)
        if isinstance(job, FileCommand):
            task = self._helpers.start(lambda: job.function(self._executor))
            yield from result_of(task, may_time_out=self._closing)
        elif isinstance(job, Command):
            job.function(self._executor)
        elif isinstance(job, Request) and not job.is_stale:
            job.start(job.sequences[0], self._context_length)
            self._stepper.add(job)

    def _resume(self, job: Job) -> None:
        """Run the job's operation until it ends, or has to wait for a file."""
        assert job.operation
        deadline = monotonic() + FILE_SLICE_SECONDS
        with job.contained():
            for task in job.operation:
                if not task.serve(FILE_QUIET_SECONDS, deadline):
                    return
        job.operation = None
        self.num_changes += 1
        if job.status is Status.STARTING:
            job.move_to(Status.COMPLETE)

    # Ending

    def _end(self, job: Job) -> None:
        self._cancel_operation(job)
        if isinstance(job, Request) and self._stepper.running.get(job.kv_id) is job:
            self._release_context(job)
        if job.error or not job.callbacks:  # else it waits for its last one, without a context
            if job in self._jobs:
                self._jobs.remove(job)
            job.finish()
            self.num_changes += 1

    def _cancel_operation(self, job: Job) -> None:
        operation, job.operation = job.operation, None
        if operation:
            operation.close()

    def _release_context(self, request: Request) -> None:
        """Take the request out of the stepper, and give its context back."""
        self._stepper.finish_in_flight(request)
        is_chat = isinstance(request, ChatRequest)
        partial_prefill = None
        if is_chat and request.status is Status.CANCELLED_IN_PREFILL:
            partial_prefill = PartialPrefill(request.num_computed, request.checkpoints)
        else:
            # The last generated token is left for the next step, however far this one ran ahead.
            sequence = request.sequence
            length = max(len(sequence.tokens) - 1, sequence.prompt_end)
            self._executor.truncate(request.kv_id, length)
        if is_chat:
            self._pool.release(request.kv_id, partial_prefill)
        self._stepper.remove(request)
        self.num_changes += 1

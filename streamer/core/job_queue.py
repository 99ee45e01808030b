"""The engine's jobs: which may start, and what becomes of those that stall or end."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from time import monotonic

from dsv41_stream.errors import Cancelled
from dsv41_stream.executor import Executor
from dsv41_stream.memory.parts import UNREAD_EVENT_BYTES

from .background.threads import HelperPool
from .context_pool import ContextPool, UnfinishedPrompt
from .disk.context_files import Operation, Storage, result_of
from .job import BackgroundSave, Command, FileCommand, Job
from .request import ChatRequest, GenerateRequest, Request
from .sequence import SequenceState
from .status import Status
from .stepper import Stepper

FILE_PATIENCE_SECONDS = 0.02  # how long the engine waits for a file operation's next piece
FILE_SLICE_SECONDS = 0.1  # the most that one file operation gets between two steps


class JobQueue:
    """Holds every job from its arrival until it is FINISHED, oldest first."""

    def __init__(
        self,
        executor: Executor,
        stepper: Stepper,
        pool: ContextPool,
        helpers: HelperPool,
        closing: Callable[[], bool],
        context_length: int,
    ) -> None:
        self.has_released_chat = False  # since `take_news`
        self._executor = executor
        self._stepper = stepper
        self._pool = pool
        self._helpers = helpers
        self._closing = closing
        self._context_length = context_length
        self._jobs: list[Job] = []
        self._chats: weakref.WeakSet[ChatRequest] = weakref.WeakSet()  # also finished, unread ones
        self._has_news = False

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def num_running(self) -> int:
        return len(self._stepper.running)

    @property
    def num_waiting(self) -> int:
        """For any thread."""
        waiting = (Status.WAITING, Status.STARTING, Status.PREEMPTED)
        return sum(isinstance(job, Request) and job.status in waiting for job in self._jobs[:])

    @property
    def needs_polling(self) -> bool:
        """Whether some job has a `cancel` or a time limit that nobody else looks at."""
        return any(job.is_active for job in self._jobs)

    def take_news(self) -> bool:
        """Whether a job has started or ended since the last call, so that another may start."""
        has_news = self._has_news
        self._has_news = self.has_released_chat = False
        return has_news

    def receive(self, job: Job) -> None:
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

    def run_in_background(self, job: BackgroundSave) -> None:
        self.receive(job)
        self._advance(job)
        self.sweep()

    def close_context(self, sequence: SequenceState) -> None:
        for job in self._jobs:
            if sequence in job.sequences:
                job.fail(Cancelled("The context was closed."))
        self.sweep()
        self._pool.close_for_host(sequence)

    def update(self) -> None:
        """Before a step: poll `cancel`, take late results, and start what can start."""
        for job in self._jobs:
            if job.calls:
                job.collect()
            if job.is_active:
                job.has_failed(eager=job.status in _COMPUTING and not job.calls)
            if job.operation and not job.has_ended:
                self._advance(job)
        self.sweep()
        self._bound_unread_events()
        self._start_waiting()

    def sweep(self) -> None:
        """End the jobs that have completed or failed."""
        for job in [job for job in self._jobs if job.has_ended]:
            self._end(job)

    def abandon(self, error: Callable[[], BaseException], keep_saves: bool) -> None:
        """Finish the jobs without giving their contexts back, since no other job will start."""
        self._stepper.running.clear()
        for job in self._jobs[:]:
            is_save = isinstance(job, FileCommand | BackgroundSave) and job.operation
            if not (keep_saves and is_save):
                self._jobs.remove(job)
                with contextlib.suppress(Exception):  # the device may have failed
                    self._stop_operation(job)
                job.finish(error())

    # Starting

    def _start_waiting(self) -> None:
        """Contexts go to jobs in their order of arrival."""
        is_first_in_line = True
        for job in self._jobs[:]:
            if not self._wants_to_start(job):
                continue
            with job.contained():
                if isinstance(job, ChatRequest):
                    self._pool.check_host_leaves_one()  # waiting for the host might never end
                    needed = 1
                elif all(map(self._claim, job.sequences)):
                    needed = len(self._pool.without_cache(job.sequences))
                else:
                    continue
                if needed and not (is_first_in_line and self._find_room(needed)):
                    is_first_in_line = False
                    continue
                job.move_to(Status.STARTING)
                job.operation = self._start(job)
                self._advance(job)
            if job.has_ended:
                self._end(job)

    def _wants_to_start(self, job: Job) -> bool:
        if isinstance(job, ChatRequest) and job.status is Status.PREEMPTED:
            return not (job.calls or job.is_far_ahead)
        return job.status is Status.WAITING

    def _claim(self, sequence: SequenceState) -> bool:
        """Whether the context is free. A generator that has begun gives way to any other call."""
        for owner in self._jobs:
            if sequence in owner.sequences and owner.status is not Status.WAITING:
                if not (isinstance(owner, GenerateRequest) and owner.num_generated):
                    return False
                owner.give_way()
                self._end(owner)
                break
        return True

    def _find_room(self, needed: int) -> bool:
        """Whether the pool has that many contexts now. Stalled chats give theirs up."""
        if self._pool.is_busy:
            return False
        for request in list(self._stepper.running.values()):
            is_short = self._pool.num_available < needed
            if is_short and isinstance(request, ChatRequest) and request.has_stalled:
                self._release(request)
                request.preempt()
        return self._pool.num_available >= needed

    def _start(self, job: Job) -> Operation[None]:
        """Get the job its context. Then run a command, or give a request to the stepper."""
        if isinstance(job, ChatRequest):
            conversation = yield from self._pool.acquire(job.generation.prompt, job.reuse)
            try:
                job.start(conversation.sequence, self._context_length)
            except BaseException:
                self._pool.release(conversation.sequence.kv_id, conversation.unfinished)
                raise
            self._stepper.add(job, conversation.unfinished)
            return
        for sequence in self._pool.without_cache(job.sequences):
            yield from self._pool.open_for_host(sequence)
        if isinstance(job, Command):
            job.function(self._executor)
        elif isinstance(job, FileCommand):
            task = self._helpers.start(lambda: job.function(Storage(self._executor)))
            yield from result_of(task, may_give_up=self._closing)
        elif isinstance(job, Request) and not job.is_stale:
            job.start(job.sequences[0], self._context_length)
            self._stepper.add(job)

    def _advance(self, job: Job) -> None:
        """Run the job's operation until it ends, or has to wait for a file."""
        assert job.operation
        deadline = monotonic() + FILE_SLICE_SECONDS
        with job.contained():
            for task in job.operation:
                if not task.attend(FILE_PATIENCE_SECONDS, deadline):
                    return
        job.operation = None
        self._has_news = True
        if job.status is Status.STARTING:
            job.move_to(Status.COMPLETE)

    def _bound_unread_events(self) -> None:
        """Past the plan's room for them, chats that are far ahead wait for their readers."""
        chats = [each for each in self._stepper.running.values() if isinstance(each, ChatRequest)]
        is_full = any(chat.is_far_ahead for chat in chats) and (
            sum(chat.unread_bytes for chat in self._chats) > UNREAD_EVENT_BYTES
        )
        for chat in chats:
            chat.waits_for_reader = is_full and chat.is_far_ahead

    # Ending

    def _end(self, job: Job) -> None:
        self._stop_operation(job)
        if isinstance(job, Request) and self._stepper.running.get(job.kv_id) is job:
            self._release(job)
        if job.error or not job.calls:  # else it waits for its last callback, without a context
            if job in self._jobs:
                self._jobs.remove(job)
            job.finish()
            self._has_news = True

    def _stop_operation(self, job: Job) -> None:
        operation, job.operation = job.operation, None
        if operation:
            operation.close()

    def _release(self, request: Request) -> None:
        """Take the request out of the stepper, and give its context back."""
        self._stepper.settle(request)
        is_chat = isinstance(request, ChatRequest)
        unfinished = None
        if is_chat and request.status is Status.CANCELLED_IN_PREFILL:
            unfinished = UnfinishedPrompt(request.num_computed, request.checkpoints)
        else:
            # The last generated token is left for the next step, however far this one ran ahead.
            sequence = request.sequence
            length = max(len(sequence.tokens) - 1, sequence.prompt_end)
            self._executor.truncate(request.kv_id, length)
        if is_chat:
            self._pool.release(request.kv_id, unfinished)
            self.has_released_chat = True
        self._stepper.remove(request)
        self._has_news = True


_COMPUTING = (Status.PREFILLING, Status.DECODING)

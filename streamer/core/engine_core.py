"""All that the engine thread owns, and the life of a job: waiting, running, finished."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from dsv41_stream.config import EngineConfig
from dsv41_stream.distributed.executor import PipelineExecutor
from dsv41_stream.distributed.member import world_of
from dsv41_stream.distributed.rank import Rank
from dsv41_stream.distributed.shard import whole_of
from dsv41_stream.errors import Cancelled, DeviceError, InputError, StreamError
from dsv41_stream.executor.base import Executor, FilePath
from dsv41_stream.executor.local import LocalExecutor
from dsv41_stream.expert_store.telemetry import OnRecord
from dsv41_stream.runtime.backends.base import Announce, Backend
from dsv41_stream.runtime.model_runner import ModelRunner, Poll
from dsv41_stream.runtime.weight_store import Progress
from dsv41_stream.speculative.proposer import Proposer
from dsv41_stream.tokenizer import end_tokens
from dsv41_stream.vision.encoder_cache import EncoderCache
from dsv41_stream.vision.images import ImageReader

from .disk_cache import DiskPrefixCache, prepare_folder
from .job import Command, Job, Wake
from .loading import LoadedModel
from .prefix_cache import PausedPrompt, PrefixCache
from .request import ChatRequest, GenerateRequest, Request
from .sequence import SequenceState
from .stepper import Stepper
from .warm_start import WarmStart


class Callbacks(NamedTuple):
    """Of whoever opens the engine. All are called on the engine thread."""

    progress: Progress
    on_record: OnRecord | None
    announce: Announce


class EngineCore:
    """`closing` says whether the engine has been asked to close. `wake` ends its thread's sleep."""

    def __init__(
        self,
        path: FilePath,
        config: EngineConfig,
        callbacks: Callbacks,
        closing: Callable[[], bool],
        wake: Wake,
    ) -> None:
        self.kv_ids = itertools.count()
        self.host_sequences: list[SequenceState] = []  # kept by `Engine.context`
        self.waiting: list[Job] = []
        self.failure: str | None = None  # why the engine has stopped for good
        self.stopped_by: BaseException | None = None
        self.stopped = threading.Event()

        def poll() -> None:
            if closing():
                raise Cancelled("The engine was closed.")

        world = world_of(config)
        self.answers = not (world and world.rank)  # the other ranks only run their layers
        state = None
        if config.state_dir and self.answers:
            state = prepare_folder(config.state_dir, config.state_size)
        with ExitStack() as stack:
            self.loaded = loaded = LoadedModel(path, config, *callbacks, poll, wake)
            stack.callback(loaded.close)
            self.plan = plan = loaded.plan
            self.end_tokens = end_tokens(loaded.model)
            self._rank: Rank | None = None
            self.executor = executor = self._make_executor(poll)
            stack.callback(executor.close)

            self.vision: EncoderCache | None = None
            self.images: ImageReader | None = None
            if encoder := loaded.networks.decode.encoder:
                self.vision = EncoderCache(encoder, self._backend_for_model(), plan)
                self.images = self.vision.reader
                stack.callback(self.vision.close)

            proposer = None
            if config.draft is not None:
                proposer = Proposer(executor.draft if config.draft_file else None)
            self.stepper = Stepper(executor, whole_of(loaded.networks.prefill), proposer, closing)

            disk = None
            if state:
                folder, cap = state
                files = loaded.model.files
                owner = f"{files.path.name} {files.files[0].size} {plan.kv} {plan.backend}"
                if loaded.model.weights.dense_format != "file":
                    owner += f" {loaded.model.weights.dense_format}"
                if loaded.model.tail_window:
                    owner += " bounded"
                disk = DiskPrefixCache(executor, folder, cap, owner, callbacks.announce)
            self._prefix_cache = PrefixCache(executor, plan.contexts, self.kv_ids, disk)

            self.warm_start: WarmStart | None = None
            if config.warm_start:
                experts = loaded.model.experts
                self.warm_start = WarmStart(experts, loaded.store.experts, loaded.check_room, wake)
                stack.callback(self.warm_start.remember)
            self._stack = stack.pop_all()

    def _make_executor(self, poll: Poll) -> Executor:
        loaded = self.loaded
        if not loaded.member:
            return LocalExecutor(
                ModelRunner(loaded.networks, loaded.backend, loaded.store, loaded.recorder)
            )

        def preload() -> None:
            loaded.store.load_experts(loaded.guarded(lambda done, total: poll()))

        self._rank = Rank(loaded.member, loaded.backend, loaded.store, loaded.recorder, preload)
        return PipelineExecutor(self._rank)

    def _backend_for_model(self) -> Backend:
        """One that takes the model's own views, wherever this machine has put their bytes."""
        return self._rank.stages[0].runner.backend if self._rank else self.loaded.backend

    @property
    def jobs(self) -> list[Job]:
        return [*self.waiting, *self.stepper.running.values()]

    def receive(self, message: Job | SequenceState) -> None:
        """A new job, one that was aborted since, or a context that was closed."""
        if isinstance(message, SequenceState):
            self._end_failed()
            if request := self.stepper.running.get(message.kv_id):
                request.error = request.error or Cancelled("The context was closed.")
                self._end(request)
            self._prefix_cache.close_for_host(message)
        elif message.aborted and not message.finished:
            message.error = message.error or Cancelled("The step was cancelled.")
            self._end(message)
        elif not message.finished:
            self.waiting.append(message)

    def step(self) -> bool:
        """One turn of the loop. False if there was nothing to do."""
        self._end_failed()
        for job in list(self.waiting):
            self._try_to_start(job)
        if self.warm_start:
            self.warm_start.advance()
        self._end_finished()
        if self._rank and not self.answers:
            return self._rank.follow()
        stepped = self.stepper.step()
        self._end_finished()
        return stepped

    def stop(self, error: BaseException) -> None:
        """After a device error or a broken invariant, no state can be trusted."""
        cause = error if isinstance(error, StreamError) else f"It met an internal error: {error!r}."
        self.failure = f"The engine has stopped. {cause} Close it, and open another."
        for job in self.jobs:
            failure = StreamError(self.failure)
            failure.__cause__ = error
            job.finish(failure)
        self.waiting.clear()
        self.stepper.running.clear()
        if self._rank:
            self._rank.peers.hang_up(error)
        self.stopped_by = error
        self.stopped.set()

    def close(self) -> None:
        with self._stack:
            for job in self.jobs:
                job.finish(Cancelled("The engine was closed."))
            if not self.failure:
                self._prefix_cache.save_all()

    def _end_failed(self) -> None:
        for job in self.jobs:
            if job.is_active and job.has_failed():
                self._end(job)

    def _end_finished(self) -> None:
        for request in list(self.stepper.running.values()):
            if request.error or request.complete:
                self._end(request)

    def _try_to_start(self, job: Job) -> None:
        try:
            if isinstance(job, ChatRequest):
                self._start_chat(job)
            elif all(map(self._claim, job.sequences)):
                self._start_on_host_context(job)
        except DeviceError:
            raise
        except (StreamError, MemoryError) as error:
            job.error = job.error or error
            self._end(job)

    def _claim(self, sequence: SequenceState) -> bool:
        """Whether the context is free. A generator that has begun gives way to any other call."""
        owner = self.stepper.running.get(sequence.kv_id)
        if isinstance(owner, GenerateRequest) and owner.num_generated:
            self._end(owner)
        elif owner:
            return False
        return self._prefix_cache.open_for_host(sequence)

    def _start_on_host_context(self, job: Job) -> None:
        if isinstance(job, Command):
            job.function(self.executor)
        elif isinstance(job, Request) and not job.is_stale:
            [sequence] = job.sequences
            job.start(sequence, self.plan.context_length)
            self.waiting.remove(job)
            self.stepper.add(job)
            return
        self._end(job)

    def _start_chat(self, request: ChatRequest) -> None:
        if sum(not sequence.closed for sequence in self.host_sequences) >= self.plan.contexts:
            raise no_context_left(self.plan.contexts)  # waiting for the host might never end
        conversation = self._prefix_cache.acquire(request.generation.prompt, request.reuse)
        if conversation:
            request.start(conversation.sequence, self.plan.context_length)
            self.waiting.remove(request)
            self.stepper.add(request, conversation.paused)

    def _end(self, job: Job) -> None:
        if job in self.waiting:
            self.waiting.remove(job)
        elif isinstance(job, Request) and self.stepper.running.get(job.kv_id) is job:
            self.stepper.settle(job)
            self._release_context(job)
            self.stepper.remove(job)
        job.finish()

    def _release_context(self, request: Request) -> None:
        sequence = request.sequence
        if isinstance(request, ChatRequest) and request.can_be_taken_over:
            paused = PausedPrompt(request.num_computed, request.checkpoints)
            self._prefix_cache.release(request.kv_id, paused)
            return
        # The last generated token is left for the next step, however far this one ran ahead.
        length = max(len(sequence.tokens) - 1, sequence.prompt_end)
        self.executor.truncate(request.kv_id, length)
        if isinstance(request, ChatRequest):
            self._prefix_cache.release(request.kv_id)


def no_context_left(count: int) -> InputError:
    return InputError(
        f"All {count} contexts that the plan has room for are open. "
        "Close one, or open the engine with more `contexts`."
    )

"""Runs one range of layers, and keeps their part of every context's KV cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

from dsv41_stream.distributed import saving
from dsv41_stream.distributed.boundary import Boundary
from dsv41_stream.distributed.messages import (
    NO_PAYLOAD,
    BadMessage,
    Begin,
    CacheTransfer,
    Command,
    Commit,
    Copy,
    Free,
    KeepCheckpoint,
    Run,
    Truncate,
    require,
)
from dsv41_stream.errors import StreamError
from dsv41_stream.expert_store.telemetry import StepRecord
from dsv41_stream.kv_cache.cache import KVCache
from dsv41_stream.runtime.backends.base import State
from dsv41_stream.runtime.graph.batch import Batch, Phase
from dsv41_stream.runtime.models.base import Network
from dsv41_stream.runtime.runner.model_runner import ModelRunner
from dsv41_stream.runtime.runner.step import Pauses, Poll, Step, TakeLogits, ignore


@dataclass(eq=False)
class InFlight:
    """A batch between its Begin and its Commit. The workers of one rank share it."""

    id: int
    batch: Batch
    poll: Poll  # raises to cancel it
    take_logits: TakeLogits = ignore
    # The last stage runs a batch only while somebody takes its logits, unless it has none.
    is_awaited: bool = False
    record: StepRecord | None = None  # for telemetry, from when it first runs until its Commit
    began: float = field(default_factory=perf_counter)
    workers_done: int = 0  # on this rank
    share_done: float = 0.0
    error: StreamError | None = None


class _Running(NamedTuple):
    step: Step
    pauses: Pauses


class Worker:
    """One pipeline stage. `runner` runs its layers, and `network` lists their KV caches.

    It is given the activations of `received`, and gives those of `sent`. Without the first it
    starts from tokens, and without the second it ends in logits. One machine has neither.
    """

    def __init__(
        self,
        runner: ModelRunner,
        network: Network,
        received: Boundary | None = None,
        sent: Boundary | None = None,
    ) -> None:
        self.runner = runner
        self.caches: dict[int, KVCache] = {}  # by kv_id
        self._network = network
        self._received = received
        self._sent = sent
        self._begun: dict[int, Batch] = {}  # by id, until their Commit
        self._paused: _Running | None = None

    @property
    def has_paused_wave(self) -> bool:
        """A paused wave keeps the prefill workspace, which the workers of a rank share."""
        return self._paused is not None

    def allocate(self, kv_id: int, memory: State) -> None:
        require(kv_id not in self.caches, "contexts")
        has_rings = any(cache.window for cache in self.runner.networks.prefill.caches)
        self.caches[kv_id] = KVCache(self._network, self.runner.backend, memory, has_rings)

    def apply(self, command: Command) -> None:
        """Carry out a command that changes or reads KV caches, and runs no layer."""
        caches = self._caches_of(command)
        match command, caches:
            case Begin(), _:
                for segment, cache in zip(command.batch.segments, caches, strict=True):
                    cache.begin(segment)
                self._begun[command.id] = command.batch
            case Commit(), _:
                self._commit(command, caches)
            case Truncate(length=length), [cache]:
                require(cache.nearest(length) == length, "length")
                cache.go_back(length)
            case Copy(length=length), [source, target]:
                require(source.nearest(length) == length, "length")
                target.copy_from(source, length)
            case KeepCheckpoint(), [cache]:
                cache.keep_checkpoint()
            case Free(), [_]:
                self.runner.backend.bind([])
                del self.caches[command.kv_ids[0]]
            case _, [cache] if isinstance(command, CacheTransfer):
                saving.transfer(command, cache, self.runner.networks.prefill)
            case _:
                raise BadMessage("contexts")

    def run(self, command: Run, flight: InFlight) -> bool:
        """Run a short batch, or a wave up to its next pause. Return whether it is over.

        Then the command's payload is the next stage's input. An error marks the command skipped.
        """
        require(command.id in self._begun, "batch")
        can_pause = flight.batch.can_pause
        running = None
        if can_pause:
            running, self._paused = self._paused, None
        if command.skipped:
            command.payload = NO_PAYLOAD
            if running:
                self._abort(running)
            return True

        try:
            step, pauses = running = running or self._start(command, flight)
            step.poll = flight.poll
            step.take_logits = flight.take_logits
            with self.runner.running(step):
                for _ in pauses:
                    if can_pause:
                        self._paused = running
                        flight.share_done = max(flight.share_done, step.share_done)
                        return False
                    step.poll()
        except BaseException:
            command.skipped = True
            command.payload = NO_PAYLOAD
            if running:
                self._abort(running)
            raise
        self.runner.release(step)
        return True

    def close(self) -> None:
        running, self._paused = self._paused, None
        if running:
            self._abort(running)
        self.runner.backend.bind([])
        self.caches.clear()

    def _caches_of(self, command: Command) -> list[KVCache]:
        try:
            return [self.caches[kv_id] for kv_id in command.kv_ids]
        except KeyError:
            raise BadMessage("contexts") from None

    def _start(self, command: Run, flight: InFlight) -> _Running:
        runner = self.runner
        batch = flight.batch
        caches = self._caches_of(command)
        step = Step.of(batch, [cache.memory for cache in caches])
        step.record = flight.record = flight.record or step.record
        step.save_ring = lambda segment, ring, length: caches[segment].save_ring(ring, length)
        bound = step.bound

        def receive(network: Network) -> None:
            assert self._received
            payload, command.payload = command.payload, NO_PAYLOAD
            self._received.unpack(payload, runner.backend, network, runner.wave_of(batch), bound)

        def send(network: Network) -> None:
            assert self._sent
            command.payload = self._sent.pack(runner.backend, network, runner.wave_of(batch), bound)

        step.receive = receive if self._received else None
        step.send = send if self._sent else None
        return _Running(step, runner.forward(step))

    def _abort(self, running: _Running) -> None:
        running.pauses.close()
        self.runner.release(running.step)
        self.runner.backend.finish()

    def _commit(self, command: Commit, caches: Sequence[KVCache]) -> None:
        batch = self._begun.pop(command.id, None)
        if not batch or len(command.lengths) != len(batch.segments):
            raise BadMessage("batch")
        for segment, cache, length in zip(batch.segments, caches, command.lengths, strict=True):
            if length is not None:
                least = segment.end if batch.phase is Phase.PREFILL else segment.position
                require(least <= length <= segment.end, "lengths")
                cache.commit(segment, length)

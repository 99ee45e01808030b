"""A stage's queue of messages, its KV caches, and what each message does to them.

Every change to a context is a message that passes through all stages. Each stage takes a
context's messages in the order they came, so all of them keep the same lengths and checkpoints,
however far one is ahead of another.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from time import perf_counter

from dsv41_stream.errors import DeviceError, StreamError
from dsv41_stream.expert_store.telemetry import StepRecord
from dsv41_stream.kv_cache.cache import KVCache
from dsv41_stream.runtime.backends.base import State
from dsv41_stream.runtime.graph.batch import Batch, Phase
from dsv41_stream.runtime.runner.model_runner import Pauses, Poll, Step, TakeLogits, ignore

from . import saving
from .messages import NO_PAYLOAD, Message, require
from .shard import whole_of
from .stage_runner import StageRunner, StageStep


@dataclass(eq=False)
class Flight:
    """A batch on its way through the stages, as one rank sees it."""

    number: int
    batch: Batch
    began: float = field(default_factory=perf_counter)
    records: list[StepRecord] = field(default_factory=list)  # of this rank's stages
    stages_passed: int = 0  # of this rank's
    share_done: float = 0.0
    error: StreamError | None = None
    recorded: bool = False
    # For rank 0's last stage, which runs a batch only while somebody takes its logits.
    awaited: bool = True
    poll: Poll = ignore
    take_logits: TakeLogits = ignore


class Stage:
    """`flights` is the rank's, by number."""

    def __init__(
        self, number: int, runner: StageRunner, flights: dict[int, Flight], is_last: bool
    ) -> None:
        self.number = number
        self.runner = runner
        self.caches: dict[int, KVCache] = {}
        self.queue: list[Message] = []
        self._flights = flights
        self._is_last = is_last
        self._whole = whole_of(runner.networks.prefill)
        self._begun: set[int] = set()  # flights that have yet to be committed here
        self._paused: tuple[StageStep, Pauses] | None = None  # the first long wave of the queue

    @property
    def holds_workspace(self) -> bool:
        return self._paused is not None

    def post(self, message: Message) -> None:
        """A batch is not worth running once it is known that nothing of it is kept."""
        keeps_nothing = [None] * len(message.kv_ids)
        drops = message.op == "commit" and message.header.get("lengths") == keeps_nothing
        if drops or message.op in ("truncate", "free"):
            for earlier in self.queue:
                if earlier.op != "run" or earlier.kv_ids != message.kv_ids:
                    continue
                if not drops or earlier.header.get("flight") == message.header.get("flight"):
                    earlier.header["skipped"] = True
        self.queue.append(message)

    def ready(self) -> Iterator[Message]:
        """Those that wait for no earlier message about their contexts.

        A copy passes its source's runs, which change nothing until they are committed.
        """
        running: set[int] = set()
        changing: set[int] = set()
        wave_ahead = False
        for message in self.queue:
            kv_ids = set(message.kv_ids)
            blocked = kv_ids & (changing if message.op == "copy" else changing | running)
            if message.op != "run":
                changing |= kv_ids
                if not blocked:
                    yield message
                continue
            running |= kv_ids
            is_wave = self._is_wave(message)
            if not blocked and not (is_wave and wave_ahead) and not self._is_held(message):
                yield message
            wave_ahead = wave_ahead or is_wave

    def _is_wave(self, run: Message) -> bool:
        return self.flight_of(run).batch.can_pause

    def _is_held(self, run: Message) -> bool:
        return self._is_last and not run.header.get("skipped") and not self.flight_of(run).awaited

    def is_long(self, message: Message) -> bool:
        """Whether it needs the prefill workspace, and runs a slice at a time."""
        return message.op == "run" and not message.header.get("skipped") and self._is_wave(message)

    def flight_of(self, message: Message) -> Flight:
        flight = self._flights.get(message.number("flight"))
        require(flight and [s.kv_id for s in flight.batch.segments] == message.kv_ids, "batch")
        assert flight
        return flight

    def caches_of(self, message: Message) -> list[KVCache]:
        require(all(kv_id in self.caches for kv_id in message.kv_ids), "contexts")
        return [self.caches[kv_id] for kv_id in message.kv_ids]

    # Contexts

    def allocate(self, kv_id: int, memory: State) -> None:
        require(kv_id not in self.caches, "contexts")
        has_rings = any(cache.window for cache in self._whole.caches)
        network = self.runner.networks.prefill
        self.caches[kv_id] = KVCache(network, self.runner.backend, memory, has_rings)

    def change(self, message: Message) -> None:
        """A length in a message is one that rank 0's first stage could go on from."""
        caches = self.caches_of(message)
        require(len(caches) == (2 if message.op == "copy" else 1), "contexts")
        cache = caches[0]
        if message.op == "free":
            self.runner.backend.bind([])
            del self.caches[message.kv_ids[0]]
        elif message.op == "checkpoint":
            cache.keep_checkpoint()
        elif message.op in ("truncate", "copy"):
            length = message.number("length")
            require(cache.nearest(length) == length, "length")
            if message.op == "copy":
                caches[1].copy_from(cache, length)
            else:
                cache.go_back(length)
        else:
            saving.serve(message, cache, self._whole)

    # Batches

    def begin(self, message: Message) -> None:
        flight = self.flight_of(message)
        self._begun.add(flight.number)
        for segment, cache in zip(flight.batch.segments, self.caches_of(message), strict=True):
            cache.begin(segment)

    def run(self, message: Message) -> bool:
        """The whole of a short batch, or a long wave up to its next pause. True once it is over."""
        flight = self.flight_of(message)
        require(flight.number in self._begun, "batch")
        running = None
        if flight.batch.can_pause:
            running = self._paused
            self._paused = None
        if not message.header.get("skipped"):
            running = running or self._start(message, flight)
            try:
                if not self._advance(flight, *running):
                    self._paused = running
                    return False
            except DeviceError:
                raise
            except StreamError as error:
                flight.error = error
                message.header["skipped"] = True
        message.payload = NO_PAYLOAD
        if running:
            step, pauses = running
            pauses.close()
            self.runner.finish(step)
            self.runner.backend.finish()
            flight.records.append(step.record)
            if not message.header.get("skipped"):
                message.payload = step.payload
        flight.stages_passed += 1
        return True

    def _start(self, message: Message, flight: Flight) -> tuple[StageStep, Pauses]:
        caches = self.caches_of(message)
        plain = Step.of(flight.batch, [cache.memory for cache in caches])
        step = StageStep(**vars(plain), payload=message.payload, caches=self.caches)
        step.save_ring = caches[0].save_ring
        message.payload = NO_PAYLOAD
        return step, self.runner.forward(step)

    def _advance(self, flight: Flight, step: StageStep, pauses: Pauses) -> bool:
        step.poll = flight.poll
        step.take_logits = flight.take_logits
        with self.runner.running(step):
            for _ in pauses:
                if flight.batch.can_pause:
                    flight.share_done = max(flight.share_done, step.share_done)
                    return False
                flight.poll()
        return True

    def commit(self, message: Message) -> list[int | None]:
        flight = self.flight_of(message)
        segments = flight.batch.segments
        lengths = message.header.get("lengths")
        require(flight.number in self._begun, "batch")
        require(isinstance(lengths, list) and len(lengths) == len(segments), "lengths")
        assert lengths is not None
        self._begun.remove(flight.number)
        for segment, cache, length in zip(segments, self.caches_of(message), lengths, strict=True):
            if length is not None:
                least = segment.end if flight.batch.phase is Phase.PREFILL else segment.position
                require(type(length) is int and least <= length <= segment.end, "lengths")
                cache.commit(segment, length)
        return list(lengths)

    def close(self) -> None:
        if self._paused:
            step, pauses = self._paused
            self._paused = None
            pauses.close()
            self.runner.finish(step)
        self.runner.backend.bind([])
        self.caches.clear()
        self.queue.clear()

"""What every rank does: take messages in, run its stages on them, and pass them on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter

from dsv41_stream.errors import ReadError
from dsv41_stream.expert_store.telemetry import Recorder, StepRecord
from dsv41_stream.runtime.backends.base import Backend, State
from dsv41_stream.runtime.runner.model_runner import Step, ignore
from dsv41_stream.runtime.weights.store import WeightStore

from .cuts import rank_of
from .member import Member
from .messages import BadMessage, Message, decode_batch, require
from .shard import whole_of
from .stage import Flight, Stage
from .stage_runner import StageRunner

# Of `Stats`: the other ranks report theirs, and rank 0 adds them to its own.
COUNTERS = (
    "expert_hits",
    "expert_misses",
    "decode_expert_hits",
    "decode_expert_misses",
    "expert_wait_seconds",
    "evictions",
    "row_hits",
    "row_misses",
    "row_wait_seconds",
    "bytes_read",
)


class Rank:
    """`preload` reads all of this rank's experts."""

    def __init__(
        self,
        member: Member,
        backend: Backend,
        store: WeightStore,
        recorder: Recorder,
        preload: Callable[[], object],
    ) -> None:
        shard = member.share.shard
        plan = member.share.plan
        self.peers = member.peers
        self.flights: dict[int, Flight] = {}
        self.stages: list[Stage] = []
        self._last_stage = len(shard.stages) - 1
        for number in shard.own_stages:
            runner = StageRunner(shard, number, plan._sizes, backend, store, recorder)
            self.stages.append(Stage(number, runner, self.flights, number == self._last_stage))
        self.whole = whole_of(self.stages[0].runner.networks.prefill)
        self.recorder = recorder
        self.came_back: Callable[[Message], object] = ignore  # from the last stage
        self._backend = backend
        self._reader = store.reader
        self._preload = preload
        self._max_contexts = plan.contexts
        self._memories: dict[int, State] = {}  # by kv_id; the rank's stages each use a part
        self._recorded_until: dict[str, float] = {}  # by phase

    def run_short(self) -> bool:
        """Everything that is ready, but long waves. False if there was nothing."""
        progressed = False
        while (found := self._next(long=False)) is not None:
            self._handle(*found)
            progressed = True
        return progressed

    def run_slice(self) -> bool:
        """A long wave, up to its next pause. False if there is none to run."""
        self.peers.flush()  # a rank always comes here before it waits
        found = self._next(long=True)
        if found:
            self._handle(*found)
        return found is not None

    def follow(self) -> bool:
        """A turn of a rank other than 0. Prompts and decoding each get half of its time."""
        began = perf_counter()
        found = self._next(long=False)
        if found:
            self._handle(*found)
        if found and found[1].op != "run":  # mere bookkeeping earns a prompt no time
            return True
        deadline = 2 * perf_counter() - began
        sliced = self.run_slice()
        while sliced and perf_counter() < deadline and self.run_slice():
            pass
        return sliced or found is not None

    def _next(self, long: bool) -> tuple[Stage, Message] | None:
        """Later stages first: what is nearly done frees memory, and ends somebody's wait."""
        while arrived := self.peers.receive():
            self._take_in(*arrived)
        holders = [stage for stage in self.stages if long and stage.holds_workspace]
        for stage in holders or reversed(self.stages):
            with self.blaming(stage):
                for message in stage.ready():
                    if stage.is_long(message) == long:
                        return stage, message
        return None

    def _take_in(self, sender: int, message: Message) -> None:
        goes_down = sender < self.peers.rank
        stage = self.stages[0 if goes_down else -1]
        with self.blaming(stage):
            if goes_down and message.op == "begin":
                number = message.number("flight")
                require(number not in self.flights, "batch")
                batch = decode_batch(message, self.whole)
                self.flights[number] = Flight(number, batch, poll=self.peers.check)
            stage.post(message)

    @contextmanager
    def blaming(self, stage: Stage) -> Iterator[None]:
        try:
            yield
        except BadMessage as error:
            raise error.blaming(rank_of(max(stage.number - 1, 0), self.peers.size)) from error

    def _handle(self, stage: Stage, message: Message) -> None:
        with self.blaming(stage):
            if message.op == "run":
                if not self._run(stage, message):
                    return
            else:
                self._apply(stage, message)
            stage.queue.remove(message)
            starts_preload = message.op == "preload" and self.peers.rank and stage is self.stages[0]
            self._pass_on(stage, message)
        if starts_preload:  # after the message has gone on, so that all ranks read at once
            self._preload()

    def _apply(self, stage: Stage, message: Message) -> None:
        is_first = stage is self.stages[0]
        is_last = stage is self.stages[-1]
        if message.op == "begin":
            stage.begin(message)
        elif message.op == "commit":
            lengths = stage.commit(message)
            flight = stage.flight_of(message)
            if flight.stages_passed == len(self.stages):
                self._record(flight, lengths)
            if is_last:
                del self.flights[flight.number]
        elif message.op == "allocate":
            require(len(message.kv_ids) == 1, "contexts")
            [kv_id] = message.kv_ids
            if is_first:
                require(len(self._memories) < self._max_contexts, "contexts")
                self._memories[kv_id] = self._backend.new_state()
            require(kv_id in self._memories, "contexts")
            stage.allocate(kv_id, self._memories[kv_id])
        elif message.op not in ("preload", "sync"):
            stage.change(message)
            if message.op == "free" and is_last:
                del self._memories[message.kv_ids[0]]

    def _run(self, stage: Stage, message: Message) -> bool:
        if not stage.run(message):
            return False
        error = stage.flight_of(message).error
        if error and self.peers.rank and "error" not in message.header:
            message.header["error"] = f"Rank {self.peers.rank}: {error}"
            message.header["is_read_error"] = isinstance(error, ReadError)
        return True

    def _pass_on(self, stage: Stage, message: Message) -> None:
        if stage.number == self._last_stage:
            self.came_back(message)
            return
        if self.peers.rank and stage is self.stages[-1] and message.op in ("run", "sync"):
            counters = vars(self.recorder.stats) | {"bytes_read": self._reader.bytes_read}
            message.header[f"counters{self.peers.rank}"] = [counters[name] for name in COUNTERS]
        self.peers.send(rank_of(stage.number + 1, self.peers.size), message)

    def _record(self, flight: Flight, lengths: Sequence[int | None]) -> None:
        """One step for all of this rank's stages."""
        if flight.recorded:
            return
        flight.recorded = True
        total = Step.of(flight.batch, [None] * len(lengths)).record
        for name in StepRecord.__dataclass_fields__.keys() - {"phase", "segments", "lap"}:
            setattr(total, name, sum(getattr(record, name) for record in flight.records))
        if self.peers.rank == 0:  # the whole trip, less what an overlapping step has counted
            now = perf_counter()
            total.seconds = now - max(flight.began, self._recorded_until.get(total.phase, 0.0))
            self._recorded_until[total.phase] = now
        for segment, record, length in zip(
            flight.batch.segments, total.segments, lengths, strict=True
        ):
            if length is not None:
                record.committed = True
                record.accepted = segment.num_draft_tokens - (segment.end - length)
        self.recorder.step(total)

    def close(self) -> None:
        for stage in self.stages:
            stage.close()
        self._memories.clear()
        self.came_back = ignore  # or the executor and this would keep each other's memory

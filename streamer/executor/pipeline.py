"""One rank's part of the pipeline: it hands commands to its workers, and passes them on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import NamedTuple

import msgspec

from dsv41_stream.distributed.messages import (
    Allocate,
    BadMessage,
    Begin,
    Command,
    Commit,
    Counters,
    Free,
    Message,
    Preload,
    Run,
    Sync,
    check_batch,
    printable,
    require,
)
from dsv41_stream.distributed.partition import rank_of
from dsv41_stream.distributed.peers import Peers
from dsv41_stream.errors import DeviceError, ReadError, StreamError
from dsv41_stream.expert_store.telemetry import Recorder
from dsv41_stream.runtime.backends.base import State
from dsv41_stream.runtime.runner.step import ignore

from .command_queue import CommandQueue
from .worker import InFlight, Worker


class Stage(NamedTuple):
    number: int  # in the whole pipeline
    worker: Worker
    queue: CommandQueue


class Pipeline:
    """`workers` are this rank's, by stage number. `preload` reads all of this rank's experts."""

    def __init__(
        self,
        workers: Mapping[int, Worker],
        peers: Peers,
        recorder: Recorder,
        max_contexts: int,
        preload: Callable[[], object],
    ) -> None:
        self.peers = peers
        self.flights: dict[int, InFlight] = {}  # by id
        self.on_return: Callable[[Command], object] = ignore  # of a command from the last stage
        self._last_number = 2 * (peers.size - 1)
        self.stages = [
            Stage(number, worker, CommandQueue(self.flights, number == self._last_number))
            for number, worker in workers.items()
        ]
        self._recorder = recorder
        self._max_contexts = max_contexts
        self._preload = preload
        self._memories: dict[int, State] = {}  # by kv_id. Each worker uses a part
        self._recorded_until: dict[str, float] = {}  # by phase
        self._counted: dict[int, Counters] = {}  # on rank 0: the other ranks' latest totals

    def run_short(self) -> bool:
        """Carry out all that is ready, except prefill waves. Return whether there was any."""
        progressed = False
        while self._run_next(wave=False):
            progressed = True
        return progressed

    def run_wave(self) -> bool:
        """Run a prefill wave up to its next pause. Return whether there was one."""
        self.peers.flush()  # a rank always comes here before it waits
        return self._run_next(wave=True) is not None

    def follow(self) -> bool:
        """One turn of a rank other than 0. Prefill and decoding each get half of its time."""
        began = perf_counter()
        command = self._run_next(wave=False)
        if command and not isinstance(command, Run):  # too quick to earn prefill any time
            return True
        deadline = 2 * perf_counter() - began
        ran_wave = self.run_wave()
        while ran_wave and perf_counter() < deadline and self.run_wave():
            pass
        return ran_wave or command is not None

    def close(self) -> None:
        self.on_return = self._preload = ignore  # both refer to whoever holds this pipeline
        for stage in self.stages:
            stage.queue.commands.clear()
            stage.worker.close()
        self.flights.clear()
        self._memories.clear()

    def _run_next(self, wave: bool) -> Command | None:
        """Later stages go first: what is nearly done frees memory, and ends somebody's wait."""
        while arrived := self.peers.receive():
            self._receive(*arrived)
        paused = wave and [stage for stage in self.stages if stage.worker.has_paused_wave]
        for stage in paused or reversed(self.stages):
            if stage.queue.commands and (command := stage.queue.next(wave)):
                try:
                    self._carry_out(stage, command)
                except BadMessage as error:
                    sender = rank_of(max(stage.number - 1, 0), self.peers.size)
                    raise error.sent_by(sender) from error
                return command
        return None

    def _receive(self, sender: int, message: Message) -> None:
        goes_down = sender < self.peers.rank
        stage = self.stages[0 if goes_down else -1]
        try:
            if not isinstance(message, Command):
                raise BadMessage("type")
            if isinstance(message, Begin):
                check_batch(message, stage.worker.runner.networks.prefill)
                if goes_down:
                    require(message.id not in self.flights, "batch")
                    self.flights[message.id] = InFlight(message.id, message.batch, self.peers.check)
            elif isinstance(message, Run | Commit):
                flight = self.flights.get(message.id)
                kv_ids = flight and [segment.kv_id for segment in flight.batch.segments]
                require(kv_ids == message.kv_ids, "batch")
        except BadMessage as error:
            raise error.sent_by(sender) from error
        stage.queue.add(message)

    def _carry_out(self, stage: Stage, command: Command) -> None:
        if isinstance(command, Run):
            if not self._run(stage.worker, command):
                return
            stage.queue.commands.remove(command)
        else:
            stage.queue.commands.remove(command)  # first, so that a failure leaves no trace
            self._apply(stage, command)
        self._pass_on(stage, command)
        if isinstance(command, Preload) and self.peers.rank and stage is self.stages[0]:
            self._preload()  # after the command has gone on, so that all ranks read at once

    def _run(self, worker: Worker, command: Run) -> bool:
        """Return whether the batch is over on this worker. Its failure is no other batch's."""
        flight = self.flights[command.id]
        try:
            if not worker.run(command, flight):
                return False
        except DeviceError:
            raise
        except StreamError as error:
            flight.error = error
            if self.peers.rank:
                command.error = printable(f"Rank {self.peers.rank}: {error}")
                command.is_read_error = isinstance(error, ReadError)
        flight.workers_done += 1
        return True

    def _apply(self, stage: Stage, command: Command) -> None:
        is_last_here = stage is self.stages[-1]
        if isinstance(command, Commit):
            flight = self.flights.pop(command.id) if is_last_here else self.flights[command.id]
            stage.worker.apply(command)
            if flight.workers_done == len(self.stages):
                self._record(flight, command.lengths)
        elif isinstance(command, Allocate):
            require(len(command.kv_ids) == 1, "contexts")
            [kv_id] = command.kv_ids
            if stage is self.stages[0]:
                if self.peers.size > 1:  # on one machine, short contexts may share the room
                    require(len(self._memories) < self._max_contexts, "contexts")
                self._memories[kv_id] = stage.worker.runner.backend.new_state()
            require(kv_id in self._memories, "contexts")
            stage.worker.allocate(kv_id, self._memories[kv_id])
        elif not isinstance(command, Preload | Sync):
            stage.worker.apply(command)
            if isinstance(command, Free) and is_last_here:
                del self._memories[command.kv_ids[0]]

    def _pass_on(self, stage: Stage, command: Command) -> None:
        if isinstance(command, Run | Sync) and stage is self.stages[-1]:
            if self.peers.rank:
                bytes_read = stage.worker.runner.store.reader.bytes_read
                totals = vars(self._recorder.stats) | {"bytes_read": bytes_read}
                command.counters[self.peers.rank] = msgspec.convert(totals, Counters)
            else:
                self._add_counters(command.counters)
        if stage.number == self._last_number:
            self.on_return(command)
        else:
            self.peers.send(rank_of(stage.number + 1, self.peers.size), command)

    def _add_counters(self, by_rank: Mapping[int, Counters]) -> None:
        """Add what the other ranks have counted since their last report to rank 0's `Stats`."""
        stats = self._recorder.stats
        for rank, totals in by_rank.items():
            before = self._counted.get(rank) or Counters()
            for name in Counters.__struct_fields__:
                growth = getattr(totals, name) - getattr(before, name)
                setattr(stats, name, getattr(stats, name) + growth)
            self._counted[rank] = totals

    def _record(self, flight: InFlight, lengths: Sequence[int | None]) -> None:
        """Give telemetry one step for all of this rank's workers, if any of them ran it."""
        record, flight.record = flight.record, None
        if not record:
            return
        if self.peers.rank == 0 and self.peers.size > 1:
            # The whole round trip, less what an overlapping step has already counted.
            now = perf_counter()
            record.seconds = now - max(flight.began, self._recorded_until.get(record.phase, 0.0))
            self._recorded_until[record.phase] = now
        for segment, entry, length in zip(
            flight.batch.segments, record.segments, lengths, strict=True
        ):
            if length is not None:
                entry.committed = True
                entry.accepted = segment.num_draft_tokens - (segment.end - length)
        self._recorder.step(record)

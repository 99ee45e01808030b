"""What the engine core calls to run batches and to change KV caches, on any number of machines."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dsv41_stream.common.types import Bytes
from dsv41_stream.distributed.messages import (
    Allocate,
    BadMessage,
    Begin,
    Command,
    Commit,
    Copy,
    Free,
    KeepCheckpoint,
    PeerError,
    Preload,
    Run,
    Sync,
    Truncate,
    payload_of,
    printable,
)
from dsv41_stream.distributed.saving import GatheredCache
from dsv41_stream.errors import ReadError, StreamError
from dsv41_stream.kv_cache import serialization
from dsv41_stream.kv_cache.cache import saved_bytes
from dsv41_stream.runtime.graph.batch import MAX_DECODE_ROWS, Batch, Phase, Segment
from dsv41_stream.runtime.models.base import Block
from dsv41_stream.runtime.runner.draft_runner import Anchor, DraftRunner
from dsv41_stream.runtime.runner.step import Poll, TakeLogits, ignore

from .pipeline import Pipeline
from .worker import InFlight

STUCK_READ_SECONDS = 1.0


@dataclass
class _Context:
    """What is still on its way through later stages, for one kv_id."""

    rewrite_sent: int = -1  # the id of its latest Truncate or Copy
    rewrite_returned: int = -1
    error: StreamError | None = None  # of a wave that was committed early


class Executor:
    """Holds one KV cache for each `kv_id`. Only `reusable` may be called off the engine thread.

    Each call sends a command through the pipeline. The first worker applies it at once, so it
    knows every length. On one machine that worker is the last too, and nothing ever waits.
    """

    def __init__(self, pipeline: Pipeline, all_experts_fit: bool) -> None:
        self.all_experts_fit = all_experts_fit  # on every rank
        self.depth = pipeline.peers.size  # how many batches can be in flight at once
        self.workers = [stage.worker for stage in pipeline.stages]  # this rank's
        self._pipeline = pipeline
        self._peers = pipeline.peers
        self._caches = self.workers[0].caches
        self._network = self.workers[0].runner.networks.prefill
        self._store = self.workers[0].runner.store
        self._ids = itertools.count()
        self._started: list[InFlight] = []  # decode batches that `execute` has yet to be given
        self._wave: InFlight | None = None  # the prefill wave that has paused
        self._done: InFlight | None = None  # waiting for `commit`
        self._contexts: dict[int, _Context] = defaultdict(_Context)
        self._replies: dict[int, Command | None] = {}  # by id, for commands that are waited for
        pipeline.on_return = self._on_return
        runner = self.workers[-1].runner
        draft = runner.networks.decode.draft
        self._draft_runner = DraftRunner(runner, draft) if draft and not self._peers.rank else None

    # Batches

    def start(self, batch: Batch) -> None:
        """Send off a decode batch. Others may start before `execute` is called to finish it."""
        self._started.append(self._launch(batch))

    def is_back(self, batch: Batch) -> bool:
        """Whether `execute` could finish a started batch without waiting for another machine."""
        self._pipeline.run_short()
        [flight] = [flight for flight in self._started if flight.batch is batch]
        queued = self._pipeline.stages[-1].queue.commands
        is_queued = any(isinstance(each, Run) and each.id == flight.id for each in queued)
        return is_queued or self._is_over(flight)

    def execute(self, batch: Batch, poll: Poll, take_logits: TakeLogits) -> float:
        """Run a batch, and return the share of it that is done. Once that is 1, call `commit`.

        A batch that can pause returns early, and goes on when it is given again. It is dropped if
        another such batch comes first, or if its cache is changed. An error leaves no trace.
        """
        can_pause = batch.can_pause
        flight = self._wave_for(batch) if can_pause else self._flight_for(batch)
        if flight is None:
            self._take_turn()
            return 0.0
        commits_early = flight.is_awaited
        flight.is_awaited = True
        flight.poll = poll
        flight.take_logits = take_logits
        try:
            if can_pause:
                self._take_turn()
            else:
                self._wait_until(lambda: self._is_over(flight), poll)
            for segment in batch.segments:
                flight.error = self._contexts[segment.kv_id].error or flight.error
            if flight.error:
                raise flight.error
        except BaseException:
            self._drop(flight)
            flight.error = None  # its traceback would keep the workers' memory in a cycle
            raise
        finally:
            flight.is_awaited = commits_early
            flight.poll = self._peers.check
            flight.take_logits = ignore
        if not (flight.workers_done if commits_early else self._is_over(flight)):
            return flight.share_done
        if flight is self._wave:
            self._wave = None
        self._done = flight
        return 1.0

    def expert_wait_seconds(self) -> float:
        """How long this machine waited for the missed experts of the batch that is done."""
        assert self._done and self._done.record
        return self._done.record.expert_wait_seconds

    def commit(self, lengths: Sequence[int | None]) -> None:
        """End the batch that is done: each segment's new length, or None to keep none of it."""
        flight, self._done = self._done, None
        assert flight
        self._send(Commit(flight.id, _kv_ids(flight.batch), list(lengths)))

    def is_paused(self, batch: Batch) -> bool:
        """Whether `execute` would go on with this wave, and not start it."""
        return self._wave is not None and self._wave.batch.is_same(batch)

    def drop_paused_wave(self) -> None:
        """Give back the paused wave's workspace. Its prompts keep their finished waves."""
        if self._wave:
            self._drop(self._wave)

    def has_stuck_read(self) -> bool:
        return self._store.reader.pool.longest_read_seconds() > STUCK_READ_SECONDS

    def max_wave_rows(self) -> int:
        """The plan's wave, or a shorter one while a hung read keeps a slot from being lent."""
        network = self._network
        rows = network.sizes.wave
        lendable = self._store.experts.lendable_bytes()
        if network.sizes.borrowed and network.work.size > lendable:
            while rows > MAX_DECODE_ROWS and network.for_wave(rows).work.size > lendable:
                rows = max(rows // 2, MAX_DECODE_ROWS)
        return rows

    def fits_in_wave(self, segments: Sequence[Segment]) -> bool:
        return self._network.fits(segments)

    def draft(self, anchors: Sequence[Anchor]) -> list[Block]:
        """Return the draft model's guesses at what follows each anchor."""
        assert self._draft_runner
        # It reads the last worker's caches directly, so no rewrite may still be on its way there.
        contexts = [self._contexts[anchor.kv_id] for anchor in anchors]
        self._wait_until(lambda: all(c.rewrite_returned >= c.rewrite_sent for c in contexts))
        states = [self.workers[-1].caches[anchor.kv_id].memory for anchor in anchors]
        return self._draft_runner.propose(anchors, states)

    def advance(self) -> bool:
        """Do a little of the work that nobody waits for. Return whether there was any."""
        return self._pipeline.run_short() or self._pipeline.run_wave()

    def wait(self) -> None:
        """Wait briefly for a started batch to come back."""
        if not self.advance():
            self._peers.wait()

    def follow(self) -> bool:
        """One turn of a rank other than 0. Return whether there was anything to do."""
        return self._pipeline.follow()

    # KV caches

    def allocate(self, kv_id: int) -> None:
        self._send(self._command(Allocate, kv_id))

    def free(self, kv_id: int) -> None:
        """Waits for every rank, since the plan has no room for the next context until then."""
        self._drop_batches_of(kv_id)
        self._ask(self._command(Free, kv_id))
        self._contexts.pop(kv_id, None)

    def reusable(self, kv_id: int, length: int) -> int:
        """Return the most positions, up to `length`, that the cache could go on from."""
        cache = self._caches.get(kv_id)
        return cache.nearest(length) if cache else 0

    def is_whole(self, kv_id: int) -> bool:
        """False inside a prompt with a bounded tail, where only another such prompt can go on."""
        return self._caches[kv_id].is_whole

    def truncate(self, kv_id: int, length: int) -> int:
        """Go back to `reusable(length)`, and return that."""
        self._drop_batches_of(kv_id)
        length = self.reusable(kv_id, length)
        self._rewrite(Truncate(next(self._ids), [kv_id], length))
        return length

    def copy(self, source_id: int, kv_id: int, length: int) -> None:
        """Take `reusable(length)` positions of the source, which is left as it is."""
        self._rewrite(Copy(next(self._ids), [source_id, kv_id], self.reusable(source_id, length)))

    def trim(self, kv_id: int, length: int) -> None:
        """Free a cache's memory after `length` positions. Only on one machine, in host memory."""
        self._caches[kv_id].trim(length)

    def checkpoint(self, kv_id: int) -> None:
        """Let the cache come back to its present length later."""
        self._send(self._command(KeepCheckpoint, kv_id))

    def num_bytes(self, kv_id: int) -> int:
        """Return the most that a save writes of the cache."""
        cache = self._caches[kv_id]
        return saved_bytes(self._network, cache.length, len(cache.checkpoints))

    @contextlib.contextmanager
    def stored(self, kv_id: int) -> Iterator[serialization.Cache]:
        """Yield the whole cache, for one call that saves or loads a piece of it."""
        if self.depth == 1:
            yield self._caches[kv_id]
            return

        def ask(kind: type[Command], *fields: Any) -> Bytes:
            return payload_of(self._ask(self._command(kind, kv_id, *fields)))

        self._drop_batches_of(kv_id)
        try:
            yield GatheredCache(self._network, self._caches[kv_id], ask)
        except BadMessage as error:
            raise error.sent_by(1) from error

    # The whole engine

    def preload(self, own: Callable[[], object], poll: Poll) -> None:
        """Have every rank read all of its experts. `own` reads those of this one."""
        self._send(Preload(next(self._ids), []))
        own()
        self._ask(Sync(next(self._ids), []), poll)

    def close(self) -> None:
        """Frees the caches first: that waits for the other ranks, which then record every step."""
        try:
            with contextlib.suppress(PeerError):
                if self._peers.rank == 0 and not self._peers.has_hung_up:
                    for kv_id in list(self._caches):
                        self.free(kv_id)
        finally:
            self._pipeline.close()

    # Commands

    def _command(self, kind: type[Command], kv_id: int, *fields: Any) -> Command:
        return kind(next(self._ids), [kv_id], *fields)

    def _send(self, command: Command) -> None:
        self._pipeline.stages[0].queue.add(command)
        self._pipeline.run_short()

    def _ask(self, command: Command, poll: Poll = ignore) -> Command:
        """Send a command, and return it as it comes back from the last stage."""
        self._replies[command.id] = None
        try:
            self._send(command)
            while not (reply := self._replies[command.id]):
                poll()
                self.wait()
            return reply
        finally:
            del self._replies[command.id]

    def _rewrite(self, command: Truncate | Copy) -> None:
        self._send(command)
        context = self._contexts[command.kv_ids[-1]]
        context.rewrite_sent = command.id
        context.error = None

    def _on_return(self, command: Command) -> None:
        if isinstance(command, Run):
            flight = self._pipeline.flights[command.id]
            if command.error and not flight.error:
                kind = ReadError if command.is_read_error else StreamError
                flight.error = kind(printable(command.error))
            if flight.error and self._commits_early(flight.batch):
                context = self._contexts[command.kv_ids[0]]
                if context.rewrite_sent < command.id:  # or else that prompt was given up since
                    context.error = context.error or flight.error
        elif isinstance(command, Truncate | Copy):
            self._contexts[command.kv_ids[-1]].rewrite_returned = command.id
        elif command.id in self._replies:
            self._replies[command.id] = command

    def _wait_until(self, holds: Callable[[], bool], poll: Poll = ignore) -> None:
        self._pipeline.run_short()
        while not holds():
            poll()
            self.wait()

    def _take_turn(self) -> None:
        progressed = self._pipeline.run_short()
        if not (self._pipeline.run_wave() or progressed):
            self._peers.wait()

    def _commits_early(self, batch: Batch) -> bool:
        """Whether a wave is committed as soon as it leaves this machine, so the next follows it.

        It must give no logits and no checkpoint. If it fails later, so does the rest of its
        prompt, before anything of that is kept.
        """
        if self.depth == 1 or not batch.can_pause or len(batch.segments) > 1:
            return False
        [segment] = batch.segments
        return segment.end < min(segment.checkpoints[0], segment.logits_from + 1)

    def _launch(self, batch: Batch) -> InFlight:
        flight = InFlight(next(self._ids), batch, self._peers.check)
        flight.is_awaited = self._commits_early(batch)
        kv_ids = _kv_ids(batch)
        if batch.phase is Phase.PREFILL:  # only the first worker needs the images' embeddings
            batch = Batch(batch.phase, tuple(s._replace(image_rows=()) for s in batch.segments))
        self._send(Begin(flight.id, kv_ids, batch))
        self._pipeline.flights[flight.id] = flight
        self._send(Run(flight.id, kv_ids))
        return flight

    def _flight_for(self, batch: Batch) -> InFlight:
        for flight in self._started:
            if flight.batch is batch:
                self._started.remove(flight)
                return flight
        if self._wave and not set(_kv_ids(batch)).isdisjoint(_kv_ids(self._wave.batch)):
            self._drop(self._wave)
        return self._launch(batch)

    def _wave_for(self, batch: Batch) -> InFlight | None:
        """Return None while as many waves are in flight as the plan has room for."""
        if self._wave and not self._wave.batch.is_same(batch):
            self._drop(self._wave)
        if not self._wave:
            flights = self._pipeline.flights.values()
            if sum(f.batch.can_pause and not self._is_over(f) for f in flights) < self.depth:
                self._wave = self._launch(batch)
        return self._wave

    def _is_over(self, flight: InFlight) -> bool:
        return flight.workers_done == len(self.workers)

    def _drop(self, flight: InFlight) -> None:
        if flight is self._wave:
            self._wave = None
        elif flight in self._started:
            self._started.remove(flight)
        kv_ids = _kv_ids(flight.batch)
        self._send(Commit(flight.id, kv_ids, [None] * len(kv_ids)))

    def _drop_batches_of(self, kv_id: int) -> None:
        for flight in [self._wave, *self._started]:
            if flight and kv_id in _kv_ids(flight.batch):
                self._drop(flight)


def _kv_ids(batch: Batch) -> list[int]:
    return [segment.kv_id for segment in batch.segments]

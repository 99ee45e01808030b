"""Rank 0's executor. It sends each batch and each change of a context through all the stages."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dsv41_stream.errors import ReadError, StreamError
from dsv41_stream.executor.base import Executor
from dsv41_stream.kv_cache import serialization
from dsv41_stream.kv_cache.cache import saved_bytes
from dsv41_stream.runtime.graph.batch import Batch
from dsv41_stream.runtime.models.base import Block
from dsv41_stream.runtime.runner.draft_runner import Anchor, DraftRunner
from dsv41_stream.runtime.runner.model_runner import Poll, TakeLogits, ignore

from .link import printable
from .messages import Message, PeerError, encode_batch, require
from .rank import COUNTERS, Rank
from .saving import GatheredCache
from .stage import Flight


def _needs_no_answer(batch: Batch) -> bool:
    """A wave without logits or a checkpoint is committed once it is sent, so the next follows it.

    If it fails later, so does the rest of its prompt, before anything of that is kept.
    """
    segment = batch.segments[0]
    return batch.can_pause and segment.end < min(segment.checkpoints[0], segment.logits_from + 1)


class PipelineExecutor(Executor):
    def __init__(self, rank: Rank) -> None:
        self.depth = rank.peers.size
        self._rank = rank
        self._first = rank.stages[0]  # it applies a change at once, and so knows every length
        self._last = rank.stages[-1]
        self._numbers = itertools.count()
        self._started: list[Flight] = []  # decode batches that `execute` has yet to be given
        self._wave: Flight | None = None  # the long wave that has paused
        self._done: Flight | None = None  # waiting for `commit`
        self._failed: dict[int, StreamError] = {}  # by kv_id: of a wave that needed no answer
        self._answers: dict[int, Message | None] = {}  # by ticket
        self._rewriting: dict[int, int] = {}  # by kv_id: the ticket of its last such message
        self._counted: dict[int, list[float]] = defaultdict(lambda: [0] * len(COUNTERS))
        rank.came_back = self._came_back
        self._draft_runner: DraftRunner | None = None
        network = self._last.runner.networks.decode
        if rank.peers.rank == 0 and network.draft:
            self._draft_runner = DraftRunner(self._last.runner, network.draft)

    # Messages

    def _send(self, message: Message) -> None:
        self._first.post(message)
        self._rank.run_short()

    def _send_with_ticket(self, message: Message) -> int:
        ticket = message.header["ticket"] = next(self._numbers)
        self._answers[ticket] = None
        self._send(message)
        return ticket

    def _ask(self, message: Message) -> Message:
        """Sends it, and waits until every stage has dealt with it."""
        ticket = self._send_with_ticket(message)
        self._wait_until(lambda: self._answers[ticket] is not None)
        answer = self._answers.pop(ticket)
        assert answer
        return answer

    def _rewrite(self, message: Message) -> None:
        """Nobody waits for it, except a draft: that reads the last stage's rings out of turn."""
        kv_id = message.kv_ids[-1]
        ticket = message.header["ticket"] = next(self._numbers)
        self._rewriting[kv_id] = ticket
        self._failed.pop(kv_id, None)
        self._send(message)

    def _wait_until(self, holds: Callable[[], bool], poll: Poll = ignore) -> None:
        while not holds():
            poll()
            self.wait()

    def wait(self) -> None:
        if not self.advance():
            self._rank.peers.wait()

    def follow(self) -> bool:
        return self._rank.follow()

    def advance(self) -> bool:
        return self._rank.run_short() or self._rank.run_slice()

    def _came_back(self, message: Message) -> None:
        self._add_counters(message)
        if message.op == "run":
            flight = self._last.flight_of(message)
            if not flight.error and "error" in message.header:
                kind = ReadError if message.header.get("is_read_error") else StreamError
                flight.error = kind(printable(message.header["error"]))
            # Unless the context has gone back since, and so has given up that prompt.
            kv_id = flight.batch.segments[0].kv_id
            is_current = self._rewriting.get(kv_id, -1) < flight.number
            if flight.error and _needs_no_answer(flight.batch) and is_current:
                self._failed.setdefault(kv_id, flight.error)
        elif "ticket" in message.header:
            ticket = message.number("ticket")
            if ticket in self._answers:
                self._answers[ticket] = message
            elif message.kv_ids and self._rewriting.get(message.kv_ids[-1]) == ticket:
                del self._rewriting[message.kv_ids[-1]]

    def _add_counters(self, message: Message) -> None:
        stats = self._rank.recorder.stats
        for rank in range(1, self.depth):
            totals: Any = message.header.get(f"counters{rank}", self._counted[rank])
            require(isinstance(totals, list) and len(totals) == len(COUNTERS), "counters")
            require(all(type(total) in (int, float) for total in totals), "counters")
            for name, total, before in zip(COUNTERS, totals, self._counted[rank], strict=True):
                setattr(stats, name, getattr(stats, name) + total - before)
            self._counted[rank] = totals

    # Batches

    def _launch(self, batch: Batch) -> Flight:
        flight = Flight(next(self._numbers), batch, awaited=_needs_no_answer(batch))
        flight.poll = self._rank.peers.check
        self._rank.flights[flight.number] = flight
        kv_ids = [segment.kv_id for segment in batch.segments]
        self._send(Message.of("begin", *kv_ids, flight=flight.number, **encode_batch(batch)))
        self._send(Message.of("run", *kv_ids, flight=flight.number))
        return flight

    def start(self, batch: Batch) -> None:
        self._started.append(self._launch(batch))

    def is_back(self, batch: Batch) -> bool:
        self._rank.run_short()
        [flight] = [flight for flight in self._started if flight.batch is batch]
        runs = [message for message in self._last.queue if message.op == "run"]
        waiting = any(message.header.get("flight") == flight.number for message in runs)
        return waiting or self._is_over(flight)

    def _is_over(self, flight: Flight) -> bool:
        return flight.stages_passed == len(self._rank.stages)

    def execute(self, batch: Batch, poll: Poll, take_logits: TakeLogits) -> float:
        flight = self._flight_of(batch)
        if flight is None:  # as many waves are under way as the plan has room for
            self._take_a_turn()
            return 0.0
        awaited = flight.awaited
        flight.awaited = True
        flight.poll = poll
        flight.take_logits = take_logits
        try:
            if batch.can_pause:
                self._take_a_turn()
            else:
                self._wait_until(lambda: self._is_over(flight), poll)
            if error := self._failed.get(batch.segments[0].kv_id) or flight.error:
                raise error
        except BaseException:
            self._drop(flight)
            raise
        finally:
            flight.awaited = awaited
            flight.poll = self._rank.peers.check
            flight.take_logits = ignore
        if not (flight.stages_passed if awaited else self._is_over(flight)):
            return flight.share_done
        if flight is self._wave:
            self._wave = None
        self._done = flight
        return 1.0

    def _take_a_turn(self) -> None:
        progressed = self._rank.run_short()
        if not (self._rank.run_slice() or progressed):
            self._rank.peers.wait()

    def _flight_of(self, batch: Batch) -> Flight | None:
        if not batch.can_pause:
            for flight in self._started:
                if flight.batch is batch:
                    self._started.remove(flight)
                    return flight
            return self._launch(batch)
        if self._wave and not self._wave.batch.is_same(batch):
            self._drop(self._wave)
        waves = [flight for flight in self._rank.flights.values() if flight.batch.can_pause]
        if not self._wave and sum(not self._is_over(wave) for wave in waves) < self.depth:
            self._wave = self._launch(batch)
        return self._wave

    def _drop(self, flight: Flight) -> None:
        if flight is self._wave:
            self._wave = None
        elif flight in self._started:
            self._started.remove(flight)
        self._commit(flight, [None] * len(flight.batch.segments))

    def _drop_all_of(self, kv_id: int) -> None:
        """A started batch is only ever dropped when the engine closes."""
        for flight in [self._wave, *self._started]:
            if flight and any(segment.kv_id == kv_id for segment in flight.batch.segments):
                self._drop(flight)

    def commit(self, lengths: Sequence[int | None]) -> None:
        flight = self._done
        assert flight
        self._done = None
        self._commit(flight, lengths)

    def _commit(self, flight: Flight, lengths: Sequence[int | None]) -> None:
        kv_ids = [segment.kv_id for segment in flight.batch.segments]
        self._send(Message.of("commit", *kv_ids, flight=flight.number, lengths=list(lengths)))

    def draft(self, anchors: Sequence[Anchor]) -> list[Block]:
        assert self._draft_runner
        self._wait_until(lambda: not any(anchor.kv_id in self._rewriting for anchor in anchors))
        states = [self._last.caches[anchor.kv_id].memory for anchor in anchors]
        return self._draft_runner.propose(anchors, states)

    # Contexts

    def allocate(self, kv_id: int) -> None:
        self._rewrite(Message.of("allocate", kv_id))

    def free(self, kv_id: int) -> None:
        """It waits: the plan has no room for the next context until every rank has freed this."""
        self._drop_all_of(kv_id)
        self._ask(Message.of("free", kv_id))
        self._failed.pop(kv_id, None)

    def reusable(self, kv_id: int, length: int) -> int:
        cache = self._first.caches.get(kv_id)
        return cache.nearest(length) if cache else 0

    def is_whole(self, kv_id: int) -> bool:
        return self._first.caches[kv_id].is_whole

    def truncate(self, kv_id: int, length: int) -> int:
        self._drop_all_of(kv_id)
        length = self.reusable(kv_id, length)
        self._rewrite(Message.of("truncate", kv_id, length=length))
        return length

    def copy(self, source_id: int, kv_id: int, length: int) -> None:
        self._rewrite(Message.of("copy", source_id, kv_id, length=self.reusable(source_id, length)))

    def checkpoint(self, kv_id: int) -> None:
        self._send(Message.of("checkpoint", kv_id))

    def num_bytes(self, kv_id: int) -> int:
        cache = self._first.caches[kv_id]
        return saved_bytes(self._rank.whole, cache.length, len(cache.checkpoints))

    def _gathered(self, kv_id: int) -> GatheredCache:
        self._drop_all_of(kv_id)
        return GatheredCache(self._rank.whole, kv_id, self._first.caches[kv_id], self._ask)

    def drop_paused_wave(self) -> None:
        if self._wave:
            self._drop(self._wave)

    @contextlib.contextmanager
    def stored(self, kv_id: int) -> Iterator[serialization.Cache]:
        with self._rank.blaming(self._last):
            yield self._gathered(kv_id)

    def preload(self, own: Callable[[], object], poll: Poll) -> None:
        self._send(Message.of("preload"))
        own()
        ticket = self._send_with_ticket(Message.of("sync"))
        try:
            self._wait_until(lambda: self._answers[ticket] is not None, poll)
        finally:
            del self._answers[ticket]

    def close(self) -> None:
        """Freeing waits for the other ranks, so their telemetry has its last steps."""
        try:
            with contextlib.suppress(PeerError):
                if self._rank.peers.rank == 0 and not self._rank.peers.has_hung_up:
                    for kv_id in list(self._first.caches):
                        self.free(kv_id)
        finally:
            self._rank.close()

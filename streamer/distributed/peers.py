"""A rank's links to its neighbours, behind one inbox."""

from __future__ import annotations

import contextlib
import importlib.util
import queue
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgspec

from dsv41_stream.errors import Cancelled, InputError, StreamError

from .link import Link
from .messages import (
    BadMessage,
    CannotWake,
    Command,
    Finished,
    Gather,
    Message,
    PeerError,
    Switch,
    printable,
)
from .world import World

WAIT_SECONDS = 0.02  # between two looks at whether to give up

T = TypeVar("T")


class Peers:
    """Connects to the other ranks of `world`. With None, this is the only rank, and has no links.

    `poll` raises to stop waiting for the others. `wake` is called when something arrives.
    """

    def __init__(
        self,
        world: World | None,
        announce: Callable[[str], object],
        poll: Callable[[], object] = lambda: None,
        wake: Callable[[], object] = lambda: None,
    ) -> None:
        self.rank = world.rank if world else 0
        self.size = world.size if world else 1
        self.has_hung_up = False
        self._is_asleep = False
        self._poll = poll
        self._wake = wake
        self._failure: StreamError | None = None
        self._inbox: deque[tuple[int, Message]] = deque()
        self._arrivals: queue.SimpleQueue[None] = queue.SimpleQueue()  # ends a `wait`
        self._links: dict[int, Link] = {}
        if world:
            if not importlib.util.find_spec("torch"):
                raise InputError("Several machines need PyTorch: pip install '.[distributed]'.")
            announce(f"Waiting for all {world.size} ranks at {world.address}.")
            from .gloo import connect

            for peer, channel in connect(world, poll).items():
                self._links[peer] = Link(channel, peer, self._deliver)

    def _deliver(self, peer: int, item: list[Message] | StreamError) -> None:
        if isinstance(item, list):
            self._inbox.extend([(peer, message) for message in item])
        elif not self._failure:
            self._failure = item
        if self._arrivals.empty():
            self._arrivals.put(None)
        self._wake()

    def allow_payloads(self, max_bytes: int) -> None:
        for link in self._links.values():
            link.max_payload = max_bytes

    def check(self) -> None:
        """Raise if any rank has gone."""
        if self._failure:
            raise self._failure

    def send(self, peer: int, message: Message) -> None:
        self._links[peer].send(message)

    def flush(self) -> None:
        for link in self._links.values():
            link.flush()

    def receive(self) -> tuple[int, Message] | None:
        """Return the sender and the next message, if one has arrived. A `Switch` stays."""
        self.check()
        return self._inbox.popleft() if self._inbox and not self._next_switch() else None

    def take_switch(self) -> Switch | None:
        """Return the next message if it says that rank 0 falls asleep or wakes."""
        self.check()
        if switch := self._next_switch():
            self._inbox.popleft()
        return switch

    def _next_switch(self) -> Switch | None:
        sender, message = self._inbox[0] if self._inbox else (self.rank, None)
        return message if isinstance(message, Switch) and sender < self.rank else None

    @contextlib.contextmanager
    def falling_asleep(self) -> Iterator[None]:
        """All ranks run the block together. Enter it once this rank's executor is closed."""
        self._is_asleep = True
        self._pass_on(Switch(asleep=True))
        yield
        self.gather(None, Any)

    @contextlib.contextmanager
    def waking(self, least_contexts: int) -> Iterator[None]:
        """All ranks run the block together. If it raises on one, it raises on all."""
        self._pass_on(Switch(asleep=False, least_contexts=least_contexts))
        try:
            yield
        except (PeerError, CannotWake):
            raise
        except Exception as error:
            if self.size > 1:  # the others are in this gather or in an earlier one, which it ends
                self.gather(None, Any, problem=printable(f"Rank {self.rank}: {error}"))
            raise
        self.gather(None, Any)
        self._is_asleep = False

    def _pass_on(self, message: Message) -> None:
        if self.rank + 1 < self.size:
            self.send(self.rank + 1, message)

    def wait(self) -> None:
        """Wait for a message, but only briefly."""
        if not self._inbox:
            with contextlib.suppress(queue.Empty):
                self._arrivals.get(timeout=WAIT_SECONDS)

    def gather(self, value: T, kind: Any, problem: str | None = None) -> list[T]:
        """All-gather: return every rank's `value`, checked against the type `kind`.

        The list grows on its way down the ranks, and comes back whole. If a rank gives a `problem`,
        all of them raise CannotWake.
        """
        got = self._receive_gather(self.rank - 1, self.rank, kind) if self.rank else Gather([])
        got = Gather([*got.values, value], got.problem or problem)
        if self.rank + 1 < self.size:
            self.send(self.rank + 1, got)
            got = self._receive_gather(self.rank + 1, self.size, kind)
        if self.rank:
            self.send(self.rank - 1, got)
        if got.problem:
            raise CannotWake(printable(got.problem))
        return got.values

    def _receive_gather(self, peer: int, count: int, kind: Any) -> Gather:
        while True:
            self.check()
            if not self._inbox:
                self._poll()
                self.wait()
                continue
            sender, message = self._inbox.popleft()
            if not (self._is_asleep and isinstance(message, Command)):  # of a cancelled preload
                break
        if sender == peer and isinstance(message, Gather) and len(message.values) == count:
            if message.problem:
                return message
            with contextlib.suppress(msgspec.ValidationError):
                return Gather([msgspec.convert(value, kind) for value in message.values])
        raise BadMessage("start-up values").sent_by(sender)

    def leave_together(self) -> None:
        """On a rank other than 0, wait for rank 0 to hang up, so that no message is dropped."""
        with contextlib.suppress(Finished):
            while self.rank:
                self.check()
                self.wait()

    def hang_up(self, error: BaseException | None = None) -> None:
        """Tell the others why this rank stops, and do not wait for them."""
        if not self._links:
            return
        self.has_hung_up = True
        error = error or self._failure
        reason: str | None
        if isinstance(error, Finished):
            reason = None
        elif error is None or isinstance(error, Cancelled | KeyboardInterrupt):
            reason = f"Rank {self.rank} was stopped. Start every rank again." if self.rank else None
        elif error is self._failure:
            reason = str(error)
        else:
            reason = f"Rank {self.rank} stopped: {str(error) or repr(error)}"
        for link in self._links.values():
            link.hang_up(reason, isinstance(error, InputError))

    def __enter__(self) -> Peers:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.hang_up(error)
        while self._links:
            self._links.popitem()[1].close()
        self._inbox.clear()

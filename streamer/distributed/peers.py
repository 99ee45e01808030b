"""A rank's links to its neighbours, behind one inbox."""

from __future__ import annotations

import contextlib
import importlib.util
import queue
from collections import deque
from collections.abc import Callable
from typing import Any

from dsv41_stream.errors import Cancelled, InputError, StreamError

from .link import Link
from .messages import BadMessage, Finished, Message
from .world import World

WAIT_SECONDS = 0.02  # between two looks at whether to give up


class Peers:
    """`poll` raises to stop waiting for the others. `wake` is called when something arrives."""

    def __init__(
        self, world: World, poll: Callable[[], object], wake: Callable[[], object] = lambda: None
    ) -> None:
        if not importlib.util.find_spec("torch"):
            raise InputError("Several machines need PyTorch: pip install '.[distributed]'.")
        from .gloo import connect

        self.rank = world.rank
        self.size = world.size
        self.has_hung_up = False
        self._poll = poll
        self._wake = wake
        self._failure: StreamError | None = None
        self._inbox: deque[tuple[int, Message]] = deque()
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        channels = connect(world, poll)
        self._links = {peer: Link(each, peer, self._deliver) for peer, each in channels.items()}

    def _deliver(self, peer: int, item: list[Message] | StreamError) -> None:
        if isinstance(item, list):
            self._inbox.extend([(peer, message) for message in item])
        elif not self._failure:
            self._failure = item
        if self._bell.empty():
            self._bell.put(None)
        self._wake()

    def allow_payloads(self, size: int) -> None:
        for link in self._links.values():
            link.max_payload = size

    def check(self) -> None:
        """Raises once any rank has gone."""
        if self._failure:
            raise self._failure

    def send(self, peer: int, message: Message) -> None:
        self._links[peer].send(message)

    def flush(self) -> None:
        for link in self._links.values():
            link.flush()

    def receive(self) -> tuple[int, Message] | None:
        """The next message that has arrived, and its sender."""
        self.check()
        return self._inbox.popleft() if self._inbox else None

    def wait(self) -> None:
        """For a message, but only briefly."""
        if not self._inbox:
            with contextlib.suppress(queue.Empty):
                self._bell.get(timeout=WAIT_SECONDS)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, which is JSON. The list grows going down, and comes back whole."""
        values = self._gathered(self.rank - 1, self.rank) if self.rank else []
        values.append(value)
        if self.rank + 1 < self.size:
            self.send(self.rank + 1, Message.of("gather", values=values))
            values = self._gathered(self.rank + 1, self.size)
        if self.rank:
            self.send(self.rank - 1, Message.of("gather", values=values))
        return values

    def _gathered(self, peer: int, count: int) -> list[Any]:
        while not (arrived := self.receive()):
            self._poll()
            self.wait()
        sender, message = arrived
        values = message.header.get("values")
        if sender != peer or not isinstance(values, list) or len(values) != count:
            raise BadMessage("greetings").blaming(sender)
        return values

    def leave_together(self) -> None:
        """The other ranks wait for rank 0 to hang up, so that none drops what it has yet to get."""
        with contextlib.suppress(Finished):
            while self.rank:
                self.check()
                self.wait()

    def hang_up(self, error: BaseException | None = None) -> None:
        """Tells the others why this rank stops, and does not wait for them."""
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
            link.hang_up(reason, bad_input=isinstance(error, InputError))

    def close(self, error: BaseException | None = None) -> None:
        self.hang_up(error)
        while self._links:
            self._links.popitem()[1].close()
        self._inbox.clear()

    def __enter__(self) -> Peers:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)

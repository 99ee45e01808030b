"""Messages to and from one neighbour. Two threads move them, so that computing never waits."""

from __future__ import annotations

import contextlib
import json
import queue
import struct
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from dsv41_stream.errors import InputError, StreamError
from dsv41_stream.expert_store.memory import allocate

from .messages import NO_PAYLOAD, BadMessage, Finished, Message, PeerError, require
from .world import SILENCE_SECONDS

if TYPE_CHECKING:
    from .gloo import Channel

HEARTBEAT_SECONDS = 1.0
MAX_HEADER_BYTES = 16 << 20  # a checkpoint at each of a million positions; most touch one page
CHUNK_BYTES = 4 << 20  # each has its own timeout, so a slow link is not taken for a silent one
INLINE_BYTES = 1 << 20  # a decode step's payload goes with its header, which saves a round trip
MAX_REASON = 2000
_SIZES = struct.Struct("<QQ")  # of a JSON list of headers, and of the last one's payload


class Link:
    """`deliver` gets each frame's messages, and last the reason why no more will come."""

    def __init__(
        self,
        channel: Channel,
        peer: int,
        deliver: Callable[[int, list[Message] | StreamError], object],
    ) -> None:
        self.peer = peer
        self.max_payload = 0  # until the plan has room for any
        self._channel = channel
        self._deliver = deliver
        self._outbox: queue.SimpleQueue[list[Message]] = queue.SimpleQueue()
        self._held: list[Message] = []
        self._goodbye: list[Message] | None = None
        self._frame = allocate(_SIZES.size + MAX_HEADER_BYTES + INLINE_BYTES, huge=False)
        self._threads = [
            threading.Thread(target=loop, name=f"dsv41-link-{peer}", daemon=True)
            for loop in (self._send_loop, self._receive_loop)
        ]
        for thread in self._threads:
            thread.start()

    def send(self, message: Message) -> None:
        """The message is the link's from here on.

        Bookkeeping waits for the next other message, or for `flush`: a step then takes one frame.
        """
        self._held.append(message)
        if message.op not in ("begin", "commit"):
            self.flush()

    def flush(self) -> None:
        if self._held:
            self._outbox.put(self._held)
            self._held = []

    def hang_up(self, reason: str | None = None, bad_input: bool = False) -> None:
        """Drops what has not been sent. The peer hangs up in turn, which ends both threads."""
        if not self._goodbye:
            self._goodbye = [Message.of("goodbye", reason=reason, bad_input=bad_input)]
            self._outbox.put(self._goodbye)

    def close(self) -> None:
        for thread in self._threads:
            thread.join()
        self._channel.close()

    def _send_loop(self) -> None:
        with contextlib.suppress(RuntimeError):  # the receiver meets it too, and reports it
            while self._send_next():
                pass

    def _send_next(self) -> bool:
        try:
            messages = self._outbox.get(timeout=HEARTBEAT_SECONDS)
        except queue.Empty:
            messages = [Message.of("heartbeat")]
        messages = self._goodbye or messages
        headers = json.dumps([message.header for message in messages]).encode()
        payload = messages[-1].payload
        frame = bytearray(_SIZES.pack(len(headers), len(payload)) + headers)
        frame += payload[:INLINE_BYTES].data
        self._channel.send(np.frombuffer(frame, np.uint8))
        for at in range(INLINE_BYTES, len(payload), CHUNK_BYTES):
            self._channel.send(payload[at : at + CHUNK_BYTES])
        return messages is not self._goodbye

    def _receive_loop(self) -> None:
        try:
            while not (end := self._receive_next()):
                pass
        except BadMessage as error:
            end = error.blaming(self.peer)
        except RuntimeError as error:
            silent = "Timed out" in str(error) or "timeout" in str(error)
            cause = f"it has been silent for {SILENCE_SECONDS} s" if silent else "its link closed"
            end = PeerError(f"Rank {self.peer} was lost: {cause}. Start every rank again.")
        self._deliver(self.peer, end)
        self.hang_up(str(end))

    def _receive_next(self) -> StreamError | None:
        self._channel.receive(self._frame)
        header_bytes, payload_bytes = _SIZES.unpack_from(self._frame.data)
        require(header_bytes <= MAX_HEADER_BYTES and payload_bytes <= self.max_payload, "sizes")
        try:
            headers = json.loads(self._frame[_SIZES.size :][:header_bytes].tobytes())
        except (ValueError, RecursionError) as error:
            raise BadMessage("JSON") from error
        require(isinstance(headers, list) and headers, "JSON")
        require(all(isinstance(header, dict) for header in headers), "JSON")
        message = Message(headers.pop(), np.empty(payload_bytes, np.uint8))
        inline = message.payload[:INLINE_BYTES]
        inline[:] = self._frame[_SIZES.size + header_bytes :][: len(inline)]
        for at in range(INLINE_BYTES, payload_bytes, CHUNK_BYTES):
            self._channel.receive(message.payload[at : at + CHUNK_BYTES])
        if message.op == "goodbye":
            return _reason_of(message)
        if message.op != "heartbeat" and not self._goodbye:
            self._deliver(self.peer, [*(Message(each, NO_PAYLOAD) for each in headers), message])
        return None


def printable(text: object) -> str:
    """A peer's words end up on a terminal."""
    return "".join(each if each.isprintable() else " " for each in str(text)[:MAX_REASON])


def _reason_of(goodbye: Message) -> StreamError:
    reason = goodbye.header.get("reason")
    if reason is None:
        return Finished("Rank 0 has closed its engine.")
    kind = InputError if goodbye.header.get("bad_input") else PeerError
    return kind(printable(reason))

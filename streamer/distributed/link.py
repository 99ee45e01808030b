"""Messages to and from one neighbour. Two threads move them, so that computing never waits."""

from __future__ import annotations

import contextlib
import queue
import struct
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from dsv41_stream.errors import InputError, StreamError
from dsv41_stream.expert_store.memory import allocate

from .messages import (
    BadMessage,
    Begin,
    Commit,
    Finished,
    Goodbye,
    Heartbeat,
    Message,
    PeerError,
    decode,
    encode,
    payload_of,
    printable,
    require,
)
from .world import SILENCE_SECONDS

if TYPE_CHECKING:
    from .gloo import Channel

HEARTBEAT_SECONDS = 1.0
MAX_HEADER_BYTES = 16 << 20  # a checkpoint at each of a million positions; most touch one page
CHUNK_BYTES = 4 << 20  # each has its own timeout, so a slow link is not taken for a silent one
INLINE_BYTES = 1 << 20  # a decode step's payload goes with its header, which saves a round trip
_HEADER_SIZE = struct.Struct("<Q")


class Link:
    """Sends frames: the size of a header, the header (encoded messages), and the last's payload.

    `deliver` gets each frame's messages, and in the end an error that says why no more will come.
    """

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
        self._unsent: list[Message] = []
        self._goodbye: list[Message] | None = None
        self._frame = allocate(_HEADER_SIZE.size + MAX_HEADER_BYTES + INLINE_BYTES, huge=False)
        self._threads = [
            threading.Thread(target=loop, name=f"dsv41-link-{peer}", daemon=True)
            for loop in (self._send_loop, self._receive_loop)
        ]
        for thread in self._threads:
            thread.start()

    def send(self, message: Message) -> None:
        """Queue a message, which must not change afterwards.

        Begin and Commit wait for the next other message or `flush`, so a step takes one frame.
        """
        self._unsent.append(message)
        if not isinstance(message, Begin | Commit):
            self.flush()

    def flush(self) -> None:
        if self._unsent:
            self._outbox.put(self._unsent)
            self._unsent = []

    def hang_up(self, reason: str | None, is_input_error: bool = False) -> None:
        """Drop what has not been sent. The peer hangs up in turn, which ends both threads."""
        if not self._goodbye:
            self._goodbye = [Goodbye(reason and printable(reason), is_input_error)]
            self._outbox.put(self._goodbye)

    def close(self) -> None:
        for thread in self._threads:
            thread.join()
        self._channel.close()

    def _send_loop(self) -> None:
        with contextlib.suppress(RuntimeError):  # the receiver meets it too, and reports it
            while self._send_frame():
                pass

    def _send_frame(self) -> bool:
        """Return False after the last frame."""
        try:
            messages = self._outbox.get(timeout=HEARTBEAT_SECONDS)
        except queue.Empty:
            messages = [Heartbeat()]
        messages = self._goodbye or messages
        header = encode(messages)
        payload = payload_of(messages[-1])
        frame = bytearray(_HEADER_SIZE.pack(len(header)) + header)
        frame += payload[:INLINE_BYTES].data
        self._channel.send(np.frombuffer(frame, np.uint8))
        for at in range(INLINE_BYTES, len(payload), CHUNK_BYTES):
            self._channel.send(payload[at : at + CHUNK_BYTES])
        return messages is not self._goodbye

    def _receive_loop(self) -> None:
        try:
            while not (end := self._receive_frame()):
                pass
        except BadMessage as error:
            end = error.sent_by(self.peer)
        except RuntimeError as error:
            silent = "Timed out" in str(error) or "timeout" in str(error)
            cause = f"it has been silent for {SILENCE_SECONDS} s" if silent else "its link closed"
            end = PeerError(f"Rank {self.peer} was lost: {cause}. Start every rank again.")
        self._deliver(self.peer, end)
        self.hang_up(str(end))

    def _receive_frame(self) -> StreamError | None:
        """Return why the peer has hung up, once it has."""
        self._channel.receive(self._frame)
        [header_size] = _HEADER_SIZE.unpack_from(self._frame.data)
        require(header_size <= MAX_HEADER_BYTES, "sizes")
        body = self._frame[_HEADER_SIZE.size :]
        messages = decode(body[:header_size].data, self.max_payload)
        last = messages[-1]
        payload = payload_of(last)
        inline = payload[:INLINE_BYTES]
        inline[:] = body[header_size:][: len(inline)]
        for at in range(INLINE_BYTES, len(payload), CHUNK_BYTES):
            self._channel.receive(payload[at : at + CHUNK_BYTES])
        if isinstance(last, Goodbye):
            if last.reason is None:
                return Finished("Rank 0 has closed its engine.")
            return (InputError if last.is_input_error else PeerError)(printable(last.reason))
        if not isinstance(last, Heartbeat) and not self._goodbye:
            self._deliver(self.peer, messages)
        return None

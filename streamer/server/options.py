"""What the server's flags come to."""

from __future__ import annotations

from dataclasses import dataclass

from .heir import NO_KEY

BODIES_HELD = 8  # all requests together may hold this many bodies of the largest size


@dataclass(frozen=True)
class Options:
    model: str
    workers: int  # the engine's contexts
    queue: int
    max_body: int
    keep_alive: float
    drain: float
    api_keys: tuple[str, ...] = ()
    heir: str | None = NO_KEY  # the key whose conversations have no salt
    host: str = "localhost"  # the name or address that it listens on
    think: str | None = None
    reuse: bool = True
    cors: tuple[str, ...] = ()  # the origins whose pages may call, or "*"

    @property
    def room(self) -> int:
        """The bytes that all open requests' bodies may take. Their replies may take as many."""
        return BODIES_HELD * self.max_body

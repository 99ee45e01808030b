"""The machines that `torchrun`'s variables describe."""

from __future__ import annotations

import ipaddress
import os
import socket
from dataclasses import dataclass, field
from typing import Any

from dsv41_stream.config import EngineConfig
from dsv41_stream.errors import InputError

from .cluster_key import VARIABLE as KEY_VARIABLE

JOIN_SECONDS = 300  # for a person to start the command on each machine
SILENCE_SECONDS = 15  # after which a peer counts as lost
MAX_RANKS = 1024
_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class World:
    """This process's rank, and where to find the others."""

    rank: int
    size: int
    host: str  # of rank 0
    port: int
    interface: str | None  # to listen on. None: the one that leads to `host`
    under_torchrun: bool  # which then hosts the store where ranks find each other
    secret: bytes = field(repr=False)  # may be empty where all ranks are on loopback

    @classmethod
    def from_environment(cls) -> World:
        if missing := [name for name in _VARIABLES if not os.environ.get(name, "").strip()]:
            raise InputError(
                f"A distributed engine needs {', '.join(missing)}. Start it under torchrun, or "
                f"set {', '.join(_VARIABLES)} on every machine."
            )
        size = _number("WORLD_SIZE", 1, MAX_RANKS)
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").strip() or None
        interfaces = [name for _, name in socket.if_nameindex()]
        if interface and interface not in interfaces:
            raise InputError(
                f"GLOO_SOCKET_IFNAME is {interface!r}. Name one of {', '.join(interfaces)}."
            )
        world = cls(
            rank=_number("RANK", 0, size - 1),
            size=size,
            host=os.environ["MASTER_ADDR"].strip().strip("[]"),
            port=_number("MASTER_PORT", 1, 65535),
            interface=interface,
            under_torchrun=os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
            secret=os.fsencode(os.environ.get(KEY_VARIABLE, "").strip()),
        )
        if size > 1 and not world.secret and not world.is_on_loopback:
            raise InputError(
                f"Ranks on a network need {KEY_VARIABLE}, or whoever reaches them could join. Set "
                "it to the same secret on every machine, such as one from `openssl rand -hex 32`."
            )
        return world

    @property
    def is_on_loopback(self) -> bool:
        """Whether this rank listens and connects on loopback alone."""
        _, address = self.resolved()
        return self.interface in (None, "lo") and ipaddress.ip_address(address[0]).is_loopback

    @property
    def address(self) -> str:
        return f"{self.host}, port {self.port}"

    @property
    def neighbours(self) -> list[int]:
        return [rank for rank in (self.rank - 1, self.rank + 1) if 0 <= rank < self.size]

    @property
    def hosts_store(self) -> bool:
        return self.rank == 0 and not self.under_torchrun

    def resolved(self) -> tuple[socket.AddressFamily, Any]:
        """Rank 0's socket address. A name that has both kinds gives the IPv4 one."""
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"MASTER_ADDR is {self.host!r}, which names no machine. Give rank 0's address."
            ) from error
        family, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        return family, address

    def own_address(self) -> str:
        """This machine's address on the way to rank 0. Connecting a UDP socket sends nothing."""
        family, address = self.resolved()
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])

    def store_is_up(self) -> bool:
        """Whether rank 0 listens yet. torch would wait too, but logs errors and ignores Ctrl-C."""
        family, address = self.resolved()
        with socket.socket(family, socket.SOCK_STREAM) as probe:
            probe.settimeout(1)
            return probe.connect_ex(address) == 0


def world_of(config: EngineConfig) -> World | None:
    """Return the ranks that this process is one of, or None for one machine."""
    world = World.from_environment() if config.distributed else None
    return world if world and world.size > 1 else None


def rank_of_process(config: EngineConfig) -> int:
    """Return this process's rank. One machine is rank 0."""
    world = world_of(config)
    return world.rank if world else 0


def _number(name: str, low: int, high: int) -> int:
    text = os.environ[name].strip()
    if not (text.isdecimal() and len(text) < 10 and low <= int(text) <= high):
        raise InputError(f"{name} is {text[:40]!r}. Give a whole number from {low} to {high}.")
    return int(text)

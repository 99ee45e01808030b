"""The only use of `torch.distributed`: find the other ranks, and move bytes between two."""

from __future__ import annotations

import functools
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch.distributed import (  # type: ignore[attr-defined]
    PrefixStore,
    ProcessGroupGloo,
    Store,
    TCPStore,
)

from dsv41_stream.common.types import Bytes
from dsv41_stream.errors import InputError

from .cluster_key import ClusterKey
from .messages import PeerError
from .world import JOIN_SECONDS, SILENCE_SECONDS, World

_TIMEOUT = timedelta(seconds=SILENCE_SECONDS)
_RETRY_SECONDS = 0.1
_LINGER_SECONDS = 1.0


class _SignedStore(Store):
    """Where the two ends of a link publish their addresses. Anyone can write to the store below."""

    def __init__(self, store: Store, key: ClusterKey, link: str, peer: int) -> None:
        super().__init__()
        self._store = store
        self._key = key
        self._link = link
        self._peer = peer

    def set(self, name: str, value: Any) -> None:
        name = f"{self._link}/{name}"
        signed: Any = self._key.signed(name, bytes(value))
        self._store.set(name, signed)

    def get(self, name: str) -> bytes:
        name = f"{self._link}/{name}"
        return self._key.verified(name, self._store.get(name), self._peer)

    def wait(self, names: list[str], timeout: timedelta = _TIMEOUT) -> None:
        self._store.wait([f"{self._link}/{name}" for name in names], timeout)


class Channel:
    """A gloo group of two ranks. A timeout closes a whole group, so each pair has its own.

    It exists only once the peer has proved that it has the key.
    Both calls block, and raise RuntimeError once the peer is gone or has been silent for too long.
    """

    def __init__(self, store: Store, world: World, key: ClusterKey, peer: int) -> None:
        gloo: Any = ProcessGroupGloo  # `init_process_group` would change the whole process
        options = gloo._Options()
        options._timeout = _TIMEOUT
        options._threads = 1
        if world.interface:
            options._devices = [gloo.create_device(interface=world.interface)]
        else:
            options._devices = [gloo.create_device(hostname=world.own_address())]
        self._other = int(peer > world.rank)
        pair = _SignedStore(store, key, f"link{min(peer, world.rank)}", peer)
        self._group = gloo(pair, 1 - self._other, 2, options)
        key.prove(world.rank, peer, self._swap)

    def _swap(self, ours: bytes) -> bytes:
        """Sends `ours`, and returns as many bytes from the peer."""
        theirs = np.zeros(len(ours), np.uint8)
        arrival = self._group.recv([torch.from_numpy(theirs)], self._other, 0)
        self.send(np.frombuffer(bytearray(ours), np.uint8))
        arrival.wait()
        return theirs.tobytes()

    def send(self, data: Bytes) -> None:
        self._group.send([torch.from_numpy(data)], self._other, 0).wait()

    def receive(self, into: Bytes) -> None:
        """Receive one send, which may be shorter than `into`."""
        self._group.recv([torch.from_numpy(into)], self._other, 0).wait()

    def close(self) -> None:
        del self._group


def connect(world: World, poll: Callable[[], object]) -> dict[int, Channel]:
    """Return a channel to each neighbour, once every rank has started. `poll` raises to give up."""
    deadline = time.monotonic() + JOIN_SECONDS
    key = ClusterKey(world.secret)

    def wait_for(rank: int, has_come: Callable[[], bool]) -> None:
        while not has_come():
            poll()
            if time.monotonic() > deadline:
                raise PeerError(
                    f"Rank {rank} did not join at {world.address} within {JOIN_SECONDS} s. Start "
                    "the same command on every machine, and check the firewalls."
                )
            time.sleep(_RETRY_SECONDS)

    try:
        if world.hosts_store:
            server = _serve_store(world)
        else:
            wait_for(0, world.store_is_up)
            server = TCPStore(world.host, world.port, is_master=False, timeout=_TIMEOUT)
        store = PrefixStore(_key_prefix(server, world), server)
        _check_ranks(store, world, key, wait_for)
        channels = {peer: Channel(store, world, key, peer) for peer in world.neighbours}
        store.set(f"linked{world.rank}", "")
        if world.hosts_store:  # the store stops when this function returns
            store.wait([f"linked{rank}" for rank in range(world.size)], _TIMEOUT * 2)
        return channels
    except (RuntimeError, OSError) as error:
        raise PeerError(
            f"Rank {world.rank} could not join the others at {world.address}: "
            f"{str(error).splitlines()[0]} Check MASTER_ADDR, GLOO_SOCKET_IFNAME and the firewalls."
        ) from error


def _check_ranks(
    store: Store, world: World, key: ClusterKey, wait_for: Callable[[int, Callable[[], bool]], None]
) -> None:
    """Waits for every rank. Raises if one has another key or another WORLD_SIZE."""
    size = str(world.size).encode()
    signed: Any = key.signed(f"size{world.rank}", size)
    store.set(f"size{world.rank}", signed)
    for rank in range(world.size):
        name = f"size{rank}"
        wait_for(rank, functools.partial(store.check, [name]))
        try:
            if key.verified(name, store.get(name), rank) != size:
                raise InputError(f"Rank {rank} has another WORLD_SIZE. Give all ranks the same.")
        except InputError:
            if world.hosts_store:  # the others need the store for a moment, to learn the same
                time.sleep(_LINGER_SECONDS)
            raise


def _serve_store(world: World) -> TCPStore:
    """Start the rendezvous store on MASTER_ADDR alone: torch would listen on every interface."""
    family, address = world.resolved()
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise InputError(
            f"Rank 0 cannot listen on {world.address}: {os.strerror(error.errno or 0)}. Set "
            "MASTER_ADDR to its own address on the link, and MASTER_PORT to a free port."
        ) from error
    return TCPStore(
        address[0],
        world.port,
        is_master=True,
        timeout=_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def _key_prefix(store: Store, world: World) -> str:
    """`torchrun`'s store outlives an engine, so each engine of a process takes keys of its own."""
    if not world.under_torchrun:
        return "dsv41"
    prefix = f"dsv41/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    return f"{prefix}/{store.add(f'{prefix}/opened{world.rank}', 1)}"

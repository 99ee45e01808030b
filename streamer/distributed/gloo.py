"""All that is asked of `torch.distributed`: find the other ranks, and move bytes between two."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import (  # type: ignore[attr-defined]
    PrefixStore,
    ProcessGroupGloo,
    Store,
    TCPStore,
)

from dsv41_stream.errors import InputError
from dsv41_stream.expert_store.memory import Bytes

from .messages import PeerError
from .world import JOIN_SECONDS, SILENCE_SECONDS, World

_TIMEOUT = timedelta(seconds=SILENCE_SECONDS)
_RETRY_SECONDS = 0.1


class Channel:
    """A gloo group of two ranks. A timeout closes a whole group, so each pair has its own.

    Both calls block, and raise RuntimeError once the peer is gone or has been silent for too long.
    """

    def __init__(self, store: Store, world: World, peer: int) -> None:
        gloo: Any = ProcessGroupGloo  # `init_process_group` would change the whole process
        options = gloo._Options()
        options._timeout = _TIMEOUT
        options._threads = 1
        if world.interface:
            options._devices = [gloo.create_device(interface=world.interface)]
        else:
            options._devices = [gloo.create_device(hostname=world.own_address())]
        self._other = int(peer > world.rank)
        pair = PrefixStore(f"link{min(peer, world.rank)}", store)
        self._group = gloo(pair, 1 - self._other, 2, options)

    def send(self, data: Bytes) -> None:
        self._group.send([torch.from_numpy(data)], self._other, 0).wait()

    def receive(self, into: Bytes) -> None:
        """What was sent may be shorter."""
        self._group.recv([torch.from_numpy(into)], self._other, 0).wait()

    def close(self) -> None:
        del self._group


def connect(world: World, poll: Callable[[], object]) -> dict[int, Channel]:
    """A channel to each neighbour, once every rank has started. `poll` raises to give up."""
    deadline = time.monotonic() + JOIN_SECONDS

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
        store = PrefixStore(_next_meeting(server, world), server)
        store.set(f"size{world.rank}", str(world.size))
        for rank in range(world.size):
            wait_for(rank, lambda key=f"size{rank}": store.check([key]))  # type: ignore[misc]
            if store.get(f"size{rank}") != str(world.size).encode():
                raise InputError(f"Rank {rank} has another WORLD_SIZE. Give all ranks the same.")
        channels = {peer: Channel(store, world, peer) for peer in world.neighbours}
        store.set(f"linked{world.rank}", "")
        if world.hosts_store:  # it goes when this function returns
            store.wait([f"linked{rank}" for rank in range(world.size)], _TIMEOUT * 2)
        return channels
    except (RuntimeError, OSError) as error:
        raise PeerError(
            f"Rank {world.rank} could not join the others at {world.address}: "
            f"{str(error).splitlines()[0]} Check MASTER_ADDR, GLOO_SOCKET_IFNAME and the firewalls."
        ) from error


def _serve_store(world: World) -> TCPStore:
    """On MASTER_ADDR alone. Left to itself, torch would listen on every interface."""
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


def _next_meeting(store: Store, world: World) -> str:
    """`torchrun`'s store outlives an engine, so each engine of a process takes keys of its own."""
    if not world.under_torchrun:
        return "dsv41"
    prefix = f"dsv41/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    return f"{prefix}/{store.add(f'{prefix}/opened{world.rank}', 1)}"

"""A rank's way into the pipeline: meet the others, agree on a plan, and load."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from dsv41_stream.config import EngineConfig
from dsv41_stream.errors import InputError
from dsv41_stream.memory.host import Host
from dsv41_stream.runtime.backends.base import BackendSpec
from dsv41_stream.runtime.models.base import Model

from .peers import Peers
from .planning import Share, agree_on_options, describe_layers, share_out
from .shard import whole_of
from .world import World


def world_of(config: EngineConfig) -> World | None:
    """None for one machine."""
    world = World.from_environment() if config.distributed else None
    return world if world and world.size > 1 else None


class Member:
    """Every rank makes the same calls, in the same order."""

    share: Share  # after `plan`

    def __init__(self, peers: Peers, model: Model, config: EngineConfig) -> None:
        self.peers = peers
        self._model = model
        self._config = agree_on_options(peers, model, config)
        if peers.rank:  # conversations and requests are rank 0's
            self._config = replace(self._config, state_dir=None, serving=False, vision=None)
        if peers.rank and config.telemetry is not None:
            self._config.telemetry = _with_rank(Path(config.telemetry), peers.rank)

    def plan(self, spec: BackendSpec, machine: Host) -> Share:
        peers = self.peers

        def gather(own: list[Any]) -> list[Any]:
            return peers.gather(own[0])

        [share] = share_out(
            self._model, self._config, spec, machine, peers.size, [peers.rank], gather
        )
        note = f"This is rank {peers.rank} of {peers.size}, with layers "
        note += f"{describe_layers(share.shard)}."
        self.share = share._replace(plan=replace(share.plan, notes=(note, *share.plan.notes)))
        return self.share

    def any_says(self, own: bool) -> bool:
        return any(self.peers.gather(own))

    def wait_until_all_are_loaded(self) -> None:
        shard = self.share.shard
        network = whole_of(shard.model.network(self.share.plan._sizes))
        self.peers.allow_payloads(shard.max_payload(network))
        identities = self.peers.gather(self._model.files.identity)
        for rank, identity in enumerate(identities):
            if identity != identities[0]:
                raise InputError(
                    f"The ranks differ in their model: rank {rank} has other weights than rank 0. "
                    "Run the same command, with the same files, on every machine."
                )


def _with_rank(path: Path, rank: int) -> Path:
    """`run.jsonl` becomes `run.rank1.jsonl`: ranks may share a folder."""
    stem, dot, suffixes = path.name.partition(".")
    return path.parent / f"{stem}.rank{rank}{dot}{suffixes}"

"""How ranks agree before any work: on the model and its options, on their layers, and on sizes."""

from __future__ import annotations

import importlib.metadata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from dsv41_stream.config import EngineConfig
from dsv41_stream.errors import InputError
from dsv41_stream.kv_cache.serialization import fingerprint
from dsv41_stream.memory.host import Host
from dsv41_stream.memory.plan import Plan, make_plan
from dsv41_stream.runtime.backends.base import BackendSpec
from dsv41_stream.runtime.models.base import Model

from .dataflow import Dataflow
from .messages import MAX_COUNT, Count, printable
from .partition import choose_stages, layer_counts
from .peers import Peers
from .shard import Shard

TORCH_BYTES = 240 << 20  # what importing it costs a backend that does not use it
# Waves follow each other through the ranks, so short ones leave them idle for less. Long ones
# only pay where each wave reads experts from disk.
RESIDENT_WAVE = 2048
_SIZES = ("context_length", "contexts", "wave")
_SAME_COMMAND = "Run the same command, with the same files, on every machine."


class Share(NamedTuple):
    """One rank's part of the work."""

    model: Model  # a `Shard`, unless there is only one rank
    config: EngineConfig  # with the sizes that all ranks have agreed on
    plan: Plan
    all_experts_fit: bool  # on every rank


def agree_on_options(peers: Peers, model: Model, config: EngineConfig) -> EngineConfig:
    """Return this rank's options. Raises InputError if the ranks' models or options differ.

    A size that only some ranks give holds for all.
    """
    if peers.size == 1:
        return config
    own: dict[str, str | int | None] = {
        "dsv41-stream version": importlib.metadata.version("dsv41-stream"),
        "model": fingerprint(model)[:16],
        "draft": fingerprint(model.draft)[:16] if model.draft else "none",
        "revision": str(model.revision),
        "kv": config.kv,
        "dense": config.dense,
        "tail": config.tail,
        "vision": "on" if config.vision else "off",
    }
    own |= {name: getattr(config, name) for name in _SIZES}
    everyones = peers.gather(own, dict[str, str | int | None])
    changes: dict[str, Any] = {}
    for name in own:
        given = [(rank, options.get(name)) for rank, options in enumerate(everyones)]
        if name in _SIZES:
            given = [(rank, value) for rank, value in given if value is not None]
            changes[name] = given[0][1] if given else None
        for rank, value in given:
            if value != given[0][1]:
                raise InputError(
                    f"The ranks differ in their {name}: rank {given[0][0]} has "
                    f"{printable(given[0][1])}, and rank {rank} has {printable(value)}. "
                    f"{_SAME_COMMAND}"
                )
    if peers.rank:  # conversations and requests are rank 0's
        changes |= {"state_dir": None, "serving": False, "vision": None}
        if config.telemetry is not None:  # run.rank1.jsonl, since ranks may share a folder
            path = Path(config.telemetry)
            stem, dot, suffixes = path.name.partition(".")
            changes["telemetry"] = path.parent / f"{stem}.rank{peers.rank}{dot}{suffixes}"
    return replace(config, **changes)


def check_same_weights(peers: Peers, model: Model) -> None:
    """Wait until every rank has loaded. Raises InputError if their models' identities differ."""
    identities = peers.gather(model.files.identity, str)
    for rank, identity in enumerate(identities):
        if identity != identities[0]:
            raise InputError(
                f"The ranks differ in their model: rank {rank} has other weights than rank 0. "
                f"{_SAME_COMMAND}"
            )


def plan_own_share(
    peers: Peers, model: Model, config: EngineConfig, spec: BackendSpec, host: Host
) -> Share:
    """Plan this rank's share. Every rank must call it at the same point."""

    def gather(own: list[Any], kind: Any) -> list[Any]:
        return peers.gather(own[0], kind)

    [share] = _plan_shares(model, config, spec, host, peers.size, [peers.rank], gather)
    if not isinstance(share.model, Shard):
        return share
    layers = share.model.describe_layers()
    note = f"This is rank {peers.rank} of {peers.size}, with layers {layers}."
    return share._replace(plan=replace(share.plan, notes=(note, *share.plan.notes)))


def plan_all_shares(
    num_ranks: int, model: Model, config: EngineConfig, spec: BackendSpec, host: Host
) -> list[Share]:
    """Plan for `num_ranks` machines like `host`, without talking to any."""
    return _plan_shares(model, config, spec, host, num_ranks, range(num_ranks), lambda own, _: own)


def _plan_shares(
    model: Model,
    config: EngineConfig,
    spec: BackendSpec,
    host: Host,
    num_ranks: int,
    ranks: Sequence[int],
    gather: Callable[[list[Any], Any], list[Any]],
) -> list[Share]:
    """`gather` takes a value for each of `ranks` and its type, and returns those of all ranks."""
    if num_ranks == 1:
        plan = make_plan(model, config, spec, host)
        return [Share(model, config, plan, _experts_fit(model, plan))]
    flow = Dataflow(model, config.kv)
    if spec.name == "cpu":
        spec = spec._replace(overhead=Counter(spec.overhead) + Counter(process=TORCH_BYTES))
    last_layers = _num_last_layers(flow, num_ranks)

    def shard_of(rank: int, counts: Sequence[int]) -> Shard:
        return Shard(flow, choose_stages(counts, flow.tails.count(None), last_layers), rank)

    def plan_of(shard: Shard, options: EngineConfig) -> Plan:
        try:
            return make_plan(shard, options, spec, host)
        except InputError as error:
            raise type(error)(f"On rank {shard.rank}: {error}") from error

    # Split the layers by the room that each rank has when it holds as few as it may.
    smallest = replace(
        config,
        context_length=config.context_length or min(2048, model.max_context),
        contexts=config.contexts or 1,
        wave=config.wave or 32,
    )
    rooms = []
    for rank in ranks:
        counts = [last_layers] + [1] * (num_ranks - 1)
        counts[rank - 1] += flow.num_layers - sum(counts)
        shard = shard_of(rank, counts)
        rooms.append(_room_for_layers(shard, plan_of(shard, smallest), config.cache_slots))
    ordinary = range(flow.num_layers - 1)  # the last also counts the output matrix
    layer_bytes = (flow.weight_bytes(ordinary) + _expert_bytes(model, ordinary)) // len(ordinary)
    counts = layer_counts(gather(rooms, Count), flow.num_layers, layer_bytes, last_layers)
    shards = [shard_of(rank, counts) for rank in ranks]

    # Each rank plans alone, and then all take the smallest sizes.
    offers = []
    for shard in shards:
        plan = plan_of(shard, config)
        offers.append((plan.context_length, plan.contexts, plan.wave, _experts_fit(shard, plan)))
    offers = gather(offers, tuple[Count, Count, Count, bool])
    context_length, contexts, wave, all_fit = map(min, zip(*offers, strict=True))
    if all_fit and not config.wave:
        wave = min(wave, RESIDENT_WAVE)
    agreed = replace(config, context_length=context_length, contexts=contexts, wave=wave)
    plans = {shard: plan_of(shard, agreed) for shard in shards}
    all_fit = all(gather([_experts_fit(shard, plan) for shard, plan in plans.items()], bool))
    return [Share(shard, agreed, plan, all_fit) for shard, plan in plans.items()]


def _num_last_layers(flow: Dataflow, num_ranks: int) -> int:
    """How many layers rank 0 must end with: from the one that fills a draft's cache, or one."""
    model = flow.model
    first = max(model.draft.taps) if model.draft else flow.num_layers - 1
    if num_ranks > first + 1:
        raise InputError(
            f"The layers of {model.files.path} can be shared by at most {first + 1} ranks, and "
            f"there are {num_ranks}. Start fewer."
        )
    return flow.num_layers - first


def _expert_bytes(model: Model, layers: Sequence[int]) -> int:
    return sum(model.experts.slot_bytes(layer) * model.experts.counts[layer] for layer in layers)


def _room_for_layers(shard: Shard, plan: Plan, cache_slots: int | None) -> int:
    """The bytes that a rank can give to the weights and experts of layers."""
    experts = shard.whole.experts
    draft_layers = range(shard.flow.num_layers, len(experts.layers))
    weight_bytes = shard.flow.weight_bytes([0])
    room = plan.budget_bytes - plan.total_bytes + plan.parts["slots"]
    room += weight_bytes * len(shard.own_layers) - _expert_bytes(shard, draft_layers)
    if cache_slots:
        layer_bytes = _expert_bytes(shard.whole, [0]) + weight_bytes
        room = min(room, layer_bytes * cache_slots // experts.counts[0])
    return min(max(room, 1), MAX_COUNT)


def _experts_fit(model: Model, plan: Plan) -> bool:
    return plan.slots >= model.experts.count

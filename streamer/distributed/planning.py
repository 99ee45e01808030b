"""How ranks agree, before any work: on the model and its options, on the cuts, and on sizes."""

from __future__ import annotations

import importlib.metadata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dsv41_stream.config import EngineConfig
from dsv41_stream.errors import InputError
from dsv41_stream.kv_cache.serialization import fingerprint
from dsv41_stream.memory.host import Host
from dsv41_stream.memory.plan import Plan, make_plan
from dsv41_stream.runtime.backends.base import BackendSpec
from dsv41_stream.runtime.models.base import Model

from .cuts import Stages, choose_stages, layer_counts
from .dataflow import Dataflow
from .link import printable
from .messages import MAX_ID, BadMessage, numbers, require
from .peers import Peers
from .shard import Shard

TORCH_BYTES = 240 << 20  # what importing it costs a backend that does not use it
# Waves follow each other through the ranks, so short ones leave them idle for less. Long ones
# only pay where each wave reads experts from disk.
RESIDENT_WAVE = 2048
_SIZES = ("context_length", "contexts", "wave")
_SMALL_SIZES = (2048, 1, 32)

Gather = Callable[[list[Any]], list[Any]]  # from a value for each local rank to those of all ranks


class Share(NamedTuple):
    shard: Shard
    config: EngineConfig  # with the sizes that all have agreed on
    plan: Plan
    all_fit: bool  # every rank has room for all of its experts


def agree_on_options(peers: Peers, model: Model, config: EngineConfig) -> EngineConfig:
    """Refuses a mismatch. A size that only some ranks give holds for all."""
    own = {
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
    greetings = peers.gather(own)
    sizes: dict[str, Any] = {}
    for rank, greeting in enumerate(greetings):
        if not isinstance(greeting, dict):
            raise BadMessage("greetings").blaming(rank)
    for name in own:
        given = [(rank, greeting.get(name)) for rank, greeting in enumerate(greetings)]
        if name in _SIZES:
            given = [(rank, value) for rank, value in given if value is not None]
            sizes[name] = given[0][1] if given else None
        for rank, value in given:
            if value != given[0][1]:
                raise InputError(
                    f"The ranks differ in their {name}: rank {given[0][0]} has "
                    f"{printable(given[0][1])}, and rank {rank} has {printable(value)}. Run the "
                    "same command, with the same files, on every machine."
                )
    return replace(config, **sizes)


def share_out(
    model: Model,
    config: EngineConfig,
    spec: BackendSpec,
    machine: Host,
    num_ranks: int,
    local_ranks: Sequence[int],
    gather: Gather,
) -> list[Share]:
    """The shares of `local_ranks`: this process's rank, or all of them for a plan on paper."""
    flow = Dataflow(model, config.kv)
    if spec.name == "cpu":
        spec = spec._replace(overhead=Counter(spec.overhead) + Counter(process=TORCH_BYTES))
    last_layers = _last_layers(flow, num_ranks)

    def plan_of(shard: Shard, options: EngineConfig) -> Plan:
        try:
            return make_plan(shard.model, options, spec, machine)
        except InputError as error:
            raise type(error)(f"On rank {shard.rank}: {error}") from error

    def gather_numbers(values: list[list[int]]) -> list[list[int]]:
        gathered = gather(values)
        for rank, value in enumerate(gathered):
            try:
                require(len(numbers(value, "plan", 0, MAX_ID)) == len(values[0]), "plan")
            except BadMessage as error:
                raise error.blaming(rank) from error
        return gathered

    # What each has left for layers, judging by the plan for as few as it may hold.
    smallest = _smallest(config, model)
    rooms = []
    for rank in local_ranks:
        counts = [last_layers] + [1] * (num_ranks - 1)
        counts[rank - 1] += flow.num_layers - sum(counts)
        shard = Shard(flow, _stages(flow, counts, last_layers), rank)
        rooms.append([_room(shard, plan_of(shard, smallest), config.cache_slots)])
    ordinary = range(flow.num_layers - 1)  # the last also counts the output matrix
    layer_bytes = (flow.weight_bytes(ordinary) + _expert_bytes(model, ordinary)) // len(ordinary)
    all_rooms = [room for [room] in gather_numbers(rooms)]
    counts = layer_counts(all_rooms, flow.num_layers, layer_bytes, last_layers)
    stages = _stages(flow, counts, last_layers)
    shards = [Shard(flow, stages, rank) for rank in local_ranks]

    # Each plans alone, and then all take the smallest sizes.
    offers = []
    for shard in shards:
        plan = plan_of(shard, config)
        offers.append([plan.context_length, plan.contexts, plan.wave, int(_fits(shard, plan))])
    context_length, contexts, wave, all_fit = map(min, zip(*gather_numbers(offers), strict=True))
    if all_fit and not config.wave:
        wave = min(wave, RESIDENT_WAVE)
    agreed = replace(config, context_length=context_length, contexts=contexts, wave=wave)
    plans = [plan_of(shard, agreed) for shard in shards]
    fitting = gather_numbers([[int(_fits(*pair))] for pair in zip(shards, plans, strict=True)])
    return [
        Share(shard, agreed, plan, all(fits for [fits] in fitting))
        for shard, plan in zip(shards, plans, strict=True)
    ]


def _last_layers(flow: Dataflow, num_ranks: int) -> int:
    """How many rank 0 must end with: the last, and the one that fills a draft's memory."""
    model = flow.model
    first = max(model.draft.taps) if model.draft else flow.num_layers - 1
    if num_ranks > first + 1:
        raise InputError(
            f"The layers of {model.files.path} can be shared by at most {first + 1} ranks, and "
            f"there are {num_ranks}. Start fewer."
        )
    return flow.num_layers - first


def _stages(flow: Dataflow, counts: Sequence[int], last_layers: int) -> Stages:
    return choose_stages(counts, flow.tails.count(None), last_layers)


def _smallest(config: EngineConfig, model: Model) -> EngineConfig:
    context_length, contexts, wave = _SMALL_SIZES
    return replace(
        config,
        context_length=config.context_length or min(context_length, model.max_context),
        contexts=config.contexts or contexts,
        wave=config.wave or wave,
    )


def _expert_bytes(model: Model, layers: Sequence[int]) -> int:
    return sum(model.experts.slot_bytes(layer) * model.experts.counts[layer] for layer in layers)


def _room(shard: Shard, plan: Plan, cache_slots: int | None) -> int:
    """The bytes that a rank can give to the weights and experts of layers."""
    flow = shard.flow
    experts = shard.whole.experts
    expert_bytes = _expert_bytes(shard.whole, [0])
    weight_bytes = flow.weight_bytes([0])
    room = plan.budget_bytes - plan.total_bytes + plan.parts["slots"]
    room += weight_bytes * len(shard.layers)
    room -= _expert_bytes(shard.model, range(flow.num_layers, len(experts.layers)))  # the draft's
    if cache_slots:
        room = min(room, (expert_bytes + weight_bytes) * cache_slots // experts.counts[0])
    return min(max(room, 1), MAX_ID)


def _fits(shard: Shard, plan: Plan) -> bool:
    return plan.slots >= shard.model.experts.count


def describe_layers(shard: Shard) -> str:
    """As "0-9 and 30-39"."""
    ranges = [shard.stages[stage] for stage in shard.own_stages if shard.stages[stage]]
    return " and ".join(f"{r[0]}-{r[-1]}" if len(r) > 1 else str(r[0]) for r in ranges)

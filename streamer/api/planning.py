"""Plans an engine's memory without loading it, for this machine or for others."""

from __future__ import annotations

import math
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial

from dsv41_stream.common.sizes import parse_size
from dsv41_stream.common.types import FilePath
from dsv41_stream.config import EngineConfig
from dsv41_stream.distributed.messages import printable
from dsv41_stream.distributed.peers import Peers
from dsv41_stream.distributed.planning import (
    Share,
    agree_on_options,
    plan_all_shares,
    plan_own_share,
)
from dsv41_stream.distributed.shard import Shard
from dsv41_stream.distributed.world import world_of
from dsv41_stream.errors import InputError
from dsv41_stream.executor.auto_draft import with_auto_draft
from dsv41_stream.executor.loading import open_configured
from dsv41_stream.memory import host
from dsv41_stream.memory.plan import Plan
from dsv41_stream.runtime.backends import choose_backend
from dsv41_stream.runtime.backends.base import Announce, BackendSpec
from dsv41_stream.runtime.backends.gpu.spec import strix_halo_spec
from dsv41_stream.runtime.models.base import Model
from dsv41_stream.runtime.weights.mirror_check import unfit_mirrors


@dataclass(frozen=True)
class TokenCost:
    """What one decoded token reads and multiplies in a rank's layers. A draft is not counted."""

    layers: int
    dense_bytes: float
    dense_weights: float
    expert_bytes: float
    expert_weights: float
    share_of_experts: float  # of a layer's, that one token uses


@dataclass(frozen=True)
class RankPlan:
    """One machine's plan. The last three fields are set only when there are several ranks."""

    plan: Plan
    num_experts: int  # in its layers
    token_cost: TokenCost
    layers: tuple[int, ...] = ()
    layer_ranges: str = ""  # such as "0-10 and 31-39"
    bytes_sent_per_token: int = 0

    @property
    def limits(self) -> tuple[host.Limit, ...]:
        """Every ceiling on the plan's total. The first is the lowest, and set the budget."""
        return self.plan._limits


def plan_memory(
    path: FilePath,
    config: EngineConfig,
    *,
    host_memory: str | int | None = None,
    ranks: int | None = None,
    announce: Announce = lambda text: None,
) -> list[RankPlan]:
    """Validate a model's header, and return the plan of each rank. Nothing is allocated.

    `host_memory` plans for another machine of that size, and `ranks` for that many machines.
    Without `ranks`, a distributed `config` asks the real ones: all must call this, and only rank 0
    gets the plans. `announce` is given notices.
    """
    world = None if ranks else world_of(config)
    spec, machine = _describe_machine(config, host_memory, announce)
    reopen = partial(open_configured, path, allow_truncated=True)
    num_ranks = world.size if world else ranks or 1
    plan_ranks = partial(plan_all_shares, num_ranks, config=config, spec=spec, host=machine)
    with ExitStack() as stack:
        model = stack.enter_context(closing(reopen(config)))
        mirror_notes = unfit_mirrors(model.files.files, config.mirrors)
        peers = stack.enter_context(Peers(world, announce))
        model = stack.enter_context(with_auto_draft(model, config, reopen, plan_ranks, peers))
        if world:
            config = agree_on_options(peers, model, config)
            own = _rank_plan(plan_own_share(peers, model, config, spec, machine))
            plans = peers.gather(own, RankPlan)
            peers.leave_together()
        else:
            plans = list(map(_rank_plan, plan_ranks(model)))
    if world and world.rank:
        for note in mirror_notes:  # they are about this machine's drives
            announce(printable(note))
        return []
    first = plans[0].plan
    notes = (*first.notes, *map(printable, mirror_notes))
    return [replace(plans[0], plan=replace(first, notes=notes)), *plans[1:]]


def _describe_machine(
    config: EngineConfig, host_memory: str | int | None, announce: Announce
) -> tuple[BackendSpec, host.Host]:
    try:
        spec = choose_backend(config.backend, config.thread_count)
    except InputError:
        if host_memory is None or config.backend != "triton":
            raise
        spec = strix_halo_spec()
        announce("No GPU can be used here, so this plan is for a Strix Halo with stock settings.")
    if host_memory is None:
        return spec, host.probe(gpu=spec.name == "triton")
    size = parse_size(host_memory, host.probe(gpu=False).total)
    return spec, host.of_size(size, gpu=spec.shares_memory)


def _rank_plan(share: Share) -> RankPlan:
    model = share.model
    plan = replace(share.plan, notes=tuple(map(printable, share.plan.notes)))
    cost = _token_cost(model)
    if not isinstance(model, Shard):
        return RankPlan(plan, model.experts.count, cost)
    sent = model.bytes_sent_per_token(plan._sizes)
    layers = tuple(model.own_layers)
    return RankPlan(plan, model.experts.count, cost, layers, model.describe_layers(), sent)


def _token_cost(model: Model) -> TokenCost:
    weights_in = {each.extent: math.prod(each.shape) for each in model.files.tensors.values()}
    loaded = [(extent, extent.size) for extent, _ in model.weights.dense]
    loaded += [(matrix.source, matrix.size) for matrix in model.weights.converted]
    dense = [(size, weights_in[extent]) for extent, size in loaded if extent in weights_in]
    experts = model.experts
    layers = [
        tensors
        for tensors, count in zip(experts.layers, experts.counts, strict=True)
        if count and tensors[0] in weights_in
    ]
    share = experts.per_token / experts.per_layer
    return TokenCost(
        layers=len(layers),
        dense_bytes=sum(size for size, _ in dense),
        dense_weights=sum(weights for _, weights in dense),
        expert_bytes=share * sum(tensor.size for tensors in layers for tensor in tensors),
        expert_weights=share * sum(weights_in[tensor] for tensors in layers for tensor in tensors),
        share_of_experts=share,
    )

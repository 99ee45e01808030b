"""The memory plan: what goes where, decided from the header before anything is allocated."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from dsv41_stream.common.sizes import format_size, parse_size
from dsv41_stream.config import EngineConfig
from dsv41_stream.errors import BudgetError, InputError
from dsv41_stream.expert_store.arena import SlotLayout
from dsv41_stream.runtime.backends.base import BackendSpec
from dsv41_stream.runtime.models.base import Model, Sizes

from .host import FREE_THE_GPU, GPU_LIMITS, GPU_MEMORY, Host, Limit
from .parts import MIB
from .tiers import PAGE_TABLE_RATIO, Ladder

DEFAULT_SHARE = 0.75  # of the host, where no budget is given
REQUEST = "requested budget"
DEFAULT = "default budget"


@dataclass(frozen=True)
class Plan:
    """The sizes that an engine runs with, and the bytes of each part of its memory."""

    budget_bytes: int
    parts: dict[str, int]
    slots: int  # how many experts stay in memory
    context_length: int
    contexts: int
    kv: str
    dense: str
    tail: str
    draft: str  # the draft model's path, "copy" or "off"
    wave: int  # the prefill batch size, in tokens
    backend: str
    revision: str | None  # "1017" or "september"; None for a model that is not V4.1
    device: str  # "CPU", or the name of the GPU
    slot_memory: str  # "host" or "device"
    notes: tuple[str, ...]  # what the user should hear, such as a budget cut to fit the host
    _limits: tuple[Limit, ...] = field(repr=False)  # the lowest first
    _layout: SlotLayout = field(repr=False)
    _sizes: Sizes = field(repr=False)

    @property
    def total_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def most_budget_bytes(self) -> int:
        """The largest budget that the host has room for."""
        return min(limit.bytes for limit in self._limits if limit.name not in (REQUEST, DEFAULT))


def make_plan(model: Model, config: EngineConfig, spec: BackendSpec, host: Host) -> Plan:
    """Return the best plan within the budget and the host. Raises BudgetError if none fits."""
    _check_options(model, config)
    ladder = Ladder(model, config, spec)
    limits = _limits(ladder, config, spec, host)
    budget = limits[0].bytes
    least = ladder.tiers[0].least_budget
    if budget < least and spec.graphs_give_way and spec.graph_bytes:
        layers = sum(map(bool, model.experts.counts))
        fewer = max(spec.graph_bytes - math.ceil((least - budget) / layers), 0)
        return make_plan(model, config, spec._replace(graph_bytes=fewer), host)
    if budget < least:
        raise _refusal(model, least, limits)

    tier, layout = ladder.choose(budget)
    if model.draft and layout.slots < model.experts.count:
        layout = layout.with_draft(len(model.draft.experts.layers))
    sizes = ladder.parts.sizes(tier.shape)
    parts = ladder.parts.of(tier.shape)
    parts["slots"] = layout.bytes
    parts["page tables"] = parts.total() // PAGE_TABLE_RATIO

    notes = [*model.notices, *spec.notes]
    if config.slot_memory == "device" and spec.name != "triton":
        notes.append(f"The slots are in host memory: the {spec.name} backend has no other.")
    wanted_more = config.mem_budget is not None or layout.slots < model.experts.count
    if wanted_more and limits[0].name not in (REQUEST, DEFAULT):
        notes.append(_fitted_note(limits))
    return Plan(
        budget_bytes=budget,
        parts=dict(parts),
        slots=layout.slots,
        context_length=sizes.context_length,
        contexts=tier.shape.contexts,
        kv=config.kv,
        dense=config.dense,
        tail=config.tail,
        draft=_draft(model, config),
        wave=sizes.wave,
        backend=spec.name,
        revision=model.revision,
        device=spec.device,
        slot_memory=_slot_memory(config, spec),
        notes=tuple(notes),
        _limits=tuple(limits),
        _layout=layout,
        _sizes=sizes,
    )


def _check_options(model: Model, config: EngineConfig) -> None:
    if config.context_length and config.context_length > model.max_context:
        raise InputError(
            f"This model has at most {model.max_context:,} positions. Lower the context length."
        )
    if config.cache_slots and config.cache_slots < model.experts.per_token:
        raise InputError(
            f"Each token uses {model.experts.per_token} experts of a layer. Give at least that "
            "many cache slots."
        )


def _draft(model: Model, config: EngineConfig) -> str:
    if model.draft:
        return str(model.draft.files.path)
    return "off" if config.draft == "off" else "copy"


def _slot_memory(config: EngineConfig, spec: BackendSpec) -> str:
    if spec.device_bytes is None:
        return "device" if spec.shares_memory and config.slot_memory == "device" else "host"
    if config.slot_memory == "host":
        raise InputError(
            f"{spec.device} does not share the host's memory, so it cannot keep the slots there. "
            "Leave slot_memory at auto."
        )
    return "device"


def _limits(ladder: Ladder, config: EngineConfig, spec: BackendSpec, host: Host) -> list[Limit]:
    """Return every ceiling on the plan's total, the lowest first. `mem_budget` wins a tie."""
    limits = list(host.limits)
    if spec.device_bytes is not None:
        limits = _limits_of_discrete_gpu(ladder, spec.device_bytes, host)
    elif spec.shares_memory and _slot_memory(config, spec) == "host":
        # Slots in pinned host memory do not count against the GPU's limit. The other parts do.
        others = max(tier.fixed_bytes for tier in ladder.tiers)
        limits = [each for each in limits if each.name not in GPU_LIMITS or each.bytes < others]

    if config.mem_budget is not None:
        budget = parse_size(config.mem_budget, host.total)
        limits.insert(0, Limit(REQUEST, budget, "Raise --mem-budget."))
    elif spec.device_bytes is None:
        budget = max(int(host.total * DEFAULT_SHARE), ladder.tiers[0].least_budget)
        limits.insert(0, Limit(DEFAULT, budget, "Set --mem-budget."))
    return sorted(limits, key=lambda limit: limit.bytes)


def _limits_of_discrete_gpu(ladder: Ladder, device_bytes: int, host: Host) -> list[Limit]:
    """Such a GPU holds most of the plan, so the host's limits apply only to the rest."""
    on_host = [ladder.parts.beside_device(tier.shape) for tier in ladder.tiers]
    limits = [Limit(GPU_MEMORY, device_bytes + min(on_host), FREE_THE_GPU)]
    for limit in host.limits:
        if limit.name != GPU_MEMORY:
            holds_the_rest = limit.bytes >= max(on_host)
            extra = device_bytes if holds_the_rest else 0
            limits.append(replace(limit, bytes=limit.bytes + extra))
    return limits


def _fitted_note(limits: list[Limit]) -> str:
    binding = limits[0]
    size = format_size(binding.bytes)
    for limit in limits:
        if limit.name == REQUEST:
            size += f" in place of {format_size(limit.bytes)}"
    return f"Fitted to {size}, which is what the {binding.name} leaves. {binding.remedy}"


def _refusal(model: Model, least: int, limits: list[Limit]) -> BudgetError:
    for limit in limits:
        if limit.name == REQUEST and limit.bytes < least:
            return BudgetError(
                f"A budget of {format_size(limit.bytes)} is too small for {model.files.path}. "
                f"The least that would do is {format_size(least)}: "
                f"--mem-budget {math.ceil(least / MIB)}M"
            )
    binding = limits[0]
    return BudgetError(
        f"{model.files.path} needs at least {format_size(least)} with these options, and the "
        f"{binding.name} leaves {format_size(binding.bytes)}. {binding.remedy}"
    )

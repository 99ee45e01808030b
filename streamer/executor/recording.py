"""The header of a telemetry file: all that a replay needs to know of the model and the plan."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

from dsv41_stream.config import EngineConfig
from dsv41_stream.expert_store.memory import round_up
from dsv41_stream.memory.hardware import processor_name
from dsv41_stream.memory.parts import MIB
from dsv41_stream.memory.plan import Plan
from dsv41_stream.memory.tiers import PAGE_TABLE_RATIO, Ladder
from dsv41_stream.runtime.backends.base import BackendSpec
from dsv41_stream.runtime.models.base import Model


def header(model: Model, config: EngineConfig, spec: BackendSpec, plan: Plan) -> dict[str, Any]:
    files = model.experts
    expert_bytes = []
    for tensors, count in zip(files.layers, files.counts, strict=True):
        expert_bytes.append(sum(tensor.size for tensor in tensors) // max(count, 1))
    public = {key: value for key, value in vars(plan).items() if key[0] != "_" and key != "notes"}
    return {
        "model": {
            "name": model.files.path.name.encode(errors="replace").decode(),
            "architecture": model.architecture,
            "experts_per_token": files.per_token,
            "experts_per_layer": list(files.counts),
            "expert_bytes": expert_bytes,
            "slot_bytes": [files.slot_bytes(layer) for layer in range(len(files.layers))],
        },
        "plan": public | {"total_bytes": plan.total_bytes, "layout": asdict(plan._layout)},
        "host": {"processor": processor_name(), "most_budget_bytes": plan.most_budget_bytes},
        "policy": config.policy,
        "threads": config.thread_count,
        "io": config.io,
        "size_limit": config.telemetry_size,
        "budgets": _budget_steps(model, config, spec),
        "page_table_ratio": PAGE_TABLE_RATIO,
    }


def _budget_steps(model: Model, config: EngineConfig, spec: BackendSpec) -> list[list[int]]:
    """From each budget on: the bytes beside slots and page tables, and the most slots."""
    tiers = Ladder(model, replace(config, cache_slots=None), spec).tiers
    least = round_up(tiers[0].least_budget, MIB)  # as a refusal names it
    return [[max(tier.least_budget, least), tier.fixed_bytes, tier.most_slots] for tier in tiers]

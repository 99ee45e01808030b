"""The first record of a recording: all that a replay needs to know of the model and the plan."""

from __future__ import annotations

import copy
import functools
from dataclasses import asdict, replace
from typing import Any

from dsv41_stream.config import UNLIMITED, EngineConfig
from dsv41_stream.errors import BudgetError
from dsv41_stream.memory import host
from dsv41_stream.memory.plan import MIB, PAGE_TABLE_RATIO, Plan, make_plan
from dsv41_stream.runtime.backends.base import BackendSpec
from dsv41_stream.runtime.network import Model


def header(model: Model, options: EngineConfig, spec: BackendSpec, plan: Plan) -> dict[str, Any]:
    files, layers = model.experts, range(len(model.experts.layers))
    counts = list(files.counts)
    public = {key: value for key, value in vars(plan).items() if key[0] != "_" and key != "notes"}
    return {
        "model": {
            "name": model.files.path.name.encode(errors="replace").decode(),
            "architecture": model.architecture,
            "experts_per_token": files.per_token,
            "experts_per_layer": counts,
            "expert_bytes": [
                sum(t.size for t in files.layers[n]) // max(counts[n], 1) for n in layers
            ],
            "slot_bytes": [files.slot_bytes(layer) for layer in layers],
        },
        "plan": public | {"total_bytes": plan.total_bytes, "layout": asdict(plan._layout)},
        "policy": options.policy,
        "threads": options.thread_count,
        "io": options.io,
        "budgets": _budget_steps(model, options, spec),
        "page_table_ratio": PAGE_TABLE_RATIO,
    }


def _budget_steps(model: Model, options: EngineConfig, spec: BackendSpec) -> list[tuple[int, int]]:
    """From each budget on, the bytes beside slots and page tables. Contexts widen in steps."""
    model = copy.copy(model)
    model.networks = functools.cache(model.networks)  # type: ignore[method-assign]
    machine, spec = host.of_size(UNLIMITED), spec._replace(device_bytes=None)

    @functools.cache
    def plan_at(mebibytes: int) -> Plan | None:
        asked = replace(options, mem_budget=mebibytes * MIB, cache_slots=None)
        try:
            return make_plan(model, asked, spec, machine)
        except BudgetError:
            return None

    def shape(mebibytes: int) -> tuple[int, int, int] | None:
        plan = plan_at(mebibytes)
        return (plan.context_length, plan.contexts, plan.wave) if plan else None

    def changes(low: int, high: int) -> list[int]:
        if shape(low) == shape(high):
            return []
        middle = (low + high) // 2
        return [high] if middle == low else changes(low, middle) + changes(middle, high)

    enough = 64
    while enough < 1 << 30 and not ((top := plan_at(enough)) and top.slots == model.experts.count):
        enough *= 2
    plans = [plan for plan in map(plan_at, changes(1, enough)) if plan]
    return [
        (p.budget_bytes, p.total_bytes - p.parts["slots"] - p.parts["page tables"]) for p in plans
    ]

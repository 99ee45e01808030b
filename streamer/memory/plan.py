"""The memory plan: what goes where, decided from the header before anything is allocated."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from dsv41_stream.config import EngineConfig
from dsv41_stream.errors import BudgetError, InputError
from dsv41_stream.expert_store.arena import SlotLayout
from dsv41_stream.expert_store.readers import PAGE_CACHE_BYTES
from dsv41_stream.expert_store.rows import BATCH_BYTES, TAG_BYTES
from dsv41_stream.kv_cache.checkpoints import MAX_CHECKPOINTS, checkpoint_bytes
from dsv41_stream.runtime.backends.base import BackendSpec
from dsv41_stream.runtime.batch import CHECKPOINT_SPACING
from dsv41_stream.runtime.network import Model, Network, Sizes
from dsv41_stream.runtime.wave import SPARE_ROWS
from dsv41_stream.runtime.weight_store import row_capacity, streamed_tables

from .host import FREE_THE_GPU, GPU_LIMITS, GPU_MEMORY, Host, Limit
from .sizes import format_size, parse_size

MIB = 1 << 20
CONTEXTS = 4
LONGEST_DEFAULT_CONTEXT, SHORTEST_DEFAULT_CONTEXT = 131072, 2048
ORDINARY_CONTEXT = 8192
DEFAULT_SHARE = 0.75  # of the host, where no budget is given
REQUEST, DEFAULT = "requested budget", "default budget"
LARGEST_WAVE, SMALLEST_WAVE = 4096, 32
INTERPRETER_BYTES = 70 * MIB  # Python, the libraries and the server
TELEMETRY_BYTES = 4 * MIB
REQUEST_BYTES, REQUEST_BYTES_PER_TOKEN = 48 * MIB, 384  # the worst bodies that `serve` accepts
BYTES_PER_VOCABULARY_TOKEN = 740  # the tokenizer while it is built, logits and sampling
BYTES_PER_CONTEXT_TOKEN = 40  # a Python integer in a list
PAGE_TABLE_RATIO = 512  # Linux keeps 8 bytes for every 4 KiB, under huge pages too
ROW_ROOM = 16 * MIB  # for each table: rows are cheap to read again


@dataclass(frozen=True)
class Plan:
    budget_bytes: int
    parts: dict[str, int]
    slots: int
    context_length: int
    contexts: int
    kv: str
    wave: int
    backend: str
    revision: str | None  # "1017" or "september"; None for a model that is not V4.1
    device: str  # "CPU", or the name of the GPU
    slot_memory: str  # "host" or "device"
    notes: tuple[str, ...]  # what the user should hear, such as a budget cut to fit the host
    _limits: tuple[Limit, ...] = field(repr=False)  # the first one binds
    _layout: SlotLayout = field(repr=False)
    _sizes: Sizes = field(repr=False)

    @property
    def total_bytes(self) -> int:
        return sum(self.parts.values())


def _fixed_parts(network: Network, contexts: int, spec: BackendSpec) -> Counter[str]:
    """Everything but the slots."""
    model, sizes = network.model, network.sizes
    parts = Counter({"dense weights": model.weights.dense_bytes, "slots": 0})
    for table in streamed_tables(model):
        parts["rows"] += row_capacity(table, ROW_ROOM) * (table.row_bytes + TAG_BYTES) + BATCH_BYTES
    parts["rows"] += sum(sizes.wave * e.columns * (e.table.row_bytes + 64) for e in model.engrams)
    parts.update({name: size * contexts for name, size in network.state.parts.items()})
    parts["checkpoints"] = contexts * (MAX_CHECKPOINTS + 1) * checkpoint_bytes(network)
    parts.update(network.work.parts)
    parts.update(network.host_parts)
    parts["positions"] += contexts * sizes.context_length * BYTES_PER_CONTEXT_TOKEN
    parts["page cache"] = PAGE_CACHE_BYTES
    parts["process"] = INTERPRETER_BYTES + model.vocab_size * BYTES_PER_VOCABULARY_TOKEN
    parts.update(spec.overhead)
    return parts


def _halvings(value: int, least: int) -> Iterator[int]:
    while value > least:
        yield value
        value = 1 << (value - 1).bit_length() - 1
    yield value


class _Planner:
    def __init__(self, model: Model, options: EngineConfig, spec: BackendSpec) -> None:
        self.model, self.options, self.spec = model, options, spec
        files = model.experts
        self.slot_sizes = [files.slot_bytes(layer) for layer in range(len(files.layers))]
        self.geometry = self.slot_sizes, files.counts, files.per_token
        self.fewest = SlotLayout.of(*self.geometry, options.cache_slots or files.per_token)
        longest = min(model.max_context, LONGEST_DEFAULT_CONTEXT)
        self.lengths = list(_halvings(longest, SHORTEST_DEFAULT_CONTEXT))
        if options.context_length:
            self.lengths = [options.context_length]
        self.counts = [options.contexts] if options.contexts else list(range(CONTEXTS, 0, -1))
        self.waves = (
            [options.wave] if options.wave else list(_halvings(LARGEST_WAVE, SMALLEST_WAVE))
        )

    def parts(self, length: int, contexts: int, wave: int) -> Counter[str]:
        parts = _fixed_parts(self.network(length, wave), contexts, self.spec)
        parts["process"] += TELEMETRY_BYTES if self.options.telemetry else 0
        if self.options.serving:
            parts["requests"] = max(REQUEST_BYTES, REQUEST_BYTES_PER_TOKEN * length)
        return parts

    def network(self, length: int, wave: int) -> Network:
        """Its `work` includes the decode workspace."""
        return self.model.networks(self.sizes(length, wave)).prefill

    def sizes(self, length: int, wave: int) -> Sizes:
        return Sizes(
            self.options.kv, length, max(min(wave, length, CHECKPOINT_SPACING), SPARE_ROWS)
        )

    @property
    def smallest(self) -> tuple[int, int, int]:
        return self.lengths[-1], self.counts[-1], self.waves[-1]

    def least(self) -> int:
        total = self.parts(*self.smallest).total() + self.fewest.bytes
        return total - (-total // PAGE_TABLE_RATIO)

    def beside_device(self, length: int, contexts: int, wave: int) -> int:
        """What stays in the host's memory when a discrete GPU holds the rest."""
        network = self.network(length, wave)
        held = self.model.weights.dense_bytes + network.work.size + contexts * network.state.size
        return self.parts(length, contexts, wave).total() - held

    def choose(self, spare: int) -> tuple[int, int, int]:
        """Waves and contexts each take an eighth of `spare`, or half of what slots cannot use."""
        wanted = SlotLayout.of(*self.geometry, self.options.cache_slots or self.model.experts.count)
        allowance = max(spare // 8, (spare - wanted.bytes + self.fewest.bytes) // 2)
        length, count, wave = self.smallest
        base = self.parts(length, count, wave).total()
        wave = next(
            w for w in self.waves if self.parts(length, count, w).total() - base <= allowance
        )
        base = self.parts(length, count, wave).total()
        # Room for one ordinary conversation comes before more slots, or room for several.
        choices = [(n, self.counts[0]) for n in self.lengths if n >= ORDINARY_CONTEXT]
        choices += [(n, c) for n in self.lengths if n <= ORDINARY_CONTEXT for c in self.counts]
        choices += [(length, c) for c in self.counts]
        return next(
            (n, c, wave)
            for n, c in choices
            if self.parts(n, c, wave).total() - base
            <= (max(allowance, spare // 3) if c == count and n <= ORDINARY_CONTEXT else allowance)
        )


def _slot_memory(options: EngineConfig, spec: BackendSpec) -> str:
    if spec.device_bytes is None:
        return "device" if spec.shares_memory and options.slot_memory == "device" else "host"
    if options.slot_memory == "host":
        raise InputError(
            f"{spec.device} does not share the host's memory, so it cannot keep the slots there. "
            "Leave slot_memory at auto."
        )
    return "device"


def _limits(planner: _Planner, host: Host) -> list[Limit]:
    """Every ceiling on the plan's total, the lowest first. The request wins a tie."""
    budget, free = planner.options.mem_budget, planner.spec.device_bytes
    limits = list(host.limits)
    if free is not None:  # a discrete GPU holds most of the plan, and the host only the rest
        limits = [limit for limit in limits if limit.name != GPU_MEMORY]
        room = free + planner.beside_device(*planner.smallest)
        spill = planner.beside_device(planner.lengths[0], planner.counts[0], planner.waves[0])
        limits = [
            Limit(GPU_MEMORY, room, FREE_THE_GPU),
            *(replace(x, bytes=x.bytes + free) if x.bytes >= spill else x for x in limits),
        ]
    elif planner.spec.shares_memory and _slot_memory(planner.options, planner.spec) == "host":
        # Registered memory is not the GPU's, whose limit need only hold the other parts.
        others = planner.parts(planner.lengths[0], planner.counts[0], planner.waves[0]).total()
        limits = [x for x in limits if x.name not in GPU_LIMITS or x.bytes < others]
    if budget is not None:
        limits.insert(0, Limit(REQUEST, parse_size(budget, host.total), "Raise --mem-budget."))
    elif free is None:
        default = max(int(host.total * DEFAULT_SHARE), planner.least())
        limits.insert(0, Limit(DEFAULT, default, "Set --mem-budget."))
    return sorted(limits, key=lambda limit: limit.bytes)


def _refusal(model: Model, least: int, limits: list[Limit]) -> BudgetError:
    limit = next((x for x in limits if x.name == REQUEST and x.bytes < least), limits[0])
    if limit.name == REQUEST:
        return BudgetError(
            f"A budget of {format_size(limit.bytes)} is too small for {model.files.path}. The "
            f"least that would do is {format_size(least)}: --mem-budget {-(-least // MIB)}M"
        )
    return BudgetError(
        f"{model.files.path} needs at least {format_size(least)} with these options, and the "
        f"{limit.name} leaves {format_size(limit.bytes)}. {limit.remedy}"
    )


def make_plan(model: Model, options: EngineConfig, spec: BackendSpec, host: Host) -> Plan:
    if (options.context_length or 0) > model.max_context:
        raise InputError(
            f"This model has at most {model.max_context:,} positions. Lower the context length."
        )
    if (options.cache_slots or model.experts.per_token) < model.experts.per_token:
        raise InputError(
            f"Each token uses {model.experts.per_token} experts of a layer. Give at least that "
            "many cache slots."
        )
    planner = _Planner(model, options, spec)
    limits = _limits(planner, host)
    binding = limits[0]
    if binding.bytes < (least := planner.least()):
        raise _refusal(model, least, limits)
    spare = (binding.bytes - least) * PAGE_TABLE_RATIO // (PAGE_TABLE_RATIO + 1)
    length, contexts, wave = planner.choose(spare)
    parts, layout = planner.parts(length, contexts, wave), planner.fewest
    if not options.cache_slots:
        spare -= parts.total() - planner.parts(*planner.smallest).total()
        layout = SlotLayout.within(*planner.geometry, layout.bytes + spare)
    parts["slots"] = layout.bytes
    parts["page tables"] = parts.total() // PAGE_TABLE_RATIO
    notes = (*model.notices, *spec.notes)
    if options.slot_memory == "device" and spec.name != "triton":
        notes += (f"The slots are in host memory: the {spec.name} backend has no other.",)
    if binding.name not in (REQUEST, DEFAULT) and (
        options.mem_budget is not None or layout.slots < model.experts.count
    ):
        asked = "".join(f" in place of {format_size(x.bytes)}" for x in limits if x.name == REQUEST)
        notes += (
            f"Fitted to {format_size(binding.bytes)}{asked}, which is what the {binding.name} "
            f"leaves. {binding.remedy}",
        )
    return Plan(
        budget_bytes=binding.bytes,
        parts=dict(parts),
        slots=layout.slots,
        context_length=length,
        contexts=contexts,
        kv=options.kv,
        wave=planner.sizes(length, wave).wave,
        backend=spec.name,
        revision=model.revision,
        device=spec.device,
        slot_memory=_slot_memory(options, spec),
        notes=notes,
        _limits=tuple(limits),
        _layout=layout,
        _sizes=planner.sizes(length, wave),
    )

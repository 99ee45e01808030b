"""The memory plan: what goes where, decided from the header before anything is allocated."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from dsv41_stream.expert_store.arena import SlotLayout
from dsv41_stream.expert_store.errors import BudgetError, InputError
from dsv41_stream.expert_store.memory import round_up
from dsv41_stream.expert_store.readers import PAGE_CACHE_BYTES
from dsv41_stream.expert_store.rows import BATCH_BYTES, TAG_BYTES
from dsv41_stream.runtime.backends.base import Offer
from dsv41_stream.runtime.network import SPARE_ROWS, Model, Network, Sizes
from dsv41_stream.runtime.store import row_capacity, streamed_tables

from .host import Host
from .options import Options
from .sizes import format_size, parse_size
from .state import MAX_CHECKPOINTS, checkpoint_bytes

MIB = 1 << 20
CONTEXTS = 4
LONGEST_DEFAULT_CONTEXT, SHORTEST_DEFAULT_CONTEXT = 131072, 2048
LARGEST_WAVE, SMALLEST_WAVE = 4096, 32
INTERPRETER_BYTES = 100 * MIB  # Python, the libraries and the server
BYTES_PER_VOCABULARY_TOKEN = 900  # the tokenizer while it is built, logits and sampling
BYTES_PER_CONTEXT_TOKEN = 40  # a Python integer in a list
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
    notes: tuple[str, ...]  # what the user should hear, such as a budget cut to fit the host
    _layout: SlotLayout = field(repr=False)

    @property
    def total_bytes(self) -> int:
        return sum(self.parts.values())


def _fixed_parts(network: Network, contexts: int, offer: Offer) -> Counter[str]:
    """Everything but the slots."""
    model, sizes = network.model, network.sizes
    parts = Counter({"dense weights": model.weights.dense_bytes, "slots": 0})
    for table in streamed_tables(model):
        parts["rows"] += row_capacity(table, ROW_ROOM) * (table.row_bytes + TAG_BYTES) + BATCH_BYTES
    parts["rows"] += sum(sizes.wave * e.columns * (e.table.row_bytes + 64) for e in model.engrams)
    parts.update({name: size * contexts for name, size in network.state.parts.items()})
    parts["checkpoints"] = contexts * (MAX_CHECKPOINTS + 1) * checkpoint_bytes(network)
    parts.update(network.work.parts)
    parts["positions"] += contexts * sizes.context_length * BYTES_PER_CONTEXT_TOKEN
    parts["page cache"] = PAGE_CACHE_BYTES
    parts["process"] = INTERPRETER_BYTES + model.vocab_size * BYTES_PER_VOCABULARY_TOKEN
    parts.update(offer.overhead)
    return parts


def _halvings(value: int, least: int) -> Iterator[int]:
    while value > least:
        yield value
        value = 1 << (value - 1).bit_length() - 1
    yield value


class _Planner:
    def __init__(self, model: Model, options: Options, offer: Offer) -> None:
        self.model, self.options, self.offer = model, options, offer
        files = model.experts
        self.slot_sizes = [files.slot_bytes(layer) for layer in range(len(files.layers))]
        self.geometry = self.slot_sizes, files.per_layer, files.per_token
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
        return _fixed_parts(self.model.network(self.sizes(length, wave)), contexts, self.offer)

    def sizes(self, length: int, wave: int) -> Sizes:
        return Sizes(self.options.kv, length, max(min(wave, length), SPARE_ROWS))

    def least(self) -> int:
        smallest = self.parts(self.lengths[-1], self.counts[-1], self.waves[-1])
        return smallest.total() + self.fewest.bytes

    def choose(self, ceiling: int) -> tuple[int, int, int]:
        """Contexts and waves each take an eighth of what is spare, or what the slots cannot use."""
        spare = ceiling - self.least()
        all_slots = SlotLayout.of(
            *self.geometry, self.options.cache_slots or self.model.experts.count
        )
        unused = max(spare - (all_slots.bytes - self.fewest.bytes), 0)
        allowance = max(spare // 8, unused // 2)
        length, count, wave = self.lengths[-1], self.counts[-1], self.waves[-1]
        base = self.parts(length, count, wave).total()
        wave = next(
            w for w in self.waves if self.parts(length, count, w).total() - base <= allowance
        )
        base = self.parts(length, count, wave).total()
        # Room for one ordinary conversation comes before room for several.
        choices = [(n, self.counts[0]) for n in self.lengths if n >= 8192]
        choices += [(n, c) for n in self.lengths if n <= 8192 or n == length for c in self.counts]
        return next((*c, wave) for c in choices if self.parts(*c, wave).total() - base <= allowance)


def make_plan(model: Model, options: Options, offer: Offer, host: Host) -> Plan:
    if (options.context_length or 0) > model.max_context:
        raise InputError(
            f"This model has at most {model.max_context:,} positions. Lower the context length."
        )
    if (options.cache_slots or model.experts.per_token) < model.experts.per_token:
        raise InputError(
            f"Each token uses {model.experts.per_token} experts of a layer. Give at least that "
            "many cache slots."
        )
    planner, limit, notes = _Planner(model, options, offer), host.binding, list(offer.notes)
    asked = None if options.mem_budget is None else parse_size(options.mem_budget, host.total)
    ceiling = limit.bytes if asked is None else min(asked, limit.bytes)
    if ceiling < (least := planner.least()):
        enough = f"{round_up(least, MIB) // MIB}M"
        if asked is not None and asked < least:
            raise BudgetError(
                f"A budget of {format_size(asked)} is too small for {model.files.path}. "
                f"The least that would do is {format_size(least)}: --mem-budget {enough}"
            )
        raise BudgetError(
            f"{model.files.path} needs at least {format_size(least)}, and {limit.name} leaves "
            f"{format_size(limit.bytes)}. {limit.remedy}"
        )
    if asked is not None and ceiling < asked:
        notes.append(
            f"Fitted to {format_size(ceiling)} in place of {format_size(asked)}, which is what "
            f"{limit.name} leaves. {limit.remedy}"
        )
    length, contexts, wave = planner.choose(ceiling)
    parts, layout = planner.parts(length, contexts, wave), planner.fewest
    if not options.cache_slots:
        layout = SlotLayout.within(*planner.geometry, ceiling - parts.total())
    parts["slots"] = layout.bytes
    wave = planner.sizes(length, wave).wave
    return Plan(
        ceiling,
        dict(parts),
        layout.slots,
        length,
        contexts,
        options.kv,
        wave,
        offer.name,
        tuple(notes),
        layout,
    )

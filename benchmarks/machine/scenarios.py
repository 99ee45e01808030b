"""Prompts and conversations on the modelled machine, and what each one took."""

from array import array
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from unittest import mock

import constants
import numpy as np
from clock import shaded
from drive import transfer_seconds

from dsv41_stream.core.request import FeedRequest, GenerateRequest
from dsv41_stream.core.sequence import SequenceState
from dsv41_stream.kv_cache.cache import REACH
from dsv41_stream.runtime.graph.batch import MAX_DECODE_ROWS
from dsv41_stream.sampling.params import SamplingParams
from dsv41_stream.sampling.sampler import Sampler
from dsv41_stream.speculative.proposer import Proposer

OPENING_TOKENS = 512  # of a conversation, before it decodes
UNTIMED_STEPS = 3  # which capture the graphs
LEARNING_STEPS = 24  # in which the draft's controller also learns what a further row costs
TURN_DEPTH = 65536
TURN_TOKENS_IN = 1000
TURN_TOKENS_OUT = 300
TIMELINE_COLUMNS = 90


@dataclass
class Estimate:
    name: str
    tokens: float = 0.0
    steps: int = 0
    began: float = 0.0
    seconds: float = 0.0
    bound_seconds: float = 0.0  # the device's time, or that of the reads which had to be made
    prefill_seconds: float = 0.0  # of an agent's turn
    gigabytes_read: float = 0.0
    launches: int = 0
    gil_releases: int = 0
    busy_seconds: dict[str, float] = field(default_factory=dict)
    kernel_seconds: Counter[str] = field(default_factory=Counter)
    timeline: dict[str, str] = field(default_factory=dict)


def _busy(machine, times):
    """For each part of the machine, its busy seconds between each two of these times."""
    drives = [drive.busy.seconds_between(times) for drive in machine.pool.drives]
    return {
        "drive": np.mean(drives, axis=0),
        "device": machine.device.busy.seconds_between(times),
        "host": machine.clock.busy.seconds_between(times),
    }


@contextmanager
def measured(machine, name):
    estimate = Estimate(name)
    files = machine.core.loaded.model.experts
    with machine.clock:
        resident = {
            (layer, expert)
            for layer, count in enumerate(files.counts)
            for expert in machine.cache.resident(layer, range(count))
        }
    machine.device.router.passes.clear()
    machine.device.spent.clear()
    machine.pool.row_seconds = 0.0
    bytes_before = machine.pool.count(0)
    began = estimate.began = machine.clock.read()
    releases_before = machine.clock.releases
    machine.device.launches = 0
    yield estimate
    ended = machine.clock.read()

    estimate.launches = machine.device.launches
    estimate.gil_releases = machine.clock.releases - releases_before
    estimate.seconds = ended - began
    estimate.gigabytes_read = (machine.pool.count(0) - bytes_before) / 1e9
    for (variant, limit), seconds in machine.device.spent.items():
        estimate.kernel_seconds[f"{variant.name} ({limit})" if variant else limit] += seconds
    for part, seconds in _busy(machine, np.linspace(began, ended, TIMELINE_COLUMNS + 1)).items():
        estimate.busy_seconds[part] = seconds.sum()
        estimate.timeline[part] = shaded(seconds * TIMELINE_COLUMNS / estimate.seconds)
    absent = machine.device.router.used() - resident
    needed = sum(files.slot_bytes(layer) for layer, _ in absent)
    reading = transfer_seconds(len(absent), needed) + machine.pool.row_seconds
    estimate.bound_seconds = max(
        reading / len(machine.pool.drives), estimate.busy_seconds["device"]
    )


def _run(core, requests, until):
    while not until():
        core.step()
        for request in requests:
            if request.error:
                raise request.error


def _random_tokens(machine, seed, length):
    ids = np.random.default_rng(seed).integers(3, machine.core.loaded.model.vocab_size, length)
    return array("i", ids.tolist())


def _feed(machine, sequence, length):
    """Appends that many random tokens."""
    tokens = _random_tokens(machine, (sequence.kv_id, len(sequence.tokens)), length)
    request = FeedRequest(sequence, tokens, 1, lambda logits: None, cancel=None, progress=None)
    machine.core.receive(request)
    _run(machine.core, [request], until=lambda: request.finished)


def _context(machine, depth=0):
    """A new context. Its last tokens are really fed, and the depth before them is only claimed."""
    sequence = SequenceState(machine.core.pool.reservations.kv_ids)
    claimed = depth - OPENING_TOKENS
    if claimed > 0:
        _feed(machine, sequence, 1)  # which gives it a KV cache
        sequence.tokens = _random_tokens(machine, sequence.kv_id, claimed)
        sequence.prompt_end = claimed
        kv_cache = machine.kv_cache(sequence.kv_id)
        kv_cache.length = claimed
        kv_cache.floor = max(claimed - REACH, 0)
    if depth:
        _feed(machine, sequence, min(depth, OPENING_TOKENS))
    return sequence


def _close(machine, sequence):
    sequence.closed = True
    machine.core.receive(sequence)


def _at_depth(name, depth):
    return f"{name} at a depth of {depth:,}" if depth > OPENING_TOKENS else name


def prompt(machine, length, depth=0):
    sequence = _context(machine, depth)
    with measured(machine, _at_depth(f"prompt of {length:,}", depth)) as estimate:
        _feed(machine, sequence, length)
    _close(machine, sequence)
    estimate.tokens = length
    return estimate


@cache
def right_chance():
    """Of each further draft token: the p for which 1 + p + ... + p^5 is the acceptance length."""
    roots = np.roots([1] * constants.DRAFTED + [1 - constants.ACCEPTANCE_LENGTH])
    return roots[np.isreal(roots)].real.max()


def expected_tokens(verified):
    """Of a step that verifies so many draft tokens."""
    return sum(right_chance() ** count for count in range(verified + 1))


class Agreeing(Sampler):
    """Takes each draft token with `right_chance`."""

    def __init__(self, seed):
        super().__init__(SamplingParams(temperature=1.0, seed=seed), [])
        self._chance = right_chance()
        self._agreeing = np.random.default_rng(seed)

    def sample(self, logits):
        token = super().sample(logits)
        return 0 if self._agreeing.random() < self._chance else token  # a draft of zeros says 0


def _generate(machine, sequence, drafting):
    """All logits are zero, so sampling gives random tokens, whose Engram rows are all misses."""
    Proposer.guess = lambda *_: []  # no copies from the context
    sampler = Sampler(SamplingParams(temperature=1.0, seed=sequence.kv_id), [])
    if drafting:
        sampler = Agreeing(sequence.kv_id)
    request = GenerateRequest(sequence, sampler, 1 << 20, frozenset(), None)
    request.num_read = 1 << 20  # its reader never falls behind
    machine.core.receive(request)
    return request


def _take_steps(machine, requests, number):
    turns = iter(range(number, -1, -1))
    _run(machine.core, requests, until=lambda: not next(turns))


def _compile_every_size(machine, requests):
    """An engine lowers each number of rows once in its life, which is no part of a rate."""
    kv_ids = [request.sequence.kv_id for request in requests]
    most = min(MAX_DECODE_ROWS - len(kv_ids), constants.DRAFTED * len(kv_ids))
    proposed = {}
    for drafted in range(most):
        proposed.setdefault(kv_ids[drafted % len(kv_ids)], []).append(0)
        with mock.patch.multiple(Proposer, propose=lambda *_: proposed, observe=mock.DEFAULT):
            _take_steps(machine, requests, 1)


def conversations(machine, count, steps, depth=OPENING_TOKENS, has_busy_thread=False):
    """With a draft model, the engine's controller chooses how many of its tokens to verify."""
    sequences = [_context(machine, depth) for _ in range(count)]
    requests = [_generate(machine, sequence, machine.has_draft) for sequence in sequences]
    _take_steps(machine, requests, UNTIMED_STEPS)
    if machine.has_draft:
        _compile_every_size(machine, requests)
        _take_steps(machine, requests, LEARNING_STEPS)
    machine.verified.clear()
    name = _at_depth(f"{count} conversation{'s' * (count > 1)}", depth)
    name += ", draft" * machine.has_draft + ", beside a busy thread" * has_busy_thread
    machine.clock.has_busy_thread = has_busy_thread
    with measured(machine, name) as estimate:
        _take_steps(machine, requests, steps)
    machine.clock.has_busy_thread = False
    estimate.steps = steps
    # A few steps' luck with the draft would be the largest error.
    estimate.tokens = sum(map(expected_tokens, machine.verified))
    for sequence in sequences:
        _close(machine, sequence)
    return estimate


def agent_turn(machine):
    """Prefills a tool's result at depth, then answers. The rate counts output tokens."""
    conversations(machine, 1, steps=1, depth=1)  # as in a server that has answered before
    sequence = _context(machine, TURN_DEPTH)
    name = _at_depth(f"a turn of {TURN_TOKENS_IN:,} in and {TURN_TOKENS_OUT} out", TURN_DEPTH)
    with measured(machine, name) as estimate:
        _feed(machine, sequence, TURN_TOKENS_IN)
        estimate.prefill_seconds = machine.clock.read() - estimate.began
        request = _generate(machine, sequence, machine.has_draft)
        _run(machine.core, [request], until=lambda: request.num_generated >= TURN_TOKENS_OUT)
    estimate.tokens = request.num_generated
    _close(machine, sequence)
    return estimate

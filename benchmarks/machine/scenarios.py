"""Prompts and conversations on the modelled machine, and what each one took."""

from array import array
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from clock import shaded
from drive import transfer_seconds

from dsv41_stream.core.request import FeedRequest, GenerateRequest
from dsv41_stream.core.sequence import SequenceState
from dsv41_stream.sampling.params import SamplingParams
from dsv41_stream.sampling.sampler import Sampler
from dsv41_stream.speculative.controller import DraftController
from dsv41_stream.speculative.proposer import Proposer

OPENING_TOKENS = 512  # of a conversation, before it decodes
UNTIMED_STEPS = 3  # which capture the graphs
ACCEPTANCE_LENGTH = 2.82  # tokens a step, reported for 5 drafted (vllm-project/vllm#56797)
DRAFTED = 5
TIMELINE_COLUMNS = 90


@dataclass
class Estimate:
    name: str
    tokens: float = 0.0
    steps: int = 0
    began: float = 0.0
    seconds: float = 0.0
    bound_seconds: float = 0.0  # the device's time, or that of the reads which had to be made
    gigabytes_read: float = 0.0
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
    began = machine.clock.read()
    yield estimate
    ended = machine.clock.read()

    estimate.began = began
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


def _feed(machine, length):
    """A new context, with that many random tokens."""
    core = machine.core
    sequence = SequenceState(core.kv_ids)
    ids = np.random.default_rng(sequence.kv_id).integers(3, core.loaded.model.vocab_size, length)
    tokens = array("i", ids.tolist())
    request = FeedRequest(sequence, tokens, 1, lambda logits: None, cancel=None, progress=None)
    core.receive(request)
    _run(core, [request], until=lambda: request.finished)
    return sequence


def _close(machine, sequence):
    sequence.closed = True
    machine.core.receive(sequence)


def prompt(machine, length):
    with measured(machine, f"prompt of {length:,}") as estimate:
        sequence = _feed(machine, length)
    _close(machine, sequence)
    estimate.tokens = length
    return estimate


class Agreeing(Sampler):
    """Takes a draft's tokens as often as gives the published acceptance length."""

    def __init__(self, seed):
        super().__init__(SamplingParams(temperature=1.0, seed=seed), [])
        roots = np.roots([1] * DRAFTED + [1 - ACCEPTANCE_LENGTH])  # of 1 + p + ... + p^5
        self._chance = roots[np.isreal(roots)].real.max()
        self._agreeing = np.random.default_rng(seed)

    def sample(self, logits):
        token = super().sample(logits)
        return 0 if self._agreeing.random() < self._chance else token  # a draft of zeros says 0


def conversations(machine, count, steps, drafting=False):
    """All logits are zero, so sampling gives random tokens, whose Engram rows are all misses."""
    core = machine.core
    DraftController.should_draft = lambda _: drafting
    DraftController.choose = lambda _, draft: len(draft)
    Proposer.guess = lambda *_: []  # no copies from the context
    sequences = [_feed(machine, OPENING_TOKENS) for _ in range(count)]
    requests = []
    for sequence in sequences:
        sampler = Sampler(SamplingParams(temperature=1.0, seed=sequence.kv_id), [])
        if drafting:
            sampler = Agreeing(sequence.kv_id)
        request = GenerateRequest(sequence, sampler, 1 << 20, frozenset(), None)
        request.num_read = 1 << 20  # its reader never falls behind
        core.receive(request)
        requests.append(request)

    def take_steps(number):
        turns = iter(range(number, -1, -1))
        _run(core, requests, until=lambda: not next(turns))

    take_steps(UNTIMED_STEPS)
    before = sum(request.num_generated for request in requests)
    name = f"{count} conversation{'s' * (count > 1)}{', draft' * drafting}"
    with measured(machine, name) as estimate:
        take_steps(steps)
    estimate.steps = steps
    estimate.tokens = sum(request.num_generated for request in requests) - before
    if drafting:  # a few steps' luck would be the largest error
        estimate.tokens = ACCEPTANCE_LENGTH * steps * count
    for sequence in sequences:
        _close(machine, sequence)
    return estimate

"""Two Strix Halos, which between them hold every expert.

One modelled machine with room for all experts runs each batch, and notes when it passes the cuts.
Those three time spans are then replayed on two ranks, with the link between them.
"""

from collections import defaultdict
from typing import NamedTuple

import constants
import scenarios

from dsv41_stream.distributed.dataflow import Dataflow
from dsv41_stream.distributed.partition import choose_stages
from dsv41_stream.distributed.planning import RESIDENT_WAVE

OPTIONS = {"host_bytes": 256 << 30, "mem_budget": "192G", "wave": RESIDENT_WAVE}
ROUTE = ("rank 0", "link out", "rank 1", "link back", "rank 0")
MESSAGES = 3  # of a batch, each way: begin, run and commit


class Trip(NamedTuple):
    """A batch's way through the ranks."""

    seconds: tuple[float, ...]  # at each place of ROUTE
    link_bytes: int


class Trips:
    """Notes each batch that the machine runs."""

    def __init__(self, machine):
        loaded = machine.core.loaded
        flow = Dataflow(loaded.model, loaded.plan.kv)
        half = flow.num_layers // 2
        self.stages = choose_stages([half, flow.num_layers - half], flow.tails.count(None), 1)
        self._cuts = [stage.start for stage in self.stages[1:]]
        network = loaded.networks.prefill
        self._row_bytes = [flow.boundary(at).row_bytes(network) for at in self._cuts]
        self._machine = machine
        self._layers = {}  # of the batch that is running: when each ended, and its rows
        self._ends = []  # of every batch
        self._trips = []
        self._record_route = loaded.recorder.route
        self._record_step = loaded.recorder.step
        loaded.recorder.route = self._layer_ended
        loaded.recorder.step = self._batch_ended

    def _now(self):
        return max(self._machine.clock.read(), self._machine.device.busy.end)

    def _layer_ended(self, step, rows, layer, *others):
        self._record_route(step, rows, layer, *others)
        self._layers[layer] = (self._now(), len(rows))

    def _batch_ended(self, step):
        self._record_step(step)
        began = self._ends[-1] if self._ends else 0.0
        self._ends.append(self._now())
        positions = sum(segment.tokens for segment in step.segments)
        passed = []
        sizes = []
        for cut, (per_row, per_position) in zip(self._cuts, self._row_bytes, strict=True):
            passed.append(max(time for layer, (time, _) in self._layers.items() if layer < cut))
            _, rows = self._layers.get(cut - 1, (0.0, 0))  # the tail skip may have dropped all
            sizes.append(rows * per_row + positions * per_position)
        out, back = map(_link_seconds, sizes)
        seconds = (passed[0] - began, out, passed[1] - passed[0], back, self._ends[-1] - passed[1])
        self._trips.append(Trip(seconds, sum(sizes)))
        self._layers = {}

    def since(self, time):
        return [trip for trip, end in zip(self._trips, self._ends, strict=True) if end > time]


def _link_seconds(size):
    return MESSAGES * constants.MESSAGE_SECONDS + size / constants.LINK_BYTES_PER_SECOND


def played(trips, at_once):
    """The seconds that they take, if `at_once` of them are under way at a time."""
    free = defaultdict(float)  # when each place next is
    waiting = list(trips[at_once:])
    under_way = [(0.0, 0, trip) for trip in trips[:at_once]]  # ready at, next place, trip
    while under_way:
        turn = min(under_way, key=lambda each: (max(each[0], free[ROUTE[each[1]]]), -each[1]))
        under_way.remove(turn)
        ready, place, trip = turn
        end = max(ready, free[ROUTE[place]]) + trip.seconds[place]
        free[ROUTE[place]] = end
        if place + 1 < len(ROUTE):
            under_way.append((end, place + 1, trip))
        elif waiting:
            under_way.append((end, 0, waiting.pop(0)))
    return max(free.values())


def _line(name, tokens, trips, at_once):
    rate = tokens / played(trips, at_once)
    crossing = sum(trip.link_bytes for trip in trips) / tokens / 1e3
    return f"{name}: an estimated {rate:,.1f} tokens/s; {crossing:.0f} KB a token cross the link"


def report(machine, conversation_counts, steps, prompt_lengths):
    trips = Trips(machine)
    yield f"Rank 1 has layers {trips.stages[1].start} to {trips.stages[1].stop - 1}."
    for count in conversation_counts:
        batches = min(count, 2)  # which take turns on the ranks
        alone = scenarios.conversations(machine, count // batches, steps)
        yield _line(f"{count} at once", alone.tokens, trips.since(alone.began), batches)
    for length in prompt_lengths:
        alone = scenarios.prompt(machine, length)
        yield _line(alone.name, length, trips.since(alone.began), 2)

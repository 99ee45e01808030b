"""A GPU that computes nothing and keeps time, and the routes that it pretends to choose."""

import ctypes
import itertools
from collections import Counter
from functools import partial

import constants
import numpy as np
import routing
from clock import Spans
from drive import TaskStep
from prices import Prices, argument, memory_at

from dsv41_stream.runtime.backends.gpu.device.driver import POLL_SECONDS, Gpu
from dsv41_stream.runtime.backends.gpu.device.pinning import Pin
from dsv41_stream.runtime.backends.gpu.profiling import cost_model
from dsv41_stream.runtime.graph.views import DType
from dsv41_stream.runtime.runner.model_runner import ModelRunner

RECALL = 0.71  # of a router that is run on the layer before its own, as other engines report it


class Router:
    """Gives each `route` launch its routes. A second pass over a wave mostly repeats the first."""

    def __init__(self):
        self.passes = {}  # by (the step's rows, layer): the last pass's routes, launch by launch
        self._rng = np.random.default_rng(1)
        self._guesses = {}
        self._next_address = None

    def route(self, owners, layer, address, out, experts, given=None):
        """`owners` has each row's conversation and position, or else only the first row's."""
        key = (owners, layer)
        if key not in self.passes or address != self._next_address:
            self._guesses = dict(enumerate(self.passes.get(key, ())))
            self.passes[key] = []
        drawn = self.passes[key]
        self._next_address = address + out.rows * out.stride

        done = sum(map(len, drawn))
        each = out.rows // len(owners)
        routes = np.concatenate(
            [
                routing.routes(self._rng, who, layer, position + done, each, experts, out.cols)
                for who, position in owners
            ]
        )
        guess = self._guesses.get(len(drawn), ())
        if len(guess) == len(routes):
            was_right = self._rng.random(len(routes)) < RECALL
            routes[was_right] = guess[was_right]
        routes = routes if given is None else given
        drawn.append(routes)
        target = memory_at(address, np.int32, out.rows * out.stride // 4).reshape(out.rows, -1)
        target[:, : out.cols] = routes
        return routes

    def used(self):
        """Every (layer, expert) that `passes` has."""
        return {
            (layer, expert)
            for (_, layer), drawn in self.passes.items()
            for expert in np.unique(np.concatenate(drawn)).tolist()
        }


def _varies(launch):
    """Whether it draws routes, or its price depends on the step's positions or experts."""
    reads_positions = "step" in launch.variant.kernel.arg_names
    return reads_positions or "bias" in launch.values or cost_model.is_routed(launch)


def _is_in(rows, buffer):
    return 0 <= rows.offset - buffer.offset < buffer.rows * buffer.stride


class ClockedGpu(Gpu):
    """Launches go through Triton's launcher, which costs the host its real time, and no further."""

    def __init__(self, clock, pool, target, **options):
        super().__init__(target, **options)
        self.busy = Spans()
        self.spent = Counter()  # seconds, by the binary and by what limits it
        self.launches = 0  # and copies
        self.router = Router()
        self._routes = np.zeros((0, 0), np.int32)  # of the layer that is running
        self._clock = clock
        self._pool = pool
        self._mapped = {}  # the device's memory: sizes, by address
        self._serials = {}  # likewise. A context's state is known by its allocation's number
        self._numbers = itertools.count(1000)  # beyond the conversations that warm the cache
        self._arena = range(0)
        self._tables = range(0)
        self._is_writing_ids = False

    def attach(self, backend, network):
        """Once the engine has opened."""
        self._backend = backend
        reserved = backend.binder.reserved
        work = backend._work.address
        self._tables = range(work + reserved.step.offset, work + reserved.scratch.offset)
        self._step = memory_at(self._tables.start, np.int64, 2 * reserved.step.rows).reshape(-1, 2)
        self._layers = {layer.router_bias: layer.number for layer in network.model.layers}
        self._guesses = network.predicted_ids
        self._keep_ids(backend)
        launch = super().launch
        self._prices = Prices(self.target, reserved, lambda one: launch([one]))

    def _keep_ids(self, backend):
        """The host's writes of hashed routes really happen, and tell which layer has a buffer."""
        write = backend.write
        write_inputs = ModelRunner.write_inputs

        def noting_buffers(runner, step, network):
            self._hashed_ids = network.hashed_ids.items()
            write_inputs(runner, step, network)

        def keeping_write(view, rows):
            self._is_writing_ids = view.dtype is DType.I32
            write(view, rows)
            self._is_writing_ids = False

        backend.write = keeping_write
        ModelRunner.write_inputs = noting_buffers

    # Memory is only address space: nothing but a few tables and the routes is ever written.

    def allocate(self, size):
        buffer = super().allocate(size)
        self._mapped[buffer.address] = size
        self._serials[buffer.address] = next(self._numbers)
        return buffer

    def pin(self, memory):
        return Pin()

    def register(self, memory, *, for_kernels=False):
        if for_kernels:
            self._arena = range(memory.ctypes.data, memory.ctypes.data + memory.size)
        return super().register(memory, for_kernels=for_kernels)

    def _is_on_device(self, address):
        allocated = any(0 <= address - start < size for start, size in self._mapped.items())
        return allocated or address in self._arena

    def copy(self, target, source, size):
        super().copy(target, source, 0)
        with self._clock:
            if self._is_writing_ids or target in self._tables or not self._is_on_device(target):
                ctypes.memmove(target, source, size)
            price = cost_model.price(cost_model.Work(size))._replace(limit="copying")
            bounces = target in self._arena or source in self._arena  # by way of the device
            for _ in range(1 + bounces):
                self._queue_work(None, price, cost_model.LAUNCH_SECONDS)

    def launch(self, launches):
        for launch in launches:
            with self._clock:
                price = self._execute(launch)  # first, so that compiling takes no modelled time
            super().launch([launch])
            with self._clock:
                self._queue_work(launch.variant, price, cost_model.LAUNCH_SECONDS)

    def capture(self, launches):
        graph = super().capture(launches)
        with self._clock:
            prices = [None if _varies(launch) else self._execute(launch) for launch in launches]

        def replay():
            graph()
            with self._clock:
                for launch, fixed_price in zip(launches, prices, strict=True):
                    price = fixed_price or self._execute(launch)
                    self._queue_work(launch.variant, price, cost_model.LAUNCH_IN_GRAPH_SECONDS)

        return replay

    def _queue_work(self, variant, price, overhead):
        self.busy.add(self._clock.now, overhead + price.seconds)
        self.spent[variant, price.limit] += price.seconds
        self.spent[None, "launching"] += overhead
        self.launches += 1

    def _execute(self, launch):
        """Returns its price."""
        if launch.variant not in self._kernels:
            super().launch([launch])
        if "bias" in launch.values:
            self._route(launch)
        experts = 0
        routes = 0
        if cost_model.is_routed(launch):
            is_leased = self._backend.leased[:, 0] >= 0
            experts = int(is_leased.sum())
            routes = int(is_leased[self._routes % len(is_leased)].sum())
        contexts = len(self._backend._states)
        conditions = cost_model.Conditions(int(self._step[0, 1]), contexts, experts)
        return self._prices.of(launch, conditions, routes)

    def _route(self, launch):
        out = launch.values["experts"]
        rows = [(self._serials[state], position) for state, position in self._step.tolist()]
        is_one_context = len(self._backend._states) == 1
        owners = tuple(rows[: 1 if is_one_context else out.rows])
        layer = self._layers.setdefault(launch.values["bias"], len(self._layers))  # or a draft's
        given = None
        if (ids := launch.values["given"]).rows:
            layer = next(n for n, buffer in self._hashed_ids if _is_in(ids, buffer))
            given = memory_at(argument(launch, "given"), np.int32, ids.rows * ids.cols)
            given = given.reshape(ids.rows, ids.cols).copy()
        address = argument(launch, "experts")
        experts = launch.values["logits"].cols
        routes = self.router.route(owners, layer, address, out, experts, given)
        if out != self._guesses.first(out.rows):
            self._routes = routes
        else:  # equal weights, so a guess ranks by the rows that made it
            count = out.rows * launch.values["weights"].stride // 4
            memory_at(argument(launch, "weights"), np.float32, count)[:] = 1

    def record_event(self):
        super().record_event()
        time = self.busy.end

        def wait():
            if self._pool.noted is None:
                self._wait_until(time, polls_for=0)
            else:  # on a reader thread
                self._pool.noted.append(TaskStep(not_before=time + constants.HOST_WAIT_SECONDS))

        return wait

    def record_polled_event(self):
        super().record_polled_event()
        return partial(self._wait_until, self.busy.end)

    def wait(self):
        self._wait_until(self.busy.end)

    def _wait_until(self, time, polls_for=POLL_SECONDS):
        """As `Gpu` does, it keeps the GIL while it polls, and then sleeps."""
        clock = self._clock
        with clock:
            end = max(time, clock.now) + constants.HOST_WAIT_SECONDS
            sleeps = end > clock.now + polls_for
            clock.poll_until(min(end, clock.now + polls_for))
            if sleeps:
                clock.sleep_until(end)

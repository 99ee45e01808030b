"""The real engine, opened on a sparse file of the published shape, with the stand-ins under it."""

import sys
from functools import partial

import constants
import gil
import routing
from clock import Clock
from device import ClockedGpu
from drive import Pool
from files import FILES
from prices import describing

from dsv41_stream.config import EngineConfig
from dsv41_stream.core.lifecycle import Callbacks, Lifecycle
from dsv41_stream.expert_store import readers
from dsv41_stream.expert_store.cache import PRELOAD
from dsv41_stream.expert_store.fetch import ExpertFetch
from dsv41_stream.expert_store.mirrors import Drive, MirrorFile, Mirrors
from dsv41_stream.expert_store.rows import RowCache
from dsv41_stream.memory import host
from dsv41_stream.runtime.backends.gpu import selfcheck
from dsv41_stream.runtime.backends.gpu.device import driver, footprint
from dsv41_stream.runtime.backends.gpu.device.graphs import LARGEST_GRAPH_BUDGET
from dsv41_stream.runtime.backends.gpu.lowering.arguments import Binder
from dsv41_stream.runtime.graph.batch import Phase
from dsv41_stream.runtime.runner import hashed_routes
from dsv41_stream.runtime.weights.store import WeightStore

WARMING_CONVERSATIONS = 8


def _nothing(*arguments):
    pass


def _skip_loading(store, *callbacks):
    for files in store._model.weights.sources:
        files.identity = "sparse"


class Machine:
    """The engine on the modelled machine. It patches modules, so a process can have one."""

    def __init__(self, folder, file, drives, draft, host_bytes=128 << 30, **options):
        self.clock = Clock(gil.counter())
        self.pool = Pool(self.clock, drives)
        self._drive_of = {}  # of each mirror's file
        self._stand_in(host_bytes)
        write_model, write_draft = FILES[file]
        self.has_draft = bool(draft and write_draft)
        path = write_model(folder)
        options["draft"] = write_draft(folder) if self.has_draft else None
        config = EngineConfig(backend="triton", **options)
        callbacks = Callbacks(progress=_nothing, on_record=None, announce=print)
        self.life = Lifecycle(path, config, callbacks, closing=lambda: False, wake=_nothing)
        self.core = self.life.core
        loaded = self.core.loaded
        self.cache = loaded.store.experts
        self.device = loaded.backend.device
        self.device.attach(loaded.backend, loaded.networks.decode)
        if drives > 1:
            loaded.reader.mirrors = self._mirrors(loaded.model.files.files)
        self.verified = []  # the draft tokens of each conversation in each decode step
        self._note_decode_steps(loaded.recorder)
        self._warm_the_cache()

    def kv_cache(self, kv_id):
        return self.core.executor._caches[kv_id]

    def _mirrors(self, files):
        """The same sparse files, opened again as the copies on the other drives."""
        speed = constants.DRIVE_BYTES_PER_SECOND
        others = []
        for number in range(1, len(self.pool.drives)):
            copies = {file: MirrorFile(file.path) for file in files}
            self._drive_of |= dict.fromkeys(copies.values(), number)
            others.append(Drive(f"drive {number}", copies, speed))
        return Mirrors(Drive("", {file: file for file in files}, speed), others, print)

    def _note_decode_steps(self, recorder):
        record = recorder.step

        def step(taken):
            if taken.phase == Phase.DECODE.value:
                self.verified += [segment.drafted for segment in taken.segments]
            record(taken)

        recorder.step = step

    def _stand_in(self, host_bytes):
        clock = self.clock
        pool = self.pool
        gather_into = RowCache.gather_into

        def gather_rows(cache, *arguments):
            pool.note_rows(partial(gather_into, cache, *arguments), cache.row_bytes)

        def read(reader, file, part, room):
            pool.note_read(part.room, self._drive_of.get(file, 0))

        host.probe = partial(host.of_size, host_bytes)
        host.check_still_free = _nothing
        selfcheck.check = lambda found, *_: found
        costly_graphs = footprint.ALLOWANCE._replace(graphs=LARGEST_GRAPH_BUDGET)  # as on ROCm 10
        footprint.Meter.footprint = lambda *_: costly_graphs
        WeightStore.load_dense = _skip_loading
        hashed_routes._read_table = routing.hashed_table
        readers.ReadPool = lambda on_timeout: pool
        readers.FileReader._read_carefully = read
        RowCache.gather_into = gather_rows
        driver.Gpu = partial(ClockedGpu, clock, pool)
        Binder.launch = describing(Binder.launch)
        for name, module in list(sys.modules.items()):
            if name.startswith("dsv41_stream") and hasattr(module, "perf_counter"):
                module.perf_counter = clock.read

    def _warm_the_cache(self):
        """As if other conversations had been decoded, and all that then fits had been loaded."""
        cache = self.cache
        fill = cache._fill
        cache._fill = lambda *_: ()
        shape = len(self.core.loaded.model.layers), cache.per_layer
        for token in routing.mixed_trace(range(WARMING_CONVERSATIONS), *shape).tolist():
            for layer, experts in enumerate(token):
                for _ in ExpertFetch(cache, layer, experts, [1] * len(experts), 1, True):
                    pass
        for layer, count in enumerate(self.core.loaded.model.experts.counts):
            cache.load(layer, range(count), PRELOAD)
        cache._fill = fill

"""Rows of several contexts in one batch, against the same rows run alone."""

from functools import partial

import numpy as np
import pytest
from scene import Scene, contents_of

from dsv41_stream.runtime.backends import _kernels, choose_backend, cpu
from dsv41_stream.runtime.backends.base import BoundSegment
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import NOTHING, DType, Space
from dsv41_stream.runtime.graph.wave import Tile

PATHS = [path for path in cpu.VECTOR_PATHS if _kernels.supports(path)]
ROWS = 16
WIDTH = 256
HEAD = 64
# The position and the rows of each context.
BATCHES = {
    "one row each": [(37 * i % 300, 1) for i in range(ROWS)],
    "with drafts": [(200, 3), (0, 1), (29, 8), (201, 1), (95, 3)],
}


class Layer:
    """One layer's worth of operations, with all six that need a row's context."""

    def __init__(self):
        s = self.scene = Scene()
        self.x = s.floats(ROWS, WIDTH)
        self.angles = s.angles(ROWS, 16)
        self.kv_weight = s.weight(DType.F16, 2 * HEAD, WIDTH)
        self.q_weight = s.weight(DType.Q8_0, WIDTH, WIDTH)
        self.sinks = s.vector(WIDTH // HEAD)
        self.head_weights = s.floats(ROWS, WIDTH // HEAD)
        self.experts = s.experts((DType.IQ2_XXS, DType.IQ2_XXS, DType.Q2_K), 6, WIDTH, 256)
        s.slots = {expert: expert for expert in range(6)}
        s.slot_count = 6
        self.slot_of = s.ints([list(range(6))])
        self.chosen = s.ints([np.sort(s.rng.permutation(6)[:2]) for _ in range(ROWS)])
        self.kv = s.floats(ROWS, 2 * HEAD)
        self.pooled = s.floats(ROWS, HEAD)
        self.q = s.floats(ROWS, WIDTH)
        self.scores = s.floats(5, 160)
        self.selected = s.ints(np.zeros((ROWS, 11)))
        self.candidates = s.ints(np.zeros((ROWS, 6)))
        self.narrowed = s.ints(np.zeros((ROWS, 11)))
        self.routed = s.floats(2 * ROWS, WIDTH)
        self.results = [self.pooled, self.selected, self.candidates, self.narrowed, self.q]
        self.results.append(self.routed)

    def add_caches(self, scene):
        self.window = scene.cache(DType.FP8, 48, HEAD)
        self.pending = scene.cache(DType.F32, 12, 2 * HEAD)
        self.compressed = scene.cache(DType.FP4_16, 160, HEAD, ratio=2)
        self.caches = [self.window, self.pending, self.compressed]

    def program(self, rows, first_at):
        """For `rows` of the buffers, of which the first is row `first_at` of the batch."""
        x, kv, pooled, q, angles = map(rows.of, (self.x, self.kv, self.pooled, self.q, self.angles))
        yield ops.Matmul(kv, x, self.kv_weight)
        yield ops.Matmul(q, x, self.q_weight)
        yield ops.WriteCache(self.window, kv.columns(0, HEAD), NOTHING, angles, first_at, HEAD, 0)
        yield ops.WriteCache(self.pending, kv, NOTHING, NOTHING, first_at, 2 * HEAD, 0)
        yield ops.CompressGroup(pooled, self.pending, first_at, 2)
        yield ops.WriteCache(self.compressed, pooled, NOTHING, angles, first_at, HEAD, 0)
        for part in rows.split(self.scores.rows):  # which begin and end inside segments
            at = first_at + part.at - rows.at
            scores, candidates = part.scratch(self.scores), part.of(self.candidates)
            inputs = scores, part.of(self.q), part.of(self.head_weights), self.compressed
            yield ops.IndexScores(*inputs, NOTHING, at, 4, 0.1)
            yield ops.TopGroups(part.of(self.selected), scores, NOTHING, at, 2, 4)
            yield ops.TopBlocks(candidates, scores, at, 2, 4)
            yield ops.IndexScores(*inputs, candidates, at, 4, 0.1)
            yield ops.TopGroups(part.of(self.narrowed), scores, candidates, at, 2, 4)
        inputs = self.window, self.window, angles, self.sinks
        yield ops.Attend(q, *inputs, NOTHING, NOTHING, first_at, HEAD, 33, False, 0.1)
        extra = self.compressed, rows.of(self.narrowed)
        yield ops.Attend(q, *inputs, *extra, first_at, HEAD, 33, True, 0.1)
        routed = self.routed.span(2 * rows.at, 2 * rows.size)
        yield ops.RoutedFfn(routed, q, rows.of(self.chosen), self.slot_of, *self.experts, 10)


def run(spec, batch, together):
    """All that the layer writes: its results, and each context's caches."""
    layer = Layer()
    pasts = [Scene(seed) for seed in range(len(batch))]
    for past in pasts:
        layer.add_caches(past)
    layer.scene.layouts[Space.STATE] = pasts[0].layouts[Space.STATE]
    with layer.scene.opened(spec) as backend:
        segments = [BoundSegment(backend.new_state(), *place) for place in batch]
        for segment, past in zip(segments, pasts, strict=True):
            backend.bind([segment])
            for view, raw in layer.scene.contents + past.contents:
                backend.write(view, raw)
        if together:
            backend.bind(segments)
            backend.compile(list(layer.program(Tile(0, ROWS), 0)), decoding=True)()
        else:
            singles = [(s.state, s.position + i) for s in segments for i in range(s.rows)]
            for row, (state, position) in enumerate(singles):
                backend.bind([BoundSegment(state, position)])
                backend.compile(list(layer.program(Tile(row, 1), 0)), decoding=True)()
        written = [contents_of(backend, view) for view in layer.results]
        for segment in segments:
            backend.bind([segment])
            written += [contents_of(backend, view) for view in layer.caches]
        return written


def on_cpu(path):
    return cpu.backend_spec(2)._replace(open=partial(cpu.CpuBackend, threads=2, path=path))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)
def test_sixteen_batched_rows_have_the_bits_of_the_rows_alone(batch, path):
    for got, want in zip(
        run(on_cpu(path), batch, True), run(on_cpu(path), batch, False), strict=True
    ):
        assert got.tobytes() == want.tobytes()


def test_the_reference_gives_batched_rows_their_own_contexts():
    spec, batch = choose_backend("reference", 1), BATCHES["with drafts"]
    for got, want in zip(run(spec, batch, True), run(spec, batch, False), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-5)  # torch's sums depend on the row count


def test_the_kernels_refuse_rows_that_no_segment_has():
    s = Scene()
    x, cache = s.floats(3, 32), s.cache(DType.F16, 8, 32)
    write = ops.WriteCache(cache, x, NOTHING, NOTHING, 0, 32, 0)
    with s.opened(on_cpu(PATHS[0])) as backend:
        backend.bind([BoundSegment(backend.new_state(), 0, rows) for rows in (1, 2)])
        backend.compile([write], decoding=True)()
        for op in (write._replace(at=1), write._replace(angles=x.first(2))):
            with pytest.raises(ValueError, match="WriteCache needs"):
                backend.compile([op], decoding=True)()

"""Rows of several contexts in one step, against the same rows run alone."""

from functools import partial

import kernel_cases as cases
import numpy as np
import pytest

from dsv41_stream.expert_store.arena import ExpertId
from dsv41_stream.runtime.backends.base import BoundSegment
from dsv41_stream.runtime.backends.gpu.lowering import lower
from dsv41_stream.runtime.backends.gpu.lowering.arguments import Binder, Reserved
from dsv41_stream.runtime.backends.gpu.targets import Target
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.batch import MAX_DECODE_ROWS
from dsv41_stream.runtime.graph.views import DType, Space, View

ROWS = MAX_DECODE_ROWS
# The position and the rows of each context.
WITH_DRAFTS = [(150, 3), (0, 1), (29, 8), (151, 1), (95, 3)]
ONE_ROW_EACH = [(37 * number % 170, 1) for number in range(ROWS)]
# Operations with an `at` of 1 have a row less.
TRIALS = {
    "gemv Q8_0": partial(cases.matmul, DType.Q8_0, True, rows=ROWS),
    "gemv Q2_K": partial(cases.matmul, DType.Q2_K, True, rows=ROWS),
    "gemv Q6_K": partial(cases.matmul, DType.Q6_K, True, rows=ROWS),
    "gemv F16": partial(cases.matmul, DType.F16, True, rows=ROWS),
    "gemv tall F16": partial(cases.tall_float_matmul, rows=ROWS),
    "gemv of two matrices": partial(cases.fused_matmuls, rows=ROWS),
    "gemv ffn": partial(cases.ffn, True, rows=ROWS),
    "gemv ffn routed": partial(cases.routed_ffn, True, rows=ROWS),
    "streams": partial(cases.streams, rows=ROWS),
    "route": partial(cases.route, rows=ROWS),
    "write_cache": partial(cases.packing, DType.FP8, rows=ROWS - 1),
    "compress_group": partial(cases.compressor, rows=ROWS - 1),
    "attention": partial(cases.attend, DType.FP8, DType.FP4_16, rows=ROWS - 1),
    "attention grouped": partial(cases.grouped_attend, rows=ROWS),
    "index_scores": partial(cases.index_scores, rows=ROWS - 1),
    "top_k": partial(cases.top, rows=ROWS),
}
QUICK = ("gemv of two matrices",)


def one_row(program, row):
    """The operations on that row of the batch, as a batch of its own."""
    for op in program:
        if isinstance(op, ops.PositionalOp):
            yield from filter(None, [ops.slice_rows(op, row, 1)])
            continue
        changes = {}
        for name, view in op._asdict().items():
            if isinstance(view, View) and view.space is Space.WORK and view.rows >= ROWS:
                per_row = view.rows // ROWS
                changes[name] = view.span(row * per_row, per_row)
        yield op._replace(**changes)


class Stage:
    """A trial on an open backend, with a context of other contents for each of 16 rows."""

    def __init__(self, trial, backend, expert_cache):
        self.trial = trial
        self.backend = backend
        self.states = [backend.new_state() for _ in range(ROWS)]
        self.lease = None
        if isinstance(trial.ops[0], ops.RoutedFfn):
            self.lease = expert_cache.lease(0, [ExpertId(expert) for expert in (0, 1, 3)])
            self.lease.wait()

    def segments(self, batch):
        return [BoundSegment(self.states[number], *place) for number, place in enumerate(batch)]

    def reset(self):
        for number, state in enumerate(self.states):
            self.backend.bind([BoundSegment(state)])
            for view, rows in self.trial.inputs:
                if view.space is Space.STATE:
                    self.backend.write(view, np.roll(rows, number, axis=0))
                elif number == 0:
                    self.backend.write(view, rows)

    def run(self, program, segments):
        self.backend.bind(segments)
        if self.lease:
            self.backend.run_experts(program, self.trial.ops[0].slot_of, self.lease)
        else:
            program()

    def contents(self):
        """Every byte of the workspace and of all the contexts."""
        pieces = []
        for number, state in enumerate(self.states):
            self.backend.bind([BoundSegment(state)])
            for view, _ in self.trial.inputs:
                if view.space is Space.STATE or number == 0:
                    pieces.append(self.backend.read(view).ravel())
        return np.concatenate(pieces)


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in TRIALS],
)
def test_sixteen_batched_rows_have_the_bits_of_the_rows_alone(found, name):
    trial = TRIALS[name]()
    with trial.opened(found.backend) as (backend, expert_cache):
        stage = Stage(trial, backend, expert_cache)
        together = backend.compile(trial.ops, decoding=True)
        alone = [list(one_row(trial.ops, row)) for row in range(ROWS)]
        for batch in (ONE_ROW_EACH, WITH_DRAFTS):  # the second is replayed from a graph
            segments = stage.segments(batch)
            stage.reset()
            before = stage.contents()
            stage.run(together, segments)
            got = stage.contents()
            assert (got != before).any()

            stage.reset()
            singles = [
                BoundSegment(segment.state, segment.position + row)
                for segment in segments
                for row in range(segment.rows)
            ]
            for single, program in zip(singles, alone, strict=True):
                if program:
                    stage.run(backend.compile(program, decoding=True), [single])
            np.testing.assert_array_equal(got, stage.contents())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemv Q6_K", "gemv ffn routed", "gemv tall F16"])
def test_a_row_of_a_matmul_has_the_same_bits_for_any_row_count(found, name):
    trial = TRIALS[name]()
    [op] = trial.ops
    per_row = op.out.rows // ROWS
    with trial.opened(found.backend) as (backend, expert_cache):
        stage = Stage(trial, backend, expert_cache)
        results = []
        for rows in range(1, ROWS + 1):
            fewer = op._replace(out=op.out.first(rows * per_row), x=op.x.first(rows))
            if stage.lease:
                fewer = fewer._replace(experts=op.experts.first(rows))
            stage.reset()
            untouched = backend.read(op.out)[rows * per_row :]
            stage.run(backend.compile([fewer], decoding=True), stage.segments([(0, rows)]))
            result = backend.read(op.out)
            np.testing.assert_array_equal(result[rows * per_row :], untouched)
            results.append(result[: rows * per_row])
    for result in results:
        np.testing.assert_array_equal(result, results[-1][: len(result)])


@pytest.mark.parametrize("name", TRIALS)
def test_no_binary_depends_on_the_number_of_rows(name):
    def variants(program):
        binder = Binder(Target.named("gfx1151"), Reserved(0), dict.fromkeys(Space, 0), 16)
        return [launch.variant for launch in lower(binder, program, decoding=True)]

    program = TRIALS[name]().ops
    assert variants(list(one_row(program, ROWS - 1))) == variants(program)


@pytest.mark.slow
def test_a_lone_segment_may_be_longer_than_a_batch(found):
    assert cases.grouped_attend(rows=ROWS + 3).mismatch(found.backend) is None

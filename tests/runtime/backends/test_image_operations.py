"""The image encoder's operations on each vector path, against `reference`."""

import numpy as np
import pytest
from scene import Scene
from test_operations import PATHS, buffers_from_malloc, on_cpu  # noqa: F401

from dsv41_stream.runtime.backends import choose_backend
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import NOTHING, DType

FLOAT = 3e-6
BFLOAT16 = 1e-2  # where an AVX-512 processor multiplies pairs


def check(scene, op, output, narrows=False):
    """`output` holds the result, and whatever beside it must be left alone."""
    [want] = scene.run(choose_backend("reference", 1), [op], [output])
    for path in PATHS:
        [got] = scene.run(on_cpu(path), [op], [output])
        errors = np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)
        assert errors.max() <= (BFLOAT16 if narrows and "512" in path else FLOAT), path
        [alone] = scene.run(on_cpu(path, threads=1), [op], [output])
        np.testing.assert_array_equal(got, alone)


@pytest.mark.parametrize("dtype", [DType.BF16, DType.F16, DType.F32], ids=lambda dtype: dtype.name)
@pytest.mark.parametrize(("tokens", "rows", "cols"), [(1, 29, 7), (101, 141, 203)])
def test_linear(dtype, tokens, rows, cols):
    s = Scene()
    both = s.floats(tokens, rows + 5)
    weight = s.weight(dtype, rows, cols)
    op = ops.Linear(both.columns(2, rows), s.floats(tokens, cols), weight, s.vector(rows))
    check(s, op, both, narrows=dtype is DType.BF16)


def test_linear_with_more_than_its_scratch_holds():
    s = Scene()
    out = s.floats(530, 33)
    check(s, ops.Linear(out, s.floats(530, 9216), s.weight(DType.F16, 33, 9216)), out)


@pytest.mark.parametrize("gated", [True, False])
def test_activate(gated):
    s = Scene()
    both = s.floats(3, 80, scale=4)
    check(s, ops.Activate(both.columns(3, 71), s.floats(3, 71) if gated else NOTHING), both)


@pytest.mark.parametrize(("patches", "head_dim"), [(1, 4), (64, 64), (131, 20), (200, 64)])
def test_attend_all(patches, head_dim):
    s = Scene()
    qkv = s.floats(patches, 3 * head_dim)
    q, keys, values = (qkv.columns(third * head_dim, head_dim) for third in range(3))
    check(s, ops.AttendAll(q, keys, values, 2 * head_dim**-0.5), qkv, narrows=True)


def test_attention_survives_scores_whose_exponent_would_overflow():
    s = Scene()
    picks = s.rng.permutation(150)
    keys = s.rng.choice([-8, 8], (150, 64)).astype(np.float32)
    q = s.put(keys[picks])
    values = s.normal(150, 64)
    [got] = s.run(on_cpu(), [ops.AttendAll(q, s.put(keys), s.put(values), 1.0)], [q])
    np.testing.assert_allclose(got, values[picks], rtol=BFLOAT16)

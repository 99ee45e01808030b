"""The Q6_K and Q5_K quantizers, and the cpu kernels at those types' extremes."""

from functools import partial

import gguf
import numpy as np
import pytest
from scene import Scene, random_weights

from dsv41_stream.engram.tables import dequantize
from dsv41_stream.runtime.backends import _kernels, cpu
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import DType, Space, row_bytes

PATHS = [path for path in cpu.VECTOR_PATHS if _kernels.supports(path)]
TARGETS = (DType.Q6_K, DType.Q5_K)
SHAPE = (1000, 256)
each = partial(pytest.mark.parametrize, ids=lambda value: getattr(value, "name", None))

MATRICES = {
    "normal": lambda rng: rng.normal(size=SHAPE) * 0.02,
    "heavy tails": lambda rng: rng.standard_t(3, SHAPE) * 0.02,
    "uniform": lambda rng: rng.uniform(-1, 1, SHAPE),
    "off centre": lambda rng: rng.normal(1.5, size=SHAPE),
    "negative": lambda rng: rng.uniform(-2, -1, SHAPE),
    "sparse": lambda rng: rng.normal(size=SHAPE) * (rng.random(SHAPE) < 0.05),
    "uneven columns": lambda rng: rng.normal(size=SHAPE) * rng.lognormal(0, 1.5, 256),
    "tiny": lambda rng: rng.normal(size=SHAPE) * 1e-4,
}
# The root mean square errors of llama.cpp's quantize_row_q6_K_ref and quantize_row_q5_K_ref.
LLAMA_CPP_ERRORS = {
    "normal": (3.5520e-04, 7.2268e-04),
    "heavy tails": (9.0211e-04, 1.6406e-03),
    "uniform": (7.6548e-03, 1.5942e-02),
    "off centre": (2.6992e-02, 3.5706e-02),
    "negative": (1.5073e-02, 8.8710e-03),
    "sparse": (1.3685e-03, 7.4898e-03),
    "uneven columns": (1.3443e-01, 2.4540e-01),
    "tiny": (1.1552e-05, 5.4119e-06),
}


def matrix(name):
    return MATRICES[name](np.random.RandomState(0)).astype(np.float32)  # its streams never change


def quantize(raw, source, target, path=PATHS[0], start=0):
    """`raw` has one block to a row."""
    buffer = np.concatenate([np.zeros(start, np.uint8), raw.view(np.uint8).reshape(-1)])
    _kernels.quantize(path, buffer, start, len(raw), source, target)
    return buffer[: len(raw) * row_bytes(target, 256)].reshape(len(raw), -1)


@each("name", MATRICES)
def test_the_error_is_no_worse_than_llama_cpps(name):
    values = matrix(name)
    for target, theirs in zip(TARGETS, LLAMA_CPP_ERRORS[name], strict=True):
        stored = gguf.quants.dequantize(
            quantize(values, DType.F32, target), gguf.GGMLQuantizationType(target)
        )
        assert np.sqrt(np.mean((stored - values) ** 2)) <= theirs


@each("source", [DType.F32, DType.F16, DType.BF16, DType.Q8_0, DType.Q6_K])
def test_the_bytes_depend_on_a_blocks_values_alone(source):
    """Not on their type, the vector path, the alignment, or the blocks beside them."""
    raw = random_weights(np.random.default_rng(0), source, 37, 256)
    values = dequantize(raw, source.name)
    for target in set(TARGETS) - {source}:
        want = quantize(values, DType.F32, target)
        for path in PATHS:
            np.testing.assert_array_equal(quantize(raw, source, target, path, start=3), want)
            np.testing.assert_array_equal(quantize(raw[5:6], source, target, path), want[5:6])


@each("target", TARGETS)
def test_awkward_blocks_stay_what_they_are(target):
    values = matrix("normal")[:7]
    values[0] = 0
    values[1] = 0.37
    values[2] *= 1e-38
    values[3] *= 1e7
    values[4, 17] = np.nan
    values[5, 200] = -np.inf
    results = [quantize(values, DType.F32, target, path) for path in PATHS]
    stored = dequantize(results[0], target.name)
    assert all((result == results[0]).all() for result in results)
    assert not stored[[0, 2]].any()
    for row in (1, 3, 6):
        assert np.abs(stored[row] - values[row]).max() < 0.06 * np.abs(values[row]).max()
    assert np.isnan(stored[[4, 5]]).all()  # so that a damaged file is still noticed


def test_what_would_leave_the_buffer_is_refused():
    buffer = np.zeros(2048, np.uint8)
    for path, start, blocks, source in [
        (PATHS[0], 1, 2, DType.F32),
        (PATHS[0], -1, 1, DType.F32),
        (PATHS[0], 0, 1, DType.Q2_K),  # it would grow
        ("mmx", 0, 1, DType.F32),
    ]:
        with pytest.raises(ValueError, match="bad vector path"):
            _kernels.quantize(path, buffer, start, blocks, source, DType.Q6_K)


@each("dtype", TARGETS)
def test_the_largest_codes_do_not_overflow_a_product(dtype):
    raw = np.full((3, row_bytes(dtype, 256)), 0xFF, np.uint8)
    units = raw[:, 208:] if dtype is DType.Q6_K else raw[:, :4]
    units.view(np.float16)[:] = 1 / 64
    x = np.repeat([[127], [-127]], 256, axis=1).astype(np.float32)
    scene = Scene()
    out = scene.floats(2, 3)
    product = ops.Matmul(out, scene.put(x), scene.put(raw, dtype, 256, Space.DENSE))
    for path in PATHS:
        spec = cpu.backend_spec(1)._replace(open=partial(cpu.CpuBackend, threads=1, path=path))
        [got] = scene.run(spec, [product], [out])
        np.testing.assert_allclose(got, x @ dequantize(raw, dtype.name).T, rtol=1e-5)

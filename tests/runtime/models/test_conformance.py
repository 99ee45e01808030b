"""The logits of `small` and `deep` against NeMo AutoModel's float32 outputs, kept in samples/."""

import itertools

import numpy as np
import pytest
from paths import SAMPLES

from dsv41_stream import Engine
from dsv41_stream.runtime.backends import _kernels, cpu
from dsv41_stream.tools.synth import write_model

EXACT = 1e-4
INT8 = {"f32": 0.02, "f16": 0.02, "q8_0": 0.02, "native": 0.06}
DEEP_INT8 = 0.22


def golden(name):
    return np.load(SAMPLES / f"{name}.npz")  # or an absolute path


def logits(path, tokens, sizes=(4096,), **options):
    with Engine.open(path, context_length=2048, **{"backend": "cpu"} | options) as engine:
        rows = []
        for sequence in tokens:
            with engine.context() as context:
                cuts = itertools.accumulate(itertools.cycle(sizes))
                pieces = np.split(sequence, list(itertools.takewhile(len(sequence).__gt__, cuts)))
                rows.append(np.concatenate([context.feed(p, all_logits=True) for p in pieces]))
        return np.stack(rows)


def assert_conforms(path, name, kv, limit, sequences=None, peak=0.6, **options):
    outputs = golden(name)
    want = outputs[f"logits_{kv}"][:sequences]
    got = logits(path, outputs["tokens"][:sequences], kv=kv, **options)[:, outputs["positions"]]
    errors = np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)
    assert max(np.median(half) for half in np.array_split(errors, 2, axis=1)) <= limit
    assert errors.max() <= peak


@pytest.mark.parametrize("kv", INT8)
def test_small_on_reference(small, kv):
    assert_conforms(
        small, "small", kv, EXACT, 2, EXACT if kv == "f32" else 0.6, backend="reference"
    )


@pytest.mark.parametrize("path", [path for path in cpu.VECTOR_PATHS if _kernels.supports(path)])
@pytest.mark.parametrize("kv", INT8)
def test_small_on_cpu(small, kv, path, monkeypatch):
    monkeypatch.setenv("DSV41_VECTOR_PATH", path)
    assert_conforms(small, "small", kv, INT8[kv])


@pytest.mark.parametrize("kv", ["f32", "native"])
def test_v4_on_cpu(small_v4, kv):
    assert_conforms(small_v4, "small_v4", kv, INT8[kv], sequences=1)


@pytest.mark.slow
def test_deep(deep):
    assert_conforms(deep, "deep", "f32", EXACT, peak=EXACT, backend="reference")
    assert_conforms(deep, "deep", "f32", DEEP_INT8)


@pytest.mark.parametrize("shards", [1, 4])
@pytest.mark.parametrize(
    "name",
    ["small", "deep"],
)
def test_mainline_layout_with_direct_reads(tmp_path, name, shards):
    path = write_model(tmp_path / "main.gguf", name, dialect="mainline", shards=shards)
    assert_conforms(path, name, "f32", DEEP_INT8 if name == "deep" else INT8["f32"], io="direct")
    if name == "small":
        assert_conforms(path, name, "f32", EXACT, 1, EXACT, backend="reference", io="direct")
    for shard in tmp_path.iterdir():
        shard.unlink()


def test_any_shard_its_folder_or_a_link_opens_the_set(tmp_path):
    (tmp_path / "a set").mkdir()
    first = write_model(tmp_path / "a set" / "m.gguf", "small", dialect="mainline", shards=3)
    last = first.with_name("m-00003-of-00003.gguf")
    (tmp_path / "link.gguf").symlink_to(last)
    tokens = golden("small")["tokens"][:1]
    for path in (last, first.parent, tmp_path / "link.gguf"):
        np.testing.assert_array_equal(logits(path, tokens), logits(first, tokens))


@pytest.mark.parametrize("model", ["small", "narrow_granite"])
@pytest.mark.parametrize(
    "change",
    [
        {"sizes": (1, 1, 7, 2, 33)},
        {"cache_slots": 6},
        {"cache_slots": 7, "policy": "lru", "io": "mmap"},
        {"wave": 11},
        {"threads": 1},
        {"threads": 5},
        {"mem_budget": "220M"},
    ],
    ids=str,
)
def test_memory_changes_no_bit(request, model, change):
    path, tokens = (
        request.getfixturevalue(model),
        np.random.default_rng(0).integers(500, size=(1, 300)),
    )
    np.testing.assert_array_equal(logits(path, tokens, **change), logits(path, tokens))


def test_the_tail_skip_changes_no_bit_and_spares_experts(deep):
    tokens = np.random.default_rng(0).integers(512, size=401).tolist()
    want = logits(deep, [np.array(tokens)])[0]
    with Engine.open(deep, backend="cpu", context_length=512, wave=64) as engine:
        context = engine.context()
        np.testing.assert_array_equal(context.feed(tokens[:400]), want[399])
        visited = engine.stats().expert_hits + engine.stats().expert_misses
        np.testing.assert_array_equal(context.feed(tokens[400:]), want[400])
        context.reset()
        context.feed(tokens[:400], all_logits=True)
        assert engine.stats().expert_hits + engine.stats().expert_misses > 2.4 * visited


def test_a_wave_reads_no_expert_twice(small):
    with Engine.open(small, cache_slots=6, wave=512, context_length=512) as engine:
        engine.context().feed(range(500), all_logits=True)
        assert 24 < engine.stats().expert_misses <= 4 * 24


def test_granite_on_cpu_is_near_the_reference(narrow_granite):
    tokens = np.random.default_rng(0).integers(500, size=(1, 70))
    for kv in INT8:
        got, want = (logits(narrow_granite, tokens, kv=kv, backend=b) for b in ("cpu", "reference"))
        assert np.median(np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 3])
def test_wide_in_the_mainline_layout(shared, tmp_path, shards):
    path = write_model(tmp_path / "main.gguf", "wide", dialect="mainline", shards=shards)
    try:
        for kv in ("f32", "native"):
            assert_conforms(path, shared / "conformance" / "wide", kv, INT8["f32"], io="direct")
    finally:
        for shard in tmp_path.iterdir():
            shard.unlink()

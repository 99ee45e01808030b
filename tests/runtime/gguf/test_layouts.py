"""What other published files do: mixed expert types, an MXFP8 table, other layouts, shards."""

import struct

import gguf
import numpy as np
import pytest
from scene import random_weights

from dsv41_stream import Engine, InputError
from dsv41_stream.expert_store.arena import SlotLayout
from dsv41_stream.runtime.graph.views import DType, row_bytes
from dsv41_stream.tools.common.gguf_writer import Entry, write_gguf
from dsv41_stream.tools.synth import PROFILES, ds4, mainline, write_model
from dsv41_stream.tools.synth.vocabulary import toy_vocabulary
from dsv41_stream.tools.synth.weights import payload

SMALL, TABLE = PROFILES["small"], "per_layer_token_embd.weight"
TOKENS = np.random.default_rng(0).integers(512, size=48)
MIXED = [  # gate, up and down of each layer
    (DType.IQ1_S, DType.IQ2_XS, DType.IQ2_S),
    (DType.IQ3_XXS, DType.IQ3_S, DType.Q3_K),
    (DType.MXFP4, DType.Q5_K, DType.Q6_K),
    (DType.IQ4_NL, DType.BF16, DType.Q4_K),
]


def mainline_small(path, entries=(), keys=()):
    """With these tensors and keys in place of its own. A key of None is left out."""
    tensors = {
        t.name: Entry(t.name, t.shape, t.type, t.derive() if t.derive else payload(t, 0))
        for t in mainline.mainline_tensors(SMALL, 512)
    }
    metadata = mainline.mainline_metadata(SMALL, "small", toy_vocabulary()) | dict(keys)
    with path.open("wb") as out:
        kept = {key: value for key, value in metadata.items() if value is not None}
        write_gguf(out, kept, list((tensors | {e.name: e for e in entries}).values()))
    return path


def logits(path, **options):
    with Engine.open(path, kv="f32", context_length=64, **options) as engine:
        return engine.context().feed(TOKENS, all_logits=True)


def test_expert_types_vary_by_layer_and_projection(tmp_path):
    rng, entries = np.random.default_rng(0), []
    for layer, dtypes in enumerate(MIXED):
        for part, dtype in zip(("gate", "up", "down"), dtypes, strict=True):
            data = random_weights(rng, dtype, 24 * 256, 256).tobytes()
            entries.append(
                Entry(f"blk.{layer}.ffn_{part}_exps.weight", (24, 256, 256), dtype.name, [data])
            )
    path = mainline_small(tmp_path / "mixed.gguf", entries)
    got, want = logits(path, backend="cpu"), logits(path, backend="reference")
    assert np.median(np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)) < 0.02
    for slots in (6, 23, 24, 50):  # one size class below 24, then four
        np.testing.assert_array_equal(logits(path, backend="cpu", cache_slots=slots), got)


def test_q4_0_and_q5_0_matrices_give_the_logits_of_their_values(tmp_path):
    shapes = {t.name: t.shape for t in mainline.mainline_tensors(SMALL, 512)}
    dtypes = {"token_embd": DType.Q4_0, "blk.1.attn_q_b": DType.Q4_0, "output": DType.Q5_0}
    packed, plain = [], []
    for name, dtype in dtypes.items():
        shape = shapes[f"{name}.weight"]
        raw = random_weights(np.random.default_rng(0), dtype, *shape)
        values = gguf.quants.dequantize(raw, gguf.GGMLQuantizationType(dtype))
        packed.append(Entry(f"{name}.weight", shape, dtype.name, [raw.tobytes()]))
        plain.append(Entry(f"{name}.weight", shape, "F32", [values.tobytes()]))
    path = mainline_small(tmp_path / "a.gguf", packed)
    want = logits(mainline_small(tmp_path / "b.gguf", plain), backend="reference")
    for options in ({"backend": "reference"}, {"backend": "cpu"}, {"dense": "q6_k"}):
        errors = np.linalg.norm(logits(path, **options) - want, axis=1)
        limit = 0.1 if "dense" in options else 0.02
        assert np.median(errors / np.linalg.norm(want, axis=1)) < limit


def test_iq1_m_experts_give_the_logits_of_their_values(tmp_path):
    raw = random_weights(np.random.default_rng(0), DType.IQ1_M, 24 * 256, 256)
    values = gguf.quants.dequantize(raw, gguf.GGMLQuantizationType.IQ1_M)
    name = "blk.1.ffn_down_exps.weight"
    shape = (24, 256, 256)
    packed = mainline_small(tmp_path / "a.gguf", [Entry(name, shape, "IQ1_M", [raw.tobytes()])])
    plain = mainline_small(tmp_path / "b.gguf", [Entry(name, shape, "F32", [values.tobytes()])])
    got = logits(packed)
    want = logits(plain)
    assert np.median(np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)) < 0.02


@pytest.mark.parametrize("gibibytes", [4, 16, 86])
def test_mixed_experts_of_the_published_size_waste_under_5_percent(gibibytes):
    rng, dtypes = np.random.default_rng(0), [dtype for three in MIXED[:3] for dtype in three]
    sizes = [
        sum(row_bytes(dtypes[i], 5120 * 2304) for i in rng.integers(9, size=3)) for _ in range(40)
    ]
    layout = SlotLayout.within([size + 3 * 4096 for size in sizes], 384, 6, gibibytes << 30)
    classes = np.array(layout.class_of_layer)
    used = sum(np.mean(sizes, where=classes == own) * n for own, n in enumerate(layout.counts))
    assert 0.95 * (gibibytes << 30) < used <= layout.bytes <= gibibytes << 30


def test_an_mxfp8_table_gives_the_logits_of_the_same_rows_in_bf16(tmp_path):
    table = next(t for t in ds4.tensors(SMALL, 512) if t.type == "I8")
    rows = np.frombuffer(b"".join(payload(table, 0)), np.uint8).reshape(-1, 264)
    blocks = np.concatenate([rows[:, 256:, None], rows[:, :256].reshape(-1, 8, 32)], axis=2)
    path = mainline_small(
        tmp_path / "mx.gguf", [Entry(TABLE, rows.shape, "I8", [blocks.tobytes()])]
    )
    as_bytes, as_mxfp8 = (
        struct.pack("<QQI", n, len(rows), tag) for n, tag in ((264, 24), (256, 43))
    )
    path.write_bytes(path.read_bytes().replace(as_bytes, as_mxfp8, 1))  # gguf cannot write it
    np.testing.assert_array_equal(logits(path), logits(mainline_small(tmp_path / "bf16.gguf")))


@pytest.mark.parametrize(
    "dtype", [DType.IQ4_NL, DType.Q5_K, DType.Q6_K], ids=lambda dtype: dtype.name
)
def test_a_quantized_table_gives_the_logits_of_its_values(tmp_path, dtype):
    shape = next(t.shape for t in mainline.mainline_tensors(SMALL, 512) if t.name == TABLE)
    raw = random_weights(np.random.default_rng(0), dtype, *shape)
    values = gguf.quants.dequantize(raw, gguf.GGMLQuantizationType(dtype))
    packed = mainline_small(tmp_path / "a.gguf", [Entry(TABLE, shape, dtype.name, [raw.tobytes()])])
    plain = mainline_small(tmp_path / "b.gguf", [Entry(TABLE, shape, "F32", [values.tobytes()])])
    np.testing.assert_array_equal(logits(packed), logits(plain))


@pytest.mark.parametrize(
    "key, name", [("engram.file", "ISTA"), ("engram.key_length", "early"), ("other", "unknown")]
)
def test_other_layouts_are_refused_by_name(tmp_path, key, name):
    keys = {"deepseek41.ple.layers": None, f"deepseek41.{key}": 256}
    with pytest.raises(InputError, match=rf"{name}.*layout.*antirez.*unsloth"):
        Engine.open(mainline_small(tmp_path / "other.gguf", keys=keys))


def test_a_missing_or_mismatched_shard_is_named(tmp_path):
    first = write_model(tmp_path / "m.gguf", "small", dialect="mainline", shards=3)
    second, third = (first.with_name(f"m-0000{n}-of-00003.gguf") for n in (2, 3))
    third.unlink()
    with pytest.raises(InputError, match=f"{third.name} is missing"):
        Engine.open(first)
    third.write_bytes(second.read_bytes())
    with pytest.raises(InputError, match=f"{third.name} is not shard 3"):
        Engine.open(first)

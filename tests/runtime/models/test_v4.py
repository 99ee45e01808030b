"""What is particular to DeepSeek-V4. Tests of features take `small_v4` as one more model."""

import os
from dataclasses import replace

import gguf
import numpy as np
import pytest
from mock_files import write
from model_edits import span_of
from paths import SAMPLES
from recordings import OPTIONS, converse, counted, generate, replayed, tokens

from dsv41_stream import Engine, InputError
from dsv41_stream.runtime.backends.base import HostBackend
from dsv41_stream.runtime.backends.reference import ReferenceBackend
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import NOTHING, DType
from dsv41_stream.runtime.models.deepseek_v4.forward import V4Network
from dsv41_stream.tools.common.gguf_writer import Entry
from dsv41_stream.tools.synth import PROFILES, v4, write_model
from dsv41_stream.tools.synth.vocabulary import toy_vocabulary
from dsv41_stream.tools.synth.weights import payload

SMALL = PROFILES["v4-small"]
LENGTH = 134  # past the first row of ratio 128


def logits(path, ids, **options):
    with Engine.open(path, **{"backend": "cpu", "context_length": 512} | options) as engine:
        return engine.context().feed(ids, all_logits=True)


def errors(got, want):
    return np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)


def conforms_on_reference(path, kv):
    """Against transformers' outputs. With `native`, float32 noise flips a few roundings."""
    golden = np.load(SAMPLES / "small_v4.npz")
    kept = golden["positions"][golden["positions"] < LENGTH]
    got = logits(path, golden["tokens"][0, :LENGTH], backend="reference", kv=kv)[kept]
    error = errors(got, golden[f"logits_{kv}"][0, : len(kept)])
    if kv == "f32":
        return error.max() <= 1e-4
    halves = np.array_split(error, 2)  # the indexer drops rows only in the later one
    return max(map(np.median, halves)) <= 2e-3


@pytest.mark.parametrize("kv", ["f32", "native"])
def test_reference_gives_the_logits_of_transformers(small_v4, kv):
    assert conforms_on_reference(small_v4, kv)


def changing(kind, change):
    """Plants a fault in each operation of this kind. `change` also gets the backend."""

    def plant(monkeypatch):
        run = ReferenceBackend._run_all

        def faulty(backend, program):
            for op in program:
                run(backend, change(backend, op) if isinstance(op, kind) else [op])

        monkeypatch.setattr(ReferenceBackend, "_run_all", faulty)

    return plant


def without_overlap(backend, op):
    """The group before gets gates that no softmax notices."""
    if op.ratio == 4:
        backend._at(op.inputs.columns(2 * op.out.cols, op.out.cols))[:] = -1e9
    return [op]


def with_equal_weights(backend, op):
    if op.given.rows:
        backend._at(op.logits)[:] = 0
    return [op]


def seen_one_token_late(backend, op):
    if op.selected.rows or not op.extra.rows:
        return [op]
    rows = [ops.slice_rows(op, op.at + row, 1)._replace(at=op.at + row) for row in range(op.q.rows)]
    return [one._replace(extra=op.extra.first((backend.position + one.at) // 128)) for one in rows]


def with_fp8_rows(monkeypatch):
    rows = (DType.FP8, DType.FP8, DType.FP4_32, DType.FP4_32)
    monkeypatch.setitem(V4Network.cache_dtypes, "native", rows)


def setting(kind, **fields):
    return changing(kind, lambda _, op: [op._replace(**fields)])


FAULTS = {
    "no query norm": ("f32", setting(ops.Attend, q_eps=0.0)),
    "no overlap": ("f32", changing(ops.CompressGroup, without_overlap)),
    "no ape": ("f32", setting(ops.CompressGroup, gate_bias=NOTHING)),
    "the carry of V4.1": ("f32", setting(ops.ReadStreams, mix_first=False)),
    "equal weights in hashed layers": ("f32", changing(ops.Route, with_equal_weights)),
    "a ratio-128 row seen late": ("f32", changing(ops.Attend, seen_one_token_late)),
    "no rotation": ("native", setting(ops.WriteCache | ops.IndexQuery, hadamard=False)),
    "the FP8 rows of V4.1": ("native", with_fp8_rows),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_that_comparison(small_v4, monkeypatch, fault):
    kv, plant = FAULTS[fault]
    plant(monkeypatch)
    assert not conforms_on_reference(small_v4, kv)


ODD = replace(
    SMALL,
    num_attention_heads=6,
    o_groups=3,
    head_dim=96,
    qk_rope_head_dim=32,
    index_n_heads=3,
    index_head_dim=32,
    index_topk=5,
    hc_mult=3,
    n_routed_experts=5,
    num_experts_per_tok=2,
    sliding_window=5,
    compress_ratios=(128, 4, 0),
    num_hash_layers=3,
)


@pytest.mark.parametrize("kv", ["native", "q8_0"])
def test_another_geometry_in_shards(tmp_path, kv):
    path = write_model(tmp_path / "odd.gguf", ODD, dialect="mainline", shards=3)
    ids = tokens(LENGTH)
    got = logits(path, ids, kv=kv)
    assert np.median(errors(got, logits(path, ids, kv=kv, backend="reference"))) < 0.06
    with Engine.open(path, kv=kv, **OPTIONS | {"context_length": 512, "wave": 40}) as engine:
        context = engine.context()
        np.testing.assert_array_equal(context.feed(ids[:-3]), got[-4])  # it skips rows
        np.testing.assert_array_equal(context.feed(ids[-3:]), got[-1])


def edited(path, keys=None, tensors=None):
    """`v4-small` with holes for weights. A value of None removes a key or tensor."""
    shapes = {t.name: (t.shape, t.type) for t in v4.tensors(SMALL, 512)} | (tensors or {})
    entries = [Entry(name, *shape, ()) for name, shape in shapes.items() if shape]
    own = {f"deepseek4.{key}": value for key, value in (keys or {}).items()}
    return write(path, v4.metadata(SMALL, "small", toy_vocabulary()) | own, entries)


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"hash_layer_count": None}, {}, "lacks deepseek4.hash_layer_count, so it is an early"),
        ({}, {"hc_head_fn.weight": ((4, 1024), "F32")}, r"has hc_head_\* tensors"),
        ({"hash_layer_count": 6}, {}, "hash_layer_count is 6"),
        ({"hash_layer_count": 3}, {}, "blk.2.ffn_gate_tid2eid.weight is missing"),
        ({"attention.compress_ratios": [0, 4, 64, 4, 128]}, {}, "ratio other than 0, 4 and 128"),
        ({"attention.compress_ratios": [0, 4, 128]}, {}, "3 entries for 5 layers"),
        ({"embedding_length_out": 256}, {}, "embedding_length_out is 256"),
        ({}, {"blk.1.indexer.attn_k.weight": ((128, 256), "F16")}, "attn_k.weight is extra"),
        ({}, {"blk.1.attn_compressor_ape.weight": ((4, 256), "F16")}, "ape.weight has the shape"),
        ({"rope.dimension_count": 32}, {}, "native cache needs heads with a multiple of 64"),
    ],
    ids=str,
)
def test_an_unfit_file_is_refused_by_name(tmp_path, keys, tensors, cause):
    with pytest.raises(InputError, match=cause):
        Engine.open(edited(tmp_path / "m.gguf", keys, tensors))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ((0, 1, 2, 3, 4, 24), "does not have"),
        ((-1, 1, 2, 3, 4, 5), "does not have"),
        ((7, 1, 2, 3, 4, 7), "twice"),
    ],
)
def test_a_hashed_layers_table_is_checked(tmp_path, row, cause):
    path = write_model(tmp_path / "m.gguf", "v4-small")
    _, offset, size = span_of(path, "blk.1.ffn_gate_tid2eid.weight")
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), np.array(row, "<i4").tobytes(), offset + size - 24)
    with pytest.raises(InputError, match=f"blk.1.ffn_gate_tid2eid.weight .* {cause}"):
        Engine.open(path, **OPTIONS)


def test_quantized_position_biases_and_unused_router_biases(small_v4, tmp_path):
    """llama.cpp's quantizer does not spare the first, and some converters write the second."""
    entries = []
    for tensor in v4.tensors(SMALL, 512):
        pieces = tensor.derive() if tensor.derive else payload(tensor, SMALL.seed)
        kind = tensor.type
        if tensor.name.endswith("_ape.weight"):
            values = np.frombuffer(b"".join(pieces), "<f2").astype(np.float32)
            pieces = [gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0).tobytes()]
            kind = "Q8_0"
        entries.append(Entry(tensor.name, tensor.shape, kind, pieces))
    for name in ("blk.0.exp_probs_b.bias", "blk.3.exp_probs_b_vl.bias"):
        entries.append(Entry(name, (24,), "F32", [np.arange(24, dtype="<f4").tobytes()]))
    path = write(tmp_path / "m.gguf", v4.metadata(SMALL, "small", toy_vocabulary()), entries)
    got, want = (logits(model, tokens(20), kv="f32") for model in (path, small_v4))
    assert 0 < np.median(errors(got, want)) < 0.02


def test_what_does_not_apply_is_refused_by_name(small_v4, small, encoder, tmp_path):
    mtp = write(tmp_path / "mtp.gguf", {"general.architecture": "deepseek4_mtp_support"}, [])
    refused = {
        "tail=bounded": {"tail": "bounded"},
        "V4's own draft files": {"draft": mtp},
        "takes no images": {"vision": encoder},
        "1017 is a revision of V4.1": {"revision": "1017"},
    }
    for cause, options in refused.items():
        with pytest.raises(InputError, match=cause):
            Engine.open(small_v4, **options)
    with pytest.raises(InputError, match="preview is a revision of V4"):
        Engine.open(small, revision="preview")
    with Engine.open(small_v4, revision="preview", **OPTIONS) as engine:
        assert engine.plan.revision == "preview"


@pytest.fixture
def events(monkeypatch):
    """Each expert's read, as its layer, and "run" for each program, in order."""
    seen = []
    fill = HostBackend.fill
    run_all = ReferenceBackend._run_all

    def spied_fill(backend, layer, expert, slot):
        seen.append(layer)
        return fill(backend, layer, expert, slot)

    def spied_run(backend, program):
        seen.append("run")
        run_all(backend, program)

    monkeypatch.setattr(HostBackend, "fill", spied_fill)
    monkeypatch.setattr(ReferenceBackend, "_run_all", spied_run)
    return seen


@pytest.mark.parametrize("count", [1, 20])
def test_hashed_layers_are_read_before_anything_is_computed(small_v4, events, count):
    with Engine.open(small_v4, **OPTIONS | {"backend": "reference"}) as engine:
        context = engine.context()
        context.feed(tokens(count))
        first_run = events.index("run")
        assert set(events[:first_run]) == {0, 1}
        assert not {0, 1} & set(events[first_run:])
        if count == 1:
            events.clear()
            generate(context, 2)
            assert events[0] in (0, 1)
        assert engine.stats().expert_misses >= 12


def test_a_prompts_first_hashed_layer_is_read_a_wave_ahead(tmp_path):
    profile = replace(SMALL, n_routed_experts=96, num_experts_per_tok=1, num_hash_layers=1)
    path = write_model(tmp_path / "m.gguf", profile)
    seen = []
    with Engine.open(path, wave=20, cache_slots=100, on_record=seen.append, **OPTIONS) as engine:
        cache = engine._core.loaded.store.experts
        absent = []

        def progress(done, total):
            ahead = [record for record in seen if record.get("known") == "next_wave"]
            if done == 20:
                experts = ahead[0]["experts"]
                absent.append(len(experts) - len(cache.resident(0, experts)))

        engine.context().feed(tokens(60), progress=progress)
        assert cache.pinned == 0
    kinds = [record["known"] for record in seen if "known" in record]
    assert kinds == ["wave", "next_wave", "wave", "next_wave", "wave"]
    assert absent[:1] == [0]


@pytest.mark.parametrize("slots", [40, 70])
def test_early_reads_replay_exactly(small_v4, tmp_path, slots):
    path = tmp_path / "run.jsonl"
    with Engine.open(small_v4, cache_slots=slots, wave=20, telemetry=path, **OPTIONS) as engine:
        converse(engine)
    assert replayed(path) == counted(engine)

"""Files that are not the model they should be: each gets one InputError that names the cause."""

import os
import random
import struct
import tracemalloc

import numpy as np
import pytest
from mock_files import edited

from dsv41_stream import Engine, StreamError
from dsv41_stream.errors import InputError
from dsv41_stream.runtime.models.registry import open_model
from dsv41_stream.tools.synth import write_model

GGUF = b"GGUF" + struct.pack("<I", 3)


def refusal(path):
    before = os.listdir("/proc/self/fd")
    with pytest.raises(InputError) as caught:
        Engine.open(path)
    assert len(os.listdir("/proc/self/fd")) <= len(before)
    assert path.name in str(caught.value)
    return str(caught.value)


def one_key(value):
    return GGUF + struct.pack("<QQQ", 0, 1, 1) + b"k" + value


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"GG", "truncated"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><title>Sign in</title>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (struct.pack("<Q", 32) + b"{}".ljust(32), "safetensors"),
        (b"GGUF" + struct.pack(">I", 3), "little-endian"),
    ],
)
def test_something_else_in_its_place(tmp_path, content, cause):
    (tmp_path / "m.gguf").write_bytes(content)
    assert cause in refusal(tmp_path / "m.gguf")


def test_a_folder_a_pipe_and_nothing(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "is a folder" in refusal(tmp_path)
    assert "not a regular file" in refusal(tmp_path / "pipe")
    assert "No such file" in refusal(tmp_path / "absent.gguf")


def test_a_truncated_download_says_how_much_is_missing(narrow_granite, tmp_path):
    path, whole = tmp_path / "m.gguf", narrow_granite.read_bytes()
    path.write_bytes(whole[:-12345])
    assert f"m.gguf is truncated: 12,345 of {len(whole):,} bytes are missing" in refusal(path)
    path.write_bytes(whole[:3000])
    assert "ends inside its header" in refusal(path)


@pytest.mark.parametrize(
    "header",
    [
        GGUF + struct.pack("<QQ", 1 << 60, 0),
        GGUF + struct.pack("<QQ", 0, 1 << 60),
        GGUF + struct.pack("<QQQ", 0, 1, 1 << 25),
        GGUF + struct.pack("<QQ", 0, 60000),
        one_key(struct.pack("<IQ", 8, 1 << 35)),
        one_key(struct.pack("<IIQ", 9, 8, 1 << 35)),
        one_key(struct.pack("<IIQ", 9, 4, 1 << 62)),
        one_key(struct.pack("<II", 9, 9)),
        GGUF + struct.pack("<QQQ", 1, 0, 1) + b"t" + struct.pack("<I", 1 << 31),
    ],
    ids=range(9),
)
def test_absurd_counts_cost_little(tmp_path, header):
    with (tmp_path / "m.gguf").open("wb") as file:
        file.write(header)
        file.truncate(1 << 38)
    tracemalloc.start()
    try:
        assert "damaged" in refusal(tmp_path / "m.gguf")
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hidden_size", None),
        ("hidden_size", "256"),
        ("num_experts_per_tok", 25),
        ("vocab_size", 513),
        ("index_topk", 32769),
        ("candidate_topk_blocks", 32769),
        ("rms_norm_eps", float("nan")),
        ("scoring_func", "softmax"),
        ("compress_ratios", [0, 2, 1]),
        ("compress_ratios", [0, 2, 1, 2]),
        ("kv_source_layer_ids", [2]),
        ("kv_source_layer_ids", [2, 1]),
        ("index_source_layer_ids", [1, 2, 9]),
        ("candidate_source_layer_id", 0),
        ("engram.rows", [17]),
        ("engram.token_map", [0, 1]),
        ("engram.primes", [0] * 6),
        ("engram.multipliers", np.full(4, 1 << 62, "<u8")),
        ("engram.encoding", "other"),
    ],
    ids=str,
)
def test_inconsistent_metadata(tmp_path, key, value):
    assert key in refusal(edited(tmp_path / "m.gguf", {f"deepseek41.{key}": value}))


def test_another_architecture(tmp_path):
    assert "'llama'" in refusal(edited(tmp_path / "m.gguf", {"general.architecture": "llama"}))


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("blk.3.attn_kv.weight", None, "is missing"),
        ("blk.4.attn_kv.weight", ((64, 256), "Q8_0"), "is extra"),
        ("blk.3.attn_kv.weight", ((256, 64), "Q8_0"), "has the shape (256, 64)"),
        ("blk.3.ffn_up_exps.weight", ((24, 256, 256), "TQ1_0"), "has the weight type TQ1_0"),
    ],
)
def test_wrong_tensors(tmp_path, name, tensor, cause):
    assert f"{name} {cause}" in refusal(edited(tmp_path / "m.gguf", tensors={name: tensor}))


def test_an_unknown_weight_type(tmp_path):
    entry = struct.pack("<Q", 1) + b"t" + struct.pack("<IQIQ", 1, 32, 99, 0)
    (tmp_path / "m.gguf").write_bytes(GGUF + struct.pack("<QQ", 1, 0) + entry)
    assert "unknown weight type 99" in refusal(tmp_path / "m.gguf")


def mutate(header, rng):
    """Aims at the fields that follow a name: types, counts, values, shapes and offsets."""
    data = bytearray(header)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(data))
        name = header.find(rng.choice([b"deepseek4", b"granitemoe.", b"blk.", b"token"]), at)
        if name > 8 and rng.random() < 0.8:
            at = name + header[name - 8] + rng.choice([0, 4, 4, 4, 8, 12, 16, 20, 24])
        number = rng.choice([0, 1, 2, 3, 31, 1 << rng.randrange(64), (1 << rng.randrange(65)) - 1])
        patch = rng.choice([number.to_bytes(8, "little")[: rng.choice([4, 8])], rng.randbytes(1)])
        data[at : at + len(patch)] = patch
    return data[: len(header)]


@pytest.mark.parametrize("rounds", [60, pytest.param(500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("layout", ["ds4", "mainline", "v4", "granite"])
def test_a_fuzzed_header_is_refused_or_runs(tmp_path, narrow_granite, layout, rounds):
    path, rng, outcomes = tmp_path / "m.gguf", random.Random(2000), set()
    if layout == "granite":
        path.write_bytes(narrow_granite.read_bytes())
    elif layout == "v4":
        write_model(path, "v4-small")
    else:
        write_model(path, "small", dialect=layout)
    files = open_model(path).files
    files.close()
    header = path.read_bytes()[: min(tensor.extent.offset for tensor in files.tensors.values())]
    header = header.rstrip(b"\0")
    for _ in range(rounds):
        with path.open("r+b") as file:
            file.write(mutate(header, rng))
        try:
            options = {"mem_budget": "1G", "context_length": 32, "backend": "cpu", "threads": 1}
            with Engine.open(path, **options) as engine:
                context = engine.context()
                context.feed(engine.encode("the rain in the sea"))
                engine.decode(list(context.generate(max_tokens=1)))
            outcomes.add("ran")
        except StreamError:
            outcomes.add("refused")
    assert outcomes == {"ran", "refused"}

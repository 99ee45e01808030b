import json
import resource
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
from narrow_granite import END, GEOMETRY, SPECIAL_TOKENS, TEMPLATE, toy_tokens

from dsv41_stream import Engine, StreamError
from dsv41_stream.tools import demo
from dsv41_stream.tools.cli import main
from dsv41_stream.tools.demo import granite_layout
from dsv41_stream.tools.demo.converter import convert


def write_safetensors(path, tensors):
    header, at = {"__metadata__": {"format": "pt"}}, 0
    for name, values in tensors.items():
        offsets = [at, at := at + 2 * values.size]
        header[name] = {"dtype": "BF16", "shape": values.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    halves = [(v.astype("<f4").view("<u4") >> 16).astype("<u2") for v in tensors.values()]
    path.write_bytes(struct.pack("<Q", len(text)) + text + b"".join(halves))


def write_checkpoint(folder, **geometry):
    folder.mkdir()
    tokens, merges = toy_tokens()
    config = GEOMETRY | {"vocab_size": len(tokens) + 3, "rope_theta": 500.0} | geometry
    added = [{"id": tokens.index(t), "content": t, "special": True} for t in (END, *SPECIAL_TOKENS)]
    files = {
        "config": config | {"model_type": "granitemoe"},
        "tokenizer": {
            "model": {"vocab": {t: i for i, t in enumerate(tokens[:-3])}, "merges": merges},
            "added_tokens": added,
            "pre_tokenizer": {"type": "ByteLevel"},
        },
        "tokenizer_config": {"bos_token": END, "eos_token": END, "chat_template": TEMPLATE},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    rng, tensors = np.random.default_rng(0), {}
    for m in granite_layout.tensors(granite_layout.GraniteConfig(**config)):
        tensors[m.source] = rng.normal(len(m.shape) == 1, m.shape[-1] ** -0.5, m.source_shape)
    write_safetensors(folder / "model.safetensors", tensors)
    return folder


@pytest.fixture
def checkpoint(tmp_path):
    return write_checkpoint(tmp_path / "my model")


def logits_of(path, tokens):
    with Engine.open(path, kv="f32", backend="cpu", context_length=64) as engine:
        return engine.context().feed(tokens, all_logits=True)


def test_q8_0_stays_close_to_f32_and_reads_with_gguf(checkpoint, tmp_path):
    for kind in ("q8_0", "f32"):
        assert main(["convert", str(checkpoint), str(tmp_path / kind), "--type", kind]) == 0
    rounded, exact = (logits_of(tmp_path / kind, range(30)) for kind in ("q8_0", "f32"))
    errors = np.linalg.norm(rounded - exact, axis=1) / np.linalg.norm(exact, axis=1)
    assert 0 < np.median(errors) < 0.05
    reader = gguf.GGUFReader(tmp_path / "q8_0")
    types = {tensor.name: tensor.tensor_type.name for tensor in reader.tensors}
    assert (types["blk.2.ffn_up_exps.weight"], types["blk.2.ffn_gate_inp.weight"]) == (
        "Q8_0",
        "F32",
    )
    assert reader.fields["tokenizer.chat_template"].contents() == TEMPLATE


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_a_narrow_model_matches_transformers(tmp_path, tied):
    import torch
    from transformers import AutoModelForCausalLM

    folder = write_checkpoint(tmp_path / "model", tie_word_embeddings=tied)
    convert(folder, tmp_path / "m.gguf", "F32")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    want = model(torch.arange(40)[None]).logits[0].detach().numpy()
    np.testing.assert_allclose(logits_of(tmp_path / "m.gguf", range(40)), want, atol=2e-4)


@pytest.mark.parametrize(
    ("name", "edit", "cause"),
    [
        ("model.safetensors", lambda data: data[:-1000], "1,000 bytes are missing"),
        ("model.safetensors", lambda data: b"version https://git-lfs", "not a whole safetensors"),
        ("model.safetensors", lambda data: data.replace(b"v_proj", b"w_proj"), "v_proj.weight is"),
        ("config.json", lambda data: data.replace(b"granitemoe", b"llama"), "'llama'"),
        ("config.json", lambda data: data.replace(b": 64", b": 32"), "has the shape"),
        ("config.json", lambda data: data.replace(b'layers": 3', b'layers": 2'), "no use for"),
        ("config.json", lambda data: data.replace(b": 128", b": null"), "no valid hidden_size"),
        ("tokenizer.json", lambda data: data[:50], "not a JSON object"),
        ("tokenizer.json", lambda data: data.replace(b"ByteLevel", b"Metaspace"), "byte-level"),
    ],
)
def test_a_bad_checkpoint_writes_nothing(checkpoint, tmp_path, capsys, name, edit, cause):
    (checkpoint / name).write_bytes(edit((checkpoint / name).read_bytes()))
    assert main(["convert", str(checkpoint), str(tmp_path / "m.gguf")]) == 2
    assert cause in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [checkpoint]


def test_a_full_disk_keeps_the_old_file(checkpoint, tmp_path):
    output = tmp_path / "m.gguf"
    output.write_bytes(b"old")
    done = subprocess.run(
        [sys.executable, "-B", "-m", "dsv41_stream", "convert", checkpoint, output, "--force"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000)),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, output.read_bytes()) == (1, b"old")
    assert "Make room" in done.stderr
    assert sorted(tmp_path.iterdir()) == [output, checkpoint]


@pytest.fixture
def hub(checkpoint, monkeypatch, capsys):
    """Stands in for Hugging Face, and records what had been said before each download."""
    import huggingface_hub

    said = []

    def download(repository, name, revision):
        said.append(capsys.readouterr().err)
        return str((checkpoint / name).resolve(strict=True))

    monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *a, **k: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return said


def test_the_demo_is_announced_and_fetched_once_by_racing_callers(hub, private_cache):
    with ThreadPoolExecutor(3) as pool:
        (path,) = set(pool.map(lambda _: demo.demo_model(), range(3)))
    assert demo.demo_model() == path
    assert path.parent == private_cache / "dsv41-stream"
    assert len(hub) == len(demo.FILES)
    assert demo.REPOSITORY in hub[0]
    assert str(path) in hub[0]
    assert np.isfinite(logits_of(path, [1, 2])).all()


def test_a_failed_download_is_one_clear_error(hub, checkpoint):
    (checkpoint / "model.safetensors").unlink()
    with pytest.raises(StreamError, match="could not be downloaded"):
        demo.demo_model()
    assert not demo.demo_path().exists()


def test_only_its_own_earlier_output_is_replaced(checkpoint, narrow_granite, tmp_path, capsys):
    output = tmp_path / "m.gguf"
    for kind in ("f32", "q8_0"):
        assert main(["convert", str(checkpoint), str(output), "--type", kind]) == 0
    output.write_bytes(narrow_granite.read_bytes())  # another model of the same architecture
    for arguments in ([checkpoint, output], [output]):  # the second would download the demo
        assert main(["convert", *map(str, arguments)]) == 2
        assert "--force" in capsys.readouterr().err
    assert output.read_bytes() == narrow_granite.read_bytes()
    assert main(["convert", str(checkpoint), str(output), "--force"]) == 0
    for name in ("model.safetensors", "tokenizer.json"):
        assert main(["convert", str(checkpoint), str(checkpoint / name), "--force"]) == 2

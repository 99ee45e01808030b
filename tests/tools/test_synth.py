import hashlib
from dataclasses import replace

import pytest

from dsv41_stream.runtime.models.registry import open_model
from dsv41_stream.tools.cli import main
from dsv41_stream.tools.synth import PROFILES, write_model

# The conformance outputs were computed on files with these digests.
DIGESTS = {
    (): ["b915e69c421655d4"],
    ("--draft",): ["ce0c0d21166497c9"],
    ("--vision",): ["65da30a0fdddb606"],
    ("--vision", "--dialect", "mainline"): ["00846e44a48b1284"],
    ("--revision", "1017"): ["9d2a0b93f0030e89"],
    ("--revision", "1017", "--draft"): ["4fdde07d7dfbdf8e"],
    ("--revision", "1017", "--dialect", "mainline"): ["c67e54b3f158c197"],
    ("--dialect", "mainline"): ["fbd0dbf342a1e96b"],
    ("--dialect", "mainline", "--shards", "4"): [
        "cdf7c1da9c3268b2",
        "3ed5cbc7dc5f8595",
        "01ff8d9465f60446",
        "5b0b02d8222b2ad8",
    ],
}


def digests(folder):
    return [hashlib.sha256(p.read_bytes()).hexdigest()[:16] for p in sorted(folder.glob("*.gguf"))]


@pytest.mark.parametrize("flags", DIGESTS, ids=" ".join)
def test_the_bytes_never_change(tmp_path, flags):
    assert main(["synth", "small", str(tmp_path / "a model.gguf"), *flags]) == 0
    assert digests(tmp_path) == DIGESTS[flags]


@pytest.mark.parametrize(
    ("dialect", "digest"), [("ds4", "4c345f81743d5b26"), ("mainline", "fe6fdcdad07e8901")]
)
def test_the_bytes_of_v4_never_change(tmp_path, dialect, digest):
    command = ["synth", "v4-small", str(tmp_path / "m.gguf")]
    assert main(command) == main([*command, "--dialect", dialect]) == 0  # it replaces its own
    assert (main([*command, "--draft", "--force"]), digests(tmp_path)) == (2, [digest])


@pytest.mark.slow
def test_the_bytes_with_the_real_vocabulary(shared, tmp_path):
    write_model(tmp_path / "m.gguf", "small", tokenizer=shared / "data/tokenizer.json")
    assert digests(tmp_path) == ["35aee68c70019b93"]


def test_holes_take_no_disk(tmp_path):
    profile = replace(PROFILES["small"], holes=True, n_routed_experts=384, engram_buckets=10**6)
    status = write_model(tmp_path / "m.gguf", profile).stat()
    assert status.st_size > 100 * status.st_blocks * 512
    open_model(tmp_path / "m.gguf").files.close()


def test_bad_requests_write_nothing(tmp_path):
    (tmp_path / "words.json").write_text("[]")
    for flags in [("--shards", "2", "--draft"), ("--tokenizer", str(tmp_path / "words.json"))]:
        status = main(["synth", "small", str(tmp_path / "m.gguf"), *flags])
        assert (status, digests(tmp_path)) == (2, [])


def test_only_its_own_earlier_output_is_replaced(tmp_path, narrow_granite):
    def synth(*flags):
        return main(["synth", "small", str(tmp_path / "m.gguf"), *flags])

    assert synth("--vision") == synth("--vision") == 0
    assert (synth("--draft"), digests(tmp_path)) == (2, DIGESTS["--vision",])
    assert (synth("--draft", "--force"), digests(tmp_path)) == (0, DIGESTS["--draft",])
    assert synth("--shards", "3") == synth("--shards", "3") == 0
    (tmp_path / "m-00003-of-00003.gguf").write_bytes(narrow_granite.read_bytes())
    before = digests(tmp_path)
    assert (synth("--shards", "3", "--revision", "1017"), digests(tmp_path)) == (2, before)


def test_an_earlier_encoder_is_replaced_in_either_dialect(tmp_path):
    path = write_model(tmp_path / "encoder.gguf", "small", vision=True)
    before = path.read_bytes()
    assert write_model(path, "small", vision=True, dialect="mainline").read_bytes() != before

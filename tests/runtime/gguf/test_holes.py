"""Downloads of the full size that lack some of their bytes."""

import json
import os

import pytest
from model_edits import span_of

from dsv41_stream import Engine, InputError
from dsv41_stream.tools.synth import write_model

PAGE = 4096


def trained(path):
    """The file no longer says that its weights are random."""
    path.write_bytes(path.read_bytes().replace(b"Random weights", b"Tuned, weights"))
    return path


def lose(model, name, start=0, size=None, written=False):
    """Turns part of a tensor into a hole, or into written zeros. Returns its file."""
    path, offset, whole = span_of(model, name)
    data = path.read_bytes()
    size = size or whole
    with path.open("wb") as file:
        file.write(data[: offset + start])
        file.write(bytes(size)) if written else file.seek(size, os.SEEK_CUR)
        file.write(data[offset + start + size :])
        file.truncate(len(data))
    return path


def opens(model, **options):
    with Engine.open(model, context_length=512, threads=1, **options):
        return True


@pytest.fixture
def model(small, tmp_path):
    (tmp_path / "m.gguf").write_bytes(small.read_bytes())
    return trained(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("blk.1.attn_q_b.weight", {"start": PAGE, "size": PAGE}),
        ("token_embd.weight", {"start": 4 * PAGE, "size": 4 * PAGE}),
        ("blk.2.ffn_up_exps.weight", {"written": True}),
        ("blk.1.engram_embd.weight", {"start": 300 * PAGE, "size": 40 * PAGE, "written": True}),
    ],
)
def test_missing_weights_are_refused(model, name, how):
    lose(model, name, **how)
    with pytest.raises(InputError, match=rf"m\.gguf has .*{name}.*Finish the download"):
        opens(model)


def test_a_later_shard_a_draft_and_an_encoder_are_refused_too(small, tmp_path):
    first = trained(write_model(tmp_path / "m.gguf", "small", shards=3))
    draft = trained(write_model(tmp_path / "draft.gguf", "small", draft=True))
    vision = trained(write_model(tmp_path / "vision.gguf", "small", vision=True))
    for path, name, options in [
        (first, "blk.3.ffn_down_exps.weight", {"model": first}),
        (draft, "fc.weight", {"model": small, "draft": draft}),
        (vision, "aligner.w2.weight", {"model": small, "vision": vision}),
    ]:
        spoiled = lose(path, name)
        assert spoiled != first
        with pytest.raises(InputError, match=f"{spoiled.name} has holes"):
            opens(**options)


def test_a_sparse_copy_of_a_whole_file_opens(model, tmp_path):
    data = model.read_bytes()
    with (tmp_path / "sparse.gguf").open("wb") as file:
        for at in range(0, len(data), PAGE):
            if any(page := data[at : at + PAGE]):
                os.pwrite(file.fileno(), page, at)
        file.truncate(len(data))
    assert (tmp_path / "sparse.gguf").stat().st_blocks < model.stat().st_blocks
    assert opens(tmp_path / "sparse.gguf")


def test_real_zeros_can_be_vouched_for_until_the_file_changes(model):
    marker = lose(model, "blk.0.ffn_gate_exps.weight").with_suffix(".gguf.verified")
    with pytest.raises(InputError, match=f"touch {marker}"):
        opens(model)
    marker.touch()
    assert opens(model)
    os.utime(model, ns=(0, marker.stat().st_mtime_ns + 1))
    with pytest.raises(InputError, match="has holes"):
        opens(model)


def test_a_plan_names_holes_and_unfit_mirrors(model, tmp_path, cli):
    lose(model, "output.weight")
    (tmp_path / "short.gguf").write_bytes(b"GGUF")
    mirrors = [tmp_path / "absent.gguf", tmp_path / "short.gguf"]
    done = cli("plan", model, "--json", "--mirror", mirrors[0], "--mirror", mirrors[1])
    notes = json.loads(done.stdout)["notes"]
    for words in ("has holes", "absent.gguf: No such file", "short.gguf has 4 bytes"):
        assert any(words in note for note in notes) and words in done.stderr

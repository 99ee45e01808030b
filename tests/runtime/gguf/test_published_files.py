"""Files as their publishers and downloaders leave them: shared shards, parts, holes, ds4 drafts."""

import os
import re
import shutil
import subprocess
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from drafting import block_after
from mock_files import ds4_draft, ds4_draft_entries, edited, write

from dsv41_stream import Engine, InputError
from dsv41_stream.runtime.models.deepseek_v41.revisions import SOURCE_COMMITS
from dsv41_stream.runtime.models.registry import open_model
from dsv41_stream.tools.synth import PROFILES, write_model

ENGRAM = "DeepSeek-V4.1-Flash-Engram-IQ4_NL.gguf"
SMALL = PROFILES["small"]


def logits(path):
    with Engine.open(path, context_length=64) as engine:
        return engine.context().feed(range(3, 23), all_logits=True)


def refusal(path, **options):
    with pytest.raises(InputError) as caught:
        open_model(path, **options)
    return str(caught.value)


def notices(path, **options):
    with closing(open_model(path, **options)) as model:
        return list(model.notices)


def test_nine_shards_with_ds4_keys_open_and_must_not_be_joined(small, tmp_path):
    first = write_model(tmp_path / "m.gguf", "small", shards=9)
    np.testing.assert_array_equal(logits(first), logits(small))
    joined = b"".join(shard.read_bytes() for shard in sorted(tmp_path.iterdir()))
    (tmp_path / "joined.gguf").write_bytes(joined)
    assert "never joined" in refusal(tmp_path / "joined.gguf")


def test_a_shard_that_builds_share_is_found_by_its_header(tmp_path):
    first = write_model(tmp_path / "a.gguf", "small", dialect="mainline", shards=6)
    want = logits(first)
    last = tmp_path / "a-00006-of-00006.gguf"
    last.rename(tmp_path / "b-00006-of-00006.gguf")  # another build's own, which will not do
    (tmp_path / "junk.gguf").write_text("<html>")
    assert f"{last} is missing. Download" in refusal(first)

    write(tmp_path / ENGRAM, {"general.architecture": "deepseek41"}, [])
    assert "four-shard sets' file has this name and size too, with an older" in refusal(first)

    shutil.copy(tmp_path / "b-00006-of-00006.gguf", tmp_path / ENGRAM)
    (tmp_path / "link.gguf").symlink_to(ENGRAM)
    np.testing.assert_array_equal(logits(first), want)

    shutil.copy(tmp_path / ENGRAM, tmp_path / "copy.gguf")
    assert f"both {ENGRAM} and copy.gguf claim to be shard 6 of 6" in refusal(first)


def test_parts_get_the_command_that_joins_them(small, tmp_path):
    content = small.read_bytes()
    cut = len(content) - 1_000_003
    whole = tmp_path / "it's a model.gguf"
    first = tmp_path / f"{whole.name}.part1"
    second = tmp_path / f"{whole.name}.part2"
    second.write_bytes(content[cut:])
    assert f"Download {first.name} beside it" in refusal(second)
    first.write_bytes(content[: cut - 500_000])
    assert "are missing from the parts" in refusal(first)
    first.write_bytes(content[: cut + 500_000])
    assert "a join was interrupted" in refusal(first)

    first.write_bytes(content[:cut])
    assert refusal(first) == refusal(second) == refusal(whole)
    command = refusal(first).partition("needs 1,000,003 more bytes: ")[2]
    subprocess.run(["sh", "-c", command], check=True)
    assert whole.read_bytes() == content
    assert notices(whole) == []


def test_a_download_that_has_begun_opens_only_for_planning(narrow_granite, tmp_path):
    content = narrow_granite.read_bytes()
    path = tmp_path / "m.gguf"
    path.write_bytes(content[:100_000])
    [notice] = notices(path, allow_truncated=True)
    assert f"{len(content) - 100_000:,} of {len(content):,} bytes are missing" in notice
    assert refusal(path) == notice


def test_holes_in_the_weights_get_a_notice(small, tmp_path):
    path = shutil.copy(small, tmp_path / "m.gguf")
    assert notices(path) == []
    size = path.stat().st_size
    os.truncate(path, size * 4 // 5)
    os.truncate(path, size)
    [notice] = notices(path)
    unwritten = re.match(rf"{re.escape(str(path))} has holes where ([\d,]+) bytes", notice)[1]
    assert 0.15 * size < int(unwritten.replace(",", "")) <= 0.2 * size  # the rest is padding


def test_a_profile_with_holes_still_runs(tmp_path):
    path = write_model(tmp_path / "m.gguf", replace(SMALL, holes=True))
    [notice] = notices(path)
    assert "the first in blk.0.ffn_gate_exps.weight" in notice
    assert np.isfinite(logits(path)).all()


def guesses(target, draft):
    with Engine.open(target, draft=draft, context_length=64) as engine:
        context = engine.context()
        context.feed(range(3, 23))
        return block_after(engine, context, 7)


def test_a_ds4_draft_guesses_as_the_same_weights_do_in_the_other_layout(small, tmp_path):
    want = guesses(small, write_model(tmp_path / "dflash.gguf", "small", draft=True))
    other_keys = {
        "general.architecture": "deepseek4-dspark",
        "dspark.n_routed_experts": None,
        "dspark.num_experts_per_tok": None,
        "dspark.expert_count": 8,
        "dspark.expert_used_count": 3,
    }
    other_names = {f"markov_w{n}.weight": f"mtp.2.markov_head.markov_w{n}.weight" for n in (1, 2)}
    for path in (
        ds4_draft(tmp_path / "ds4.gguf"),
        ds4_draft(tmp_path / "other.gguf", other_keys, ds4_draft_entries(SMALL, 512, other_names)),
    ):
        got = guesses(small, path)
        np.testing.assert_array_equal(got.logits, want.logits)
        np.testing.assert_array_equal(got.confidence, want.confidence)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"dspark.target_layer_ids": [37, 38, 39]}, "another model"),
        ({"dspark.markov_rank": 256}, "dspark.markov_rank is 256"),
        ({"dspark.n_routed_experts": 9}, "mtp.0.ffn_gate_inp.weight has the shape"),
        ({"dspark.noise_token_id": 128799}, "dspark.noise_token_id is 128799"),
    ],
    ids=str,
)
def test_a_ds4_draft_that_does_not_fit(small, tmp_path, keys, cause):
    assert cause in refusal(small, draft=ds4_draft(tmp_path / "d.gguf", keys))


def test_a_ds4_draft_is_neither_a_model_nor_another_vocabularys_draft(small, tmp_path):
    path = ds4_draft(tmp_path / "d.gguf", entries=ds4_draft_entries(SMALL, 544))
    assert "give it as --draft" in refusal(path)
    assert "another model" in refusal(small, draft=path)


@pytest.mark.parametrize(
    ("target_mark", "draft_mark", "revision", "warned"),
    [
        ("september", "1017", "auto", True),
        ("1017", "september", "auto", True),
        ("1017", "1017", "september", True),
        ("1017", "1017", "auto", False),
        (None, "1017", "auto", False),
        ("1017", None, "auto", False),
    ],
)
def test_a_draft_of_another_revision_gets_a_warning(
    tmp_path, target_mark, draft_mark, revision, warned
):
    source = "general.source.revision"
    target = edited(tmp_path / "m.gguf", {source: SOURCE_COMMITS.get(target_mark)})
    draft = ds4_draft(tmp_path / "d.gguf", {source: SOURCE_COMMITS.get(draft_mark)})
    found = notices(target, draft=draft, revision=revision)
    assert any("Use the model's own draft" in notice for notice in found) == warned

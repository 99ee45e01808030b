"""The state folder: whose conversations it gives back, which it deletes, and what a find costs."""

import errno
import os
import shutil

import pytest
from chatting import Answer, prose, user
from model_edits import flip_bit
from paths import SAMPLES

from dsv41_stream import Engine
from dsv41_stream.core.disk.index import PrefixHash, file_name
from dsv41_stream.kv_cache import serialization

# The one message of each conversation in samples/state-v1. Two releases wrote one each.
OLD_MESSAGES = ("0123456789", "9876543210")


def open_engine(model, folder, **options):
    return Engine.open(model, state_dir=folder, contexts=1, context_length=64, threads=1, **options)


def reused(engine, text, **options):
    """Whether the whole prompt was."""
    end = Answer(engine.chat([user(text)], think="off", max_tokens=1, **options)).end
    return end.cached_tokens == end.prompt_tokens - 1


def change_an_expert(model):
    flip_bit(model, "blk.1.ffn_up_exps.weight", 1.5 / 24)  # the middle of the second of 24


def test_conversations_follow_the_weights_and_not_the_name(small, tmp_path):
    model = shutil.copy(small, tmp_path / "model.gguf")
    with open_engine(model, tmp_path / "state") as engine:
        reused(engine, prose(0, 20))
        change_an_expert(model)  # before the conversation is saved
    with open_engine(model, tmp_path / "state") as engine:
        assert not reused(engine, prose(0, 20))
    with open_engine(small, tmp_path / "state") as engine:
        assert reused(engine, prose(0, 20))


def test_a_version_1_folder_is_reused_by_the_first_model_that_finds_it(small, tmp_path, caplog):
    folder = shutil.copytree(SAMPLES / "state-v1", tmp_path / "state")
    model = shutil.copy(small, tmp_path / "small.gguf")
    open_engine(model, folder).close()
    change_an_expert(model)
    with open_engine(model, folder) as engine:
        assert not any(reused(engine, text) for text in OLD_MESSAGES)
    with open_engine(small, folder) as engine:
        assert not reused(engine, OLD_MESSAGES[0], cache_salt="someone else")
        assert all(reused(engine, text) for text in OLD_MESSAGES)
    assert not list(folder.glob("v1-*.context"))  # each was saved again, as version 2
    assert not caplog.messages


def test_the_samples_of_todays_formats_load(small, tmp_path):
    """They also pin the identity: a change to it would orphan what users have saved."""
    with open_engine(small, shutil.copytree(SAMPLES / "state-v2", tmp_path / "state")) as engine:
        assert reused(engine, OLD_MESSAGES[0])
        context = engine.context()
        context.load(SAMPLES / "context-v3.bin")
        assert context.tokens == list(range(3, 15))


def test_a_full_folder_keeps_every_conversation_that_fits(small, tmp_path, caplog):
    texts = [prose(seed, 30) for seed in range(3)]
    with open_engine(small, tmp_path) as engine:
        reused(engine, texts[0])
    cap = int(2.5 * next(tmp_path.iterdir()).stat().st_size)
    with open_engine(small, tmp_path, state_size=cap) as engine:  # two on disk, one in memory
        assert [reused(engine, text) for text in texts * 3] == [True, False, False] + [True] * 6
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= cap
    assert not caplog.messages


def test_the_folder_is_listed_only_after_someone_else_changed_it(small, tmp_path, monkeypatch):
    folder = tmp_path / "state"
    with open_engine(small, tmp_path / "other") as engine:
        reused(engine, prose(9, 20))
    folder.mkdir()
    for number in range(500):
        hashes = [PrefixHash(number % 40, number), PrefixHash(50, number + 500)]
        (folder / file_name(1 + number % 2, hashes)).write_bytes(b"x")
    listings = []
    scandir = os.scandir
    with open_engine(small, folder) as engine:
        monkeypatch.setattr(os, "scandir", lambda path: listings.append(path) or scandir(path))
        assert [reused(engine, prose(seed, 20)) for seed in (0, 1, 0)] == [False, False, True]
        assert folder not in listings
        shutil.copy(next((tmp_path / "other").iterdir()), folder)
        os.utime(folder, ns=(0, 0))  # the clock may not have ticked
        assert reused(engine, prose(9, 20))


@pytest.mark.parametrize("code", [errno.EMFILE, errno.EIO])
def test_a_file_that_could_not_be_read_is_tried_again(small, tmp_path, monkeypatch, code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    with open_engine(small, tmp_path) as engine:
        reused(engine, prose(0, 20))
    with open_engine(small, tmp_path) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(serialization, "_verify", fail)
            patch.setattr(serialization, "settle", fail)
            patch.setattr(os, "scandir", fail)
            assert [reused(engine, prose(seed, 20)) for seed in (0, 1)] == [False, False]
        assert reused(engine, prose(0, 20))

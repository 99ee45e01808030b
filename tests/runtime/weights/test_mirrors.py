"""Copies of the model share the reads, and a bad one costs a notice and no wrong bit."""

import logging
import os
import shutil

import numpy as np
import pytest
from drives import break_descriptors

from dsv41_stream import Engine
from dsv41_stream.expert_store import mirrors
from dsv41_stream.expert_store.files import Extent
from dsv41_stream.expert_store.mirrors import Drive, Mirrors
from dsv41_stream.runtime.weights import mirror_check
from dsv41_stream.tools.synth import write_model

FIRST = list(range(10, 30))
SECOND = list(range(200, 220))
OPTIONS = {"mem_budget": "1G", "context_length": 64, "cache_slots": 8, "threads": 1}


@pytest.fixture(scope="module")
def expected(small):
    with Engine.open(small, **OPTIONS) as engine:
        context = engine.context()
        return context.feed(FIRST), context.feed(SECOND)


@pytest.fixture
def copy(small, tmp_path):
    yield shutil.copy(small, tmp_path / "copy.gguf")
    (tmp_path / "copy.gguf").unlink(missing_ok=True)


@pytest.fixture
def prefer_mirrors(monkeypatch):
    """Timing decides nothing: a mirror gets every read that it can serve."""

    def speed(files, kind, measure=mirror_check._speed):
        assert measure(files, kind) > 0
        return 1e12 if isinstance(next(iter(files)), mirrors.MirrorFile) else 1

    monkeypatch.setattr(mirror_check, "_speed", speed)


def mirror_notes(engine):
    return [note for note in engine.plan.notes if "mirror" in note]


def flip(path, at, count=1):
    """As `rsync --inplace --times` would: the size and the date stay."""
    status = os.stat(path)
    with open(path, "r+b") as file:
        file.seek(at)
        changed = ~np.frombuffer(file.read(count), np.uint8)
        file.seek(at)
        file.write(changed.data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("io", ["direct", "mmap"])
@pytest.mark.parametrize("fault", ["rewritten", "truncated", "unreadable"])
def test_a_mirror_that_fails_later_is_dropped(
    small, copy, io, fault, expected, prefer_mirrors, caplog
):
    descriptors = len(os.listdir("/proc/self/fd"))
    with Engine.open(small, mirrors=[copy], io=io, **OPTIONS) as engine:
        assert not mirror_notes(engine)
        _, drive = engine._core.loaded.reader.mirrors.drives
        loaded = drive.bytes_given
        context = engine.context()
        assert np.array_equal(context.feed(FIRST), expected[0])
        assert drive.bytes_given > loaded
        caplog.clear()
        if fault == "rewritten":
            flip(copy, 0, os.path.getsize(copy))
        elif fault == "truncated":
            os.truncate(copy, 1 << 20)
        else:
            break_descriptors(*drive.copies.values())
        assert np.array_equal(context.feed(SECOND), expected[1])
        assert engine._core.loaded.reader.kind == io
    [(_, level, message)] = caplog.record_tuples
    assert level == logging.WARNING and message.startswith(f"Reading without the mirror {copy}.")
    assert len(os.listdir("/proc/self/fd")) == descriptors


def test_unfit_mirrors_get_a_note_each(small, copy, tmp_path, expected, prefer_mirrors):
    size = os.path.getsize(small)
    damaged = shutil.copy(small, tmp_path / "damaged.gguf")
    flip(damaged, size - 1)
    (tmp_path / "short.gguf").write_bytes(b"GGUF")
    (tmp_path / "empty").mkdir()
    reasons = [
        (damaged, f"at byte {size - 1:,}"),
        (tmp_path / "short.gguf", "has 4 bytes"),
        (tmp_path / "absent.gguf", "No such file"),
        (tmp_path / "empty", "none in it"),
        (small, "itself"),
        (copy, "itself"),
    ]
    with Engine.open(small, mirrors=[copy, *(path for path, _ in reasons)], **OPTIONS) as engine:
        for note, (path, reason) in zip(mirror_notes(engine), reasons, strict=True):
            assert f"mirror {path}." in note and reason in note
        assert np.array_equal(engine.context().feed(FIRST), expected[0])


def test_every_byte_is_compared_once_and_again_after_any_write(small, copy, monkeypatch, caplog):
    monkeypatch.setattr(mirror_check, "SAMPLES", 0)

    def start():
        caplog.clear()
        with Engine.open(small, mirrors=[copy], **OPTIONS) as engine:
            return "Comparing" in caplog.text, bool(mirror_notes(engine))

    assert start() == (True, False)
    assert start() == (False, False)
    flip(copy, 9_000_000)
    assert start() == (True, True)


def test_samples_find_decay_that_leaves_no_stamp(small, copy, monkeypatch, private_cache):
    monkeypatch.setattr(mirror_check, "identity", lambda file: ())
    Engine.open(small, mirrors=[copy], **OPTIONS).close()
    assert list(private_cache.glob("*/mirrors/*"))
    flip(copy, 9_000_000)
    with Engine.open(small, mirrors=[copy], **OPTIONS) as engine:
        assert "at byte 9,000,000" in mirror_notes(engine)[0]
    assert not list(private_cache.glob("*/mirrors/*"))


@pytest.mark.parametrize("held, profile", [("some shards", "small"), ("all, renamed", "v4-small")])
def test_shards_are_mirrored(tmp_path, held, profile, prefer_mirrors):
    home = tmp_path / "home"
    other = tmp_path / "other"
    home.mkdir()
    other.mkdir()
    write_model(home / "m.gguf", profile, dialect="mainline", shards=3)
    shards = sorted(home.iterdir())
    if held == "some shards":
        copies = [shutil.copy(shard, other) for shard in shards[1:]]
    else:
        copies = [shutil.copy(shard, other / f"x{shard.name}") for shard in shards]
    with Engine.open(shards[0], **OPTIONS) as engine:
        alone = engine.context().feed(FIRST)
    for path in (other, copies[0]):
        with Engine.open(shards[0], mirrors=[path], **OPTIONS) as engine:
            assert np.array_equal(engine.context().feed(FIRST), alone)
            _, drive = engine._core.loaded.reader.mirrors.drives
            assert drive.bytes_given and len(drive.copies) == len(copies)
    shutil.rmtree(tmp_path)


def test_a_sweep_is_shared_by_speed_and_a_miss_avoids_a_slow_drive(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(mirrors, "perf_counter", lambda: clock[0])
    drives = Mirrors(Drive("", {"m": "fast"}, 7e9), [Drive("usb", {"m": "slow"}, 1e9)], print)
    part = Extent("m", 0, 3 << 20)
    assert [drives.choose(part) for _ in range(800)].count("slow") == pytest.approx(100, abs=1)
    clock[0] += 1
    assert [drives.choose(part) for _ in range(3)] == ["fast"] * 3
    assert drives.choose(Extent("draft", 0, 1)) == "draft"

"""Quantized dense weights are kept on disk, and no kept file can change a bit."""

import errno
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from drives import fail
from narrow_granite import write_narrow_granite
from paths import SAMPLES

from dsv41_stream import Engine
from dsv41_stream.runtime.weights import converted, dense_cache, identity
from dsv41_stream.runtime.weights.dense_file import DenseFile
from dsv41_stream.runtime.weights.identity import DenseHash


@pytest.fixture(scope="module")
def granite(models):
    path = models / "dense cache.gguf"
    write_narrow_granite(path, weight_type="Q8_0", hidden_size=256, intermediate_size=256)
    time.sleep(0.03)  # a file that is newer than the clock's tick gets no receipt
    return path


@pytest.fixture
def folder(private_cache):
    return private_cache / "dsv41-stream" / "dense"


@pytest.fixture
def start(monkeypatch):
    """Opens a model. Gives its logits and identity, and what was done to its original weights."""
    done = set()

    def spy(module, name):
        work = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given: done.add(name) or work(*given))

    spy(converted, "_quantize")
    spy(identity, "_hash_dense")

    def start(model, dense="q6_k", **options):
        done.clear()
        reports = []
        options |= {"context_length": 32, "threads": 1, "progress": lambda *r: reports.append(r)}
        with Engine.open(model, dense=dense, **options) as engine:
            logits = engine.context().feed([3, 4, 5]).tobytes()
            result = logits, engine._core.loaded.model.files.identity
        assert reports == sorted(reports) and reports[-1][0] == reports[-1][1]
        return result, set(done)

    return start


def flip(path, at):
    status = os.stat(path)
    with open(path, "r+b") as file:
        file.seek(at)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 0x40]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_only_the_first_start_quantizes_and_a_copy_is_only_hashed(granite, start, tmp_path):
    want, done = start(granite)
    assert done == {"_quantize"}
    assert start(granite) == start(granite, io="mmap") == (want, set())
    copy = shutil.copy(granite, tmp_path / "copy.gguf")
    time.sleep(0.03)
    assert start(copy) == (want, {"_hash_dense"})
    assert start(copy) == (want, set())


@pytest.mark.parametrize("fault", ["a bit", "checksum", "truncated", "another's", "receipt"])
def test_a_damaged_file_is_made_again(granite, start, folder, fault):
    want, _ = start(granite)
    [kept] = folder.glob("*.dense")
    [receipt] = folder.glob("*.json")
    if fault == "truncated":
        os.truncate(kept, 9000)
    elif fault == "another's":
        start(granite, "q5_k")
        [other] = set(folder.glob("*.dense")) - {kept}
        other.replace(kept)
    elif fault == "receipt":
        receipt.write_text(receipt.read_text().replace('": "', '": "1'))
    else:
        flip(kept, 9000 if fault == "a bit" else kept.stat().st_size - 1)
    assert start(granite) == (want, {"_quantize"})
    assert start(granite) == (want, set())


def test_a_model_that_is_changed_in_place_gets_its_own_weights(granite, start, tmp_path):
    model = shutil.copy(granite, tmp_path / "model.gguf")
    time.sleep(0.03)
    before, _ = start(model)
    with Engine.open(model, dense="q6_k", context_length=32) as engine:
        at = engine._core.loaded.model.weights.converted[-1].source.offset
    flip(model, at + 5)
    after, done = start(model)
    assert "_quantize" in done and after[0] != before[0] and after[1] != before[1]


def test_a_changed_quantizer_does_not_use_the_old_ones_file(granite, start, monkeypatch):
    start(granite)
    monkeypatch.setattr(dense_cache, "_kernels", SimpleNamespace(quantize=lambda *_: None))
    assert start(granite)[1] == {"_quantize"}


def test_the_least_recently_used_goes_to_keep_the_cap(granite, start, folder, monkeypatch):
    start(granite)
    [first] = folder.glob("*.dense")
    theirs = folder / "123e4567-e89b-12d3-a456-426614174000.json"
    left_by_a_kill = folder / f".{first.name[:48]}.0123456789ab.partial"
    for path in (theirs, left_by_a_kill):
        path.write_bytes(first.read_bytes())
    monkeypatch.setattr(dense_cache, "CAP", first.stat().st_size * 3 // 2)
    start(granite, "q5_k")
    assert theirs.exists() and not first.exists() and start(granite, "q5_k")[1] == set()
    assert not left_by_a_kill.exists()


@pytest.mark.parametrize("fault", ["full", "no folder", "over the cap", "in memory"])
def test_failing_to_keep_them_costs_a_notice(granite, start, folder, fault, monkeypatch, caplog):
    if fault == "full":
        monkeypatch.setattr(os, "fdatasync", lambda fd: fail(errno.ENOSPC))
    elif fault == "no folder":
        folder.parent.mkdir()
        folder.touch()
    elif fault == "over the cap":
        monkeypatch.setattr(dense_cache, "CAP", 1000)
    else:
        assert dense_cache._is_in_memory(type(folder)("/dev/shm"))
        monkeypatch.setattr(dense_cache, "_is_in_memory", lambda folder: True)
    assert start(granite)[1] == {"_quantize"}
    assert "could not be kept" in caplog.text and not list(folder.glob("*"))


def test_two_starts_at_once_leave_one_sound_file(granite, start, folder):
    with ThreadPoolExecutor() as pool:
        (first, _), (second, _) = pool.map(start, [granite] * 2)
    assert start(granite) == (first, set()) and first == second
    assert sorted(path.suffix for path in folder.iterdir()) == [".dense", ".json"]


def test_the_sample_of_version_1_opens():
    with closing(DenseFile(SAMPLES / "dense-v1.dense", "sample", [210, 420])) as kept:
        digests = []
        for number, extent in enumerate(kept.extents):
            data = np.zeros(extent.size, np.uint8)
            kept.read_into(data.data, extent.offset)
            assert data.tolist() == [(i + number) % 251 for i in range(extent.size)]
            hashed = DenseHash(extent.size)
            hashed.add(0, data.data)
            digests.append(hashed.digest)
        assert kept.is_sound(digests) and not kept.is_sound(digests[::-1])

"""The readers' queue and the row cache, on a real file."""

import os
import threading
from concurrent.futures import CancelledError
from contextlib import closing

import gguf
import numpy as np
import pytest

from dsv41_stream.engram.tables import E4M3, MXFP8, SCALES_LAST, RowTable
from dsv41_stream.errors import BudgetError, ReadError
from dsv41_stream.expert_store import readers
from dsv41_stream.expert_store.files import Extent, ModelFile
from dsv41_stream.expert_store.memory import PAGE, allocate
from dsv41_stream.expert_store.read_pool import BACKGROUND_DEPTH, THREADS, wait_all
from dsv41_stream.expert_store.readers import FileReader
from dsv41_stream.expert_store.rows import RowCache
from dsv41_stream.tools.common.drive import cached_bytes

DATA = np.random.default_rng(0).integers(0, 256, (4 << 20) + 100, np.uint8)
ROW = 264
TABLE = DATA[96:][: len(DATA[96:]) // ROW * ROW].reshape(-1, ROW)


@pytest.fixture
def file(tmp_path):
    with (tmp_path / "data").open("wb") as out:
        out.write(DATA.data)
        out.flush()
        os.fsync(out.fileno())  # dirty pages cannot be dropped
    with closing(ModelFile(tmp_path / "data")) as file:
        file.check_unchanged()
        file.drop_pages(0, file.size)
        yield file


@pytest.fixture
def reader():
    with closing(FileReader()) as reader:
        yield reader


def start(reader, extent):
    room = allocate(extent.room)
    return reader.submit(extent, room), room[extent.lead :][: extent.size]


def occupy(reader, threads):
    """Each `release()` of the result frees one thread."""
    gate = threading.Semaphore(0)
    arrived = threading.Barrier(threads + 1)
    for _ in range(threads):
        reader.pool.submit(lambda: (arrived.wait(60), gate.acquire(timeout=60)))
    arrived.wait(60)
    return gate


def test_reads_that_go_well_never_reach_python(file, reader, monkeypatch):
    if file.direct_fd is None:
        pytest.skip("this file system has no direct reads")
    monkeypatch.setattr(os, "preadv", None)
    extents = [Extent(file, at, 70_000) for at in (0, 5000, len(DATA) - 70_000)]
    for extent in extents:
        read, data = start(reader, extent)
        read.result()
        assert np.array_equal(data, DATA[extent.offset :][: extent.size])
    cache = RowCache(Extent(file, 96, TABLE.size), ROW, 8, reader)
    assert np.array_equal(cache.gather(np.array([7, 3, 7])), TABLE[[7, 3, 7]])
    assert reader.bytes_read == 3 * 70_000 + 2 * ROW


def test_urgent_work_goes_before_background_work(reader):
    gate = occupy(reader, THREADS)
    order = []
    with reader.background():
        late = [reader.pool.submit(order.append, name) for name in ("ahead 1", "ahead 2")]
    urgent = [reader.pool.submit(order.append, name) for name in ("miss 1", "miss 2")]
    gate.release()
    wait_all(urgent)
    assert order == ["miss 1", "miss 2"]  # and the rest of the threads keep the others back
    late[1].result(60)  # until someone needs one
    assert order[2:] == ["ahead 2"]
    ended = threading.Event()
    late[0].add_done_callback(lambda _: ended.set())
    gate.release(THREADS - BACKGROUND_DEPTH)
    assert ended.wait(60)
    gate.release(THREADS)


def test_a_cancelled_read_never_writes_and_closing_cancels_the_queue(file, reader):
    gate = occupy(reader, THREADS)
    (first, untouched), (second, _) = [start(reader, Extent(file, 0, PAGE)) for _ in range(2)]
    assert first.cancel()
    with pytest.raises(TimeoutError):
        second.result(0.01)
    threading.Thread(target=lambda: (wait_all([second]), gate.release(THREADS))).start()
    reader.close()
    assert not untouched.any()
    for read in (first, second):
        with pytest.raises(CancelledError):
            read.result()
    assert not [thread for thread in threading.enumerate() if "dsv41-read" in thread.name]


def test_a_read_in_c_calls_back(file, reader):
    gate = occupy(reader, THREADS)
    read, data = start(reader, Extent(file, 0, PAGE))
    ended = threading.Semaphore(0)
    read.add_done_callback(lambda _: ended.release())
    gate.release(THREADS)
    assert ended.acquire(timeout=60)
    read.add_done_callback(lambda _: ended.release())
    assert ended.acquire(blocking=False)
    assert np.array_equal(data, DATA[:PAGE])
    assert reader.bytes_read == PAGE


def test_reads_into_new_memory_ask_for_room_at_each_step(file, reader, monkeypatch):
    monkeypatch.setattr(readers, "WATCH_STEP", 2 * PAGE)
    asked = []

    def check_free(size):
        asked.append(size)
        if len(asked) == 2:
            raise BudgetError("The host is full.")

    reader.watch(5 * PAGE, check_free)
    errors = [start(reader, Extent(file, 0, PAGE))[0].exception() for _ in range(9)]
    assert [error is not None for error in errors] == [i == 2 for i in range(9)]
    assert asked == [2 * PAGE, 2 * PAGE, 2 * PAGE, PAGE]


@pytest.mark.parametrize("in_c", [True, False])
def test_rows_are_exact_and_leave_no_page_cache(file, in_c, monkeypatch):
    monkeypatch.setattr(FileReader, "in_c", in_c)
    whole = Extent(file, 0, file.size)
    before = cached_bytes(whole)  # all of it, on a file system that lives in memory
    rng = np.random.default_rng(1)
    with closing(FileReader()) as reader:
        cache = RowCache(Extent(file, 96, TABLE.size), ROW, 500, reader)
        batches = [np.append(rng.integers(len(TABLE), size=700), len(TABLE) - 1) for _ in range(6)]
        reads = [reader.pool.submit(cache.gather, ids) for ids in batches]
        for ids, read in zip(batches, reads, strict=True):
            assert np.array_equal(read.result(), TABLE[ids])
        assert cache.hits + cache.misses == 6 * 701

        file.drop_pages(0, file.size)
        ids = rng.integers(len(TABLE), size=2000)
        assert np.array_equal(cache.gather(ids), TABLE[ids])
        assert cached_bytes(whole) <= before
        cache.gather(np.array([5]))
        hits = cache.hits
        assert np.array_equal(cache.gather(np.array([5])), TABLE[[5]])
        assert cache.hits == hits + in_c


def test_rows_of_a_changed_file_are_neither_given_nor_kept(file, reader):
    cache = RowCache(Extent(file, 96, TABLE.size), ROW, 8, reader)
    file.path.write_bytes(bytes(len(DATA)))
    for _ in range(2):
        with pytest.raises(ReadError, match="data was truncated or rewritten"):
            cache.gather(np.array([3]))
    file.path.write_bytes(DATA.data)
    assert np.array_equal(cache.gather(np.array([3])), TABLE[[3]])


@pytest.mark.parametrize("outside", [-1, len(TABLE)])
def test_a_row_outside_its_table_is_refused(file, reader, outside):
    with pytest.raises(ValueError, match="outside its table"):
        RowCache(Extent(file, 96, TABLE.size), ROW, 8, reader).gather(np.array([outside]))


def plainly_decoded(raw, encoding, width):
    if encoding not in (SCALES_LAST, MXFP8):
        return gguf.dequantize(raw, gguf.GGMLQuantizationType[encoding])
    if encoding == SCALES_LAST:
        codes, scales = raw[:, :width].reshape(len(raw), -1, 32), raw[:, width:]
    else:
        runs = raw.reshape(len(raw), -1, 33)
        codes, scales = runs[..., 1:], runs[..., 0]
    powers = np.where(scales == 255, np.nan, 2.0 ** (scales - 127.0)).astype(np.float32)
    return (E4M3[codes] * powers[..., None]).reshape(len(raw), width)


@pytest.mark.parametrize("width", [32, 96, 256])
@pytest.mark.parametrize(
    ("encoding", "run_bytes"), [(SCALES_LAST, 33), (MXFP8, 33), ("Q8_0", 34), ("IQ4_NL", 18)]
)
def test_c_decodes_any_bytes_as_numpy_does(encoding, run_bytes, width):
    raw = DATA[: 900 * width // 32 * run_bytes].reshape(900, -1)
    table = RowTable(Extent(None, 0, raw.size), len(raw), width, encoding)
    with np.errstate(all="ignore"):
        expected = plainly_decoded(raw, encoding, width)
    decoded = table.decode(raw)
    assert np.array_equal(decoded, expected, equal_nan=True)
    assert np.array_equal(np.signbit(decoded[expected == 0]), np.signbit(expected[expected == 0]))

"""A bad disk: each fault is retried, falls back with the same output, or gives a clear error."""

import errno
import fcntl
import hashlib
import itertools
import os
import random
import re
import resource
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import pytest
import zstandard
from drives import break_descriptors, fail, reading_with

from dsv41_stream import Engine, StreamError
from dsv41_stream.errors import InputError, ReadError
from dsv41_stream.expert_store import readers
from dsv41_stream.expert_store.arena import ExpertFiles, SlotArena, SlotLayout
from dsv41_stream.expert_store.cache import ExpertCache
from dsv41_stream.expert_store.files import Extent, ModelFile
from dsv41_stream.expert_store.memory import allocate
from dsv41_stream.expert_store.policies import Lru
from dsv41_stream.expert_store.rows import RowCache
from dsv41_stream.runtime.models.registry import open_model
from dsv41_stream.tools.synth import write_model

FIRST, SECOND = list(range(10, 30)), list(range(200, 220))
OPTIONS = {"mem_budget": "1G", "context_length": 64, "cache_slots": 8, "backend": "cpu"}
each_reader = pytest.mark.parametrize("io", ["direct", "mmap"])
preadv = os.preadv


@pytest.fixture(scope="module")
def expected(small):
    with Engine.open(small, **OPTIONS) as engine:
        context = engine.context()
        return context.feed(FIRST), context.feed(SECOND)


@pytest.fixture
def copy(small, tmp_path):
    shutil.copy(small, tmp_path / "model.gguf")
    return tmp_path / "model.gguf"


@contextmanager
def after_first(path, io, expected):
    """A context that must still give SECOND's exact logits when the block has ended."""
    with Engine.open(path, io=io, **OPTIONS) as engine:
        context = engine.context()
        assert np.array_equal(context.feed(FIRST), expected[0])
        yield context
        assert context.tokens == FIRST
        assert np.array_equal(context.feed(SECOND), expected[1])


def short(fd, buffers, offset):
    count = preadv(fd, buffers, offset)
    return count if count <= 5000 else 5000


@each_reader
@pytest.mark.parametrize("fault", ["short", "EINTR", "EAGAIN", "EIO"])
def test_a_passing_fault_changes_nothing(small, io, fault, expected, monkeypatch):
    fired = set()

    def read(fd, buffers, offset):
        if fault == "short" and len(buffers[0]) > 5000:
            fired.add(offset)
            return short(fd, buffers, offset)
        if fault == "short" or offset in fired:
            return preadv(fd, buffers, offset)
        fired.add(offset)
        buffers[0][:] = b"\xff" * len(buffers[0])
        fail(getattr(errno, fault))

    reading_with(monkeypatch, read)
    with after_first(small, io, expected):
        before_second = len(fired)
    assert 0 < before_second < len(fired)


@each_reader
@pytest.mark.parametrize("code", [errno.EIO, errno.EINTR, errno.EINVAL], ids=errno.errorcode.get)
@pytest.mark.parametrize("good_reads", [0, 150])
def test_a_lasting_fault_fails_one_step(small, io, code, good_reads, expected, monkeypatch):
    calls = itertools.count()
    with after_first(small, io, expected) as context, monkeypatch.context() as patch:
        reading_with(patch, lambda *call: preadv(*call) if next(calls) < good_reads else fail(code))
        with pytest.raises(ReadError, match=f"{small.name}: {os.strerror(code)}. Check the drive"):
            context.feed(SECOND)


@each_reader
def test_a_read_that_the_kernel_refuses_names_the_file(copy, io):
    with Engine.open(copy, io=io, **OPTIONS) as engine:
        context = engine.context()
        context.feed(FIRST)
        break_descriptors(engine._core.loaded.model.files.files[0])
        with pytest.raises(ReadError, match=r"model\.gguf: Bad file descriptor"):
            context.feed(SECOND)


def test_a_refused_direct_open_falls_back(small, expected, monkeypatch):
    refused = []

    def no_direct(path, flags, *rest, real=os.open, **named):
        if flags & os.O_DIRECT:
            refused.append(path)
            fail(errno.EINVAL)
        return real(path, flags, *rest, **named)

    monkeypatch.setattr(os, "open", no_direct)
    with after_first(small, "direct", expected):
        assert refused


def test_a_direct_read_refused_later_falls_back(small, expected, monkeypatch):
    refused = []

    def no_direct(fd, *rest):
        if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
            refused.append(fd)
            fail(errno.EINVAL)
        return preadv(fd, *rest)

    with after_first(small, "direct", expected):
        reading_with(monkeypatch, no_direct)
    assert 0 < len(refused) <= readers.THREADS  # those under way: no later read asks again


POISON = 300  # a token that only the failing request uses


def talk(engine, text, choose):
    """`choose(step)` gives each token. The result is the logits that each was chosen from."""
    seen = []

    def force(generated, logits):
        seen.append(logits.copy())
        forced = np.full_like(logits, -np.inf)
        forced[choose(len(generated))] = 0
        return forced

    messages = [{"role": "user", "content": text}]
    list(engine.chat(messages, max_tokens=12, logits_processors=[force], think="off", reuse=False))
    return np.array(seen)


@pytest.mark.parametrize("fault", ["unreadable", "not finite"])
def test_a_failure_in_a_batch_is_one_requests_alone(copy, fault, monkeypatch):
    with closing(open_model(copy)) as model:
        row_bytes = model.embedding.row_bytes
        poisoned_at = model.embedding.extent.offset + POISON * row_bytes
    if fault == "not finite":
        with copy.open("r+b") as file:
            file.seek(poisoned_at)
            file.write(b"\xff" * row_bytes)
    steps = []

    def on_record(record):
        if record["type"] == "step" and record["phase"] == "decode":
            steps.append([segment["committed"] for segment in record["segments"]])

    def read(fd, buffers, offset):
        return fail(errno.EIO) if offset == poisoned_at else preadv(fd, buffers, offset)

    started = threading.Event()
    joined = threading.Event()
    poisoned_steps = []

    def bystander(step):
        started.set()
        joined.wait(1)  # it holds the engine, a step at a time, until the other request is in
        return 100 + step

    def victim(step):
        joined.set()
        if step == 1:
            poisoned_steps.append(len(steps) + 1)  # this step is recorded once it has ended
        return POISON if step == 1 else 50

    options = OPTIONS | {"contexts": 2, "on_record": on_record}
    with Engine.open(copy, **options) as engine, ThreadPoolExecutor(1) as pool:
        alone = talk(engine, "a", lambda step: 100 + step)
        if fault == "unreadable":
            reading_with(monkeypatch, read)
        beside = pool.submit(talk, engine, "a", bystander)
        assert started.wait(60)
        with pytest.raises(StreamError, match="Input/output" if fault == "unreadable" else fault):
            talk(engine, "b", victim)
        assert np.array_equal(beside.result(), alone)
    assert len(steps[poisoned_steps[0]]) == 2  # the fault did fall in a batch


@each_reader
@pytest.mark.parametrize("change", ["truncated", "rewritten"])
def test_a_changed_file_is_refused_until_it_is_restored(copy, small, io, change, expected):
    whole = small.read_bytes()
    with after_first(copy, io, expected) as context:
        for damage in (1, 2):
            half = whole[: len(whole) // 2 + damage]
            copy.write_bytes(half if change == "truncated" else half.ljust(len(whole), b"\1"))
            with pytest.raises(ReadError, match=r"model\.gguf was truncated or rewritten"):
                context.feed(SECOND)
        copy.write_bytes(whole)


def test_one_changed_byte_is_never_computed_on(copy):
    with Engine.open(copy, **OPTIONS) as engine:
        with copy.open("r+b") as file:
            file.seek(5_000_000)
            file.write(b"\0")
        for _ in range(2):
            with pytest.raises(ReadError), engine.context() as context:
                context.feed(FIRST)


def test_truncation_under_a_live_mapping_is_no_sigbus(copy, monkeypatch):
    def truncate_first(*args, real=readers._process_vm_readv):
        os.truncate(copy, 0)
        return real(*args)

    with Engine.open(copy, io="mmap", **OPTIONS) as engine:
        monkeypatch.setattr(readers, "_process_vm_readv", truncate_first)
        with pytest.raises(ReadError, match="truncated"):
            engine.context().feed(FIRST)


@each_reader
def test_a_replaced_file_keeps_giving_the_old_answers(copy, io, expected):
    with after_first(copy, io, expected):
        write_model(copy, "small", dialect="mainline")


@contextmanager
def disk_full_after(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_keeps_the_last_saved_context(small, expected, tmp_path):
    path = tmp_path / "saved" / "context"
    path.parent.mkdir()
    with after_first(small, "auto", expected) as context:
        context.save(path)
        whole = path.read_bytes()
        with pytest.raises(StreamError, match="Make room"), disk_full_after(len(whole) // 2):
            context.save(path)
    assert [(p, p.read_bytes()) for p in path.parent.iterdir()] == [(path, whole)]


def test_a_fuzzed_saved_context_is_refused_or_exact(small, expected, tmp_path):
    path, rng, refused = tmp_path / "context", random.Random(1), 0
    with Engine.open(small, **OPTIONS) as engine:
        context = engine.context()
        context.feed(FIRST)
        context.save(path)
        whole = path.read_bytes()
        for _ in range(300):
            at = rng.randrange(rng.choice([64, 512, len(whole)]))
            patch = rng.choice([rng.randbytes(1), b"\xff" * 4, bytes(4), b"9" * 12])
            rest = rng.choice([b"", whole[at:], *[whole[at + len(patch) :]] * 4])
            path.write_bytes(whole[:at] + patch + rest)
            context.reset()
            try:
                context.load(path)
            except InputError as error:
                refused += 1
                assert str(path) in str(error)
                assert context.tokens == []
                if refused % 100 == 0:
                    context.feed(FIRST)
            if context.tokens:
                assert np.array_equal(context.feed(SECOND), expected[1])
    assert refused > 270


def resealed(whole, rng):
    """Damage under a valid checksum, which only the loader's own checks can catch."""
    body = zstandard.ZstdDecompressor().decompressobj().decompress(whole[12:-32])
    end = 4 + int.from_bytes(body[:4], "little")
    header, rest = body[4:end], body[end:]
    numbers = list(re.finditer(rb"(?<=[ \[])\d+|\[[^\[\]]*\]", header))
    if rng.random() < 0.8:
        old = rng.choice(numbers)
        new = rng.choice(
            [*b'0 1 9 19 21 64 65 -1 2147483648 1e999 null [] "" true'.split(), b"9" * 5000]
        )
        header = header[: old.start()] + new + header[old.end() :]
    else:
        at = rng.randrange(rng.choice([80, len(rest)]))
        rest = rest[:at] + rng.choice([b"", rng.randbytes(16) + rest[at + 16 :]])
    sealed = whole[:12] + zstandard.compress(len(header).to_bytes(4, "little") + header + rest)
    return sealed + hashlib.sha256(sealed).digest()


@pytest.mark.parametrize("rounds", [200, pytest.param(5000, marks=pytest.mark.slow)])
def test_a_fuzzed_saved_context_with_a_valid_checksum_does_no_harm(
    small, expected, tmp_path, rounds
):
    path, rng, refused = tmp_path / "context", random.Random(rounds), 0
    with Engine.open(small, **OPTIONS) as engine:
        context = engine.context()
        context.feed(FIRST[:10])
        context.feed(FIRST[10:])
        context.save(path)
        whole = path.read_bytes()
        for _ in range(rounds):
            path.write_bytes(resealed(whole, rng))
            context.reset()
            try:
                context.load(path)
                list(context.generate(max_tokens=1))
                context.rewind(rng.randrange(len(context.tokens)))
                context.feed([5])
            except StreamError:
                refused += 1
        context.reset()
        assert np.array_equal(context.feed(FIRST), expected[0])
    assert rounds / 2 < refused < rounds


@each_reader
def test_many_threads_share_a_small_cache_on_a_flaky_disk(tmp_path, io, monkeypatch):
    layers, per_layer, part, row = 3, 12, 9000, 264
    data = np.random.default_rng(0).integers(0, 256, 96 + layers * 3 * per_layer * part, np.uint8)
    data.tofile(tmp_path / "experts")
    file, reader, faults = ModelFile(tmp_path / "experts"), readers.FileReader(io), random.Random(0)
    tensors = [Extent(file, 96 + i * per_layer * part, per_layer * part) for i in range(3 * layers)]
    files = ExpertFiles([tensors[i : i + 3] for i in range(0, len(tensors), 3)], per_layer, 4)
    layout = SlotLayout.of([files.slot_bytes(layer) for layer in range(layers)], per_layer, 4, 7)
    memory, table = allocate(layout.bytes), np.zeros((layout.slots, 3), np.int64)
    policy = Lru(files.count, per_layer)
    cache = ExpertCache(
        layout, per_layer, policy, SlotArena(files, layout, memory, table, reader).fill
    )
    rows = RowCache(Extent(file, 0, 3000 * row), row, 50, reader)
    file.check_unchanged()
    reading_with(monkeypatch, lambda *c: fail(errno.EIO) if faults.random() < 0.2 else short(*c))

    def use_experts(rng):
        layer, experts = rng.randrange(layers), rng.sample(range(per_layer), rng.randint(1, 4))
        lease = cache.lease(layer, experts)
        try:
            if rng.random() < 0.2:
                return  # abandoned with its reads in flight
            lease.wait()
            cache.check_invariants()
            for expert, slot in zip(experts, lease.slots, strict=True):
                policy.use(layer * per_layer, [expert])
                for at, source in zip(table[slot], files.parts(layer, expert), strict=True):
                    assert np.array_equal(memory[at:][:part], data[source.offset :][:part])
        finally:
            lease.release()

    def use_rows(rng):
        ids = np.array(rng.choices(range(0, 3000, 30), k=5))
        assert np.array_equal(rows.gather(ids), data[: 3000 * row].reshape(-1, row)[ids])

    def work(seed):
        rng, failures = random.Random(seed), 0
        for _ in range(60):
            try:
                rng.choice([use_experts, use_experts, use_rows])(rng)
            except ReadError:
                failures += 1
        return failures

    with ThreadPoolExecutor(16) as pool:
        failures = sum(pool.map(work, range(16)))
    reader.close()
    file.close()
    cache.check_invariants()
    assert 0 < failures < 16 * 60 // 2
    assert cache.pinned == 0

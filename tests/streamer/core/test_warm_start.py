import json
import shutil
import threading

import pytest
from chatting import wait_for
from recordings import OPTIONS, SAMPLES, converse, counted, generate, records, replayed, tokens

from dsv41_stream import Engine, ReadError
from dsv41_stream.core.disk.warm_start import WarmStart
from dsv41_stream.expert_store import readers


def warm(model, slots=24, **options):
    return Engine.open(model, warm_start=True, cache_slots=slots, **OPTIONS | options)


def finish_loading(engine):
    wait_for(lambda: not engine._core.warm_start.loading)


def background_reads(monkeypatch, submit):
    """Gives the warm start's reads, and no others, to `submit(reader, extent, room)`."""
    start_batch = WarmStart._start_batch

    def patched(warm_start):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(readers.FileReader, "submit", submit)
            return start_batch(warm_start)

    monkeypatch.setattr(WarmStart, "_start_batch", patched)


def loaded(model, **options):
    """The experts that an engine reads if it is left alone."""
    seen = []
    with warm(model, on_record=seen.append, **options) as engine:
        finish_loading(engine)
        assert engine._core.loaded.store.experts.evictions == 0
    return [[r["layer"], e] for r in seen if r["type"] == "load" for e in r["read"]]


@pytest.fixture
def learned(small, private_cache):
    with warm(small) as engine:
        answer = converse(engine)
    (file,) = private_cache.rglob("*.json")
    return file, answer


def test_the_library_remembers_nothing_unless_asked(small, private_cache):
    with Engine.open(small, **OPTIONS) as engine:
        converse(engine)
    assert not list(private_cache.rglob("*.json"))


def test_the_command_remembers_unless_told_not_to(narrow_granite, private_cache, cli):
    for flags, files in ((["--no-warm-start"], 0), ([], 1)):
        assert cli("run", narrow_granite, "-p", "hi", "-n", 2, *flags).returncode == 0
        assert len(list(private_cache.rglob("warm/*.json"))) == files


@pytest.mark.parametrize("policy", ["lru", "frequency"])
def test_the_next_start_misses_less(small, policy):
    misses = []
    for _ in range(2):
        with warm(small, slots=60, policy=policy) as engine:
            finish_loading(engine)
            context = engine.context()
            context.feed([5])
            generate(context, 3)
        misses.append(engine.stats().expert_misses)
    assert misses[0] > 0 == misses[1]


def test_the_hottest_fill_the_free_slots_even_of_a_moved_model(small, learned, tmp_path):
    hot = json.loads(learned[0].read_text())["hot"]
    assert loaded(shutil.copy(small, tmp_path / "moved.gguf")) == hot[:24]
    assert json.loads(learned[0].read_text())["hot"] == hot  # an idle run forgets nothing


def test_another_model_starts_cold(narrow_granite, learned):
    assert loaded(narrow_granite) == []


@pytest.mark.parametrize("policy", ["lru", "frequency"])
def test_loads_between_steps_replay_exactly(small, learned, tmp_path, policy):
    path = tmp_path / "run.jsonl"
    with warm(small, slots=50, policy=policy, telemetry=path) as engine:
        with engine.context() as context:
            context.feed([5])
            generate(context, 6)
        assert converse(engine) == learned[1]
    assert {load["reason"] for load in records(path, "load")} == {"warm_start"}
    assert replayed(path) == counted(engine)


def test_a_step_and_closing_wait_for_one_batch_at_most(small, learned, monkeypatch):
    stuck = []
    release = threading.Event()

    def slow(reader, *read):
        stuck.append(read)
        return reader.pool.submit(lambda: release.wait(20) and reader.read(*read))

    background_reads(monkeypatch, slow)
    with warm(small, slots=60) as engine:
        wait_for(lambda: stuck)
        engine.context().reset()  # the engine answers, and starts no more loads meanwhile
        assert engine._core.loaded.reader.pool.submit(lambda: "free").result(5) == "free"
        threading.Timer(0.2, release.set).start()
    assert len(stuck) < readers.THREADS


def test_a_failed_load_costs_no_step(small, learned, monkeypatch, tmp_path):
    def fail():
        raise ReadError("Check the drive.")

    background_reads(monkeypatch, lambda reader, *read: reader.pool.submit(fail))
    with warm(small, telemetry=tmp_path / "run.jsonl") as engine:
        finish_loading(engine)
        assert converse(engine) == learned[1]
    assert records(tmp_path / "run.jsonl", "drop")
    assert replayed(tmp_path / "run.jsonl") == counted(engine)


def test_the_sample_of_version_1_is_read(small, learned):
    shutil.copy(SAMPLES / "warm-start-v1.json", learned[0])
    assert loaded(small) == [[2, 15], [0, 3], [3, 0]]


@pytest.mark.parametrize(
    "content",
    [
        *(b"", b"\xff\x00", b"[1]", b'{"version": 1, "hot": [[0, 1], [2'),
        b'{"version": 2, "hot": [[0, 1]]}',
        *(b'{"version": 1, "hot": [%s]}' % pair for pair in (b"[0, 24]", b"[-1, 0]", b"[0, 1.0]")),
    ],
)
def test_a_damaged_file_means_a_cold_start(small, learned, content):
    learned[0].write_bytes(content)
    assert loaded(small) == []


def test_a_cache_folder_that_cannot_be_written_is_no_error(small, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with warm(small) as engine:
        assert engine.context().feed(tokens(3)).shape == (512,)

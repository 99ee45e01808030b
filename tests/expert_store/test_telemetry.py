"""What a run records, and that recording never costs it its answer."""

import gc
import json
import os
import re
import resource
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from dataclasses import fields

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from recordings import OPTIONS, SAMPLES, converse, counted, generate, records, replayed, tokens

from dsv41_stream import Engine, InputError
from dsv41_stream.expert_store import record_file
from dsv41_stream.expert_store.cache import Lease
from dsv41_stream.expert_store.telemetry import Recorder, SegmentRecord, Stats, StepRecord
from dsv41_stream.runtime.backends.cpu import CpuBackend
from dsv41_stream.runtime.runner import model_runner, moe_runner
from dsv41_stream.server import metrics
from dsv41_stream.tools.cli import main
from dsv41_stream.tools.telemetry.reading import read

each_name = pytest.mark.parametrize("name", ["my run.jsonl", "run.jsonl.zst"])


@pytest.fixture(scope="module")
def answer(small):
    with Engine.open(small, **OPTIONS) as engine:
        return converse(engine)


def test_the_routes_are_those_of_the_reference_outputs(small, tmp_path):
    golden, path = np.load(SAMPLES / "small.npz"), tmp_path / "run.jsonl"
    options = {"backend": "reference", "kv": "f32", "cache_slots": 30, "wave": 40}
    with Engine.open(small, context_length=64, telemetry=path, **options) as engine:
        engine.context().feed(golden["tokens"][0], all_logits=True)
    routes = np.full_like(golden["routes"], -1)
    for route in records(path, "route"):
        routes[route["layer"], route["position"]] = route["experts"]
    np.testing.assert_array_equal(routes, golden["routes"])


@pytest.mark.parametrize(
    "name", ["my run.jsonl", pytest.param("run.jsonl.zst", marks=pytest.mark.slow)]
)
def test_a_recording_rotates_within_its_limit_and_each_part_can_be_read(small, tmp_path, name):
    path, limit = tmp_path / name, 64 << 10
    with Engine.open(small, telemetry=path, **OPTIONS) as engine:
        converse(engine)
    unlimited = path.read_bytes()
    foreign = path.with_name(name.replace(".", ".0.", 1))
    foreign.write_text("Someone's notes.")
    for _ in range(2):  # the limit holds across restarts
        seen = []
        options = {"telemetry_size": "64K", "cache_slots": 40, "on_record": seen.append}
        with Engine.open(small, telemetry=path, **options, **OPTIONS) as engine:
            for _ in range(7 if path.suffix == ".zst" else 1):
                converse(engine)
    assert engine.telemetry_error is None

    numbered = {int(p.name.split(".")[1]): p for p in tmp_path.iterdir() if p != path}
    assert numbered.pop(0).read_text() == "Someone's notes."
    assert numbered.pop(1).read_bytes() == unlimited
    parts = [*(numbered[number] for number in sorted(numbered)), path]
    assert min(numbered) > 2 and limit // 2 < sum(part.stat().st_size for part in parts) <= limit
    kept = [record for part in parts for record in records(part)[2:]]
    assert kept[-500:] == seen[-len(kept[-500:]) :]
    for part in parts:
        assert main(["telemetry", str(part)]) == 0
    recorded = read(parts[-2]).tally  # a replay does not start with an empty cache
    assert replayed(parts[-2], 96)[1] <= recorded.misses


def test_a_part_may_begin_in_the_middle_of_a_prefill(small, tmp_path):
    path = tmp_path / "run.jsonl"
    with Engine.open(small, telemetry=path, cache_slots=40, **OPTIONS) as engine:
        engine.context().feed(tokens(100))
    header, columns, *rest = records(path)
    routes = [i for i, record in enumerate(rest) if record["type"] == "route"]
    part = [header | {"continues": True}, columns, *rest[routes[30] :]]
    path.write_text("".join(json.dumps(record) + "\n" for record in part))
    tally = read(path).tally
    per_token = header["model"]["experts_per_token"]
    assert tally.hits + tally.misses == sum(replayed(path)) == (len(routes) - 100) * per_token


@each_name
def test_the_file_the_callback_and_the_counters_agree(small, answer, tmp_path, name):
    path, seen = tmp_path / name, []
    with Engine.open(small, cache_slots=20, telemetry=path, on_record=seen.append, **OPTIONS) as e:
        assert converse(e) == answer
    stats, routes, steps = e.stats(), records(path, "route"), records(path, "step")
    assert records(path) == seen and e.telemetry_error is None
    assert (seen[0]["type"], seen[0]["version"], seen[0]["plan"]["slots"]) == ("header", 3, 20)
    misses = sum(len(route["missed"]) for route in routes)
    assert counted(e) == (sum(len(route["experts"]) for route in routes) - misses, misses)
    assert all(set(route["missed"]) <= set(route["experts"]) for route in routes)
    assert {route["context"] for route in routes} == {0, 1}
    decoded = [route for route in routes if route["phase"] == "decode"]
    assert stats.decode_expert_misses == sum(len(route["missed"]) for route in decoded)
    assert stats.evictions == sum(step["evictions"] for step in steps) == misses - 20
    assert stats.bytes_read == sum(record.get("bytes_read", 0) for record in seen)


def test_waits_for_experts_are_measured(narrow_granite, monkeypatch):
    """Each takes a second of a stand-in clock, which otherwise stands still."""
    with Engine.open(narrow_granite, cache_slots=6, on_record=(seen := []).append, **OPTIONS) as e:
        converse(e)
    decoded = [r for r in seen if r["type"] == "step" and r["phase"] == "decode"]
    assert sum(step["expert_wait_seconds"] for step in decoded) > 0  # as timed in C

    monkeypatch.setattr(CpuBackend, "compile_loop", lambda backend, stages: None)
    now = 0.0
    wait = Lease.wait

    def wait_a_second(lease):
        nonlocal now
        now += 1
        wait(lease)

    monkeypatch.setattr(Lease, "wait", wait_a_second)
    monkeypatch.setattr(model_runner, "perf_counter", lambda: now)
    monkeypatch.setattr(moe_runner, "perf_counter", lambda: now)
    seen = []
    with Engine.open(narrow_granite, cache_slots=6, on_record=seen.append, **OPTIONS) as engine:
        converse(engine)
    steps = [record for record in seen if record["type"] == "step"]
    assert engine.stats().expert_wait_seconds == now >= engine.stats().decode_expert_misses > 0
    assert sum(step["expert_wait_seconds"] for step in steps) == now
    assert all(step["seconds"] == step["expert_wait_seconds"] for step in steps)
    assert not any(step["compute_seconds"] for step in steps)


def test_a_recording_holds_no_text_token_or_path(narrow_granite, tmp_path):
    path = tmp_path / "run.jsonl"
    with Engine.open(narrow_granite, telemetry=path, **OPTIONS) as engine:
        engine.context().feed(engine.encode("a secret"))
    assert "secret" not in path.read_text() and str(narrow_granite.parent) not in path.read_text()
    lists = {key for r in records(path)[2:] for key, value in r.items() if isinstance(value, list)}
    assert lists == {"experts", "missed", "segments"}


def test_each_row_of_a_batch_is_recorded_under_its_own_context():
    seen = []
    recorder = Recorder(on_record=seen.append)
    prompt = StepRecord("prefill", [SegmentRecord(9, 100, 50, committed=True)], seconds=2)
    drafting = SegmentRecord(4, 70, 3, drafted=2, accepted=1, committed=True)
    failed = SegmentRecord(2, 10, 1)
    batch = StepRecord("decode", [drafting, failed, SegmentRecord(7, 0, 1, committed=True)], 1)
    chosen = np.array([[0, 1], [1, 2], [0, 2], [3, 4], [4, 5]], np.int32)
    recorder.route(prompt, [3, 4, 47, 48, 49], 0, chosen, [])
    recorder.route(batch, range(5), 0, chosen, [2, 4])  # while the prompt is paused
    recorder.step(batch)
    recorder.route(prompt, range(49, 50), 1, chosen[:1], [0])
    recorder.step(prompt)

    routes = [(r["context"], r["position"], r["missed"]) for r in seen if r["type"] == "route"]
    assert routes[:5] == [(9, position, []) for position in (103, 104, 147, 148, 149)]
    assert routes[5:10] == [(4, 70, []), (4, 71, [2]), (4, 72, []), (2, 10, [4]), (7, 0, [])]
    assert routes[10:] == [(9, 149, [0])]
    decode, prefill = (record for record in seen if record["type"] == "step")
    assert [SegmentRecord(**segment) for segment in decode["segments"]] == batch.segments
    assert (decode["context"], decode["tokens"], decode["committed"]) == (None, 5, False)
    assert (prefill["context"], prefill["position"], prefill["committed"]) == (9, 100, True)
    stats = recorder.stats
    assert (stats.decode_tokens, stats.decode_rows, stats.decode_steps) == (3, 5, 1)
    assert (stats.prefill_tokens, stats.drafted_tokens, stats.accepted_tokens) == (50, 2, 1)
    assert (stats.decode_expert_hits, stats.decode_expert_misses) == (8, 2)


def long_prompt(recorder, layers):
    chosen = np.tile(np.arange(6, dtype=np.int32), (4096, 1))
    segment = SegmentRecord(0, 0, len(chosen), committed=True)
    step = StepRecord("prefill", [segment], bytes_read=7)
    for layer in range(layers):
        recorder.route(step, range(len(chosen)), layer, chosen, chosen[0].tolist())
    recorder.step(step)


@each_name
def test_pandas_and_duckdb_read_it_as_it_is(small, tmp_path, name):
    import duckdb
    import pandas

    path = tmp_path / name
    with Engine.open(small, cache_slots=20, telemetry=path, **OPTIONS) as engine:
        long_prompt(engine._core.loaded.recorder, 6)  # more lines than DuckDB samples
        converse(engine)
    frame, misses = pandas.read_json(path, lines=True), engine.stats().expert_misses
    assert frame[frame.type == "route"].missed.map(len).sum() == misses
    query = f"select count(*), sum(len(missed)), sum(evictions) from '{path}'"
    assert duckdb.sql(query).fetchall() == [(len(frame), misses, engine.stats().evictions)]


def test_a_long_prompt_grows_neither_memory_nor_page_cache(tmp_path, monkeypatch):
    path, dropped_at, advise = tmp_path / "run.jsonl", [0], os.posix_fadvise

    def watch(fd, *rest):
        dropped_at.append(os.fstat(fd).st_size)
        advise(fd, *rest)

    monkeypatch.setattr(os, "posix_fadvise", watch)
    recorder = Recorder(path)
    tracemalloc.start()
    long_prompt(recorder, 7)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    recorder.close()
    assert dropped_at[-1] == path.stat().st_size > 3 << 20
    assert max(peak, *np.diff(dropped_at)) < 2 << 20


@each_name
def test_a_killed_run_leaves_a_readable_file(small, tmp_path, name):
    script = (
        "import sys, time; from dsv41_stream import Engine\n"
        f"engine = Engine.open(sys.argv[1], cache_slots=20, telemetry=sys.argv[2], **{OPTIONS})\n"
        "context = engine.context(); context.feed(range(20))\n"
        "list(context.generate(max_tokens=9, ignore_eos=True))\n"
        "print(engine.stats().expert_hits, engine.stats().expert_misses, flush=True)\n"
        "time.sleep(60)"
    )
    path, command = tmp_path / name, [sys.executable, "-c", script, small]
    with subprocess.Popen([*command, path], stdout=subprocess.PIPE) as process:
        counts, deadline = tuple(map(int, process.stdout.readline().split())), time.time() + 20
        while replayed(path) != counts and time.time() < deadline:
            time.sleep(0.05)
        process.send_signal(signal.SIGKILL)
    assert replayed(path) == counts
    assert records(path)[-1]["type"] == "step"


@each_name
def test_a_full_disk_stops_the_recording_and_not_the_answer(small, answer, tmp_path, name):
    path, limits = tmp_path / name, resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with Engine.open(small, telemetry=path, **OPTIONS) as engine:
            resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 900, limits[1]))
            assert converse(engine) == answer
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"{path} stopped early" in engine.telemetry_error
    assert records(path)[0]["type"] == "header"  # and every line is whole


def test_the_command_says_that_the_disk_was_full(narrow_granite, cli):
    done = cli("run", narrow_granite, "-p", "hi", "-n", 2, "--telemetry", "/dev/full")
    assert done.returncode == 0
    assert "No space left" in done.stderr


def test_a_failing_callback_is_dropped(small, answer):
    def fail_at_a_step(record):
        calls.append(record["type"])
        if record["type"] == "step":
            raise KeyError("oops")

    calls = []
    with Engine.open(small, on_record=fail_at_a_step, **OPTIONS) as engine:
        assert converse(engine) == answer
    assert calls.count("step") == 1 and "oops" in engine.telemetry_error


@each_name
def test_an_earlier_recording_moves_aside_and_any_other_file_is_refused(small, tmp_path, name):
    path, notes = tmp_path / name, tmp_path / "notes.txt"
    notes.write_text("mine")
    with Engine.open(small, telemetry=path, **OPTIONS) as engine:
        converse(engine)
        for target in (path, notes, tmp_path, tmp_path / "absent" / name):
            with pytest.raises(InputError, match=re.escape(str(target))):
                Engine.open(small, telemetry=target, **OPTIONS)
    assert notes.read_text() == "mine" and replayed(path) == counted(engine)

    first = path.read_bytes()
    Engine.open(small, telemetry=path, **OPTIONS).close()  # no step ran
    assert {each.name: each.read_bytes() for each in tmp_path.glob("*run*")} == {name: first}
    path.chmod(0o644)
    link = tmp_path / f"link{path.suffix}"
    link.symlink_to(path)
    for count, target in [(3, path), (4, link)]:
        with Engine.open(small, telemetry=target, **OPTIONS) as engine:
            engine.context().feed(tokens(count))
    kept = [tmp_path / name.replace(".jsonl", f"{number}.jsonl") for number in (".1", ".2", "")]
    assert kept[0].read_bytes() == first and link.is_symlink()
    assert [records(each, "step")[0]["tokens"] for each in kept[1:]] == [3, 4]
    assert {each.stat().st_mode & 0o777 for each in kept} == {0o600}


def test_a_write_that_hangs_ends_the_recording_and_not_the_engine(
    small, answer, tmp_path, monkeypatch
):
    monkeypatch.setattr(record_file, "PATIENCE_SECONDS", 0.2)
    os.mkfifo(path := tmp_path / "pipe")
    unread = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        with Engine.open(small, telemetry=path, **OPTIONS) as engine:
            while not engine.telemetry_error:
                with engine.context() as context:
                    context.feed(tokens(100))
            assert converse(engine) == answer
    finally:
        os.close(unread)
    assert "a write took more than" in engine.telemetry_error
    for thread in threading.enumerate():
        if thread.name == "dsv41-record":
            thread.join()  # the broken pipe has woken it


def test_an_engine_that_is_dropped_ends_its_recording(small, tmp_path):
    engine = Engine.open(small, telemetry=tmp_path / "run.jsonl", **OPTIONS)
    converse(engine)
    counts = counted(engine)
    del engine
    gc.collect()
    assert "dsv41-record" not in [thread.name for thread in threading.enumerate()]
    assert replayed(tmp_path / "run.jsonl") == counts


def test_metrics_give_every_counter(small):
    with Engine.open(small, cache_slots=20, **OPTIONS) as engine:
        context = engine.context()
        context.feed(tokens(20))
        generate(context, 4)
        body, kind = metrics.Metrics(engine).render()
    families = text_string_to_metric_families(body.decode())
    found = {s.name: s.value for family in families for s in family.samples if not s.labels}
    assert kind.startswith("text/plain") and found["dsv41_cache_slots"] == 20
    renamed = {"bytes_read": "read_bytes", "evicted_ms": "gpu_evicted_seconds"}
    for field in fields(Stats):
        name = renamed.get(field.name, field.name)
        assert found[f"dsv41_{name}_total"] == getattr(engine.stats(), field.name)

"""What each rank holds, how they overlap, and what they refuse."""

import copy
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from model_edits import flip_bit
from ranks import variables

from dsv41_stream import Engine, InputError, StreamError
from dsv41_stream.distributed.link import Link
from dsv41_stream.distributed.messages import Begin, Run, Truncate
from dsv41_stream.distributed.partition import choose_stages, layer_counts, stages_of
from dsv41_stream.errors import BudgetError, ReadError
from dsv41_stream.tools.cli import main
from dsv41_stream.tools.synth import PROFILES

SIZES = {"context_length": 256, "contexts": 2, "wave": 32}
PROMPT = list(range(3, 103))


@given(st.lists(st.integers(1, 10**4), min_size=2, max_size=6), st.integers(8, 60), st.data())
def test_the_partition_gives_every_layer_to_one_rank(rooms, layers, data):
    last_layers = data.draw(st.integers(1, 3))
    counts = layer_counts(rooms, layers, 100, last_layers)
    stages = choose_stages(counts, data.draw(st.integers(0, layers)), last_layers)
    assert [layer for stage in stages for layer in stage] == list(range(layers))
    assert len(stages[-1]) >= last_layers
    for rank, count in enumerate(counts):
        assert sum(len(stages[stage]) for stage in stages_of(rank, len(rooms))) == count > 0
    if sum(room // 100 for room in rooms) >= layers and min(rooms) >= 100 * last_layers:
        assert all(count * 100 <= room for count, room in zip(counts, rooms, strict=True))


def test_plan_shows_each_share_and_both_ranks_get_early_layers(deep, capsys):
    def plan(*flags):
        assert main(["plan", str(deep), "--json", "--mem-budget", "2G", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    whole = plan()
    first, second = plan("--ranks", "2")["ranks"]
    assert first["layers"] == [*range(11), *range(31, 40)]
    assert second["layers"] == list(range(11, 31))
    assert first["slots"] + second["slots"] == whole["slots"]
    dense = [each["parts"]["dense weights"] for each in (first, second, whole)]
    assert dense[0] + dense[1] == dense[2]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"RANK": ""}, "needs RANK"),
        ({"RANK": "2"}, "RANK is '2'"),
        ({"MASTER_PORT": "http"}, "MASTER_PORT is 'http'"),
        ({"GLOO_SOCKET_IFNAME": "cable9"}, "GLOO_SOCKET_IFNAME is 'cable9'. Name one of lo"),
    ],
)
def test_bad_variables_are_named(small, changes, said, monkeypatch):
    for name, value in (variables(0, 2, 1) | changes).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=said):
        Engine.open(small, distributed=True)


@pytest.mark.slow
def test_a_world_of_one_is_one_machine_and_needs_no_torch(small):
    program = (
        "import sys, dsv41_stream\n"
        f"with dsv41_stream.Engine.open({str(small)!r}, distributed=True) as engine:\n"
        "    engine.context().feed([3])\n"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], env=os.environ | variables(0, 1, 1), check=True)


@pytest.mark.slow
def test_a_mismatch_is_named_on_every_rank(followers, small, deep, tmp_path):
    one_bit = flip_bit(shutil.copy(small, tmp_path / "m.gguf"), "blk.0.attn_q_b.weight", 0.37)
    for theirs, said in [
        ({"path": deep}, "differ in their model"),
        ({"path": one_bit}, "differ in their model: rank 2 has other weights"),
        ({"kv": "f16"}, "differ in their kv: rank 0 has native, and rank 2 has f16"),
        ({"wave": 64}, "differ in their wave"),
        ({"mem_budget": "100M"}, "On rank 2: A budget of 100"),
    ]:
        with (
            pytest.raises(InputError, match=said),
            followers.engine(3, small, {2: theirs}, **SIZES),
        ):
            pass
        assert all(said in ending["error"] for ending in followers.endings)
    assert followers.endings[-1]["kind"] == BudgetError.__name__


@pytest.mark.slow
def test_each_rank_reads_and_records_its_own_layers(followers, small, tmp_path, capsys):
    with Engine.open(small, **SIZES) as engine:
        assert engine.preload()
        engine.context().feed(PROMPT)
        alone = engine.stats()
    with followers.engine(2, small, telemetry=tmp_path / "run.jsonl", **SIZES) as engine:
        assert engine.preload()
        engine.context().feed(PROMPT)
        together = engine.stats()
    assert together.expert_misses == 0
    assert together.expert_hits == alone.expert_hits
    assert together.prefill_tokens == len(PROMPT)
    assert together.bytes_read == pytest.approx(alone.bytes_read, rel=0.05)
    assert 0.25 < followers.endings[0]["bytes_read"] / alone.bytes_read < 0.75
    for name, layers in [("run.jsonl", {0, 3}), ("run.rank1.jsonl", {1, 2})]:
        records = list(map(json.loads, (tmp_path / name).read_text().splitlines()))
        assert {record["layer"] for record in records if record["type"] == "route"} == layers
        assert main(["telemetry", str(tmp_path / name)]) == 0, capsys.readouterr().err


@pytest.mark.slow
def test_rank_0_runs_the_next_wave_and_the_next_batch_while_rank_1_has_one(followers, small):
    def routed_rows():
        stats = engine.stats()
        return (stats.expert_hits + stats.expert_misses) // PROFILES["small"].num_experts_per_tok

    def while_rank_1_stands_still(rows, *calls):
        """Rank 0 has to get this many rows through its first layer."""
        target = routed_rows() + rows
        deadline = time.monotonic() + 10
        followers.processes[0].send_signal(signal.SIGSTOP)
        with ThreadPoolExecutor(len(calls)) as pool:
            results = list(map(pool.submit, calls))
            while routed_rows() < target and time.monotonic() < deadline:
                time.sleep(0.01)
            reached = routed_rows()
            followers.processes[0].send_signal(signal.SIGCONT)
            assert reached == target
            return [result.result() for result in results]

    with followers.engine(2, small, draft="off", **SIZES) as engine:
        first = engine.context()
        while_rank_1_stands_still(2 * SIZES["wave"], partial(first.feed, PROMPT))
        answers = [each.generate(max_tokens=4, ignore_eos=True) for each in (first, first.fork())]
        while_rank_1_stands_still(2, *(partial(list, answer) for answer in answers))
        assert engine.stats().decode_steps == engine.stats().decode_rows == 6


@pytest.mark.slow
def test_a_read_error_on_another_rank_fails_one_step(followers, small, tmp_path):
    with Engine.open(small, **SIZES) as engine:
        expected = engine.context().feed(PROMPT)
    own = shutil.copy(small, tmp_path / "copy.gguf")
    with followers.engine(2, small, {1: {"path": own}}, **SIZES) as engine:
        context = engine.context()
        os.truncate(own, 1 << 20)
        for prompt in (PROMPT, PROMPT[:3]):  # in a wave that nobody waits for, and in a short one
            with pytest.raises(ReadError, match=r"Rank 1: .*copy\.gguf was truncated"):
                context.feed(prompt)
            assert context.tokens == []
        shutil.copyfile(small, own)
        assert np.array_equal(context.feed(PROMPT), expected)


def _change_segment(begin, **changes):
    begin.batch = begin.batch._replace(segments=(begin.batch.segments[0]._replace(**changes),))


def _spoil_selection(message):
    message.payload.view(np.int32)[:] = 1 << 20


@pytest.mark.slow
def test_a_bad_message_stops_the_ranks_and_is_named(followers, deep, monkeypatch):
    send = Link.send
    for kind, spoil, said in [
        (Begin, partial(_change_segment, position=250), "position"),
        (Begin, partial(_change_segment, token_ids=[1 << 20]), "token ids"),
        (Begin, lambda m: setattr(m, "kv_ids", [77]), "contexts"),
        (Run, lambda m: setattr(m, "payload", m.payload[:-4]), "sizes"),
        (Run, _spoil_selection, "ids of selected"),
        (Truncate, lambda m: setattr(m, "length", 99), "length"),
        (Truncate, lambda m: setattr(m, "length", "all"), r"fields .*\.length"),
    ]:

        def spoiling(link, message, kind=kind, spoil=spoil):
            if isinstance(message, kind):
                message = copy.copy(message)
                spoil(message)
            send(link, message)

        monkeypatch.setattr(Link, "send", spoiling)
        with (
            followers.engine(2, deep, **SIZES) as engine,
            pytest.raises(StreamError, match=f"Rank 0 sent a message with bad {said}"),
        ):
            engine.context().feed(PROMPT[:8])

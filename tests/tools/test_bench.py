import json
import statistics
import sys
from contextlib import closing
from types import SimpleNamespace

import gguf
import pytest

from dsv41_stream import Engine, Stats
from dsv41_stream.api.profiler import Snapshot
from dsv41_stream.runtime.backends import timed
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import NOTHING
from dsv41_stream.runtime.models.registry import open_model
from dsv41_stream.tools.bench.limits import speed_limits
from dsv41_stream.tools.bench.workload import Workload

FAKE_PEER = """#!{python}
import sys
open({log!r}, "a").write(" ".join(sys.argv[1:]) + "\\n")
print({output!r})
"""
QUICK = "-p", 20, "-n", 4, "-r", 2, "--threads", 1
BUDGET = "--mem-budget", "400M"  # it also keeps the probe of the memory small


def fake_peer(path, output):
    """Returns the file in which it logs its flags."""
    log = path.with_name("log")
    path.write_text(FAKE_PEER.format(python=sys.executable, log=str(log), output=output))
    path.chmod(0o755)
    return log


def expert_bytes(model):
    return sum(t.n_bytes for t in gguf.GGUFReader(model).tensors if "_exps" in t.name)


def test_results_stand_beside_their_limits(cli, small):
    report = json.loads(cli("bench", small, *QUICK, *BUDGET, "--cache-slots", 6, "--json").stdout)
    for phase, tokens in (("prefill", 20), ("decode", 4)):
        own = report[phase]
        assert own["tokens"] == tokens and len(own["runs_tok_s"]) == 2
        assert report[f"{phase}_tok_s"] == statistics.median(own["runs_tok_s"])
        busy = ["dense", "experts", "attention", "disk", "python"]
        assert list(own["breakdown"]) == [*busy, "stalled"]
        assert all(0 < own["breakdown"][part] < 1 for part in busy)

    decode = report["decode"]
    routed = expert_bytes(small) * 6 / 24
    assert 0.7 * routed < decode["bytes_read_per_token"] < 1.1 * routed  # nearly every route misses
    by_memory = report["memory_bytes_s"] / (report["dense_bytes"] + routed)
    by_disk = report["disk_bytes_s"] / decode["bytes_read_per_token"]
    assert decode["limit_tok_s"] == pytest.approx(min(by_memory, by_disk))


@pytest.mark.parametrize("parallel, experts_used", [(1, 0.25), (2, 0.4375), (40, 1 - 0.75**16)])
def test_the_slower_of_memory_and_disk_is_the_limit(small, parallel, experts_used):
    report = {
        "parallel": parallel,
        "dense_bytes": 1e6,
        "memory_bytes_s": 1e9,
        "disk_bytes_s": 2e8,
        "decode_tok_s": 10.0,
        "decode": {"bytes_read_per_token": 5e6},
    }
    with closing(open_model(small)) as model:
        streamed = speed_limits(model, report, "decode")
        resident = speed_limits(model, report | {"decode": {"bytes_read_per_token": 0}}, "decode")
    assert streamed == {"limit_tok_s": 40, "limited_by": "disk", "share_of_limit": 0.25}
    steps_a_second = 1e9 / (1e6 + expert_bytes(small) * experts_used)
    assert resident["limit_tok_s"] == pytest.approx(min(parallel, 16) * steps_a_second)
    assert resident["limited_by"] == "memory"


def test_each_part_of_a_step_gets_its_own_time(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(timed, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(timed, "thread_time", lambda: clock.now)

    def taking(seconds):
        return lambda *arguments: setattr(clock, "now", clock.now + seconds)

    costs = {ops.Matmul: 10, ops.CompressGroup: 3}
    backend = timed.TimedBackend(
        SimpleNamespace(
            read=None,
            write=None,
            finish=taking(0),
            run_experts=taking(30),
            compile=lambda operations, decoding: taking(costs[type(operations[0])]),
        )
    )
    start = Snapshot(0, 0, backend.read_timers(), Stats())
    matmul = ops.Matmul(NOTHING, NOTHING, NOTHING)
    backend.compile([matmul, ops.CompressGroup(NOTHING, NOTHING, 0, 1), matmul], decoding=True)()
    backend.run_experts(None, None, None)
    end = Snapshot(100, 60, backend.read_timers(), Stats(expert_wait_seconds=25))
    assert end.shares_since(start) == pytest.approx(
        {
            "dense": 0.2,
            "attention": 0.03,
            "experts": 0.3,
            "disk": 0.25,
            "python": 0.07,
            "stalled": 0.15,
        }
    )


def test_conversations_decode_together_and_every_token_is_counted(small):
    with Engine.open(small, contexts=4, threads=1, draft="off") as engine:
        workload = Workload(engine, parallel=4, prompt_tokens=10, text=None)
        assert workload.prefill().tokens == 40
        run = workload.decode(30)
        answers = {tuple(context.tokens[10:]) for context in workload.contexts}
        assert engine.stats().decode_rows == 4 * 30
    assert len(answers) == 4 and all(len(answer) == 31 for answer in answers)
    assert 30 < run.tokens <= 4 * 30  # less what was drawn before the last one joined
    assert run.rows_per_step > 1


@pytest.mark.slow
def test_a_peer_takes_turns_with_the_engine(cli, small, tmp_path):
    peer = tmp_path / "llama bench"
    speeds = [{"n_prompt": 20, "avg_ts": 50.0}, {"n_prompt": 0, "avg_ts": 5.0}]
    log = fake_peer(peer, json.dumps(speeds))
    done = cli("bench", small, *QUICK, "--peer", peer, "--draft", "copy", "--json")
    assert "draft" not in json.loads(done.stdout)  # the peer has none
    assert log.read_text() == f"-m {small} -p 20 -n 4 -t 1 -r 1 -o json\n" * 2
    decode = json.loads(done.stdout)["decode"]
    assert decode["peer_ratio"] == pytest.approx(sum(decode["runs_tok_s"]) / 10)
    absent = cli("bench", small, "--peer", tmp_path / "absent")
    assert absent.returncode == 2 and "llama-bench" in absent.stderr


@pytest.mark.slow
def test_parallel_conversations_are_compared_with_the_batched_peer(cli, small, tmp_path):
    log = fake_peer(tmp_path / "llama-batched-bench", '\n{"speed_pp": 70, "speed_tg": 7}\n')
    flags = "-r", 1, "--parallel", 3, "--peer", tmp_path / "llama-bench", "--json"
    report = json.loads(cli("bench", small, *QUICK, *flags).stdout)
    assert log.read_text().startswith(f"-m {small} -npp 20 -ntg 4 -npl 3 -c 768 -t 1 ")
    assert report["parallel"] == 3
    assert report["decode"]["peer_ratio"] == pytest.approx(report["decode_tok_s"] / 7)
    assert report["prefill"]["peer_ratio"] == pytest.approx(report["prefill_tok_s"] / 70)


def test_a_draft_is_compared_with_plain_decoding(cli, narrow_granite, tmp_path):
    (tmp_path / "prompt").write_text("the same, the same, the same")
    flags = "-n", 60, "-f", tmp_path / "prompt", "--json"
    report = json.loads(cli("bench", narrow_granite, *QUICK, *BUDGET, *flags).stdout)
    draft = report["draft"]
    assert draft["drafted_tokens"] >= draft["accepted_tokens"] > 0
    plain_tok_s = statistics.median(draft["plain_runs_tok_s"])
    assert draft["speedup"] == pytest.approx(report["decode_tok_s"] / plain_tok_s)
    assert draft["plain_runs_tok_s"] != report["decode"]["runs_tok_s"]

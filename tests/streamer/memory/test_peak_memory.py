"""Measured peaks, page cache included, against the plan and the budget."""

import json
import sys

import pytest
from paths import ROOT

from dsv41_stream.tools.synth import write_model

sys.path.append(str(ROOT / "benchmarks"))
import long_context
from memory_grid import holds, measure, run_case

COMMAND = [sys.executable, "-m", "dsv41_stream"]
slow = pytest.mark.slow


@pytest.fixture
def scratch(tmp_path):
    yield tmp_path / "model.gguf"
    (tmp_path / "model.gguf").unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("model", "budget", "length", "kv", "io"),
    [
        ("small", "150M", 2048, "native", "mmap"),
        pytest.param("demo", "600M", 512, "q8_0", "direct", marks=slow),
        pytest.param("demo", "900M", 1024, "f32", "mmap", marks=slow),
        pytest.param("wide", "1500M", 256, "native", "mmap", marks=slow),
    ],
)
def test_a_full_engine_holds_what_was_planned(request, scratch, model, budget, length, kv, io):
    path = write_model(scratch, model) if model == "wide" else request.getfixturevalue(model)
    options = {"context_length": length, "kv": kv, "io": io, "backend": "cpu"}
    allowed, planned, _, peak = run_case(path, mem_budget=budget, **options)
    assert holds(allowed, planned, peak), (allowed, planned, peak)


@slow
def test_a_first_run_at_900m_gives_the_tokens_of_96g(demo, cli, private_cache):
    """The cache folder is empty, so the measured process converts the model too."""
    flags = ["run", "-p", "Why is the sky blue?", "-n", "48", "--temperature", "0", "--json"]
    flags += ["--backend", "cpu"]
    _, first_peak = measure([*COMMAND, *flags, "--mem-budget", "900M"], demo)
    (converted,) = private_cache.rglob("*.gguf")
    printed, peak = measure([*COMMAND, *flags, "--mem-budget", "900M"], converted)
    converted.unlink()
    tight, roomy = json.loads(printed), json.loads(cli(*flags, demo, "--mem-budget", "96G").stdout)
    print(f"peaks of {first_peak >> 20} and {peak >> 20} MiB")
    assert tight["tokens"] == roomy["tokens"]
    assert tight["expert_misses"] > roomy["expert_misses"]
    assert max(first_peak, peak) < 900 << 20


@slow
def test_the_published_size_runs_in_12g(shared, scratch, cli):
    write_model(scratch, "full", tokenizer=shared / "data/tokenizer.json")
    _, planning = measure([*COMMAND, "plan", scratch, "--backend", "cpu"], scratch)
    assert 40 << 20 < planning < 300 << 20
    refused = cli("run", scratch, "--mem-budget", "6G", "-p", "Hello")
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "The least that would do is 8." in refused.stderr
    flags = [
        "--mem-budget",
        "12G",
        "-p",
        "Hello",
        "-n",
        "8",
        "--ignore-eos",
        "--json",
        "--backend",
        "cpu",
    ]
    printed, peak = measure([*COMMAND, "run", scratch, *flags], scratch)
    print(f"peaks of {planning >> 20} and {peak >> 20} MiB")
    assert len(json.loads(printed)["tokens"]) == 8
    assert 8 << 30 < peak < 12 << 30


@slow
def test_a_prompt_far_beyond_the_candidates_stays_inside_its_plan(scratch):
    *_, held, planned, peak = long_context.run_case(
        write_model(scratch, long_context.NARROW), 400_000
    )
    assert held == 400_000 + long_context.DECODED
    assert peak <= planned

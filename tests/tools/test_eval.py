"""`eval`, against figures worked out here from whole logits."""

import json
import os
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from paths import SAMPLES

from dsv41_stream import Engine
from dsv41_stream.tools.cli import main
from dsv41_stream.tools.eval import divergence
from dsv41_stream.tools.synth import PROFILES, write_model

TEXT = (SAMPLES / "prose.txt").read_text()[:400]


@pytest.fixture
def run_eval(tmp_path, capsys):
    (tmp_path / "text").write_text(TEXT)

    def run(model, *flags):
        status = main(["eval", str(model), "-f", str(tmp_path / "text"), "--threads", "1", *flags])
        output = capsys.readouterr()
        return SimpleNamespace(status=status, out=output.out, err=output.err)

    return run


def predictions(model, length, **options):
    """Log probabilities, [tokens, vocab], and the tokens that they should predict."""
    rows = []
    targets = []
    with Engine.open(model, threads=1, **options) as engine, engine.context() as context:
        tokens = engine.encode(TEXT)
        step = length - len(engine.prefix)
        for start in range(0, len(tokens), step):
            ids = engine.prefix + tokens[start : start + step]
            context.reset()
            rows.append(context.feed(ids, all_logits=True)[:-1])
            targets += ids[1:]
    logits = np.concatenate(rows).astype(float)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True)), targets


@pytest.mark.parametrize(("name", "value"), [("dense", "q5_k"), ("kv", "f16")])
def test_a_trade_is_compared_with_the_exact_settings(run_eval, small, private_cache, name, value):
    done = run_eval(small, f"--{name}", value, "--context-length", "100", "--compare", "--json")
    exact, targets = predictions(small, 100)
    traded, _ = predictions(small, 100, **{name: value})
    divergences = (np.exp(exact) * (exact - traded)).sum(1)
    assert len(targets) > 100 and divergences.mean() > 1e-4
    assert json.loads(done.out) == pytest.approx(
        {
            "tokens": len(targets),
            "perplexity": np.exp(-traded[range(len(targets)), targets].mean()),
            "exact_perplexity": np.exp(-exact[range(len(targets)), targets].mean()),
            "kl_divergence": divergences.mean(),
            "max_kl_divergence": divergences.max(),
            "top_token_agreement": (exact.argmax(1) == traded.argmax(1)).mean(),
        },
        rel=1e-3,
    )
    left = {path.parent.name for path in private_cache.rglob("*") if path.is_file()}
    assert left <= {"dense"}  # the quantized weights stay, and the predictions do not


def test_settings_that_change_nothing_do_not_diverge(run_eval, narrow_granite):
    lines = run_eval(narrow_granite, "--kv", "f16", "--compare").out.splitlines()
    assert lines[1].startswith("That is +0.00% on ")
    assert lines[2:] == ["KL divergence 0, at most 0", "The top token agrees 100.00% of the time"]


def test_a_bounded_tail_is_scored_on_what_follows_a_prompt(run_eval, tmp_path):
    three_late_layers = replace(PROFILES["small"], compress_ratios=(0, 2, 1, 1, 1, 1))
    model = write_model(tmp_path / "model.gguf", three_late_layers)
    report = json.loads(run_eval(model, "--tail", "bounded", "--compare", "--json").out)
    exact, targets = predictions(model, 2048)
    count = (len(targets) + 1) // 2
    scores = exact[range(len(targets)), targets][-count:]
    assert report["tokens"] == count
    assert report["exact_perplexity"] == pytest.approx(np.exp(-scores.mean()), rel=1e-4)
    assert report["kl_divergence"] > 0


def test_the_exact_settings_have_nothing_to_be_compared_with(run_eval, small):
    done = run_eval(small, "--compare")
    assert done.status == 2 and "give --dense, --tail or --kv" in done.err


def test_a_drive_without_room_is_named(run_eval, small, private_cache, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
        done = run_eval(small, "--kv", "f16", "--compare")
    assert done.status == 2 and str(private_cache) in done.err

    def full_file(dir):
        return open(os.open("/dev/full", os.O_RDWR), "r+b")

    monkeypatch.setattr(divergence.tempfile, "TemporaryFile", full_file)
    done = run_eval(small, "--kv", "f16", "--compare")
    assert done.status == 1 and "No space left" in done.err and "XDG_CACHE_HOME" in done.err

"""`dense="q6_k"` and `"q5_k"`, from the plan to the logits."""

import json
import os
import sys
from contextlib import closing
from pydoc_data.topics import topics

import numpy as np
import pytest
from mock_files import edited
from narrow_granite import write_narrow_granite
from paths import ROOT, SAMPLES

from dsv41_stream import Engine, InputError, StreamError
from dsv41_stream.runtime.models.registry import open_model
from dsv41_stream.runtime.weights import converted
from dsv41_stream.tools.cli import main
from dsv41_stream.tools.synth import write_model

sys.path.append(str(ROOT / "benchmarks"))
from memory_grid import run_case

TOKENS = list(range(3, 23))
MIB = 1 << 20
each_format = pytest.mark.parametrize("dense", ["q6_k", "q5_k"])


def logits(model, **options):
    with Engine.open(model, context_length=64, **{"threads": 1} | options) as engine:
        return engine.context().feed(TOKENS, all_logits=True)


def distance(got, want):
    """The median, since a changed route moves a whole row."""
    return np.median(np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1))


def quantized_names(model, files):
    names = {tensor.extent: name for name, tensor in files.tensors.items()}
    found = [names[m.source] for m in model.weights.converted if m.source in names]
    return {name.split(".")[-2] for name in found}


def granite(tmp_path, weight_type):
    path = tmp_path / "granite.gguf"
    return write_narrow_granite(
        path, weight_type=weight_type, hidden_size=256, intermediate_size=256
    )


def test_only_wide_projections_are_quantized_in_the_model_and_its_draft(small, tmp_path):
    draft = write_model(tmp_path / "draft.gguf", "small", draft=True)
    # attn_q_b, attn_output_a and attn_output_b have fewer than 256 columns here.
    layers = {"attn_q_a", "ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"}
    with closing(open_model(small, draft, dense="q6_k")) as model:
        assert quantized_names(model, model.files) == layers | {"engram_kv", "output"}
        assert quantized_names(model, model.draft.files) == layers | {"fc"}


@pytest.mark.parametrize(
    ("stored", "dense", "loaded"),
    [("BF16", "q6_k", "Q6_K"), ("Q6_K", "q5_k", "Q5_K"), ("Q5_K", "q6_k", "Q5_K")],
)
def test_no_matrix_is_made_wider(tmp_path, stored, dense, loaded):
    path = edited(tmp_path / "model.gguf", tensors={"output.weight": ((512, 256), stored)})
    with closing(open_model(path, dense=dense)) as model:
        assert model.output.dtype.name == loaded


@pytest.mark.parametrize("stored", ["Q8_0", "F16"])
def test_a_tied_embedding_is_read_in_its_new_type(tmp_path, stored):
    model = granite(tmp_path, stored)
    want = logits(model)
    errors = [distance(logits(model, dense=dense), want) for dense in ("q6_k", "q5_k")]
    assert 0 < errors[0] < errors[1] < 0.2


@pytest.mark.parametrize(
    "model, dense", [("small", "q6_k"), ("small", "q5_k"), ("small_v4", "q6_k")]
)
def test_logits_stay_close_and_depend_on_nothing_else(request, model, dense, monkeypatch):
    path = request.getfixturevalue(model)
    got = logits(path, dense=dense)
    assert 0 < distance(got, logits(path)) < 0.3
    monkeypatch.setattr(converted, "BUFFER_BYTES", 3 * 4096)  # many pieces, which cut rows
    again = logits(path, dense=dense, threads=3, io="mmap", cache_slots=6)
    np.testing.assert_array_equal(again, got)


@each_format
def test_the_reference_backend_gets_the_same_weights(tmp_path, dense):
    model = granite(tmp_path, "Q8_0")
    got = logits(model, dense=dense, backend="reference")
    assert distance(got, logits(model, dense=dense)) < distance(got, logits(model))


def test_the_freed_memory_becomes_slots(deep, capsys):
    def parts(dense):
        flags = f"--dense {dense} --mem-budget 170M --context-length 64 --contexts 1 --wave 32"
        assert main(["plan", str(deep), "--json", *flags.split()]) == 0
        plan = json.loads(capsys.readouterr().out)
        assert plan["dense"] == dense
        return plan["parts"]

    before = parts("file")
    after = parts("q5_k")
    freed = before["dense weights"] - after["dense weights"]
    assert freed > 3 * MIB
    assert after["slots"] - before["slots"] == pytest.approx(freed, rel=0.1)


def test_progress_counts_the_quantized_matrices(small):
    reports = []
    with Engine.open(small, dense="q6_k", progress=lambda *report: reports.append(report)):
        pass
    assert reports == sorted(reports) and reports[-1][0] == reports[-1][1]


def test_a_file_that_is_cut_during_the_load_is_named(tmp_path, monkeypatch):
    model = granite(tmp_path, "Q8_0")
    pieces = converted._pieces
    monkeypatch.setattr(converted, "_pieces", lambda m: os.truncate(model, 4096) or pieces(m))
    with pytest.raises(StreamError, match=r"granite\.gguf was truncated"):
        Engine.open(model, dense="q6_k")


def test_a_saved_context_opens_only_under_its_own_format(small, tmp_path):
    with Engine.open(small, dense="q6_k") as engine, engine.context() as context:
        context.feed(TOKENS)
        context.save(tmp_path / "saved")
        engine.context().load(tmp_path / "saved")
    for other in ("file", "q5_k"):
        with Engine.open(small, dense=other) as engine, pytest.raises(InputError, match="q6_k"):
            engine.context().load(tmp_path / "saved")


@pytest.mark.slow
def test_quantizing_stays_inside_a_tight_budget(tmp_path):
    model = write_model(tmp_path / "wide.gguf", "wide")
    try:
        options = {"dense": "q5_k", "backend": "cpu", "context_length": 256, "cache_slots": 6}
        _, planned, _, peak = run_case(model, **options)
    finally:
        model.unlink()
    assert peak <= planned < 1000 * MIB  # the file's dense weights alone take more


@pytest.mark.slow
def test_q6_k_raises_the_demos_perplexity_by_under_one_percent(demo, cli, tmp_path):
    # The rise has a standard error of sqrt(2 * KL / tokens): 0.4% on the sample alone.
    text = tmp_path / "text.txt"
    parts = (SAMPLES / "prose.txt").read_text(), topics["execmodel"], topics["objects"]
    text.write_text("\n".join(parts))
    flags = "-f", text, "--context-length", "1024", "--dense", "q6_k", "--compare", "--json"
    report = json.loads(cli("eval", demo, *flags).stdout)
    print(report)
    assert report["tokens"] > 3000
    assert report["perplexity"] < 1.01 * report["exact_perplexity"]
    assert 0 < report["kl_divergence"] < 0.02

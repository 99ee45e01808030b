"""Whole prompts and decode steps, through the public surface."""

import numpy as np
import pytest
from drafting import block_after
from narrow_granite import write_narrow_granite

from dsv41_stream import Engine
from dsv41_stream.runtime.model_runner import ModelRunner
from dsv41_stream.tools.synth import write_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("remembered_check")]
TOKENS = np.random.default_rng(0).integers(3, 500, 40).tolist()
MEDIAN, PEAK = {"f32": 0.02, "native": 0.06}, 0.6  # the conformance limits


def errors(got, want):
    return np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)


def assert_within_limits(got, want, kv):
    error = errors(got, want)
    assert max(np.median(half) for half in np.array_split(error, 2)) <= MEDIAN[kv], error
    assert error.max() <= PEAK


@pytest.fixture
def decoded(monkeypatch):
    """The logits of decode steps, which `generate` does not return."""
    rows, read = [], ModelRunner._read_logits

    def keep(*arguments):
        logits = read(*arguments)
        rows.append(logits.copy())
        return logits

    monkeypatch.setattr(ModelRunner, "_read_logits", keep)
    return rows


def prompt_then_decode(path, prompt, steps, decoded, **options):
    """All tokens, and the logits after each but the last."""
    with Engine.open(path, backend="triton", context_length=128, **options) as engine:
        context = engine.context()
        logits = context.feed(prompt, all_logits=True)
        decoded.clear()
        list(context.generate(max_tokens=steps + 1, temperature=0, ignore_eos=True))
        assert len(decoded) >= steps
        return list(context.tokens), np.concatenate([logits, *decoded[:steps]])


def reference(path, tokens, kv):
    with Engine.open(path, backend="reference", context_length=128, kv=kv) as engine:
        return engine.context().feed(tokens, all_logits=True)


@pytest.mark.parametrize("kv", ["f32", "native"])
def test_small_with_the_smallest_cache(small, decoded, kv):
    tokens, got = prompt_then_decode(small, TOKENS[:30], 4, decoded, kv=kv, cache_slots=6)
    want = reference(small, tokens[:-1], kv)
    assert_within_limits(got[:30], want[:30], kv)
    assert np.median(errors(got[30:], want[30:])) <= MEDIAN[kv]
    assert errors(got[30:], want[30:]).max() <= PEAK


def test_small_against_the_conformance_outputs(small, shared):
    golden = np.load(shared / "conformance" / "small.npz")
    with Engine.open(small, backend="triton", context_length=128, cache_slots=6) as engine:
        got = engine.context().feed(golden["tokens"][0].tolist(), all_logits=True)
    want = golden["logits_native"][0]
    assert_within_limits(got, want, "native")
    assert np.median(errors(got, want)) < np.median(errors(got, golden["logits_f32"][0]))


def test_narrow_granite(narrow_granite, decoded):
    tokens, got = prompt_then_decode(narrow_granite, TOKENS[:8], 8, decoded, cache_slots=3)
    assert_within_limits(got, reference(narrow_granite, tokens[:-1], "native"), "f32")


def test_granite_of_another_geometry_and_type(tmp_path, decoded):
    geometry = {"hidden_size": 66, "intermediate_size": 50, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 3, "num_key_value_heads": 1}
    path = write_narrow_granite(tmp_path / "odd.gguf", weight_type="F16", **geometry, **heads)
    tokens, got = prompt_then_decode(path, TOKENS[:5], 3, decoded)
    assert errors(got, reference(path, tokens[:-1], "native")).max() < 5e-3


def test_slots_and_wave_change_no_bit(small, decoded):
    roomy = prompt_then_decode(small, TOKENS[:11], 2, decoded)
    tight = prompt_then_decode(small, TOKENS[:11], 2, decoded, cache_slots=6, wave=8)
    assert roomy[0] == tight[0]
    np.testing.assert_array_equal(roomy[1], tight[1])


def test_contexts_share_programs_but_not_state(narrow_granite, tmp_path):
    def text(context):
        return list(context.generate(max_tokens=3, temperature=0, ignore_eos=True))

    with Engine.open(narrow_granite, backend="triton", context_length=64) as engine:
        first, other, loaded = (engine.context() for _ in range(3))
        first.feed(TOKENS[:3])
        first.save(tmp_path / "saved")
        fork = first.fork()
        other.feed(TOKENS[3:5])
        want = text(first)
        assert text(other) != want
        loaded.load(tmp_path / "saved")
        assert text(fork) == text(loaded) == want
        first.rewind(3)
        assert text(first) == want


def test_a_draft_block(small, tmp_path):
    draft, logits = write_model(tmp_path / "draft.gguf", "small", draft=True), {}
    for backend in ("triton", "reference"):
        with Engine.open(
            small, draft=draft, kv="f32", backend=backend, context_length=64
        ) as engine:
            context = engine.context()
            context.feed(TOKENS[:3])
            logits[backend] = block_after(engine, context, 7).logits
    assert np.median(errors(logits["triton"], logits["reference"])) <= MEDIAN["f32"]

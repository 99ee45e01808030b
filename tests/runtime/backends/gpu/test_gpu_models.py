"""Whole prompts and decode steps, through the public surface."""

import numpy as np
import pytest
from drafting import block_after
from narrow_granite import write_narrow_granite
from paths import SAMPLES
from sharing import Waves, assert_a_shared_wave_equals_each_alone, ids

from dsv41_stream import Engine
from dsv41_stream.runtime.backends.gpu.selfcheck import process
from dsv41_stream.tools.synth import write_model

pytestmark = pytest.mark.slow
TOKENS = np.random.default_rng(0).integers(3, 500, 40).tolist()
MEDIAN = {"f32": 0.02, "native": 0.06}  # the conformance limits
PEAK = 0.6


@pytest.fixture(autouse=True)
def no_self_check(monkeypatch):
    """It would hide a wrong kernel behind a slower one."""
    monkeypatch.setattr(process, "first_failure", lambda *_: None)


def errors(got, want):
    return np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)


def assert_within_limits(got, want, kv):
    error = errors(got, want)
    assert max(np.median(half) for half in np.array_split(error, 2)) <= MEDIAN[kv], error
    assert error.max() <= PEAK


def opened(path, backend="triton", **options):
    return Engine.open(path, backend=backend, **{"context_length": 2048} | options)


def prompt_then_decode(path, tokens, prompt_length, **options):
    """The logits after each token. Those past the prompt come from decode steps."""
    seen = []
    forced = [*tokens[prompt_length:], 0]

    def keep_and_force(generated_ids, logits):
        seen.append(logits.copy())
        return np.where(np.arange(len(logits)) == forced[len(generated_ids)], 0, -np.inf)

    with opened(path, **{"draft": "off"} | options) as engine:
        context = engine.context()
        of_prompt = context.feed(tokens[:prompt_length], all_logits=True)
        generated = context.generate(
            max_tokens=len(forced), ignore_eos=True, logits_processors=[keep_and_force]
        )
        assert list(generated) == forced
    return np.concatenate([of_prompt, seen[1:]])


def reference(path, tokens):
    with opened(path, "reference") as engine:
        return engine.context().feed(tokens, all_logits=True)


@pytest.mark.parametrize("kv", ["f32", "native"])
def test_small_decodes_the_conformance_outputs_with_the_smallest_cache(small, kv):
    golden = np.load(SAMPLES / "small.npz")
    tokens = golden["tokens"][0].tolist()
    want = golden[f"logits_{kv}"][0]
    got = prompt_then_decode(small, tokens, 40, kv=kv, cache_slots=6)
    assert_within_limits(got[:40], want[:40], kv)
    assert_within_limits(got[40:], want[40:], kv)


def test_v4_decodes_past_its_first_row_of_ratio_128(small_v4):
    golden = np.load(SAMPLES / "small_v4.npz")
    kept = golden["positions"][golden["positions"] < 130]
    want = golden["logits_native"][0, : len(kept)]
    tokens = golden["tokens"][0, :130].tolist()
    got = prompt_then_decode(small_v4, tokens, 124, context_length=512, cache_slots=40)[kept]
    assert_within_limits(got[:-5], want[:-5], "native")
    assert_within_limits(got[-5:], want[-5:], "native")


def test_slots_and_wave_change_no_bit(small):
    roomy = prompt_then_decode(small, TOKENS[:13], 11)
    tight = prompt_then_decode(small, TOKENS[:13], 11, cache_slots=6, wave=8)
    np.testing.assert_array_equal(roomy, tight)


def test_a_draft_block_after_the_model_has_used_the_drafts_slots(small, tmp_path):
    draft = write_model(tmp_path / "draft.gguf", "small", draft=True)
    logits = {}
    for backend in ("triton", "reference"):
        with opened(small, backend, draft=draft, kv="f32", cache_slots=40) as engine:
            cache = engine._core.loaded.store.experts
            cache.share(cache.layout.givable)
            context = engine.context()
            context.feed(TOKENS[:3])
            assert max(cache._slot_of) >= cache.layout.slots  # a spare slot
            cache.share(0)
            logits[backend] = np.array(block_after(engine, context, 7).logits)
    assert np.median(errors(logits["triton"], logits["reference"])) <= MEDIAN["f32"]


def test_narrow_granite(narrow_granite):
    got = prompt_then_decode(narrow_granite, TOKENS[:16], 8, cache_slots=3)
    assert_within_limits(got, reference(narrow_granite, TOKENS[:16]), "f32")


def test_granite_of_another_geometry_and_type(tmp_path):
    geometry = {"hidden_size": 66, "intermediate_size": 50, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 3, "num_key_value_heads": 1}
    path = write_narrow_granite(tmp_path / "odd.gguf", weight_type="F16", **geometry, **heads)
    got = prompt_then_decode(path, TOKENS[:8], 5)
    assert errors(got, reference(path, TOKENS[:8])).max() < 5e-3


def greedy(context, count=3):
    return list(context.generate(max_tokens=count, temperature=0, ignore_eos=True))


def test_contexts_share_programs_but_not_state(narrow_granite, tmp_path):
    with opened(narrow_granite) as engine:
        first = engine.context()
        first.feed(TOKENS[:3])
        first.save(tmp_path / "saved")
        fork = first.fork()
        other = engine.context()
        other.feed(TOKENS[3:5])
        want = greedy(first)
        assert greedy(other) != want
        loaded = engine.context()
        loaded.load(tmp_path / "saved")
        assert greedy(fork) == greedy(loaded) == want
        first.rewind(3)
        assert greedy(first) == want


def test_the_demo_begins_its_answer_as_the_reference_does(demo):
    texts = {}
    for backend in ("reference", "triton"):
        with opened(demo, backend, cache_slots=64) as engine:
            context = engine.context()
            context.feed(engine.encode("The capital of France is"))
            texts[backend] = engine.decode(greedy(context))
    assert "Paris" in texts["reference"]
    assert texts["triton"] == texts["reference"]


def test_a_shared_wave_gives_each_prompt_its_own_logits(small):
    """Alone, the short ones use the decode workspace, and the long one has a wave."""
    prompts = [
        (ids(0, 3), ids(1, 1), {}),
        ([], ids(2, 21), {"checkpoints": [9]}),
        ([], ids(3, 5), {"all_logits": True}),
    ]
    waves = Waves()
    with opened(small, contexts=3, wave=32, on_record=waves) as engine:
        assert_a_shared_wave_equals_each_alone(engine, waves, prompts)

"""Drafts in Lucebox's layout."""

from dataclasses import replace

import numpy as np
import pytest
from drafting import always_verify, block_after
from mock_files import write

from dsv41_stream import Engine, InputError
from dsv41_stream.runtime.models.registry import open_model
from dsv41_stream.tools.common.gguf_writer import Entry
from dsv41_stream.tools.synth import PROFILES, write_model
from dsv41_stream.tools.synth.draft import (
    LUCEBOX_NAMES,
    draft_tensors,
    lucebox_metadata,
    lucebox_tensors,
)
from dsv41_stream.tools.synth.vocabulary import toy_vocabulary
from dsv41_stream.tools.synth.weights import Tensor, payload

SMALL = PROFILES["small"]
BIAS = "dflash.dspark.confidence.bias"


def lucebox(path, tensors, keys=None):
    changed = {f"deepseek41-dflash-draft.{key}": value for key, value in (keys or {}).items()}
    entries = [Entry(t.name, t.shape, t.type, t.derive() if t.derive else ()) for t in tensors]
    return write(path, lucebox_metadata(SMALL, "small", toy_vocabulary()) | changed, entries)


def guesses(target, draft, **options):
    with Engine.open(target, draft=draft, context_length=64, **options) as engine:
        context = engine.context()
        context.feed(range(3, 23))
        return block_after(engine, context, 7)


def test_it_guesses_as_the_same_weights_do_in_llama_cpps_layout(small, tmp_path):
    want = guesses(small, write_model(tmp_path / "dflash.gguf", "small", draft=True))
    tensors = [Tensor(BIAS, (1,), "F32", derive=lambda: [np.float32(2).tobytes()])]
    for tensor in draft_tensors(SMALL, 512):
        derive = tensor.derive or (lambda tensor=tensor: payload(tensor, SMALL.seed))
        name = LUCEBOX_NAMES.get(tensor.name, tensor.name)
        tensors.append(replace(tensor, name=name, derive=derive))
    left_out = dict.fromkeys(["swiglu_clamp_shexp", "rope.freq_base", "dflash.capture_layer_ids"])
    for bias, path in (
        (2, lucebox(tmp_path / "whole.gguf", tensors)),
        (0, lucebox(tmp_path / "least.gguf", tensors[1:], left_out)),
    ):
        got = guesses(small, path)
        np.testing.assert_array_equal(got.logits, want.logits)
        np.testing.assert_allclose(got.confidence, want.confidence + bias, atol=1e-6)


def test_its_precision_changes_no_answer(small, tmp_path, monkeypatch):
    always_verify(monkeypatch)
    texts = []
    for draft in ("off", write_model(tmp_path / "d.gguf", "small", draft=True, dialect="lucebox")):
        with Engine.open(small, draft=draft, context_length=64) as engine:
            context = engine.context()
            context.feed(range(3, 23))
            texts.append(list(context.generate(max_tokens=12, seed=1, ignore_eos=True)))
            drafted = engine.stats().drafted_tokens
    assert texts[0] == texts[1] and drafted > 20
    assert np.isfinite(guesses(small, draft).logits).all()


@pytest.mark.parametrize(
    "keys, tensors, cause",
    [
        ({"dflash.head_hc_enabled": True}, {}, "head_hc_enabled is True"),
        ({"dflash.block_size": None}, {}, "block_size is missing"),
        ({"dflash.mask_token_id": 512}, {}, "mask_token_id is 512"),
        ({"dflash.capture_layer_ids": [1, 2, 3]}, {}, "less one"),
        ({"dflash.target_layer_ids": [1, 2, 99], "dflash.capture_layer_ids": None}, {}, "another"),
        ({"dflash.dspark.confidence.enabled": False}, {}, "is extra"),
        ({"expert_count": None}, {}, "expert_count is missing"),
        ({"expert_gating_func": "softmax"}, {}, "expert_gating_func"),
        ({"embedding_length": 512}, {}, "another model"),
        ({"attention.compress_ratios": [0, 2, 0]}, {}, "compressed"),
        ({}, {"dflash.dspark.markov.w1": None}, "not a DSpark draft"),
        ({}, {"dflash.dspark.markov.w1": (640, 32)}, "another model"),
        ({}, {"dflash.dspark.markov.w2": None}, "markov.w2"),
        ({}, {BIAS: (2,)}, "has the shape"),
    ],
)
def test_an_unfit_one_is_refused_by_its_cause(small, tmp_path, keys, tensors, cause):
    shaped = [
        replace(tensor, shape=shape, derive=None)
        for tensor in lucebox_tensors(SMALL, 512)
        if (shape := tensors.get(tensor.name, tensor.shape))
    ]
    with pytest.raises(InputError, match=cause):
        open_model(small, lucebox(tmp_path / "d.gguf", shaped, keys))

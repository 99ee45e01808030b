"""The trained model against `transformers`, and its recall from a long prompt."""

import json
import math
import random

import numpy as np
import pytest
from paths import SAMPLES

from dsv41_stream import Engine
from dsv41_stream.tools.demo import download
from dsv41_stream.tools.demo.converter import convert

pytestmark = pytest.mark.slow
PROSE = SAMPLES / "prose.txt"


@pytest.fixture(scope="module")
def original():
    """The tokens of PROSE, and the float32 model's logits for them."""
    import torch
    from tokenizers import Tokenizer
    from transformers import AutoModelForCausalLM

    folder = download()
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(PROSE.read_text()).ids
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return tokens, model(torch.tensor([tokens])).logits[0]


def test_reference_logits_match_transformers(original, tmp_path):
    tokens, want, path = original[0][:96], original[1][:96].numpy(), tmp_path / "f32.gguf"
    convert(download(), path, "F32")
    try:
        options = {"backend": "reference", "kv": "f32", "context_length": 96, "cache_slots": 32}
        with Engine.open(path, **options) as engine:
            assert engine.encode(PROSE.read_text()) == original[0]
            got = engine.context().feed(tokens, all_logits=True)
    finally:
        path.unlink()
    errors = np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)
    print(f"median error {np.median(errors):.1e}, largest {errors.max():.1e}")
    assert errors.max() < 1e-4


def test_cpu_perplexity_is_within_one_percent_of_the_float_models(original, demo, cli):
    tokens, logits = original
    want = math.exp(-logits.log_softmax(1)[range(len(tokens) - 1), tokens[1:]].mean())
    got = json.loads(cli("eval", demo, "-f", PROSE, "--backend", "cpu", "--json").stdout)
    print(f"perplexity {got['perplexity']:.4f} against {want:.4f}")
    assert got["tokens"] == len(tokens) - 1
    assert got["perplexity"] == pytest.approx(want, rel=0.01)


LOCKERS = {"Amara": "4817", "Boris": "9352", "Chiyo": "2068", "Dmitri": "7741", "Elif": "5903"}


def haystack(engine, length):
    """Sentences in a random order, with each locker's code at its own depth."""
    rng, sentences, text = random.Random(0), PROSE.read_text().replace("\n\n", " ").split(". "), ""
    for number, (name, code) in enumerate(LOCKERS.items()):
        for part in (0.5, 1):
            while len(engine.encode(text)) < length * (number + part) / len(LOCKERS):
                text += rng.choice(sentences[:-1]) + ". "
            text += f"The code of {name}'s locker is {code}. " if part < 1 else ""
    return engine.encode(text.rstrip())


def recalled(demo, kv):
    with Engine.open(demo, kv=kv, backend="cpu", context_length=8400, contexts=1) as engine:
        context, prompt, names = engine.context(), haystack(engine, 8192), set()
        context.feed(prompt)
        for name, code in LOCKERS.items():
            context.rewind(len(prompt))
            context.feed(engine.encode(f"\n\nAs stated above, the code of {name}'s locker is"))
            if code in engine.decode(list(context.generate(max_tokens=8, temperature=0))):
                names.add(name)
    print(f"{kv} recalls {sorted(names)}")
    return names


def test_q8_0_recalls_whatever_f16_recalls_from_8k_tokens(demo):
    with_f16 = recalled(demo, "f16")
    assert len(with_f16) >= 3
    assert recalled(demo, "q8_0") >= with_f16

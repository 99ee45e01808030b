"""`tail="bounded"`: the late layers run only the last window of a prompt."""

import numpy as np
import pytest
from chatting import Answer, assistant, prose, system, user
from plain_v41 import PlainV41

from dsv41_stream import Engine, InputError
from dsv41_stream.tools.synth import write_model

TOKENS = np.random.default_rng(0).integers(3, 500, size=200).tolist()
WINDOW = 8  # of the test models


def open_engine(model, **options):
    defaults = {"tail": "bounded", "context_length": 512, "threads": 1}
    return Engine.open(model, **defaults | options)


def errors(got, want):
    return np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)


def prompt_and_steps(engine, length, steps=3, **feeding):
    with engine.context() as context:
        rows = [context.feed(TOKENS[:length], **feeding)]
        rows += [context.feed([token]) for token in TOKENS[length : length + steps]]
        return np.array(rows)


@pytest.mark.parametrize("model", ["small", pytest.param("deep", marks=pytest.mark.slow)])
def test_it_matches_a_plain_implementation_of_its_definition(request, model):
    path = request.getfixturevalue(model)
    length = 41
    want = PlainV41(path).logits(TOKENS[: length + 3], tail_start=length - WINDOW)[-4:]
    with open_engine(path, backend="reference", kv="f32") as engine:
        assert errors(prompt_and_steps(engine, length), want).max() <= 1e-4


@pytest.fixture(scope="module")
def engine(deep):
    with open_engine(deep) as engine:
        yield engine


@pytest.mark.slow
def test_no_bit_depends_on_the_wave_the_slots_or_checkpoints(deep, engine):
    want = prompt_and_steps(engine, 100)
    with open_engine(deep, tail="exact") as exact:
        assert errors(prompt_and_steps(exact, 100), want).min() > 1e-3
    for wave, slots, marks in ((19, 6, ()), (32, 40, (30, 97)), (95, None, (5, 20, 60, 99))):
        with open_engine(deep, wave=wave, cache_slots=slots) as other:
            np.testing.assert_array_equal(prompt_and_steps(other, 100, checkpoints=marks), want)


def test_a_rewound_context_reads_as_a_new_prompt_would(engine, tmp_path):
    with engine.context() as context:
        context.feed(TOKENS[:100], checkpoints=[50])
        context.save(tmp_path / "saved")
    for length, more in ((100 - 3, 2), (50, 1), (50 - WINDOW, 1), (60, 30), (3, 2)):
        want = prompt_and_steps(engine, length + more, steps=0)[0]
        with engine.context() as context:
            context.load(tmp_path / "saved")
            context.rewind(length)
            np.testing.assert_array_equal(context.feed(TOKENS[length : length + more]), want)


def test_a_chats_answer_does_not_depend_on_what_was_cached(engine):
    def ask(messages, **options):
        return Answer(engine.chat(messages, think="off", max_tokens=6, seed=1, **options))

    chat = [system(prose(0, 80)), user("a")]
    for turn in range(3):
        reused = ask(chat)
        assert reused.end.tokens == ask(chat, reuse=False).end.tokens
        assert reused.end.cached_tokens >= (60 if turn else 0)
        chat = [*chat, assistant(reused.text), user("b")] if turn else [chat[0], user("c")]


def test_bounded_state_never_serves_an_exact_engine(small, tmp_path):
    options = {"state_dir": tmp_path / "state"}
    chat = [user(prose(1, 300))]
    with open_engine(small, **options) as bounded, bounded.context() as context:
        context.feed(TOKENS[:40])
        context.save(tmp_path / "saved")
        Answer(bounded.chat(chat, max_tokens=1))
    for tail, reuses in (("exact", False), ("bounded", True)):
        with open_engine(small, tail=tail, **options) as engine:
            assert bool(Answer(engine.chat(chat, max_tokens=1)).end.cached_tokens) == reuses
    with open_engine(small, tail="exact") as exact, pytest.raises(InputError, match="bounded tail"):
        exact.context().load(tmp_path / "saved")


def test_a_draft_changes_no_bit(deep, engine, tmp_path):
    draft = write_model(tmp_path / "draft.gguf", "deep", draft=True)
    with open_engine(deep, draft=draft, wave=32) as drafted:
        got = prompt_and_steps(drafted, 60, checkpoints=[20])
    np.testing.assert_array_equal(got, prompt_and_steps(engine, 60))


def test_a_model_without_late_layers_stays_exact(narrow_granite):
    with open_engine(narrow_granite) as bounded, open_engine(narrow_granite, tail="exact") as exact:
        np.testing.assert_array_equal(prompt_and_steps(bounded, 50), prompt_and_steps(exact, 50))

"""Several ranks give the logits of one process, bit for bit."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from chatting import Answer, prose, system, user
from drafting import always_verify
from picturing import encoder, png  # noqa: F401
from sharing import PROMPTS, Waves, assert_a_shared_wave_equals_each_alone, ids

from dsv41_stream import Cancelled, Engine
from dsv41_stream.tools.synth import write_model

SIZES = {"context_length": 512, "contexts": 6, "wave": 32, "threads": 1}


@pytest.fixture(scope="module")
def draft(models):
    return write_model(models / "ranks-draft.gguf", "small", draft=True)


def decoded(context, count, seed=0):
    """The logits of each step."""
    seen = []

    def keep(generated, logits):
        seen.append(logits.copy())
        return logits

    options = {"seed": seed, "temperature": 1, "ignore_eos": True, "logits_processors": [keep]}
    list(context.generate(max_tokens=count, **options))
    return np.array(seen[:count])


def scenario(engine, saved, to_load, prompt=150, steps=10):
    """All that a context can do. It saves to `saved`, and loads `to_load`."""
    context = engine.context()
    yield context.feed(ids(0, prompt), checkpoints=[prompt // 3, prompt // 2])
    yield decoded(context, steps)
    yield context.feed(ids(1, 40), all_logits=True)
    forks = [context.fork() for _ in range(4)]
    for fork, length in zip(forks, [prompt // 3, prompt // 2 - 2, prompt + 3, 7], strict=True):
        fork.rewind(length)
        yield np.array(fork.reusable(length))
    with ThreadPoolExecutor(len(forks)) as pool:  # prompts and decode batches, all at once

        def go_on(number):
            forks[number].feed(ids(number, 5 + 20 * number))
            return decoded(forks[number], steps, seed=number)

        yield from pool.map(go_on, range(len(forks)))
    context.save(saved)
    with engine.context() as loaded:
        loaded.load(to_load)
        yield decoded(loaded, steps)
        loaded.rewind(prompt // 2)
        yield np.array(loaded.reusable(prompt))
        yield loaded.feed(ids(2, 3))


def assert_same_logits(followers, size, path, folder, others=None, lengths=(), **options):
    options = SIZES | options
    with Engine.open(path, **options) as engine:
        expected = list(scenario(engine, folder / "one", folder / "one", *lengths))
    with followers.engine(size, path, others, **options) as engine:
        got = list(scenario(engine, folder / "several", folder / "one", *lengths))
        stats = engine.stats()
    for step, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        assert np.array_equal(ours, theirs), f"step {step}"
    assert (folder / "several").read_bytes() == (folder / "one").read_bytes()
    assert not any("error" in ending for ending in followers.endings)
    return stats


def test_two_ranks_give_the_logits_of_one(followers, small, tmp_path):
    assert_same_logits(followers, 2, small, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("model", ["small", "deep", "small_v4", "narrow_granite"])
def test_any_model_on_any_ranks(followers, request, model, size, tmp_path):
    others = {1: {"cache_slots": 7}}  # which also changes the partition
    assert_same_logits(followers, size, request.getfixturevalue(model), tmp_path, others)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
def test_the_demo(followers, demo, size, tmp_path):
    assert_same_logits(followers, size, demo, tmp_path, lengths=(70, 3), mem_budget="1G")


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
def test_drafts(followers, small, draft, size, tmp_path, monkeypatch):
    always_verify(monkeypatch)
    stats = assert_same_logits(followers, size, small, tmp_path, draft=draft)
    assert stats.drafted_tokens > 0


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"tail": "bounded"}, {"dense": "q5_k", "kv": "f16"}], ids=str)
def test_options_that_change_the_logits(followers, deep, options, tmp_path):
    assert_same_logits(followers, 3, deep, tmp_path, **options)


@pytest.mark.slow
def test_prompts_share_a_wave_on_several_ranks(followers, deep, models):
    waves = Waves()
    draft = write_model(models / "ranks-deep-draft.gguf", "deep", draft=True)
    options = SIZES | {"wave": 512, "draft": draft, "on_record": waves}
    others = {rank: {"on_record": None} for rank in (1, 2)}
    with followers.engine(3, deep, others, **options) as engine:
        assert_a_shared_wave_equals_each_alone(engine, waves, PROMPTS)


@pytest.mark.slow
def test_a_wave_that_is_sent_in_several_chunks(followers, small):
    options = SIZES | {"context_length": 2048, "wave": 1400}  # over 5 MB
    with Engine.open(small, **options) as engine:
        expected = engine.context().feed(ids(0, 1400))
    with followers.engine(2, small, **options) as engine:
        assert np.array_equal(engine.context().feed(ids(0, 1400)), expected)


@pytest.mark.slow
def test_images(followers, small, encoder, tmp_path):  # noqa: F811
    def logits_of(engine):
        context = engine.context()
        prompt = [*ids(0, 40), engine.encode_image(png()), *ids(1, 50)]
        context.feed(prompt)
        context.save(tmp_path / "saved")
        loaded = engine.context()
        loaded.load(tmp_path / "saved")
        return decoded(loaded, 3)

    with Engine.open(small, vision=encoder, **SIZES) as engine:
        expected = logits_of(engine)
    with followers.engine(3, small, vision=encoder, **SIZES) as engine:
        assert np.array_equal(logits_of(engine), expected)


@pytest.mark.slow
def test_ranks_may_have_different_backends(followers, small):
    options = SIZES | {"kv": "f32"}
    with Engine.open(small, **options) as engine:
        expected = engine.context().feed(ids(0, 40), all_logits=True)
    with followers.engine(2, small, {1: {"backend": "reference"}}, **options) as engine:
        got = engine.context().feed(ids(0, 40), all_logits=True)
    errors = np.linalg.norm(got - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert 0 < np.median(errors) < 0.02


@pytest.mark.slow
def test_chats_reuse_their_prefixes_from_memory_and_from_disk(followers, deep, tmp_path):
    def ask(engine, question):
        messages = [system(prose(0, 120)), user(prose(question, 50))]
        answer = Answer(engine.chat(messages, max_tokens=5, seed=0, think="off"))
        return answer.text, answer.end.cached_tokens

    def both_starts(open_engine, folder):
        with open_engine(deep, state_dir=folder, **SIZES) as engine:
            answers = [ask(engine, 1), ask(engine, 2)]
        with open_engine(deep, state_dir=folder, **SIZES) as engine:
            return [*answers, ask(engine, 3)]

    def on_three_ranks(path, **options):
        return followers.engine(3, path, **options)

    got = both_starts(on_three_ranks, tmp_path / "several")
    assert got == both_starts(Engine.open, tmp_path / "one")
    assert [cached >= 100 for _, cached in got] == [False, True, True]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["deep", "narrow_granite"])
def test_a_prompt_that_is_cancelled_anywhere_leaves_no_trace(followers, request, model):
    path = request.getfixturevalue(model)
    with Engine.open(path, **SIZES) as engine:
        context = engine.context()
        context.feed(ids(0, 30))
        expected = context.feed(ids(1, 200))
    with followers.engine(3, path, **SIZES) as engine:
        context = engine.context()
        context.feed(ids(0, 30))
        for stop in (1, 40, 90, 150):

            def interrupt(done, total, stop=stop):
                if done >= stop:
                    raise Cancelled("enough")

            with pytest.raises(Cancelled):
                context.feed(ids(stop + 1, 200), progress=interrupt)
            assert context.tokens == ids(0, 30)
        assert np.array_equal(context.feed(ids(1, 200)), expected)

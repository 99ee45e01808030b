"""Images in contexts and chats, through the public surface."""

import asyncio
import threading
from dataclasses import replace

import numpy as np
import pytest
from picturing import IMAGE_TOKEN, image_part, png

from dsv41_stream import AsyncEngine, Cancelled, Engine, Finished, InputError
from dsv41_stream.runtime.models.deepseek_v41.vision.runner import VisionRunner
from dsv41_stream.tools.synth import write_model
from dsv41_stream.vision import encoder_cache

ONE = png(seed=1)
OTHER = png(seed=2)
TEXT = np.random.default_rng(0).integers(3, 180, 40).tolist()
GREEDY = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}


def opened(model, vision, **options):
    return Engine.open(model, vision=vision, **{"context_length": 512, "threads": 1} | options)


@pytest.fixture(scope="module")
def engine(small, encoder):
    with opened(small, encoder) as engine:
        yield engine


def prompt(engine, *files):
    images = [engine.encode_image(data) for data in files or (ONE, OTHER)]
    return [*TEXT[:5], images[0], *TEXT[5:8], *images[1:], *TEXT[8:]]


def logits_of(engine, items):
    with engine.context() as context:
        return context.feed(items, all_logits=True)


def num_encoded(engine):
    return engine._core.vision.num_encoded


def test_an_image_takes_its_positions_and_changes_what_follows(engine):
    image = engine.encode_image(ONE)
    with engine.context() as context:
        scores = context.score([7, image, 9])
        assert context.tokens == [7, *[IMAGE_TOKEN] * len(image), 9]
        assert np.isnan(scores).tolist() == [True] * len(image) + [False]
        assert len(list(context.generate(repetition_penalty=1.2, **GREEDY))) == 4
        as_text = logits_of(engine, context.tokens[: len(image) + 2])
    one = logits_of(engine, [7, image, 9])
    other = logits_of(engine, [7, engine.encode_image(OTHER), 9])
    assert np.abs(one[-1] - other[-1]).max() > 0.01
    assert np.abs(one[-1] - as_text[-1]).max() > 0.01


@pytest.mark.parametrize("wave", [8, 11, 19])
def test_cutting_a_prompt_inside_an_image_changes_no_bit(engine, small, encoder, wave):
    with opened(small, encoder, wave=wave, threads=2, cache_slots=7) as cutting:
        np.testing.assert_array_equal(
            logits_of(cutting, prompt(cutting)), logits_of(engine, prompt(engine))
        )
        assert num_encoded(cutting) == 2


def test_more_images_than_the_rows_that_are_kept(engine, small, encoder):
    files = [png(160, 160, seed) for seed in range(8)]
    with opened(small, encoder, wave=32, contexts=1) as tight:
        got = logits_of(tight, prompt(tight, *files))
        assert num_encoded(tight) == 8
        np.testing.assert_array_equal(logits_of(tight, prompt(tight, *files)), got)
        assert num_encoded(tight) == 16
    np.testing.assert_array_equal(got, logits_of(engine, prompt(engine, *files)))


def test_a_fork_or_a_saved_context_can_go_back_into_an_image(engine, small, encoder, tmp_path):
    want = logits_of(engine, prompt(engine))
    inside = 5 + len(engine.encode_image(ONE)) // 2
    path = tmp_path / "context"

    def branch(context, engine):
        context.rewind(inside)
        assert context.reusable(inside) < 5  # so the image's rows are needed again
        tokens = list(context.generate(**GREEDY))
        return tokens, context.feed([engine.encode_image(OTHER), 4])

    with engine.context() as context:
        context.feed(prompt(engine))
        context.save(path)
        with context.fork() as fork:
            tokens, logits = branch(fork, engine)
            fork.save(tmp_path / "branch")
        assert tokens[0] == want[inside - 1].argmax()
    with opened(small, encoder) as later:
        context = later.context()
        context.load(path)
        assert num_encoded(later) == 0
        loaded_tokens, loaded_logits = branch(context, later)
        assert loaded_tokens == tokens
        np.testing.assert_array_equal(loaded_logits, logits)
        context.reset()
        context.load(tmp_path / "branch")
        context.rewind(inside + len(tokens))
        np.testing.assert_array_equal(context.feed([later.encode_image(OTHER), 4]), logits)


def test_saved_images_need_their_encoder(engine, small, tmp_path):
    with engine.context() as context:
        context.feed(TEXT)
        context.save(tmp_path / "text")
        context.feed(prompt(engine))
        context.save(tmp_path / "images")
    mmproj = write_model(tmp_path / "mmproj.gguf", "small", vision=True, dialect="mainline")
    for another in (None, mmproj):
        with opened(small, another) as other:
            context = other.context()
            with pytest.raises(InputError, match="--vision"):
                context.load(tmp_path / "images")
            with pytest.raises(InputError, match="encoder"):
                context.feed([engine.encode_image(ONE)])
            assert context.tokens == []
            context.load(tmp_path / "text")
            assert context.tokens == TEXT


def ask(engine, *files, later=()):
    content = [*map(image_part, files), {"type": "text", "text": "What is in it?"}]
    messages = [{"role": "user", "content": content}, *later]
    *_, finished = engine.chat(messages, think="off", logprobs=1, **GREEDY)
    assert isinstance(finished, Finished)
    return finished


def test_chats_tell_images_apart_in_memory_and_on_disk(small, encoder, tmp_path):
    follow_up = [{"role": "assistant", "content": "Noise."}, {"role": "user", "content": "Why?"}]
    with opened(small, encoder, state_dir=tmp_path) as engine:
        first = ask(engine, ONE)
        image_length = len(engine.encode_image(ONE))
    with opened(small, encoder, state_dir=tmp_path) as engine:
        assert ask(engine, ONE, later=follow_up).cached_tokens >= first.prompt_tokens - 1
        assert num_encoded(engine) == 0
        other = ask(engine, OTHER)
        assert other.prompt_tokens == first.prompt_tokens
        assert other.cached_tokens < image_length
        assert num_encoded(engine) == 1


@pytest.fixture
def endless_encoding(monkeypatch):
    """Encoding goes on in slices until `finish` is set."""
    began = threading.Event()
    finish = threading.Event()
    encode = VisionRunner.encode

    def slowly(self, canvas):
        steps = encode(self, canvas)
        yield next(steps)
        began.set()
        while not finish.wait(0.001):
            yield
        return (yield from steps)

    monkeypatch.setattr(VisionRunner, "encode", slowly)
    monkeypatch.setattr(encoder_cache, "SLICE_SECONDS", 0.001)
    return began, finish


def test_encoding_pauses_for_others_and_can_be_cancelled(engine, small, encoder, endless_encoding):
    began, finish = endless_encoding

    async def main():
        async with await AsyncEngine.open(small, vision=encoder, context_length=512) as shared:
            talker, looker, waiter = (shared.context() for _ in range(3))
            await talker.feed(TEXT)
            image = await shared.encode_image(ONE)
            cancel = threading.Event()
            looking = asyncio.create_task(looker.feed([*TEXT, image], cancel=cancel))
            assert await asyncio.to_thread(began.wait, 60)
            waiting = asyncio.create_task(waiter.feed([await shared.encode_image(OTHER), 5]))
            assert len([token async for token in talker.generate(**GREEDY)]) == 4
            assert not looking.done()
            cancel.set()
            with pytest.raises(Cancelled):
                await looking
            assert looker.tokens == []
            finish.set()
            return await waiting, await looker.feed([*TEXT, image])

    waited, retried = asyncio.run(main())
    np.testing.assert_array_equal(waited, logits_of(engine, [engine.encode_image(OTHER), 5])[-1])
    np.testing.assert_array_equal(retried, logits_of(engine, [*TEXT, engine.encode_image(ONE)])[-1])


def test_a_batch_holds_no_more_image_files_than_the_plan_has_room_for(engine, monkeypatch):
    limits = replace(engine.image_limits, total_bytes=2 * len(ONE))
    monkeypatch.setattr(engine._life.kept.images, "limits", limits)
    held = []

    def count_requests(generated, logits):
        held.append(sum(engine.request_counts()))
        return logits

    chats = [[{"role": "user", "content": [image_part(ONE)]}]] * 8
    results = engine.complete_batch(chats, logits_processors=[count_requests], **GREEDY)
    assert all(isinstance(result, Finished) for result in results)
    assert max(held) <= 2


def test_bad_input_changes_nothing(engine):
    for data in ("photo.png", None, ONE[:200]):
        with pytest.raises(InputError, match="image"):
            engine.encode_image(data)
    image = engine.encode_image(bytearray(ONE))
    with engine.context() as context:
        for items in ([image] * 100, [image, -5], [image, "text"], image.ids):
            with pytest.raises(InputError):
                context.feed(items)
        assert context.tokens == []


def test_closing_leaves_no_thread(small, encoder):
    before = set(threading.enumerate())
    with opened(small, encoder) as engine:
        logits_of(engine, prompt(engine))
    assert set(threading.enumerate()) == before
    with pytest.raises(InputError, match="closed"):
        engine.encode_image(ONE)

"""A model's identity: what changes it, what does not, and what it decides."""

import random
import shutil

import numpy as np
import pytest
from model_edits import flip_bit
from picturing import png

from dsv41_stream import Engine, InputError
from dsv41_stream.errors import ReadError
from dsv41_stream.runtime.weights import dense, identity
from dsv41_stream.runtime.weights.identity import BLOCK, DenseHash
from dsv41_stream.tools.synth import PROFILES, write_model

OPTIONS = {"context_length": 64, "threads": 1}
EXPERTS = PROFILES["small"].n_routed_experts
# None of these is among the bytes that earlier releases sampled.
CHANGES = {
    "a dense byte": ("blk.2.attn_q_b.weight", 0.37),
    "one expert": ("blk.3.ffn_down_exps.weight", 2.5 / EXPERTS),
    "a table's row": ("token_embd.weight", 0.71),
}


@pytest.fixture(scope="module")
def saved(small, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "context"
    with Engine.open(small, **OPTIONS) as engine, engine.context() as context:
        context.feed(range(3, 12))
        context.save(path)
    return path


def load(model, path, **options):
    with Engine.open(model, **OPTIONS | options) as engine, engine.context() as context:
        context.load(path)
        return context.tokens


@pytest.mark.parametrize("change", CHANGES)
def test_state_does_not_load_under_other_weights(small, saved, tmp_path, change):
    other = flip_bit(shutil.copy(small, tmp_path / small.name), *CHANGES[change])
    with pytest.raises(InputError, match="different model"):
        load(other, saved)


def test_names_shards_and_readers_leave_it_the_same(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(dense, "LOAD_PIECE", 3 * 4096)
    shards = write_model(tmp_path / "other.gguf", "small", shards=3)
    assert load(shards, saved, io="mmap") == list(range(3, 12))


def test_dense_weights_are_read_once_whatever_becomes_of_them(small, saved, monkeypatch):
    monkeypatch.setattr(identity, "_hash_dense", lambda *_: pytest.fail("read twice"))
    with pytest.raises(InputError, match="saved with dense=file"):  # and so not "different model"
        load(small, saved, dense="q5_k")


def test_a_tensors_hash_does_not_depend_on_how_it_was_read():
    rng = random.Random(0)
    data = rng.randbytes(5 * BLOCK + 77)

    def digest(data, cuts):
        pieces = list(zip([0, *cuts], [*cuts, len(data)], strict=True)) * 2
        rng.shuffle(pieces)
        hashed = DenseHash(len(data))
        for start, end in pieces:
            hashed.add(start, memoryview(data)[start:end])
        assert not hashed.missing
        return hashed.digest

    ways = [sorted(rng.sample(range(1, len(data)), count)) for count in range(30)]
    assert len({digest(data, cuts) for cuts in [*ways, [BLOCK, 2 * BLOCK]]}) == 1
    swapped = data[BLOCK : 2 * BLOCK] + data[:BLOCK] + data[2 * BLOCK :]
    assert digest(swapped, []) != digest(data, [])


def test_a_rewritten_model_is_read_again_only_with_its_own_weights(small, tmp_path):
    model = shutil.copy(small, tmp_path / "model.gguf")
    with Engine.open(small, **OPTIONS) as engine:
        expected = engine.context().feed(range(3, 12))
    with Engine.open(model, warm_start=False, **OPTIONS) as engine, engine.context() as context:
        for change in [*CHANGES.values(), CHANGES["a dense byte"]]:
            shutil.copyfile(small, model)
            flip_bit(model, *change)
            with pytest.raises(ReadError, match="rewritten"):
                context.feed(range(3, 12))
        shutil.copyfile(small, model)
        np.testing.assert_array_equal(context.feed(range(3, 12)), expected)


def test_state_with_images_does_not_load_beside_another_encoder(small, encoder, tmp_path):
    options = {"context_length": 512, "vision": encoder}
    with Engine.open(small, **OPTIONS | options) as engine, engine.context() as context:
        context.feed([3, 4])
        context.save(tmp_path / "text")
        context.feed([engine.encode_image(png())])
        context.save(tmp_path / "image")
    other = flip_bit(shutil.copy(encoder, tmp_path / "e.gguf"), "aligner.w2.weight", 0.4)
    with Engine.open(small, **OPTIONS | options | {"vision": other}) as engine:
        with pytest.raises(InputError, match="another encoder's"), engine.context() as context:
            context.load(tmp_path / "image")
        engine.context().load(tmp_path / "text")

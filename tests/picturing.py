"""Image files and encoders for tests. A test module imports the `encoder` fixture from here."""

import base64
import hashlib
import io

import numpy as np
import pytest
from PIL import Image

from dsv41_stream import Engine
from dsv41_stream.runtime.models.deepseek_v41.vision.runner import PIXEL_VALUES, cut_patches
from dsv41_stream.tools.synth import write_model

IMAGE_TOKEN = 190  # of the toy vocabulary
EXACT = 1e-4
NARROWED = {"f32": 0.02, "native": 0.06}  # as for text


@pytest.fixture(scope="session")
def encoder(models):
    return write_model(models / "small-vision.gguf", "small", vision=True)


def noise(width, height, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def saved(picture, kind="PNG", **options):
    """The bytes of a file that holds this array or Pillow image."""
    if isinstance(picture, np.ndarray):
        picture = Image.fromarray(picture)
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def png(width=120, height=80, seed=0):
    return saved(noise(width, height, seed))


def image_part(data):
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def errors(got, want):
    return np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)


def span_of(engine, data):
    image = engine.encode_image(data)
    with engine.context() as context:
        context.feed([image])
    return engine._core.vision._embeddings[image.digest]


def assert_conforms(shared, model, encoder_file, backend, kv):
    golden = np.load(shared / "conformance/small_vision.npz")
    assert hashlib.sha256(encoder_file.read_bytes()).hexdigest() == golden["encoder_sha256"]
    is_exact = backend == "reference"
    files = [saved(golden[f"pixels_{number}"]) for number in range(6)]
    options = {"vision": encoder_file, "backend": backend, "kv": kv, "context_length": 256}
    with Engine.open(model, **options) as engine:
        items = golden["tokens"].tolist()
        for number in golden["images"]:
            image = engine.encode_image(files[number])
            start = items.index(IMAGE_TOKEN)
            items[start : start + len(image)] = [image]
        context = engine.context()
        error = errors(context.feed(items, all_logits=True), golden[f"logits_{kv}"])
        assert context.tokens == golden["tokens"].tolist()
        assert np.median(error) <= (EXACT if is_exact else NARROWED[kv])
        assert error.max() <= (EXACT if is_exact and kv == "f32" else 0.6)

        for number in golden["images"] if backend == "triton" else range(6):
            canvas = engine._core.vision.reader.decode(engine.encode_image(files[number])).result()
            patches = golden[f"patches_{number}"].reshape(-1, 588)
            np.testing.assert_array_equal(PIXEL_VALUES[cut_patches(canvas, 14)], patches)
            error = errors(span_of(engine, files[number]), golden[f"span_{number}"])
            assert error.max() <= (EXACT if is_exact else NARROWED["f32"])

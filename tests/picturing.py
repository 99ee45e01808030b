"""Image files and encoders for tests. A test module imports the `encoder` fixture from here."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

from dsv41_stream.tools.synth import write_model

IMAGE_TOKEN = 190  # of the toy vocabulary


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

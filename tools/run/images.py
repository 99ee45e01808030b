"""Image files that the user names, as parts of a chat message."""

from __future__ import annotations

import base64
import os
from collections.abc import Sequence
from typing import Any

from dsv41_stream import InputError

from .remote import AnyEngine, AnyImage

Content = str | list[dict[str, Any]]

NO_ENCODER = "An image needs the model's image encoder. Start the engine with --vision FILE."
_URL_START = "data:image/png;base64,"  # the engine detects the real format


def check_readable(path: str) -> None:
    """Refuse a mistyped path before the model is loaded. This reads nothing, so a pipe works."""
    full_path = os.path.expanduser(path)
    if os.path.isdir(full_path) or not os.access(full_path, os.R_OK):
        raise InputError(f"{path} is not a file that can be read. Check the path.")


def read_image(engine: AnyEngine, path: str, beside: Sequence[Any]) -> AnyImage:
    """Read and validate an image. `beside` are the chat's other images, which share its limits."""
    limits = engine.image_limits
    if limits is None:
        raise InputError(NO_ENCODER)
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(limits.file_bytes + 1)
    except OSError as error:
        raise InputError(f"{path} could not be read: {error.strerror}. Check the path.") from error
    try:
        return engine.encode_image(data, beside=beside)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def content_of(text: str, files: Sequence[bytes]) -> Content:
    """A message's content: the images, then the text."""
    if not files:
        return text
    urls = (_URL_START + base64.b64encode(data).decode() for data in files)
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [*images, {"type": "text", "text": text}]


def text_and_files(content: Any) -> tuple[str, tuple[bytes, ...]]:
    """The inverse of `content_of`. Other input raises ValueError, LookupError or TypeError."""
    if isinstance(content, str):
        return content, ()
    *images, last = content
    urls = [part["image_url"]["url"] for part in images]
    if not all(isinstance(text, str) for text in (*urls, last["text"])):
        raise TypeError
    files = (base64.b64decode(url.split(";base64,")[1], validate=True) for url in urls)
    return last["text"], tuple(files)

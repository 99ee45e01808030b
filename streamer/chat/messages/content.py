"""A message's content as text. The three APIs' parts differ little, so one type reads them all."""

from __future__ import annotations

from typing import Any, NamedTuple

from msgspec import Struct

from dsv41_stream.errors import InputError

IMAGE_NOTE = "[An image was left out here: this model reads text only.]"
FILE_NOTE = "[A file was left out here: this model reads text only.]"
_TEXTS = ("text", "input_text", "output_text")
_IMAGES = ("image", "image_url", "input_image", "computer_screenshot")
_FILES = ("file", "input_file", "document", "input_audio", "audio_url", "video_url")


class Part(Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    source: Any = None
    tool_name: str | None = None


class Content(NamedTuple):
    text: str
    left_out: str | None = None  # the type of a part that a note stands for


def read_content(content: str | list[Part] | list[str | Part] | None) -> Content:
    if content is None or isinstance(content, str):
        return Content(content or "")
    texts = []
    left_out = None
    for part in content:
        text = part if isinstance(part, str) else _text_of(part)
        if text is None:
            assert isinstance(part, Part)
            left_out = part.type
            text = IMAGE_NOTE if part.type in _IMAGES else FILE_NOTE
        texts.append(text)
    return Content("\n\n".join(texts), left_out)


def refusal_of(part_type: str) -> InputError:
    if part_type in _IMAGES:
        return InputError("This engine reads text only, not images. Send the request without them.")
    return InputError(f"This engine reads text only. Send text in place of the {part_type} part.")


def _text_of(part: Part) -> str | None:
    """None for what the model cannot be shown."""
    match part:
        case Part(type=kind, text=str(text)) if kind in _TEXTS:
            return text
        case Part(type="refusal", refusal=str(text)):
            return text
        case Part(type="tool_reference", tool_name=str(name)):
            return name
        case Part(type="document", source={"type": "text", "data": str(text)}):
            return text
        case Part(type=kind) if kind in _IMAGES or kind in _FILES:
            return None
    raise InputError(
        f"A part of type {part.type[:40]!r} has no text that can be read. "
        'Send {"type": "text", "text": "..."}.'
    )

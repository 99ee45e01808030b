"""A message's content parts. They differ little between the APIs, so one struct serves all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from dsv41_stream.common.validation import parse
from dsv41_stream.errors import InputError

IMAGE_NOTE = "[An image was left out here: it cannot be shown.]"
FILE_NOTE = "[A file was left out here: it cannot be shown.]"
TOOL_NOTE = "[A step with a hosted tool was left out here: it cannot be shown.]"
_TEXTS = ("text", "input_text", "output_text")
_IMAGES = ("image", "image_url", "input_image", "computer_screenshot")
_FILES = (
    "file",
    "input_file",
    "document",
    "input_audio",
    "audio_url",
    "video_url",
    "container_upload",
)


class Part(Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    source: Any = None
    image_url: Any = None
    detail: Any = None
    tool_name: str | None = None
    title: Any = None
    context: Any = None  # what a document is about
    content: Any = None
    encrypted_content: str | None = None  # Codex sends its own agents' messages in the clear here


class Media(NamedTuple):
    """A part that is not text."""

    type: str
    data: object = None  # an image's URL or base64
    is_url: bool = True  # else `data` is bare base64
    low_detail: bool = False

    @property
    def is_image(self) -> bool:
        return self.type in _IMAGES

    @property
    def note(self) -> str:
        return IMAGE_NOTE if self.is_image else FILE_NOTE


Content = list[str | Media]


def read_content(content: str | Sequence[str | Part] | None) -> Content:
    if content is None or isinstance(content, str):
        return [content or ""]
    return [part if isinstance(part, str) else _read_part(part) for part in content]


def read_parts(content: object) -> str | list[Part] | None:
    """Parse the `content` of a part that holds other parts."""
    if content is None or isinstance(content, str):
        return content
    return parse(content, list[Part], "content")


def text_of(content: Content) -> str:
    """The content as one text, with a note in place of each image or file."""
    return "\n\n".join(part if isinstance(part, str) else part.note for part in content)


def _read_part(part: Part) -> str | Media:
    match part:
        case Part(type=kind, text=str(text)) if kind in _TEXTS:
            return text
        case Part(type="refusal", refusal=str(text)):
            return text
        case Part(type="tool_reference", tool_name=str(name)):
            return name
        case Part(type="encrypted_content", encrypted_content=str(text)):
            return text
        case Part(type="document", source={"type": "text", "data": str(text)}):
            return _headed(text, part.title, part.context)
        case Part(type="document", source={"type": "content", "content": content}):
            return _headed(_inner_text(content), part.title, part.context)
        case Part(type="search_result"):
            return _headed(_inner_text(part.content), part.title, part.source)
        case Part(type="compaction", content=str(summary)):
            return summary
        case Part(type=kind) if kind.endswith(("_tool_use", "_tool_result")):  # Anthropic ran it
            return TOOL_NOTE
        case Part(type=kind) if kind in _IMAGES:
            return _read_image(part)
        case Part(type=kind) if kind in _FILES:
            return Media(kind)
    raise InputError(
        f"A part of type {part.type[:40]!r} has no text that can be read. "
        'Send {"type": "text", "text": "..."}.'
    )


def _inner_text(content: object) -> str:
    return text_of(read_content(read_parts(content)))


def _headed(text: str, *headings: object) -> str:
    return "\n".join([*(line for line in headings if line and isinstance(line, str)), text])


def _read_image(part: Part) -> Media:
    match part:
        case Part(source={"type": "base64", "data": data}):  # Messages
            return Media(part.type, data, is_url=False)
        case Part(source={"url": url}):
            return Media(part.type, url)
        case Part(image_url={"url": url, **others}):  # Chat Completions
            return Media(part.type, url, low_detail=others.get("detail") == "low")
    return Media(part.type, part.image_url, low_detail=part.detail == "low")  # Responses

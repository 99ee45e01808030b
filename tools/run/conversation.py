"""A chat's turns, the part of them that the model sees, and the file that `/save` writes."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from dsv41_stream import InputError
from dsv41_stream.common.outputs import OutputKind, writing_output
from dsv41_stream.common.text_files import file_chunks, read_text

from .images import content_of, text_and_files

FORMAT = "dsv41-stream chat"
VERSION = 1
VERSION_WITH_IMAGES = 2
MAX_FILE_CHARACTERS = 4 << 20  # about a million tokens

_SIGNATURE = re.compile(rf'\s*\{{\s*"format":\s*"{FORMAT}"')

Message = dict[str, Any]


class Turn(NamedTuple):
    question: str
    answer: str
    reasoning: str = ""  # only saved: the model does not see that of earlier turns
    images: tuple[bytes, ...] = ()  # the files that went with the question


@dataclass
class Conversation:
    """The whole chat. The model sees only the `visible` turns."""

    system: str | None = None
    turns: list[Turn] = field(default_factory=list)
    hidden: int = 0  # the oldest turns, which no longer fit in the context

    @property
    def visible(self) -> list[Turn]:
        return self.turns[self.hidden :]

    def messages_for(self, question: str, images: Sequence[bytes] = ()) -> list[Message]:
        """The messages to send for a new question: the visible turns, then the question."""
        messages = self._messages(self.visible, with_reasoning=False)
        return [*messages, {"role": "user", "content": content_of(question, images)}]

    def turns_within(self, room: int, count: Callable[[Turn], int]) -> int:
        """How many of the latest visible turns take at most `room` tokens together."""
        for kept, turn in enumerate(reversed(self.visible)):
            room -= count(turn)
            if room < 0:
                return kept
        return len(self.visible)

    def show_only(self, latest: int) -> None:
        self.hidden = len(self.turns) - latest

    def save(self, path: str) -> None:
        """Write the chat as JSON. It may replace an earlier saved chat, and no other file."""
        has_images = any(turn.images for turn in self.turns)
        saved = {
            "format": FORMAT,
            "version": VERSION_WITH_IMAGES if has_images else VERSION,
            "hidden_turns": self.hidden,
            "messages": self._messages(self.turns, with_reasoning=True),
        }
        kind = OutputKind("a saved chat", _is_saved_chat, has_force_flag=False)
        with writing_output(path, kind, mode=0o600) as file:
            for text in json.JSONEncoder(ensure_ascii=False, indent=1).iterencode(saved):
                file.write(text.encode(errors="replace"))
            file.write(b"\n")

    @classmethod
    def load(cls, path: str, image_bytes: int = 0) -> Self:
        """Read a saved chat. The size limit is raised for `image_bytes` of images."""
        text = read_text(path, MAX_FILE_CHARACTERS + image_bytes * 4 // 3)
        try:
            saved = json.loads(text)
            if saved["format"] != FORMAT:
                raise ValueError
            if saved["version"] in (VERSION, VERSION_WITH_IMAGES):
                return cls._from_messages(saved["messages"], saved["hidden_turns"])
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise InputError(f"{path} is not a saved chat. Name one that /save wrote.") from error
        raise InputError(f"{path} was saved by a later release. Upgrade dsv41-stream.")

    @classmethod
    def _from_messages(cls, messages: list[Any], hidden: object) -> Self:
        conversation = cls()
        if messages and messages[0]["role"] == "system":
            conversation.system = _content(messages[0], "system")
            messages = messages[1:]
        for question, answer in zip(messages[0::2], messages[1::2], strict=True):
            if question["role"] != "user":
                raise ValueError
            text, images = text_and_files(question["content"])
            reasoning = str(answer.get("reasoning_content") or "")
            conversation.turns.append(Turn(text, _content(answer, "assistant"), reasoning, images))
        if not isinstance(hidden, int) or not 0 <= hidden <= len(conversation.turns):
            raise ValueError
        conversation.hidden = hidden
        return conversation

    def _messages(self, turns: list[Turn], *, with_reasoning: bool) -> list[Message]:
        messages: list[Message] = []
        if self.system:
            messages.append({"role": "system", "content": self.system})
        for turn in turns:
            messages.append({"role": "user", "content": content_of(turn.question, turn.images)})
            messages.append({"role": "assistant", "content": turn.answer})
            if with_reasoning and turn.reasoning:
                messages[-1]["reasoning_content"] = turn.reasoning
        return messages


def _content(message: Message, role: str) -> str:
    if message["role"] != role or not isinstance(message["content"], str):
        raise ValueError
    return message["content"]


def _is_saved_chat(path: Path) -> bool:
    return _SIGNATURE.match(next(file_chunks(path), "")) is not None

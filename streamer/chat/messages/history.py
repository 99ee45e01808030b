"""Collects messages in the order that the model was trained on: a result follows its call."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import deepseek_recipe as recipe

from dsv41_stream.common.json_data import check_embedded
from dsv41_stream.errors import InputError

from .content import Content, Media
from .conventions import Conventions
from .images import PLACEHOLDER, ImageSet


@dataclass
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    images: list[recipe.ImageSource] = field(default_factory=list)
    refusal: InputError | None = None  # why one of its parts was replaced by a note
    reasoning: list[str] = field(default_factory=list)
    calls: list[recipe.ToolCall] = field(default_factory=list)
    results: list[recipe.ToolMessage] = field(default_factory=list)
    new_tools: Sequence[str] = ()  # deferred tools that a system message brings in


class History:
    """Each API's parser adds its messages here, and `messages` returns them for the format."""

    def __init__(self, image_set: ImageSet | None, conventions: Conventions) -> None:
        self.image_set = image_set or ImageSet()
        self.conventions = conventions
        self._turns: list[_Turn] = []
        self._callers: dict[str, _Turn] = {}  # by the id of a call
        self._introduced: set[str] = set()

    def add(self, role: str, content: Content, new_tools: Sequence[str] = ()) -> None:
        """Add a message whose role is `system`, `user` or `latest_reminder`."""
        names = [name for name in dict.fromkeys(new_tools) if name not in self._introduced]
        if not self.conventions.late_system:  # then no tool was deferred
            names = []
        self._introduced.update(names)
        if any(content) or names or not new_tools:
            turn = self._turn_of(role, content)
            turn.new_tools = names
            self._turns.append(turn)

    def add_reminder(self, content: Content) -> None:
        """Add system text as a user's message, for a format that has no other place for it."""
        turn = self._turn_of("user", content)
        if text := "\n\n".join(turn.texts):
            turn.texts = [f"<system-reminder>\n{text}\n</system-reminder>"]
            self._turns.append(turn)

    def start_answer(self) -> None:
        """Start a new assistant message, unless the last one's calls still await their results."""
        answer = self._open_answer()
        if not (answer and answer.calls):
            self._turns.append(_Turn("assistant"))

    def add_text(self, text: str) -> None:
        answer = self._answer()
        if text:
            answer.texts.append(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            answer = self._open_answer()
            if answer and answer.texts:
                self.start_answer()
            self._answer().reasoning.append(text)

    def add_call(self, call_id: str, name: str, arguments: object) -> None:
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments or {}, ensure_ascii=False)
        check_embedded(arguments, "A call's arguments")
        answer = self._answer()
        answer.calls.append(recipe.ToolCall(call_id, name, arguments or "{}"))
        self._callers[call_id] = answer

    def add_result(self, call_id: str | None, content: Content) -> None:
        caller = self._callers.get(call_id or "")
        if caller is None:  # a client that trims its history can lose the call
            caller = _Turn("tool")
            self._turns.append(caller)
        result = self._turn_of("tool", content)
        text = "\n\n".join(result.texts)
        message = recipe.ToolMessage(text, call_id, result.images, image_token=PLACEHOLDER)
        caller.results.append(message)

    @property
    def ends_in_text(self) -> bool:
        """Whether the last message is the assistant's, with text and no call."""
        answer = self._open_answer()
        return bool(answer and answer.texts and not answer.calls)

    def messages(
        self, tools: Mapping[str, recipe.ToolDefinition], thinking: bool, continued: bool
    ) -> list[recipe.Message]:
        """All the messages. With `continued`, the last one is the prefix of the answer."""
        last = self._open_answer()
        if continued and (last is None or last.calls):
            raise InputError("Only a last message of the assistant, with no calls, can continue.")
        self._refuse_new_media()
        messages: list[recipe.Message] = []
        for turn in self._turns:
            messages += _messages_of(turn, tools, thinking, continued and turn is last)
        if not messages:
            raise InputError("Empty conversation. Give at least one message.")
        return messages

    def _turn_of(self, role: str, content: Content) -> _Turn:
        turn = _Turn(role)
        for part in content:
            turn.texts.append(part if isinstance(part, str) else self._show(part, turn))
        return turn

    def _show(self, media: Media, turn: _Turn) -> str:
        """A placeholder for an image that the model can be shown, and otherwise a note."""
        if media.is_image and turn.role != "latest_reminder":
            shown = self.image_set.add(media)
        else:
            shown = InputError(f"This model cannot read the {media.type} part. Send text instead.")
        if isinstance(shown, InputError):
            turn.refusal = shown
            return media.note
        turn.images.append(shown)
        return PLACEHOLDER

    def _open_answer(self) -> _Turn | None:
        if self._turns and self._turns[-1].role == "assistant" and not self._turns[-1].results:
            return self._turns[-1]
        return None

    def _answer(self) -> _Turn:
        if self._open_answer() is None:
            self._turns.append(_Turn("assistant"))
        return self._turns[-1]

    def _refuse_new_media(self) -> None:
        """Raise if the user has just sent unusable media. In an agent's loop, a note suffices."""
        newest = None
        for turn in reversed(self._turns):
            if turn.results:  # some agents send a tool's image as a user's message after it
                return
            if turn.role == "assistant":
                break
            if turn.role == "user":
                newest = newest or turn
        if newest and newest.refusal:
            raise newest.refusal


def _messages_of(
    turn: _Turn, tools: Mapping[str, recipe.ToolDefinition], thinking: bool, continued: bool
) -> Iterator[recipe.Message]:
    text = "\n\n".join(turn.texts)
    if turn.role == "assistant":
        reasoning = "\n\n".join(turn.reasoning) if thinking else None
        yield recipe.AssistantMessage(text, reasoning, turn.calls or None, continued)
    elif turn.role == "user":
        yield recipe.UserMessage(text, turn.images, image_token=PLACEHOLDER)
    elif turn.role == "latest_reminder":
        yield recipe.LatestReminderMessage(text)
    elif turn.role != "tool":
        new_tools = [tools[name] for name in turn.new_tools if name in tools]
        if text or new_tools or not turn.new_tools:
            yield recipe.SystemMessage(
                text, turn.images, new_tools or None, image_token=PLACEHOLDER
            )
    yield from turn.results

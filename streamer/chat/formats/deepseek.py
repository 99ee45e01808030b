"""V4.1's prompt and output formats, both from deepseek-recipe."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

import deepseek_recipe as recipe

from dsv41_stream.chat.events import Piece, Reasoning, Text
from dsv41_stream.chat.messages import MODEL, Request
from dsv41_stream.chat.parser import Parser


class DeepseekFormat:
    temperature = 1.0

    def render(self, conversation: recipe.Conversation) -> list[str]:
        """Plain text at the even places, and markers at the odd ones."""
        rendered = recipe.DeepseekV41Encoding().render_conversation(conversation)
        prompt, cuts = rendered.prompt, [at for span in rendered.special_ranges for at in span]
        return [prompt[a:b] for a, b in zip([0, *cuts], [*cuts, len(prompt)], strict=True)]

    def parser(self, request: Request) -> Parser:
        return _DeepseekParser(request)


class _DeepseekParser(Parser):
    """Reads the library's Messages events, the only ones that say where a call ends."""

    def __init__(self, request: Request) -> None:
        generator = recipe.MessagesChunkGenerator("", MODEL, request.conversation.thinking_mode)
        self._processor = recipe.StreamProcessor(generator, request.parsing)
        self._processor.push(recipe.InferenceChunk.ready())
        self._name: str | None = None
        self._arguments: list[str] = []

    def push(self, text: str) -> Iterator[Piece]:
        return self._pieces(self._processor.push(recipe.InferenceChunk.text(text)))

    def finish(self) -> Iterator[Piece]:
        end = recipe.InferenceChunk.finish(recipe.InferenceFinishReason.Stop)
        return self._pieces(self._processor.push(end))

    def _pieces(self, events: Sequence[Any]) -> Iterator[Piece]:
        for event in events:
            match json.loads(event.to_json()):
                case {"delta": {"text": text}}:
                    yield Text(text)
                case {"delta": {"thinking": text}}:
                    yield Reasoning(text)
                case {"content_block": {"type": "tool_use", "name": name}}:
                    self._name, self._arguments = name, []
                case {"delta": {"partial_json": text}}:
                    self._arguments.append(text)
                case {"type": "content_block_stop"} if self._name is not None:
                    yield from self.call(self._name, "".join(self._arguments))
                    self._name = None

"""V4.1's format: prompts by deepseek-recipe, and calls in its markup, DSML."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import deepseek_recipe as recipe

from dsv41_stream.chat.messages.images import PLACEHOLDER, ImageMarker
from dsv41_stream.chat.parser import Parser, Stage
from dsv41_stream.grammar.context import Schemas
from dsv41_stream.tokenizer import Tokenizer

from .base import Tool, forces_call, offered_tools, tools_to_unwrap
from .dsml_grammar import dsml_rules
from .dsml_parser import DSML, END_OF_REASONING, DsmlParser

_ASSISTANT = "<｜Assistant｜>"


class DeepseekFormat:
    temperature = 1.0

    def __init__(self, tokenizer: Tokenizer, revision: str | None) -> None:
        self._tokenizer = tokenizer
        self._revision = revision

    def render(self, conversation: recipe.Conversation) -> list[str]:
        parts = _render(conversation, conversation.messages, offered_tools(conversation))
        if self._revision == "1017" and _drops_reasoning_of_last_turn(conversation):
            return _with_reasoning_of_last_turn(conversation, parts)
        return parts

    def opening(self, conversation: recipe.Conversation) -> list[int]:
        if not _prompt_opens_block(conversation):
            return []
        return self._tokenizer.encode(f"\n\n<{DSML} calls>\n")

    def parser(self, conversation: recipe.Conversation, enforced: bool) -> Parser:
        last = conversation.messages[-1]
        thinks = conversation.thinking_mode and not (last.prefix and last.content)
        stage = Stage.REASONING if thinks else Stage.TEXT
        begun = ((last.reasoning_content if thinks else last.content) or "") if last.prefix else ""
        return DsmlParser(
            self._tokenizer,
            stage,
            tools={tool.name for tool in offered_tools(conversation)},
            unwrap=tools_to_unwrap(conversation),
            drops_calls=conversation.tool_choice == "none",
            enforced=enforced,
            begun=begun,
        )

    def calls_rules(self, tools: Sequence[Tool], schemas: Schemas, lazy: bool) -> str:
        return dsml_rules(self._tokenizer.special_token(DSML), tools, schemas, lazy)

    def end_of_reasoning(self) -> int:
        return self._tokenizer.special_token(END_OF_REASONING)


def _prompt_opens_block(conversation: recipe.Conversation) -> bool:
    """Otherwise a forced call is left to the grammar, which starts after the reasoning."""
    continues = conversation.messages[-1].prefix
    return forces_call(conversation) and not conversation.thinking_mode and not continues


def _render(
    conversation: recipe.Conversation,
    messages: Sequence[recipe.Message],
    tools: Sequence[recipe.ToolDefinition],
) -> list[str]:
    changed = recipe.Conversation(
        messages,
        thinking_mode=conversation.thinking_mode,
        tools=tools,
        tool_choice="required" if _prompt_opens_block(conversation) else "auto",
        reasoning_effort=conversation.reasoning_effort,
        response_format="json_object" if conversation.response_format == "json_object" else "text",
        response_schema=conversation.response_schema,
    )
    rendered = recipe.DeepseekV41Encoding().render_conversation(changed)
    prompt = rendered.prompt
    cuts = [0, *itertools.chain.from_iterable(rendered.special_ranges), len(prompt)]
    parts = [prompt[start:end] for start, end in itertools.pairwise(cuts)]
    images = map(ImageMarker.of, rendered.image_sources)
    return [next(images) if part == PLACEHOLDER else part for part in parts]


def _last_turn(messages: Sequence[recipe.Message]) -> int:
    """The index of the message that starts it. In 1017, tool results alone start no turn."""
    starts = [i for i, message in enumerate(messages) if message.role in ("user", "system")]
    return max(starts, default=0)


def _drops_reasoning_of_last_turn(conversation: recipe.Conversation) -> bool:
    """deepseek-recipe keeps reasoning only where tools are declared."""
    if not conversation.thinking_mode or offered_tools(conversation):
        return False
    messages = conversation.messages
    return any(message.role == "tool" for message in messages[_last_turn(messages) :])


def _with_reasoning_of_last_turn(conversation: recipe.Conversation, parts: list[str]) -> list[str]:
    """Takes the last turn from a prompt that declares a tool, and so has all the reasoning."""
    messages = conversation.messages
    earlier = _render(conversation, messages[: _last_turn(messages) + 1], [])
    with_reasoning = _render(conversation, messages, [recipe.ToolDefinition("any")])
    answer = len(_answer_starts(earlier)) - 1  # the last turn's first one
    head = parts[: _answer_starts(parts)[answer]]
    return head + with_reasoning[_answer_starts(with_reasoning)[answer] :]


def _answer_starts(parts: list[str]) -> list[int]:
    return [i for i in range(1, len(parts), 2) if parts[i] == _ASSISTANT]

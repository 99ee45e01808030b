"""V4.1's format: deepseek-recipe renders the prompts, and tool calls are written in DSML."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import deepseek_recipe as recipe

from dsv41_stream.chat.messages.images import PLACEHOLDER, ImageToken
from dsv41_stream.chat.parser import Parser, Stage
from dsv41_stream.grammar.context import CompileContext

from .base import Format, Tool, forces_call, offered_tools, tools_to_unwrap
from .dsml_grammar import dsml_rules
from .dsml_parser import DSML, END_OF_REASONING, DsmlParser

_ASSISTANT = "<｜Assistant｜>"


class DeepseekFormat(Format):
    temperature = 1.0

    def render(self, conversation: recipe.Conversation) -> list[str]:
        parts = _render(conversation, conversation.messages, offered_tools(conversation))
        if self._model.revision == "1017" and _drops_reasoning_of_last_turn(conversation):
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
        prefix = ((last.reasoning_content if thinks else last.content) or "") if last.prefix else ""
        return DsmlParser(
            self._tokenizer,
            stage,
            tools={tool.name for tool in offered_tools(conversation)},
            unwrap=tools_to_unwrap(conversation),
            drops_calls=conversation.tool_choice == "none",
            enforced=enforced,
            prefix=prefix,
        )

    def calls_rules(self, tools: Sequence[Tool], context: CompileContext, lazy: bool) -> str:
        return dsml_rules(self._tokenizer.special_token(DSML), tools, context, lazy)

    def end_of_reasoning(self) -> int:
        return self._tokenizer.special_token(END_OF_REASONING)


def _prompt_opens_block(conversation: recipe.Conversation) -> bool:
    """Whether the prompt opens the forced call. If not, the grammar does, after the reasoning."""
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
    images = map(ImageToken.of, rendered.image_sources)
    return [next(images) if part == PLACEHOLDER else part for part in parts]


def _last_turn(messages: Sequence[recipe.Message]) -> int:
    """The index of the last turn's first message. In revision 1017, a tool result starts none."""
    starts = [i for i, message in enumerate(messages) if message.role in ("user", "system")]
    return max(starts, default=0)


def _drops_reasoning_of_last_turn(conversation: recipe.Conversation) -> bool:
    """Whether deepseek-recipe drops reasoning that revision 1017 keeps, for lack of tools."""
    if not conversation.thinking_mode or offered_tools(conversation):
        return False
    messages = conversation.messages
    return any(message.role == "tool" for message in messages[_last_turn(messages) :])


def _with_reasoning_of_last_turn(conversation: recipe.Conversation, parts: list[str]) -> list[str]:
    """`parts`, with its last turn from a prompt that declares a tool and so keeps reasoning."""
    messages = conversation.messages
    earlier = _render(conversation, messages[: _last_turn(messages) + 1], [])
    with_reasoning = _render(conversation, messages, [recipe.ToolDefinition("any")])
    answer = len(_answer_starts(earlier)) - 1  # the last turn's first one
    head = parts[: _answer_starts(parts)[answer]]
    return head + with_reasoning[_answer_starts(with_reasoning)[answer] :]


def _answer_starts(parts: list[str]) -> list[int]:
    return [i for i in range(1, len(parts), 2) if parts[i] == _ASSISTANT]

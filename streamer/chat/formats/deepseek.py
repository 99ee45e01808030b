"""The formats of V4.1 and V4: deepseek-recipe renders the prompts, and tool calls are in DSML."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import deepseek_recipe as recipe

from dsv41_stream.chat.messages.conventions import V4_CONVENTIONS
from dsv41_stream.chat.messages.images import PLACEHOLDER, ImageToken
from dsv41_stream.chat.parser import Parser, Stage
from dsv41_stream.common.efforts import Effort
from dsv41_stream.grammar.context import CompileContext

from .base import Format, Tool, forces_call, offered_tools, tools_to_unwrap
from .dsml_grammar import dsml_rules
from .dsml_parser import END_OF_REASONING, DsmlParser
from .dsml_tags import DSML, V4_TAGS, V41_TAGS, Tags

_ASSISTANT = "<｜Assistant｜>"


class DeepseekFormat(Format):
    """What the two models share. They differ in `render`, `tags` and `conventions`."""

    temperature = 1.0
    tags: Tags

    def opening(self, conversation: recipe.Conversation) -> list[int]:
        if not _prompt_opens_block(conversation):
            return []
        return self._tokenizer.encode(f"\n\n<{DSML}{self.tags.block}>\n")

    def parser(self, conversation: recipe.Conversation, enforced: bool) -> Parser:
        last = conversation.messages[-1]
        thinks = conversation.thinking_mode and not (last.prefix and last.content)
        stage = Stage.REASONING if thinks else Stage.TEXT
        prefix = ((last.reasoning_content if thinks else last.content) or "") if last.prefix else ""
        return DsmlParser(
            self._tokenizer,
            self.tags,
            stage,
            tools={tool.name for tool in offered_tools(conversation)},
            unwrap=tools_to_unwrap(conversation),
            drops_calls=conversation.tool_choice == "none",
            enforced=enforced,
            prefix=prefix,
        )

    def calls_rules(self, tools: Sequence[Tool], context: CompileContext, lazy: bool) -> str:
        return dsml_rules(self._tokenizer.special_token(DSML), self.tags, tools, context, lazy)

    def end_of_reasoning(self) -> int:
        return self._tokenizer.special_token(END_OF_REASONING)


class V41Format(DeepseekFormat):
    tags = V41_TAGS

    def render(self, conversation: recipe.Conversation) -> list[str]:
        parts = _render_v41(conversation, conversation.messages, offered_tools(conversation))
        if self._model.revision == "1017" and _drops_reasoning_of_last_turn(conversation):
            return _with_reasoning_of_last_turn(conversation, parts)
        return parts


class V4Format(DeepseekFormat):
    tags = V4_TAGS
    conventions = V4_CONVENTIONS

    def render(self, conversation: recipe.Conversation) -> list[str]:
        effort = conversation.reasoning_effort
        if self._model.revision == "preview":
            # The previews know one paragraph on effort, for `max`. Later weights get it for `high`.
            effort = "high" if effort == "max" else "low"
        tools = offered_tools(conversation)
        changed = _for_rendering(conversation, conversation.messages, tools, effort)
        return _parts_of(recipe.DeepseekV4Encoding().render_conversation(changed))


def _prompt_opens_block(conversation: recipe.Conversation) -> bool:
    """Whether the prompt opens the forced call. If not, the grammar does, after the reasoning."""
    continues = conversation.messages[-1].prefix
    return forces_call(conversation) and not conversation.thinking_mode and not continues


def _render_v41(
    conversation: recipe.Conversation,
    messages: Sequence[recipe.Message],
    tools: Sequence[recipe.ToolDefinition],
) -> list[str]:
    changed = _for_rendering(conversation, messages, tools, conversation.reasoning_effort)
    return _parts_of(recipe.DeepseekV41Encoding().render_conversation(changed))


def _for_rendering(
    conversation: recipe.Conversation,
    messages: Sequence[recipe.Message],
    tools: Sequence[recipe.ToolDefinition],
    effort: Effort | None,
) -> recipe.Conversation:
    return recipe.Conversation(
        messages,
        thinking_mode=conversation.thinking_mode,
        tools=tools,
        tool_choice="required" if _prompt_opens_block(conversation) else "auto",
        reasoning_effort=effort,
        response_format="json_object" if conversation.response_format == "json_object" else "text",
        response_schema=conversation.response_schema,
    )


def _parts_of(rendered: recipe.RenderedPrompt) -> list[str]:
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
    earlier = _render_v41(conversation, messages[: _last_turn(messages) + 1], [])
    with_reasoning = _render_v41(conversation, messages, [recipe.ToolDefinition("any")])
    answer = len(_answer_starts(earlier)) - 1  # the last turn's first one
    head = parts[: _answer_starts(parts)[answer]]
    return head + with_reasoning[_answer_starts(with_reasoning)[answer] :]


def _answer_starts(parts: list[str]) -> list[int]:
    return [i for i in range(1, len(parts), 2) if parts[i] == _ASSISTANT]

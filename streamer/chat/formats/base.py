"""What a chat format does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import deepseek_recipe as recipe

from dsv41_stream.chat.parser import Parser
from dsv41_stream.sampling.schemas import Schemas

# Ends the grammar of a block that text may follow: the block's last token may hold some of it.
TEXT_AFTER_BLOCK = "/(?s:.+)/?"


class Tool(NamedTuple):
    name: str
    schema: dict[str, Any] | None  # of its arguments. None: any object will do


class Format(Protocol):
    temperature: float

    def render(self, conversation: recipe.Conversation) -> list[str]:
        """Plain text at the even places, and markers at the odd ones."""

    def opening(self, conversation: recipe.Conversation) -> list[int]:
        """The start of a forced calls block, where the prompt ends with one."""

    def parser(self, conversation: recipe.Conversation, enforced: bool) -> Parser:
        """`enforced`: one grammar holds the whole answer."""

    def calls_rules(self, tools: Sequence[Tool], schemas: Schemas, lazy: bool) -> str:
        """Lark rules, among which `calls` matches a block.

        A lazy one starts with the parser's `block_opening`. Any other is the whole answer.
        """

    def reasoning_markers(self) -> tuple[int, int] | None:
        """The token that ends the reasoning, and the one that could open a call inside it."""


def offered_tools(conversation: recipe.Conversation) -> list[recipe.ToolDefinition]:
    return [] if conversation.tool_choice == "none" else conversation.tools


def forces_call(conversation: recipe.Conversation) -> bool:
    return conversation.tool_choice == "required" and bool(conversation.tools)

"""What a chat format does."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import deepseek_recipe as recipe

from dsv41_stream.chat.parser import WRAPPER, Parser
from dsv41_stream.errors import InputError
from dsv41_stream.grammar.context import Schemas
from dsv41_stream.grammar.json_schema.compiler import JsonGrammar, ObjectShape
from dsv41_stream.grammar.json_schema.normalize import Schema

# Ends the grammar of a block that text may follow: the block's last token may hold some of it.
TEXT_AFTER_BLOCK = "/(?s:.+)/?"


class Tool(NamedTuple):
    name: str
    schema: Schema | None  # of its arguments, in normal form. None: any object will do
    unwraps: bool = False  # its arguments may come inside one parameter, `WRAPPER`

    @property
    def where(self) -> str:
        return f"the tool {self.name}"

    def shapes(self, grammar: JsonGrammar) -> list[ObjectShape]:
        """The kinds of arguments that it takes."""
        shapes = list(grammar.object_shapes([grammar.root]))
        if self.unwraps:
            inner = [grammar.root, {"type": "object"}]
            shapes.append(ObjectShape({WRAPPER: inner}, {WRAPPER}, [], 0, None))
        return shapes

    def unusable(self) -> InputError:
        return InputError(
            f"No object matches the schema of the tool {self.name[:80]!r}, so it cannot be called. "
            'Describe its arguments as {"type": "object", "properties": {...}}.'
        )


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

    def end_of_reasoning(self) -> int | None:
        """The token that ends the reasoning, if the model has any."""


def offered_tools(conversation: recipe.Conversation) -> list[recipe.ToolDefinition]:
    return [] if conversation.tool_choice == "none" else conversation.tools


def tools_to_unwrap(conversation: recipe.Conversation) -> set[str]:
    """The names of the tools that have no parameter called `WRAPPER`."""
    names = set()
    for tool in offered_tools(conversation):
        schema = dict(tool.parameters) if isinstance(tool.parameters, dict) else {}
        listed = schema.pop("properties", None)
        is_listed = isinstance(listed, dict) and WRAPPER in listed
        # A $ref or a union may bring it in from anywhere else in the schema.
        if not is_listed and f'"{WRAPPER}"' not in json.dumps(schema):
            names.add(tool.name)
    return names


def forces_call(conversation: recipe.Conversation) -> bool:
    return conversation.tool_choice == "required" and bool(conversation.tools)

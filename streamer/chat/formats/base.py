"""`Format`: how one architecture writes prompts, and how its output is parsed."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import deepseek_recipe as recipe

from dsv41_stream.chat.messages.conventions import V41_CONVENTIONS
from dsv41_stream.chat.parser import WRAPPER, Parser
from dsv41_stream.errors import InputError
from dsv41_stream.grammar.context import CompileContext
from dsv41_stream.grammar.json_schema.cases import ObjectShape
from dsv41_stream.grammar.json_schema.compiler import SchemaCompiler
from dsv41_stream.grammar.json_schema.normalize import Schema
from dsv41_stream.runtime.models.base import Model
from dsv41_stream.tokenizer import Tokenizer

# Ends a lazy grammar: the last token of a tool-call block may also hold the text that follows.
TEXT_AFTER_BLOCK = "/(?s:.+)/?"


class Tool(NamedTuple):
    """A tool, as the grammar of its calls needs it."""

    name: str
    schema: Schema | None  # of its arguments, normalized. None: any object will do
    unwraps: bool = False  # its arguments may come inside one parameter, `WRAPPER`

    @property
    def where(self) -> str:
        """Its name in notices."""
        return f"the tool {self.name}"

    def shapes(self, compiler: SchemaCompiler) -> list[ObjectShape]:
        """The shapes of the objects that it takes as arguments."""
        shapes = list(compiler.cases.object_shapes([compiler.root]))
        if self.unwraps:
            inner = [compiler.root, {"type": "object"}]
            shapes.append(ObjectShape({WRAPPER: inner}, {WRAPPER}, []))
        return shapes

    def unusable(self) -> InputError:
        return InputError(
            f"No object matches the schema of the tool {self.name[:80]!r}, so it cannot be called. "
            'Describe its arguments as {"type": "object", "properties": {...}}.'
        )


class Format(ABC):
    """An architecture's chat template, tool-call syntax and reasoning syntax."""

    temperature: float  # the default
    conventions = V41_CONVENTIONS  # for reading a request

    def __init__(self, model: Model, tokenizer: Tokenizer) -> None:
        self._model = model
        self._tokenizer = tokenizer

    @abstractmethod
    def render(self, conversation: recipe.Conversation) -> list[str]:
        """The prompt: plain text at the even indexes, and special tokens at the odd ones."""

    @abstractmethod
    def parser(self, conversation: recipe.Conversation, enforced: bool) -> Parser:
        """A new parser for the answer. `enforced`: a grammar constrains the whole of it."""

    @abstractmethod
    def calls_rules(self, tools: Sequence[Tool], context: CompileContext, lazy: bool) -> str:
        """Lark rules, of which the one named `calls` matches a block of tool calls.

        A `lazy` grammar is llama.cpp's term: it applies only once the parser has seen a block
        open, and starts with `Parser.block_opening`. Otherwise the block is the whole answer.
        """

    def opening(self, conversation: recipe.Conversation) -> list[int]:
        """The tokens at the end of the prompt that open a forced tool call, if there are any."""
        return []

    def end_of_reasoning(self) -> int | None:
        """The token that ends the reasoning. None if the model does not reason."""
        return None


def offered_tools(conversation: recipe.Conversation) -> list[recipe.ToolDefinition]:
    return [] if conversation.tool_choice == "none" else conversation.tools


def tools_to_unwrap(conversation: recipe.Conversation) -> set[str]:
    """The names of the tools that have no parameter called `WRAPPER`."""
    names = set()
    for tool in offered_tools(conversation):
        schema = dict(tool.parameters) if isinstance(tool.parameters, dict) else {}
        listed = schema.pop("properties", None)
        is_listed = isinstance(listed, dict) and WRAPPER in listed
        # A $ref or a union may declare it anywhere else in the schema.
        if not is_listed and f'"{WRAPPER}"' not in json.dumps(schema):
            names.add(tool.name)
    return names


def forces_call(conversation: recipe.Conversation) -> bool:
    return conversation.tool_choice == "required" and bool(conversation.tools)

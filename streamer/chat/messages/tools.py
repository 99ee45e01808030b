"""A request's tools as the model sees them: functions with unique names."""

from __future__ import annotations

import functools
import re
from typing import Any, Literal, NamedTuple

import deepseek_recipe as recipe
from msgspec import Struct

from dsv41_stream.common.validation import Json, parse
from dsv41_stream.errors import InputError

from .conventions import Conventions

MAX_NAME_LENGTH = 256
MAX_REPEATED_CHARACTERS = 1 << 20  # a namespace's description is repeated for each of its tools
_BAD_IN_NAME = re.compile(r'["\x00-\x1f]')
_MODES = ("auto", "none", "required", "any")
_NOT_OBJECTS = ("array", "string", "number", "integer", "boolean", "null")

Kind = Literal["function", "custom", "tool_search"]
Mode = Literal["auto", "none", "required"]


class Declared(NamedTuple):
    """A tool's name and kind as the client declared them."""

    name: str
    namespace: str | None = None
    kind: Kind = "function"


class Namespace(Struct):
    name: str
    description: str | None = None


class Function(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    namespace: str | Namespace | None = None


class _InputGrammar(Struct):
    syntax: str | None = None
    definition: str | None = None
    grammar: _InputGrammar | None = None  # Chat Completions nests it


class Custom(Struct):
    """A tool that takes free text."""

    name: str
    description: str | None = None
    format: _InputGrammar | None = None


class _Choice(Struct):
    """Each API's `tool_choice`, and an entry of a list of allowed tools."""

    type: str | None = None
    name: str | None = None
    namespace: str | None = None
    function: _Choice | None = None
    custom: _Choice | None = None
    allowed_tools: _Choice | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list[_Choice] | None = None


def full_name(name: str, namespace: str | Namespace | None, conventions: Conventions) -> str:
    prefix = namespace.name if isinstance(namespace, Namespace) else namespace
    start = f"{prefix}{conventions.namespace_separator}" if prefix else ""
    return start + name.removeprefix(start)


@functools.cache
def _apply_patch(model: str) -> recipe.ToolDefinition:
    """Codex does not describe its patch format, so this is DeepSeek's own description."""
    tool = {"type": "custom", "name": "apply_patch"}
    body = {"model": model, "input": "-", "tools": [tool]}
    return recipe.ResponsesRequest(body).convert(recipe.ConversionOptions()).conversation.tools[0]


class ToolSet:
    """Collects one request's tools. Namespaced and custom tools become plain functions."""

    def __init__(self, conventions: Conventions) -> None:
        self._conventions = conventions
        self.declared: dict[str, Declared] = {}  # by the name that the model writes
        self.notices: list[str] = []  # what is accepted and not enforced
        self._definitions: dict[str, recipe.ToolDefinition] = {}
        self._repeated = 0

    def add(self, function: Function, kind: Kind = "function", deferred: bool = False) -> str:
        """Add a tool, and return its name. A deferred one is hidden until a message adds it."""
        namespace = function.namespace
        if isinstance(namespace, str):
            namespace = Namespace(namespace)
        name = full_name(function.name, namespace, self._conventions)
        if not function.name or len(name) > MAX_NAME_LENGTH or _BAD_IN_NAME.search(name):
            raise InputError(
                f"A tool cannot be named {name[:80]!r}. Use 1 to {MAX_NAME_LENGTH} characters, "
                "with no double quote or line break."
            )
        _check_takes_object(name, function.parameters or {})
        description = function.description
        if namespace and namespace.description and self._conventions.describes_namespaces:
            self._repeat(namespace.description)
            description = f"{namespace.description}\n{description or ''}"
        if name in self.declared and not deferred:
            raise InputError(f"Two tools are named {name!r}. Give each a name of its own.")
        if name not in self.declared:
            self.declared[name] = Declared(
                function.name, namespace.name if namespace else None, kind
            )
            is_hidden = deferred and self._conventions.late_system
            self._definitions[name] = recipe.ToolDefinition(
                name, description, function.parameters or {}, function.strict, is_hidden
            )
        return name

    def add_custom(
        self, tool: Custom, namespace: str | Namespace | None = None, deferred: bool = False
    ) -> str:
        """Add a free-text tool, as a function with one string parameter, `input`."""
        grammar = tool.format or _InputGrammar()
        grammar = grammar.grammar or grammar
        description = tool.description or ""
        text: Json = {"type": "string"}
        if tool.name == "apply_patch":
            described = _apply_patch(self._conventions.recipe_model)
            description = described.description or ""
            text = described.parameters["properties"]["input"]
            self._repeat(description)
        elif grammar.definition and grammar.syntax == "regex":
            text["pattern"] = f"^(?:{grammar.definition})$"
        elif grammar.definition:
            description += f"\n\nThe input must follow this grammar:\n{grammar.definition}"
        if grammar.definition and "pattern" not in text:
            self.notices.append(f"the grammar of the tool {tool.name[:80]!a} is not enforced")
        parameters = {
            "type": "object",
            "additionalProperties": False,
            "properties": {"input": text},
            "required": ["input"],
        }
        function = Function(tool.name, description, parameters, True, namespace)
        return self.add(function, "custom", deferred)

    def choose(self, choice: Any) -> tuple[dict[str, recipe.ToolDefinition], Mode]:
        """Apply `tool_choice`. Returns the tools that the model sees, and the mode."""
        if isinstance(choice, str) and choice in self._definitions and choice not in _MODES:
            choice = {"name": choice}
        mode, names = _read_choice(choice, self._conventions)
        if mode == "none":
            return {}, "none"
        if names is None or not self._definitions:
            return self._definitions, mode if self._definitions else "auto"
        chosen = {}
        for name in names:
            if name not in self._definitions:
                raise InputError(f"tool_choice names {name[:80]!r}, which is not among the tools.")
            if name not in chosen:
                tool = self._definitions[name]  # it is shown now, even if it was deferred
                chosen[name] = recipe.ToolDefinition(
                    name, tool.description, tool.parameters, tool.strict
                )
        return chosen, mode if chosen else "none"

    def _repeat(self, text: str) -> None:
        self._repeated += len(text)
        if self._repeated > MAX_REPEATED_CHARACTERS:
            raise InputError(
                "The namespaces' descriptions, repeated for each of their tools, come to over "
                f"{MAX_REPEATED_CHARACTERS:,} characters. Shorten them."
            )


def _check_takes_object(name: str, schema: Json) -> None:
    """A call's arguments are always an object, so a schema of another type could never hold."""
    named = schema.get("type")
    types = named if isinstance(named, list) else [named]
    if types and all(each in _NOT_OBJECTS for each in types):
        raise InputError(
            f"The parameters of the tool {name[:80]!r} have the type {types[0]}, but a call's "
            'arguments are an object. Use {"type": "object", "properties": {...}}.'
        )


def _name_in(choice: _Choice, conventions: Conventions) -> str | None:
    inner = choice.function or choice.custom or choice
    if inner.name is None:
        return None
    return full_name(inner.name, inner.namespace or choice.namespace, conventions)


def _read_choice(value: Any, conventions: Conventions) -> tuple[Mode, list[str] | None]:
    if value is None or isinstance(value, str):
        value = {"type": value or "auto"}
    choice = parse(value, _Choice, "tool_choice")
    if choice.type == "none":
        return "none", None
    if choice.type in ("required", "any"):
        return "required", None
    if choice.type == "auto" or (choice.type or "").startswith("web_search"):
        return "auto", None  # a hosted tool is dropped, and so is the choice of it
    if choice.type == "allowed_tools":
        allowed = choice.allowed_tools or choice
        names = (_name_in(tool, conventions) for tool in allowed.tools or ())
        return allowed.mode, [name for name in names if name]
    name = _name_in(choice, conventions)
    if name is None:
        raise InputError("tool_choice must be auto, none or required, or name one of the tools.")
    return "required", [name]

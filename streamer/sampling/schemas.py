"""A request's JSON Schemas and grammars, cut down to what can be enforced, within limits."""

from __future__ import annotations

import enum
import json
import re
import time
from typing import Any
from urllib.parse import unquote

from dsv41_stream.errors import InputError
from dsv41_stream.tokenizer import well_formed

from .grammar import BadGrammar, check, lark_grammar, literal, regex, too_complex
from .params import Grammar

Schema = dict[str, Any]

# llguidance recurses on the native stack, so no limit on nesting can be left to it.
MAX_DEPTH = 64  # of a schema, with each $ref followed
MAX_BRANCHES = 1_000  # a schema's parts that hold other parts; a grammar's rules and groups
MAX_PROPERTIES = 500  # of one object
MAX_LENGTH = 4_096  # for minLength and maxLength: the lexer keeps a state for each byte so far
MAX_SIZE = 100_000  # characters of one request's schemas, without their annotations
MAX_PATTERN = 1_000  # characters, and a grammar's Unicode classes: each takes 6 KB to parse
MAX_SECONDS = 3.0  # of processor time
MAX_NOTICES = 16

_OPTIONS = {
    "lenient": True,  # warn of what is not supported
    "whitespace_pattern": r"[ \n\r\t]{1,40}",  # bounded, or a model can write blanks for ever
    "json_allow_general_unicode_escapes": True,
}
_MAPS_OF_SCHEMAS = ("properties", "patternProperties")
_LISTS_OF_SCHEMAS = ("anyOf", "allOf", "oneOf", "prefixItems", "items")
_SINGLE_SCHEMAS = ("items", "additionalItems", "additionalProperties")
_VALUE_KEYWORDS = (
    *("type", "enum", "const", "required", "format", "pattern", "multipleOf"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
)
_UNSUPPORTED = (
    *("not", "if", "contains", "uniqueItems", "propertyNames", "$dynamicRef", "$recursiveRef"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties"),
)
_HOLDERS = {"$ref", *_MAPS_OF_SCHEMAS, *_LISTS_OF_SCHEMAS, *_SINGLE_SCHEMAS}
KEYWORDS = {*_HOLDERS, *_VALUE_KEYWORDS, *_UNSUPPORTED}  # all others only annotate
_SHAPE = ("type", "required", "properties", "items", "additionalProperties", "anyOf", "$ref")


class _Keep(enum.Enum):
    """Each is tried in turn, until the schema compiles."""

    ALL = enum.auto()
    VALID_KEYWORDS = enum.auto()  # those that compile on their own
    SHAPE = enum.auto()  # for keywords that only fail together


def json_rule(schema: Schema) -> str:
    """The right side of a Lark rule that matches the JSON values of a prepared schema."""
    return f"%json {json.dumps(schema | {'x-guidance': _OPTIONS}, ensure_ascii=False)}"


def resolve(ref: object, root: Any) -> Any:
    """What a `$ref` points at, or None. Nothing outside the schema is ever fetched."""
    if not isinstance(ref, str) or not (ref == "#" or ref.startswith("#/")):
        return None
    target = root
    for step in unquote(ref).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        try:
            target = target[int(key)] if isinstance(target, list) else target[key]
        except (LookupError, TypeError, ValueError):
            return None
    return target


class Schemas:
    """Belongs to one request, whose schemas share the limits."""

    def __init__(self) -> None:
        self.notices: list[str] = []
        self._size = 0
        self._deadline = time.thread_time() + MAX_SECONDS

    def notice(self, where: str, what: str) -> None:
        """The line goes into a log and a header, so it is short and ASCII."""
        line = f"{where}: {what}"[:200].encode("unicode_escape").decode()
        if line not in self.notices and len(self.notices) < MAX_NOTICES:
            self.notices.append(line)

    def prepare(self, schema: Any, where: str, root: Any = None) -> Schema:
        """A schema that compiles and stands alone. `root` is what its `$ref`s point into."""
        for keep in _Keep:
            copier = _Copier(self, schema if root is None else root, keep)
            prepared = copier.copy_whole(schema)
            size = len(json.dumps(prepared, ensure_ascii=False, separators=(",", ":")))
            self._check_size(size)
            try:
                warnings = self.compile(prepared)
            except BadGrammar:
                if keep is _Keep.SHAPE:
                    raise
                continue
            self._size += size
            for keyword in copier.dropped:
                self.notice(where, f"{keyword} is not enforced")
            for warning in warnings:
                self.notice(where, f"not enforced: {warning}")
            break
        return prepared

    def compile(self, schema: Schema) -> list[str]:
        warnings = check(lark_grammar(f"start: {json_rule(schema)}"))
        if time.thread_time() > self._deadline:
            raise too_complex(f"it takes over {MAX_SECONDS:g} seconds to compile")
        return warnings

    def count(self, text: str) -> str:
        """Counts text that goes into the grammar as it is."""
        self._check_size(len(text))
        self._size += len(text)
        return text

    def _check_size(self, more: int) -> None:
        if self._size + more > MAX_SIZE:
            raise too_complex(f"it has over {MAX_SIZE:,} characters, annotations apart")

    def lark(self, grammar: Grammar) -> str:
        """Lark text that matches what `grammar` does."""
        source = grammar.source
        if grammar.kind == "json":
            if not isinstance(source, dict | bool):
                raise InputError('A JSON Schema must be an object, such as {"type": "object"}.')
            return f"start: {json_rule(self.prepare(source, 'the schema of the answer'))}"
        if grammar.kind == "choice":
            if not (isinstance(source, list | tuple) and source and _all_text(source)):
                raise InputError('The choices must be a list of strings, such as ["yes", "no"].')
            choices = self.count(" | ".join(literal(well_formed(text)) for text in source))
            return f"start: CHOICE\nCHOICE: {choices}"
        if not isinstance(source, str):
            raise InputError("A grammar or a regular expression must be a string.")
        source = self.count(well_formed(source))
        if len(re.findall(r"\\[pPwWdDsS]", source)) > MAX_PATTERN:
            raise too_complex(f"it has over {MAX_PATTERN:,} character classes")
        if grammar.kind == "regex":
            return f"start: {regex(whole_match(source) or source)}"
        return _lark_of_gbnf(source)


def _all_text(values: Any) -> bool:
    return all(isinstance(value, str) for value in values)


def whole_match(pattern: str) -> str | None:
    """`pattern` without the ^ and $ at its ends, if it is anchored at both and nowhere else."""
    # Escapes and classes go first: a ^, $, | or bracket in them is a character.
    syntax = re.sub(r"\\.|\[(?:\\.|[^\]\\])*\]", "c", pattern)
    if not re.fullmatch(r"\^[^^$]*\$", syntax):
        return None
    depth = 0
    for character in syntax:
        depth += (character == "(") - (character == ")")
        if character == "|" and depth == 0:  # each anchor then holds only one side
            return None
    return pattern[1:-1]


def _lark_of_gbnf(source: str) -> str:
    """Lark text passes through."""
    from llguidance.gbnf_to_lark import any_to_lark

    if "%json" in source:
        raise InputError("A grammar cannot hold %json. Give the schema as the response format.")
    # Each rule has a colon. Those in strings count too, which errs on the safe side.
    if len(re.findall(r"::=|[:(\[]", source)) > MAX_BRANCHES:
        raise too_complex(f"it has over {MAX_BRANCHES:,} rules and groups")
    try:
        return any_to_lark(source)
    except Exception as error:  # the converter raises nothing narrower
        raise BadGrammar(str(error)[:200]) from error


class _Copier:
    """Copies the keywords that constrain, and gathers every `$ref`'s target under `$defs`."""

    def __init__(self, schemas: Schemas, root: Any, keep: _Keep) -> None:
        self.dropped: dict[str, None] = {}  # keywords, in the order met
        self._schemas = schemas
        self._root = root
        self._keep = keep
        self._names: dict[str, str] = {}  # of each $ref's target in `_definitions`
        self._definitions: Schema = {}
        self._branches = 0

    def copy_whole(self, schema: Any) -> Schema:
        copy = self._copy(schema, 0)
        if isinstance(copy, bool):
            return {} if copy else {"enum": []}
        return copy | {"$defs": self._definitions} if self._definitions else copy

    def _copy(self, schema: Any, depth: int) -> Schema | bool:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            self.dropped["a part that is no schema"] = None
            return True
        if depth > MAX_DEPTH:
            raise too_complex(f"it nests over {MAX_DEPTH} levels deep, counting each $ref")
        self._branches += not _HOLDERS.isdisjoint(schema)
        if self._branches > MAX_BRANCHES:
            raise too_complex(f"it has over {MAX_BRANCHES:,} objects, arrays, unions and $refs")
        copy = {}
        for keyword, value in schema.items():
            if keyword not in KEYWORDS or (keyword == "uniqueItems" and not value):
                continue
            try:
                copy[keyword] = self._copy_value(keyword, value, depth + 1)
            except _Unenforceable:
                self.dropped[keyword] = None
        return copy

    def _copy_value(self, keyword: str, value: Any, depth: int) -> Any:
        if self._keep is _Keep.SHAPE and keyword not in _SHAPE:
            raise _Unenforceable
        if keyword in _VALUE_KEYWORDS:
            return self._checked(keyword, value)
        if keyword == "$ref":
            return self._define(value, depth)
        if keyword in _MAPS_OF_SCHEMAS and isinstance(value, dict):
            if keyword == "patternProperties" and any(len(key) > MAX_PATTERN for key in value):
                raise _Unenforceable
            if len(value) > MAX_PROPERTIES:
                raise too_complex(f"an object has over {MAX_PROPERTIES} properties")
            return {key: self._copy(item, depth) for key, item in value.items()}
        if keyword in _LISTS_OF_SCHEMAS and isinstance(value, list):
            return [self._copy(item, depth) for item in value]
        if keyword in _SINGLE_SCHEMAS:
            return self._copy(value, depth)
        raise _Unenforceable

    def _checked(self, keyword: str, value: Any) -> Any:
        if keyword == "pattern" and len(str(value)) > MAX_PATTERN:
            raise _Unenforceable
        is_length = keyword in ("minLength", "maxLength")
        if is_length and isinstance(value, int | float) and value > MAX_LENGTH:
            raise _Unenforceable
        if self._keep is not _Keep.ALL:
            try:
                self._schemas.compile({keyword: value})
            except BadGrammar:
                raise _Unenforceable from None
        return value

    def _define(self, ref: Any, depth: int) -> str:
        target = resolve(ref, self._root)
        if target is None:
            raise _Unenforceable
        if ref not in self._names:
            name = f"d{len(self._names)}"
            self._names[ref] = name  # first, since the target may refer to itself
            self._definitions[name] = self._copy(target, depth)
        return f"#/$defs/{self._names[ref]}"


class _Unenforceable(Exception):
    """The keyword that is being copied must be left out."""

"""OpenAI's `response_format`, which both chats and raw completions take."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct

from dsv41_stream.errors import InputError

from .validation import Json, parse

_GivenSchema: Any = Json | bool | None
_SCHEMA_KEYS = ("properties", "items", "required", "enum", "anyOf", "oneOf", "allOf", "$ref")


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "regex"] = "text"
    json_schema: Json | None = None  # Chat Completions nests the schema in it
    schema: Json | bool | None = None
    regex: str | None = None
    pattern: str | None = None  # another name for it

    @property
    def given_regex(self) -> str | None:
        if self.type != "regex":
            return None
        given = {self.regex, self.pattern} - {None}
        if len(given) != 1:
            raise InputError(
                'A regex format needs one regex. Send {"type": "regex", "regex": ...}.'
            )
        return given.pop()

    @property
    def given_schema(self) -> Json | None:
        """The schema to enforce, if there is one."""
        if self.type == "text":
            return None
        schema = self.schema
        if nested := self.json_schema:
            # Some clients put the schema itself here, without the object around it.
            is_schema = "schema" not in nested and not nested.keys().isdisjoint(_SCHEMA_KEYS)
            schema = nested if is_schema else nested.get("schema")
            schema = parse(schema, _GivenSchema, "response_format.json_schema.schema")
        if schema is False:
            raise InputError(
                "The response's schema is false, which no value satisfies. Send another."
            )
        if schema is True:  # any value
            return {} if self.type == "json_schema" else None
        return schema

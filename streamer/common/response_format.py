"""OpenAI's `response_format`, which both chats and raw completions take."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from dsv41_stream.errors import InputError

from .validation import Json


class _NamedSchema(Struct):
    schema: Json | bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "regex"] = "text"
    json_schema: _NamedSchema | None = None  # Chat Completions nests it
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
        schema = self.json_schema.schema if self.json_schema else self.schema
        if schema is False and self.type != "text":
            raise InputError(
                "The response's schema is false, which no value satisfies. Send another."
            )
        return schema if isinstance(schema, dict) and self.type != "text" else None

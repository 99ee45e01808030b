"""Runs the Jinja chat template in a GGUF, for any format that has no renderer of its own."""

from __future__ import annotations

import json
import time
from typing import Any, NoReturn

from dsv41_stream.errors import InputError
from dsv41_stream.runtime.gguf.files import Keys
from dsv41_stream.runtime.models.base import Model
from dsv41_stream.tokenizer import Tokenizer

# Splits up special tokens in users' text while the template runs. No request has a lone surrogate.
_BREAK = "\ud800"


def to_json(value: object, indent: int | None = None) -> str:
    """Replaces Jinja's `tojson`, which sorts keys and escapes HTML, unlike the training data."""
    return json.dumps(value, ensure_ascii=False, indent=indent)


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


class ChatTemplate:
    """`tokenizer.chat_template`, in Jinja's sandbox. Pass all users' text through `escape`."""

    def __init__(self, model: Model, tokenizer: Tokenizer) -> None:
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        self._tokenizer = tokenizer
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        environment.filters["tojson"] = to_json
        environment.globals.update(strftime_now=time.strftime, raise_exception=_raise_exception)
        source = Keys(model.files, "tokenizer.").text("chat_template")
        try:
            self._template = environment.from_string(source)
        except TemplateError as error:
            raise model.files.invalid(f"its chat template has an error ({error})") from error

    def render(self, answer_start: str, **variables: object) -> list[str]:
        """The prompt, ending in `answer_start`, in the form of `Tokenizer.split`."""
        try:
            prompt = self._template.render(**variables, add_generation_prompt=True)
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"The model's chat template refused the messages: {error}") from error
        return [part.replace(_BREAK, "") for part in self._tokenizer.split(prompt + answer_start)]

    def escape(self, value: Any) -> Any:
        """A copy of JSON data in which the spelling of a special token will stay plain text."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if not isinstance(value, str):
            return value
        parts = self._tokenizer.split(value)
        parts[1::2] = [_BREAK.join(special) + _BREAK for special in parts[1::2]]
        return "".join(parts)

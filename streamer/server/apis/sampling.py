"""The sampling fields, under the names that clients of OpenAI, vLLM, llama.cpp and Ollama use."""

from __future__ import annotations

import json
import math
from typing import Any

from msgspec import Struct

from dsv41_stream import Grammar, InputError
from dsv41_stream.common.json_data import first_given, int_if_whole, load_embedded
from dsv41_stream.common.validation import Json, parse

from ..config import ServerConfig

Number = int | float | None


class _StructuredOutputs(Struct):
    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class SamplingFields(Struct, kw_only=True):
    """The fields that every API accepts. `Engine.prepare` checks the ranges."""

    model: Any = None  # any name will do
    stream: bool | None = None
    n: Number = None
    best_of: Number = None
    max_tokens: Number = None
    max_completion_tokens: Number = None
    max_output_tokens: Number = None
    n_predict: Number = None  # llama.cpp
    num_predict: Number = None  # Ollama
    temperature: Number = None
    top_p: Number = None
    top_k: Number = None
    min_p: Number = None
    seed: Number = None
    presence_penalty: Number = None
    frequency_penalty: Number = None
    repetition_penalty: Number = None
    repeat_penalty: Number = None  # llama.cpp and Ollama
    logit_bias: dict[str, float | bool] | list[tuple[int, float | bool]] | None = None
    stop: str | list[str] | None = None
    stop_sequences: str | list[str] | None = None
    ignore_eos: bool | None = None
    parallel_tool_calls: bool | None = None
    tool_choice: Any = None  # a part of the prompt, but for Anthropic's disable_parallel_tool_use
    cache_prompt: bool | None = None  # llama.cpp
    cache_salt: str | None = None  # vLLM
    grammar: str | None = None  # llama.cpp
    json_schema: Json | str | None = None  # llama.cpp
    structured_outputs: _StructuredOutputs | None = None  # vLLM, and its older fields below
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None


def with_ollama_options(body: Json) -> Json:
    """Lift the fields that Ollama's clients put under `options` to the top of the body."""
    options = body.get("options")
    if not isinstance(options, dict):
        return body
    return options | {key: body[key] for key in body if key != "options" and body[key] is not None}


def token_limit(fields: SamplingFields) -> Number:
    """The request's own limit, under any of its names. -1 is no limit."""
    return first_given(
        fields.max_completion_tokens,
        fields.max_output_tokens,
        fields.max_tokens,
        fields.n_predict,
        fields.num_predict,
    )


def sampling_options(
    fields: SamplingFields, config: ServerConfig, key_salt: str | None
) -> dict[str, Any]:
    """The keywords for `Engine.prepare`. What neither request nor server sets is left out."""
    limit = token_limit(fields)
    seed = _unless_unset(fields.seed)
    if isinstance(seed, int):  # OpenAI's may be negative
        seed %= 1 << 64
    tool_choice = fields.tool_choice
    one_call = isinstance(tool_choice, dict) and tool_choice.get("disable_parallel_tool_use")
    options: dict[str, Any] = {
        "max_tokens": _unless_unset(limit),
        "temperature": fields.temperature,
        "top_p": fields.top_p,
        "top_k": _unless_unset(fields.top_k),
        "min_p": fields.min_p,
        "seed": seed,
        "presence_penalty": fields.presence_penalty,
        "frequency_penalty": fields.frequency_penalty,
        "repetition_penalty": first_given(fields.repetition_penalty, fields.repeat_penalty),
        "logit_bias": _bias(fields),
        "stop": fields.stop_sequences or fields.stop,
        "grammar": _grammar(fields),
        "ignore_eos": fields.ignore_eos,
        "parallel_tool_calls": fields.parallel_tool_calls is not False and not one_call,
        "call_deltas": True,
        "reuse": config.reuse and fields.cache_prompt is not False,
        "cache_salt": _salt(key_salt, fields.cache_salt or None),
    }
    unset = {"max_tokens": limit, "top_k": fields.top_k, "seed": fields.seed}  # where they are -1
    defaults = {name: value for name, value in config.sampling.items() if unset.get(name) != -1}
    return defaults | {name: value for name, value in options.items() if value is not None}


def choice_count(fields: SamplingFields, most: int) -> int:
    """The request's `n`, which must be from 1 to `most`."""
    count = 1 if fields.n is None else int_if_whole(fields.n)
    if not (isinstance(count, int) and 1 <= count <= most):
        remedy = f"from 1 to {most}" if most > 1 else "to 1: in this API a request gets one answer"
        raise InputError(f"n is {fields.n}. Set it {remedy}.")
    if fields.best_of not in (None, 1, count):
        raise InputError("best_of is not supported. Ask for n answers, and choose among them.")
    return count


def reject(fields: Struct, *names: str, remedy: str = "Leave it out.") -> None:
    """Raise InputError if one of these fields, which the server does not support, is set."""
    for name in names:
        if getattr(fields, name):
            raise InputError(f"{name} is not supported. {remedy}")


def _salt(key_salt: str | None, clients_salt: str | None) -> str | None:
    """Both salts as a JSON pair, so that a client's own salt can never imitate another key's."""
    salts = [key_salt, clients_salt]
    return None if salts == [None, None] else json.dumps(salts)


def _unless_unset(number: Number) -> Any:
    """None for -1, which means unset to clients of llama.cpp and vLLM."""
    return None if number == -1 else int_if_whole(number)


def _bias(fields: SamplingFields) -> dict[Any, float] | None:
    """llama.cpp also takes a list of pairs, and false for a token that must not appear."""
    if not fields.logit_bias:
        return None
    pairs: dict[Any, float] = dict(fields.logit_bias)
    return {token: -math.inf if bias is False else bias for token, bias in pairs.items()}


def _grammar(fields: SamplingFields) -> Grammar | None:
    """The one grammar that the request gives, under any of its names."""
    structured = fields.structured_outputs or _StructuredOutputs()
    grammars = []
    for schema in (fields.json_schema, fields.guided_json, structured.json):
        if schema and isinstance(schema, str):
            schema = parse(load_embedded(schema, "The schema"), Json, "the schema")
        if isinstance(schema, dict):
            grammars.append(Grammar("json", schema))
    if structured.json_object:
        grammars.append(Grammar("json", {"type": "object"}))
    for text in (fields.grammar, fields.guided_grammar, structured.grammar):
        if text:
            grammars.append(Grammar("gbnf", text))
    for text in (fields.guided_regex, structured.regex):
        if text:
            grammars.append(Grammar("regex", text))
    for choices in (fields.guided_choice, structured.choice):
        if choices:
            grammars.append(Grammar("choice", choices))
    if any(grammar != grammars[0] for grammar in grammars):
        raise InputError("An answer follows one grammar, regex, choice or schema. Send only one.")
    return grammars[0] if grammars else None

"""How to sample, under the names that clients of OpenAI, vLLM, llama.cpp and Ollama use."""

from __future__ import annotations

import json
import math
from typing import Any

from msgspec import Struct

from dsv41_stream.common.json_data import first, load_embedded, whole
from dsv41_stream.common.validation import Json, parse
from dsv41_stream.errors import InputError
from dsv41_stream.sampling.params import Grammar, SamplingParams

Number = int | float | None


class StreamOptions(Struct):
    include_usage: bool | None = None


class _Structured(Struct):
    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class Settings(Struct, kw_only=True):
    """What every API reads. `SamplingParams` checks the ranges."""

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
    stop: Any = None
    stop_sequences: Any = None
    ignore_eos: bool | None = None
    parallel_tool_calls: bool | None = None
    cache_prompt: bool | None = None  # llama.cpp
    cache_salt: str | None = None  # vLLM
    grammar: str | None = None  # llama.cpp
    json_schema: Json | str | None = None  # llama.cpp
    structured_outputs: _Structured | None = None  # vLLM, and its older fields below
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None


def with_ollama_options(body: Json) -> Json:
    """Ollama's clients keep their settings under `options`."""
    options = body.get("options")
    if not isinstance(options, dict):
        return body
    return options | {key: body[key] for key in body if key != "options" and body[key] is not None}


def sampling_params(
    settings: Settings, tool_choice: object, reuse: bool, key_salt: str | None
) -> SamplingParams:
    limit = first(
        settings.max_completion_tokens,
        settings.max_output_tokens,
        settings.max_tokens,
        settings.n_predict,
        settings.num_predict,
    )
    seed = _unless_unset(settings.seed)
    if isinstance(seed, int):  # OpenAI's may be negative
        seed %= 1 << 64
    one_call = isinstance(tool_choice, dict) and tool_choice.get("disable_parallel_tool_use")
    given: dict[str, Any] = {
        "max_tokens": _unless_unset(limit),
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "top_k": _unless_unset(settings.top_k),
        "min_p": settings.min_p,
        "seed": seed,
        "presence_penalty": settings.presence_penalty,
        "frequency_penalty": settings.frequency_penalty,
        "repetition_penalty": first(settings.repetition_penalty, settings.repeat_penalty),
        "logit_bias": _bias(settings),
        "stop": settings.stop_sequences or settings.stop,
        "grammar": _grammar(settings),
    }
    return SamplingParams(
        **{name: value for name, value in given.items() if value is not None},
        ignore_eos=bool(settings.ignore_eos),
        parallel_tool_calls=settings.parallel_tool_calls is not False and not one_call,
        call_deltas=True,
        reuse=reuse and settings.cache_prompt is not False,
        cache_salt=_salt(key_salt, settings.cache_salt or None),
    )


def answer_count(settings: Settings, most: int) -> int:
    count = 1 if settings.n is None else whole(settings.n)
    if not (isinstance(count, int) and 1 <= count <= most):
        remedy = f"from 1 to {most}" if most > 1 else "to 1: in this API a request gets one answer"
        raise InputError(f"n is {settings.n}. Set it {remedy}.")
    if settings.best_of not in (None, 1, count):
        raise InputError("best_of is not supported. Ask for n answers, and choose among them.")
    return count


def refuse_keys(body: Json, keys: tuple[str, ...], remedy: str = "Leave it out.") -> None:
    for key in keys:
        if body.get(key):
            raise InputError(f"{key} is not supported. {remedy}")


def _salt(key_salt: str | None, clients_salt: str | None) -> str | None:
    """As a JSON pair, so that no salt of a client's can stand for another key."""
    salts = [key_salt, clients_salt]
    return None if salts == [None, None] else json.dumps(salts)


def _unless_unset(number: Number) -> Any:
    """-1 means none, to clients of llama.cpp and vLLM."""
    return None if number == -1 else whole(number)


def _bias(settings: Settings) -> dict[Any, float] | None:
    """llama.cpp also takes a list of pairs, and false for a token that must not appear."""
    if not settings.logit_bias:
        return None
    pairs: dict[Any, float] = dict(settings.logit_bias)
    return {token: -math.inf if bias is False else bias for token, bias in pairs.items()}


def _grammar(settings: Settings) -> Grammar | None:
    structured = settings.structured_outputs or _Structured()
    grammars = []
    for schema in (settings.json_schema, settings.guided_json, structured.json):
        if schema and isinstance(schema, str):
            schema = parse(load_embedded(schema, "The schema"), Json, "the schema")
        if isinstance(schema, dict):
            grammars.append(Grammar("json", schema))
    if structured.json_object:
        grammars.append(Grammar("json", {"type": "object"}))
    for text in (settings.grammar, settings.guided_grammar, structured.grammar):
        if text:
            grammars.append(Grammar("gbnf", text))
    for text in (settings.guided_regex, structured.regex):
        if text:
            grammars.append(Grammar("regex", text))
    for choices in (settings.guided_choice, structured.choice):
        if choices:
            grammars.append(Grammar("choice", choices))
    if any(grammar != grammars[0] for grammar in grammars):
        raise InputError("An answer follows one grammar, regex, choice or schema. Send only one.")
    return grammars[0] if grammars else None

"""The reasoning switch, effort and budget, under all the names that clients use for them."""

from __future__ import annotations

from typing import Literal, NamedTuple

from msgspec import Struct

from dsv41_stream.common.efforts import EFFORTS, Effort
from dsv41_stream.common.json_data import first_given, int_if_whole
from dsv41_stream.errors import InputError


class Thinking(NamedTuple):
    effort: Effort | None  # None: the model does not think
    budget: int | None  # in tokens


class _Switch(Struct):
    type: Literal["enabled", "adaptive", "disabled"] | None = None
    budget_tokens: int | float | None = None


class _Reasoning(Struct):
    effort: str | None = None
    enabled: bool | None = None
    max_tokens: int | float | None = None


class TemplateOptions(Struct):
    enable_thinking: bool | None = None
    thinking: bool | None = None
    reasoning_effort: str | None = None
    thinking_budget: int | float | None = None


class OutputConfig(Struct):
    effort: str | None = None
    format: dict[str, object] | None = None


class ThinkingFields(Struct, kw_only=True):
    thinking: _Switch | bool | None = None  # Anthropic and DeepSeek
    output_config: OutputConfig | None = None  # Anthropic
    reasoning_effort: str | None = None  # OpenAI's Chat Completions
    reasoning: _Reasoning | bool | None = None  # OpenAI's Responses, and OpenRouter
    chat_template_kwargs: TemplateOptions | None = None  # vLLM and llama.cpp
    think: bool | str | None = None  # Ollama
    enable_thinking: bool | None = None  # Qwen
    thinking_budget: int | float | None = None
    thinking_token_budget: int | float | None = None  # vLLM
    thinking_budget_tokens: int | float | None = None  # llama.cpp


def read_thinking(fields: ThinkingFields, default: str) -> Thinking:
    """An on/off switch outranks an effort level, and both outrank `default`."""
    switch = fields.thinking if isinstance(fields.thinking, _Switch) else _Switch()
    reasoning = fields.reasoning if isinstance(fields.reasoning, _Reasoning) else _Reasoning()
    template = fields.chat_template_kwargs or TemplateOptions()
    switches = [fields.thinking, fields.think, fields.reasoning]
    enabled = first_given(
        None if switch.type is None else switch.type != "disabled",
        template.enable_thinking,
        template.thinking,
        fields.enable_thinking,
        reasoning.enabled,
        *(value for value in switches if isinstance(value, bool)),
    )
    asked = first_given(
        fields.reasoning_effort or None,
        reasoning.effort or None,
        (fields.output_config or OutputConfig()).effort or None,
        template.reasoning_effort or None,
        fields.think if isinstance(fields.think, str) else None,
    )
    level = (asked or ("high" if enabled else default)).lower()
    if level not in EFFORTS:
        raise InputError(f"The effort is {level[:40]!r}. Use one of {', '.join(EFFORTS)}.")
    effort = EFFORTS[level]
    if enabled is not None:
        effort = (effort or "high") if enabled else None
    budget = first_given(
        fields.thinking_budget,
        fields.thinking_token_budget,
        fields.thinking_budget_tokens,
        switch.budget_tokens,
        reasoning.max_tokens,
        template.thinking_budget,
    )
    return Thinking(effort, None if budget == -1 else int_if_whole(budget))

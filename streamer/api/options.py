"""The typed keywords that `Engine` and `AsyncEngine` share. docs/ says what each one means."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from dsv41_stream.sampling.params import LogitsFunction, SamplingParams


class GenerateOptions(TypedDict, total=False):
    max_tokens: int | None
    temperature: float | None
    top_p: float
    top_k: int
    min_p: float
    seed: int | None
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    logits_processors: Sequence[LogitsFunction]
    ignore_eos: bool


class PromptOptions(TypedDict, total=False):
    """What a chat's prompt depends on, beside its messages."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    response_format: Mapping[str, Any] | None
    think: str | None


class ChatOptions(GenerateOptions, PromptOptions, total=False):
    stop: str | Sequence[str] | None
    parallel_tool_calls: bool
    thinking_budget: int | None
    logprobs: int | None
    reuse: bool
    cache_salt: str | None


def split_chat_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], SamplingParams]:
    """The prompt's options, and the answer's."""
    for_prompt = {name: options[name] for name in options if name in PromptOptions.__annotations__}
    for_answer = {name: options[name] for name in options if name not in for_prompt}
    return for_prompt, SamplingParams(**for_answer)

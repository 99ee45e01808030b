"""The keyword arguments that `Engine` and `AsyncEngine` share, with their types."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Concatenate, ParamSpec, Protocol, TypedDict, TypeVar

from dsv41_stream.common.types import FilePath, Progress
from dsv41_stream.config import EngineConfig
from dsv41_stream.errors import InputError
from dsv41_stream.expert_store.telemetry import OnRecord
from dsv41_stream.sampling.params import LogitsFunction, SamplingParams

Arguments = ParamSpec("Arguments")
T = TypeVar("T")


@dataclass
class EngineArgs(EngineConfig):
    """The arguments of `Engine.open`: the model, every option, and two callbacks."""

    path: FilePath
    _: KW_ONLY
    progress: Progress | None = None  # called with (bytes loaded, total)
    on_record: OnRecord | None = None  # called with each telemetry record

    def __post_init__(self) -> None:
        if callable(self.telemetry):
            raise InputError("telemetry is the name of a file. Give a callback as on_record.")
        if not (self.on_record is None or callable(self.on_record)):
            raise InputError("on_record cannot be called. Give a function that takes a record.")
        super().__post_init__()

    @property
    def config(self) -> EngineConfig:
        """Only the options."""
        return EngineConfig(**{name: getattr(self, name) for name in EngineConfig.__annotations__})


def takes_arguments_of(
    source: Callable[Arguments, object],
) -> Callable[[Callable[..., T]], Callable[Concatenate[Any, Arguments], T]]:
    """Give a method the parameters of the class `source`, for type checkers and `help`."""

    def decorate(method: Any) -> Any:
        own = inspect.signature(method)
        first = next(iter(own.parameters.values()))
        parameters = [first, *inspect.signature(source).parameters.values()]
        method.__signature__ = own.replace(parameters=parameters)
        return method

    return decorate


class GenerateOptions(TypedDict, total=False):
    """Sampling options. `SamplingParams` declares their defaults and limits."""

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


class HasJsonSchema(Protocol):
    """A class that describes its own JSON, as a pydantic model does."""

    def model_json_schema(self) -> Mapping[str, Any]: ...


class PromptOptions(TypedDict, total=False):
    """The options that change a chat's prompt."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    response_format: Mapping[str, Any] | HasJsonSchema | None
    think: str | None


class ChatOptions(GenerateOptions, PromptOptions, total=False):
    stop: str | Sequence[str] | None
    parallel_tool_calls: bool
    thinking_budget: int | None
    logprobs: int | None
    reuse: bool
    cache_salt: str | None


def split_chat_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], SamplingParams]:
    """Split `chat`'s keywords into the prompt options and the sampling parameters."""
    for_prompt = {name: options[name] for name in options if name in PromptOptions.__annotations__}
    for_answer = {name: options[name] for name in options if name not in for_prompt}
    return for_prompt, SamplingParams(**for_answer)

"""Requests of three APIs as one conversation: deepseek-recipe, and what it leaves open."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import deepseek_recipe as recipe

from dsv41_stream.errors import InputError
from dsv41_stream.tokenizer import well_formed

Json = dict[str, Any]
Api = type[recipe.ChatCompletionRequest | recipe.ResponsesRequest | recipe.MessagesRequest]

EFFORTS = {"off": "none", "low": "low", "high": "high"}
MODEL = "DeepSeek-V4.1-Flash"
# The library overrides, drops or rejects these, so callers read them from the body themselves.
_SETTINGS = {
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop", "stop_sequences"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "stream", "stream_options"),
}
_IMAGES = ("image", "image_url", "input_image", "computer_screenshot")
_OTHER_MEDIA = ("file", "input_file", "document", "input_audio", "audio_url", "video_url")


@dataclass(frozen=True)
class Request:
    conversation: recipe.Conversation
    parsing: recipe.ParsingOptions


def with_messages(
    conversation: recipe.Conversation, messages: Sequence[recipe.Message]
) -> recipe.Conversation:
    return recipe.Conversation(
        messages,
        thinking_mode=conversation.thinking_mode,
        tools=conversation.tools,
        tool_choice=conversation.tool_choice,
        reasoning_effort=conversation.reasoning_effort,
        response_format="json_object" if conversation.response_format == "json_object" else "text",
        response_schema=conversation.response_schema,
        response_regex=conversation.response_regex,
    )


def _items(value: object) -> Iterator[Json]:
    """Messages and their parts. The library reports whatever has another shape."""
    for item in value if isinstance(value, list) else ():
        if isinstance(item, dict):
            yield item
            yield from _items(item.get("content"))
            yield from _items(item.get("output"))


def _keep_to_text(item: Json) -> None:
    kind, source = item.get("type"), item.get("source")
    if kind == "document" and isinstance(source, dict) and source.get("type") == "text":
        item.update(type="text", text=source.get("data"))
    elif kind in _IMAGES:
        raise InputError("This engine reads text only, not images. Send the request without them.")
    elif kind in _OTHER_MEDIA:
        raise InputError(f"This engine reads text only. Send text in place of the {kind} part.")


def _apply_template_options(body: Json) -> None:
    """`chat_template_kwargs` is how clients of vLLM and llama.cpp switch thinking."""
    options = body.pop("chat_template_kwargs", None) or {}
    if not isinstance(options, dict):
        raise InputError('chat_template_kwargs must be an object, such as {"thinking": false}.')
    thinking = options.get("enable_thinking", options.get("thinking"))
    if thinking is not None and not isinstance(thinking, bool):
        raise InputError("The thinking switch in chat_template_kwargs must be true or false.")
    if body.get("reasoning_effort") is None and thinking is not False:
        body["reasoning_effort"] = options.get("reasoning_effort")
    if body.get("thinking") is None and thinking is not None:
        body["thinking"] = {"type": "enabled" if thinking else "disabled"}


def _apply_default_thinking(api: Api, body: Json, think: str) -> None:
    """The model cannot think before a forced call, so the default is then not to."""
    choice = body.get("tool_choice")
    kind = choice.get("type") if isinstance(choice, dict) else choice
    think = think if kind in (None, "auto", "none") else "off"
    holder = {recipe.ResponsesRequest: "reasoning", recipe.MessagesRequest: "output_config"}.get(
        api
    )
    options, key = (body.get(holder) or {}, "effort") if holder else (body, "reasoning_effort")
    if not isinstance(options, dict) or body.get("thinking") or options.get(key):
        return
    if think == "off" and api is recipe.MessagesRequest:
        body["thinking"] = {"type": "disabled"}
        return
    options[key] = EFFORTS[think]
    if holder:
        body[holder] = options


def _encoded(body: Json) -> str:
    try:
        return well_formed(json.dumps(body, ensure_ascii=False, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The request is not plain JSON data: {error}.") from error


def _normalized(api: Api, body: Json, think: str) -> str:
    body = json.loads(_encoded({key: body[key] for key in body.keys() - _SETTINGS}))
    for item in _items(body.get("input" if api is recipe.ResponsesRequest else "messages")):
        _keep_to_text(item)
        if item.get("role") == "developer":
            item["role"] = "system"
        if item.get("role") == "assistant" and item.get("content") is None:
            item["content"] = ""
    _apply_template_options(body)
    _apply_default_thinking(api, body, think)
    return _encoded(body | {"model": MODEL})


def read_request(api: Api, body: Json, think: str) -> Request:
    """`think` applies where the request does not say. `body` is left as it is."""
    text = _normalized(api, body, think)
    try:
        converted = api(text).convert(recipe.ConversionOptions())
    except (recipe.ConversionError, ValueError) as error:
        raise InputError(f"The request cannot be used: {str(error)[:500]}") from error
    conversation, parsing = converted.conversation, converted.parsing_options
    *earlier, last = conversation.messages
    if api is recipe.MessagesRequest and last.role == "assistant" and last.content:
        # In that API, a last message from the assistant is the start of its answer.
        start = recipe.AssistantMessage(last.content, last.reasoning_content, prefix=True)
        conversation = with_messages(conversation, [*earlier, start])
        if conversation.thinking_mode:
            parsing.thinking_initial_stage = recipe.ThinkingInitialStage.ContentContinuation
    return Request(conversation, parsing)

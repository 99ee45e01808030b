"""`Request`, and the fields that all three APIs share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import deepseek_recipe as recipe

from dsv41_stream.common.response_format import ResponseFormat
from dsv41_stream.common.validation import Json, parse, unknown_keys
from dsv41_stream.vision.images import Image

from .history import History
from .thinking import TemplateOptions, ThinkingFields, read_thinking
from .tools import Declared, ToolSet


@dataclass(frozen=True)
class Request:
    """A validated chat request, whichever API it came through."""

    conversation: recipe.Conversation
    thinking_budget: int | None = None
    tools: Mapping[str, Declared] = field(default_factory=dict)  # by the name that the model writes
    notices: tuple[str, ...] = ()  # what is accepted and not enforced
    unread: tuple[str, ...] = ()  # fields of the body that have no part in the prompt
    images: tuple[Image, ...] = ()  # indexed by `ImageToken.number`


class RequestFields(ThinkingFields, kw_only=True):
    """The fields that are accepted in all three APIs."""

    tool_choice: Any = None
    continue_final_message: bool | None = None


def make_request(
    body: Json,
    fields: RequestFields,
    history: History,
    tool_set: ToolSet,
    *,
    response_format: object,
    think: str,
    continued: bool = False,
    dropped: Sequence[str] = (),
) -> Request:
    """Build the `Request`. `think` is the default effort; a forced tool call's is `off`."""
    tools, tool_choice = tool_set.choose(fields.tool_choice)
    thinking = read_thinking(fields, "off" if tool_choice == "required" else think)
    thinks = thinking.effort is not None
    continued = continued or bool(fields.continue_final_message)
    form = parse(response_format or {}, ResponseFormat, "response_format")
    any_object = form.type in ("json_object", "json_schema") and form.given_schema is None
    conversation = recipe.Conversation(
        history.messages(tools, thinks, continued),
        thinking_mode=thinks,
        tools=list(tools.values()),
        tool_choice=tool_choice,
        reasoning_effort=thinking.effort,
        response_format="json_object" if any_object else "text",
        response_schema=None if form.type == "regex" else form.given_schema,
        response_regex=form.given_regex,
    )
    unread = unknown_keys(body, type(fields))
    template = body.get("chat_template_kwargs") or {}
    unread += unknown_keys(template, TemplateOptions, "chat_template_kwargs.")
    return Request(
        conversation,
        thinking.budget,
        tool_set.declared,
        notices=(*tool_set.notices, *history.image_set.notices),
        unread=(*unread, *dropped),
        images=tuple(history.image_set.images),
    )


def with_messages(
    conversation: recipe.Conversation, messages: Sequence[recipe.Message]
) -> recipe.Conversation:
    """A copy of `conversation` with other messages."""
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
